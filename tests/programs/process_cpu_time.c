// The time that a program computes shows in its clocks, timers and limits, and in its parent's.
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

static volatile int caught, done;

static void note(int signal)
{
    caught = signal;
}

static int compute_until_a_signal(void)
{
    while (!caught)
        continue;
    int signal = caught;
    caught = 0;
    return signal;
}

static long milliseconds(clockid_t clock)
{
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static long user_milliseconds(int who)
{
    struct rusage usage;
    getrusage(who, &usage);
    return usage.ru_utime.tv_sec * 1000 + usage.ru_utime.tv_usec / 1000;
}

static void *compute(void *unused)
{
    while (!done)
        continue;
    return unused;
}

int main(void)
{
    int signals[] = {SIGVTALRM, SIGPROF, SIGUSR1, SIGXCPU};
    for (int i = 0; i < 4; i++)
        handle(signals[i], note, 0);

    struct itimerval interval = {.it_value.tv_usec = 100000};
    for (int timer = ITIMER_VIRTUAL; timer <= ITIMER_PROF; timer++) {
        setitimer(timer, &interval, NULL);
        SHOW(compute_until_a_signal());
    }
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timer);
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 100000000}, NULL);
    SHOW(compute_until_a_signal());

    struct tms ticks;
    times(&ticks);
    // The interval timers count whole ticks, of which a busy machine gives the process only a part.
    CHECK(milliseconds(CLOCK_PROCESS_CPUTIME_ID) >= 150);
    CHECK(milliseconds(CLOCK_THREAD_CPUTIME_ID) >= 150);
    CHECK(user_milliseconds(RUSAGE_SELF) >= 150 && user_milliseconds(RUSAGE_THREAD) >= 150);
    CHECK(ticks.tms_utime >= 15);

    clockid_t clock;
    pthread_t other = start(compute, 0);
    pthread_getcpuclockid(other, &clock);
    while (milliseconds(clock) < 100)
        usleep(20000);
    done = 1;
    join(other);

    if (fork() == 0) {
        setrlimit(RLIMIT_CPU, &(struct rlimit){1, 10});
        _exit(compute_until_a_signal());
    }
    int status;
    waitpid(-1, &status, __WALL);
    SHOW(WEXITSTATUS(status));
    CHECK(user_milliseconds(RUSAGE_CHILDREN) >= 500);
    SHOW(waitpid(-1, &status, __WALL));
    SHOW(waitpid(-1, &status, __WCLONE));
    return 0;
}
