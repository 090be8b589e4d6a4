// The clocks never go back, and agree with sleeps, timeouts, files and each other.
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>

#include "children.h"

#define SECOND 1000000000L
#define MILLISECOND 1000000L

static long whole(struct timespec time)
{
    return time.tv_sec * SECOND + time.tv_nsec;
}

static long now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return whole(time);
}

static long now_by_call(clockid_t clock)
{
    struct timespec time;
    syscall(SYS_clock_gettime, clock, &time);
    return whole(time);
}

static void each_clock(void)
{
    for (clockid_t clock = CLOCK_REALTIME; clock <= CLOCK_TAI; clock++) {
        if (clock > CLOCK_BOOTTIME && clock < CLOCK_TAI)
            continue;
        long start = now(clock), last = start, backwards = 0;
        for (int round = 0; last < start + 5 * MILLISECOND; round++) {
            long time = round % 3 ? now(clock) : now_by_call(clock);
            backwards += time < last;
            last = time;
        }
        printf("clock %d went back %ld times\n", clock, backwards);
    }
}

static atomic_long latest, overtaken;

static void *race(void *end)
{
    for (long time = 0; time < (long)end; latest = time) {
        long seen = latest;
        time = now(CLOCK_MONOTONIC);
        overtaken += time < seen;
    }
    return NULL;
}

static void threads(void)
{
    pthread_t other;
    void *end = (void *)(now(CLOCK_MONOTONIC) + 30 * MILLISECOND);
    pthread_create(&other, NULL, race, end);
    race(end);
    pthread_join(other, NULL);
    SHOW(overtaken);
}

static void waits(void)
{
    int early = 0, word = 0;
    for (int round = 0; round < 10; round++) {
        long start = now(CLOCK_MONOTONIC);
        poll(NULL, 0, 1);
        early += now(CLOCK_MONOTONIC) < start + MILLISECOND;

        long end = now(CLOCK_REALTIME) + MILLISECOND / 5;
        struct timespec deadline = {end / SECOND, end % SECOND};
        if (round % 2)
            clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &deadline, NULL);
        else
            syscall(SYS_futex, &word, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, &deadline, NULL,
                    FUTEX_BITSET_MATCH_ANY);
        early += now(CLOCK_REALTIME) < end;
    }
    SHOW(early);
}

static void in_step(void)
{
    int fd = open("stamped", O_WRONLY | O_CREAT, 0600), wrong = 0;
    for (int round = 0; round < 200; round++) {
        struct stat file;
        struct timeval between;
        long seconds = time(NULL), coarse = now(CLOCK_REALTIME_COARSE);
        long before = now(CLOCK_REALTIME);
        gettimeofday(&between, NULL);
        futimens(fd, NULL);
        fstat(fd, &file);
        long after = now(CLOCK_REALTIME), microseconds = between.tv_sec * 1000000 + between.tv_usec;
        wrong += seconds > file.st_mtime || seconds < before / SECOND - 1;
        wrong += coarse > whole(file.st_mtim) || whole(file.st_mtim) > after;
        wrong += microseconds < before / 1000 || microseconds > after / 1000;
    }
    SHOW(wrong);
}

static void placement(void)
{
    cpu_set_t one;
    unsigned cpu, by_call;
    sched_getaffinity(0, sizeof one, &one);
    for (cpu = CPU_SETSIZE - 1; !CPU_ISSET(cpu, &one);)
        cpu--;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    SHOW(sched_setaffinity(0, sizeof one, &one));
    CHECK(!syscall(SYS_getcpu, &by_call, NULL, NULL) && by_call == cpu);
    CHECK(!getcpu(&by_call, NULL) && by_call == cpu);
}

static void goes_on_from(long start)
{
    long first = now(CLOCK_MONOTONIC);
    CHECK(first > start && first < start + 60 * SECOND);
    while (now(CLOCK_MONOTONIC) < first + MILLISECOND)
        continue;
    CHECK(now_by_call(CLOCK_MONOTONIC) >= first + MILLISECOND);
}

int main(int count, char **arguments)
{
    if (count > 1) {
        goes_on_from(atol(arguments[1]));
        return 0;
    }
    each_clock();
    threads();
    waits();
    in_step();
    placement();

    long start = now(CLOCK_MONOTONIC);
    IN_FORK(goes_on_from(start));
    char text[32];
    sprintf(text, "%ld", now(CLOCK_MONOTONIC));
    return execl(arguments[0], arguments[0], text, NULL);
}
