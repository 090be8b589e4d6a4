// A signal that is sent to a thread before it has first run is kept for it, even the one that the C
// library keeps for itself.
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

#define FLAGS (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD)
#define ROUNDS 20

static const unsigned long set = 1L << (32 - 1);
static volatile int taken, ended;

static int take(void *unused)
{
    taken += syscall(SYS_rt_sigtimedwait, &set, unused, &(struct timespec){1, 0}, 8) == 32;
    return ++ended;
}

int main(void)
{
    static char stacks[ROUNDS][1 << 16];
    // On one CPU, the new thread waits its turn.
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &set, NULL, 8);
    for (int round = 0; round < ROUNDS; round++) {
        // By way of the kernel, as a timer's signal comes.
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = 32};
        int timer;
        event._sigev_un._tid = clone(take, stacks[round] + sizeof *stacks, FLAGS, NULL);
        syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer);
        syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL);
        while (ended == round)
            usleep(100);
    }
    SHOW(taken);
    return 0;
}
