// Clocks, sleeps, and timers that raise no signal.
#include "report.h"
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/times.h>
#include <sys/timex.h>
#include <time.h>
#include <unistd.h>

static long nanoseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void clocks(void)
{
    struct timespec time_spec, left = {7, 7};
    struct timeval time_value;
    struct tms used;
    time_t seconds;
    SHOW(gettimeofday(&time_value, NULL));
    CHECK(syscall(SYS_time, &seconds) == seconds && labs(seconds - time_value.tv_sec) < 60);
    CHECK(labs(nanoseconds(CLOCK_REALTIME) / 1000000000 - seconds) < 60);
    CHECK(nanoseconds(CLOCK_PROCESS_CPUTIME_ID) > 0 && nanoseconds(CLOCK_THREAD_CPUTIME_ID) > 0);
    CHECK(times(&used) != -1 && used.tms_cutime == 0);
    CHECK(adjtimex(&(struct timex){0}) >= 0);
    SHOW(clock_getres(CLOCK_MONOTONIC, &time_spec));
    SHOW(time_spec.tv_nsec);
    SHOW(clock_getres(CLOCK_MONOTONIC, NULL));
    SHOW(clock_gettime(99, &time_spec));

    long before = nanoseconds(CLOCK_MONOTONIC);
    SHOW(syscall(SYS_nanosleep, &(struct timespec){0, 3000000}, &left));
    CHECK(nanoseconds(CLOCK_MONOTONIC) - before >= 3000000);
    SHOW(left.tv_sec);
    SHOW(nanosleep(&(struct timespec){0, 1000000000}, NULL));
    SHOW(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){1, 0}, NULL));
}

static void timers(void)
{
    struct itimerspec setting = {{500, 0}, {1000, 0}}, seen;
    struct itimerval interval;
    uint64_t expirations;
    timer_t timer;
    SHOW(setitimer(ITIMER_REAL, &(struct itimerval){{500, 0}, {1000, 0}}, NULL));
    SHOW(getitimer(ITIMER_REAL, &interval));
    SHOW(interval.it_interval.tv_sec);
    CHECK(alarm(0) > 900);

    SHOW(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_NONE}, &timer));
    SHOW(timer_settime(timer, 0, &setting, NULL));
    SHOW(timer_gettime(timer, &seen));
    CHECK(seen.it_interval.tv_sec == 500 && seen.it_value.tv_sec > 900);
    SHOW(timer_getoverrun(timer));
    SHOW(timer_delete(timer));

    int fd = SHOW(timerfd_create(CLOCK_MONOTONIC, 0));
    SHOW(timerfd_settime(fd, 0, &setting, NULL));
    SHOW(timerfd_settime(fd, 0, &(struct itimerspec){.it_value = {0, 1000}}, &seen));
    SHOW(seen.it_interval.tv_sec);
    SHOW(read(fd, &expirations, sizeof expirations));
    SHOW(expirations);
    SHOW(timerfd_gettime(fd, &seen));
    SHOW(seen.it_value.tv_nsec);
}

int main(void)
{
    clocks();
    timers();
    return 0;
}
