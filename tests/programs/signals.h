// Short forms of the signal and time calls that test programs make all the time.
#pragma once

#include <signal.h>
#include <sys/time.h>
#include <time.h>

static inline void handle(int signal, void (*handler)(int), int flags)
{
    sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
}

static inline sigset_t set_of(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    if (signal)
        sigaddset(&set, signal);
    return set;
}

static inline void change_mask(int how, int signal)
{
    sigset_t set = set_of(signal);
    sigprocmask(how, &set, NULL);
}

static inline unsigned long blocked(void)
{
    sigset_t set;
    sigprocmask(SIG_BLOCK, NULL, &set);
    return set.__val[0];
}

// SIGALRM at this interval, or never again with 0.
static inline void tick_every(long microseconds)
{
    struct timeval interval = {0, microseconds};
    setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL);
}

static inline struct timespec in_milliseconds(clockid_t clock, long milliseconds)
{
    struct timespec time;
    clock_gettime(clock, &time);
    long nanoseconds = time.tv_nsec + milliseconds * 1000000;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}
