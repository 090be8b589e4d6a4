// Masks, pending sets, queues and the flags of sigaction.
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

static volatile int depth, deepest;
static char order[64];

static void note(int signal, siginfo_t *info, void *context)
{
    sigset_t *saved = &((ucontext_t *)context)->uc_sigmask;
    printf("signal %d, code %d, value %d, mine %d, mask %lx, saved %lx\n", signal, info->si_code,
           info->si_code == SI_QUEUE ? info->si_int : 0,
           info->si_pid == getpid() && info->si_uid == getuid(), blocked(), saved->__val[0]);
}

static void nest(int signal)
{
    if (++depth < 500)
        raise(signal);
    deepest = depth > deepest ? depth : deepest;
    depth--;
}

static void append(int signal)
{
    order[strlen(order)] = (char)('A' + signal);
}

static void where(int signal)
{
    stack_t now;
    sigaltstack(NULL, &now);
    printf("signal %d: flags %x, changing it: %d\n", signal, now.ss_flags,
           sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
}

int main(void)
{
    struct sigaction action = {.sa_sigaction = note, .sa_flags = SA_SIGINFO}, old;
    action.sa_mask = set_of(SIGHUP);
    for (int signal = 1; signal <= SIGRTMAX; signal++)
        if (sigaction(signal, &action, NULL) == 0)
            kill(getpid(), signal);
    SHOW(syscall(SYS_rt_sigaction, 65, NULL, NULL, 8));
    SHOW(syscall(SYS_rt_sigaction, SIGHUP, NULL, NULL, 4));
    SHOW(syscall(SYS_rt_sigaction, SIGHUP, 8, NULL, 8));
    SHOW(syscall(SYS_rt_sigprocmask, 9, &old, NULL, 8));
    SHOW(kill(getpid(), 65));
    SHOW(kill(getpid(), 0));
    SHOW(syscall(SYS_tgkill, getpid(), getppid(), SIGHUP));

    sigset_t all, pending;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    printf("%lx\n", blocked());
    for (int value = 1; value <= 3; value++) {
        sigqueue(getpid(), SIGRTMIN + 1, (union sigval){.sival_int = value});
        sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = value});
    }
    raise(SIGUSR2);
    signal(SIGUSR2, SIG_IGN);
    sigpending(&pending);
    printf("%lx\n", pending.__val[0]);
    sigprocmask(SIG_UNBLOCK, &all, NULL);

    sigprocmask(SIG_SETMASK, &all, NULL);
    const int several[] = {SIGTERM, SIGINT, SIGFPE};
    for (int i = 0; i < 3; i++)
        handle(several[i], append, 0), raise(several[i]);
    sigprocmask(SIG_UNBLOCK, &all, NULL);
    puts(order);

    handle(SIGUSR1, nest, SA_NODEFER);
    raise(SIGUSR1);
    SHOW(deepest);
    handle(SIGWINCH, append, SA_RESETHAND);
    SHOW(raise(SIGWINCH) + raise(SIGWINCH) + strlen(order));
    CHECK(!sigaction(SIGWINCH, NULL, &old) && old.sa_handler == SIG_DFL);

    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 100};
    SHOW(sigaltstack(&stack, NULL));
    stack.ss_size = 1 << 16;
    handle(SIGUSR1, where, SA_ONSTACK);
    SHOW(sigaltstack(&stack, NULL) + raise(SIGUSR1));
    stack.ss_flags = 1U << 31; // SS_AUTODISARM
    SHOW(sigaltstack(&stack, NULL) + raise(SIGUSR1));
    SHOW(sigaltstack(NULL, &stack) + stack.ss_size);
    return 0;
}
