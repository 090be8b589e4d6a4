// The calls that wait for a signal, or wait under another mask; and timers.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

static volatile int runs;
static volatile unsigned long mask_in_handler;

static void count(int signal)
{
    runs += signal != 0;
    mask_in_handler = blocked();
}

// Once with the signal already pending, and once with it coming during the call.
#define UNDER_MASK(call) \
    for (int later = 0; later < 2; later++) { \
        runs = 0; \
        later ? (void)ualarm(10000, 0) : (void)raise(SIGALRM); \
        SHOW(call); \
        printf("%d run under %lx, then %lx\n", runs, mask_in_handler, blocked()); \
    }

static void wait_under_masks(void)
{
    sigset_t mask = set_of(SIGHUP);
    struct epoll_event event;
    int epoll = epoll_create1(0);
    handle(SIGALRM, count, SA_RESTART);
    change_mask(SIG_SETMASK, SIGALRM);
    UNDER_MASK(sigsuspend(&mask))
    UNDER_MASK(ppoll(NULL, 0, NULL, &mask))
    UNDER_MASK(pselect(0, NULL, NULL, NULL, NULL, &mask))
    UNDER_MASK(epoll_pwait(epoll, &event, 1, -1, &mask))

    // A descriptor that is ready wins, and the signal stays pending.
    runs = 0;
    raise(SIGALRM);
    SHOW(ppoll(&(struct pollfd){1, POLLOUT, 0}, 1, NULL, &mask));
    SHOW(runs);
    change_mask(SIG_SETMASK, 0);
    SHOW(runs);
}

static void take_signals(void)
{
    sigset_t set = set_of(SIGALRM), pending;
    sigaddset(&set, SIGRTMIN);
    sigaddset(&set, SIGCHLD);
    sigprocmask(SIG_SETMASK, &set, NULL);
    siginfo_t info;
    SHOW(sigtimedwait(&set, &info, &(struct timespec){0, 0}));
    SHOW(sigtimedwait(&set, &info, &(struct timespec){0, -1}));
    sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = 7});
    SHOW(sigwaitinfo(&set, &info) + info.si_int);
    SHOW((raise(SIGCHLD), sigwaitinfo(&set, NULL)));
    SHOW((ualarm(10000, 0), sigwaitinfo(&set, &info)));
    SHOW(info.si_code);
    ualarm(1000, 0), usleep(30000);
    SHOW((sigpending(&pending), pending.__val[0]));

    sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = 8});
    int fd = signalfd(-1, &set, 0);
    sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = 9});
    raise(SIGCHLD);
    struct signalfd_siginfo read_back[8];
    long size = SHOW(read(fd, read_back, sizeof read_back));
    for (long i = 0; i < size / (long)sizeof *read_back; i++)
        printf("%d, code %d, value %d\n", read_back[i].ssi_signo, read_back[i].ssi_code,
               read_back[i].ssi_int);
    CHECK(signalfd(fd, &set, 0) == fd);
    SHOW((ualarm(10000, 0), read(fd, read_back, sizeof read_back)));
}

static void timers(void)
{
    sigset_t set = set_of(SIGRTMIN);
    struct sigevent event = {.sigev_signo = SIGRTMIN, .sigev_value.sival_int = 42};
    timer_t timer;
    siginfo_t info;
    SHOW(timer_create(CLOCK_MONOTONIC, &event, &timer));
    SHOW(timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL));
    usleep(20000);
    SHOW(sigwaitinfo(&set, &info));
    CHECK(info.si_code == SI_TIMER && info.si_int == 42 && info.si_overrun > 5);
    SHOW(timer_delete(timer));

    const int kinds[][2] = {{ITIMER_VIRTUAL, SIGVTALRM}, {ITIMER_PROF, SIGPROF}};
    for (int i = 0; i < 2; i++) {
        handle(kinds[i][1], count, 0);
        runs = 0;
        setitimer(kinds[i][0], &(struct itimerval){.it_value = {0, 5000}}, NULL);
        while (!runs)
            continue;
    }
    SHOW(alarm(100) + alarm(0));
}

int main(void)
{
    wait_under_masks();
    take_signals();
    timers();
    return 0;
}
