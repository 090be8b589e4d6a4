// The wait family, SIGCHLD, process groups and sessions.
#include <sys/prctl.h>
#include <sys/resource.h>

#include "children.h"
#include "signals.h"

static siginfo_t news;

static void note(int signal, siginfo_t *info, void *context)
{
    news = signal && context ? *info : news;
}

static pid_t sleeper(void)
{
    return START_CHILD(fork, for (;;) pause());
}

int main(void)
{
    sigset_t none = set_of(0);
    struct rusage usage;
    siginfo_t info;
    int status;

    change_mask(SIG_BLOCK, SIGCHLD);
    sigaction(SIGCHLD, &(struct sigaction){.sa_sigaction = note, .sa_flags = SA_SIGINFO}, NULL);
    pid_t child = START_CHILD(fork, _exit(7));
    SHOW(sigsuspend(&none));
    CHECK(news.si_pid == child && news.si_code == CLD_EXITED && news.si_status == 7);
    SHOW(waitid(P_PID, child, &info, WEXITED | WNOWAIT) + info.si_status);
    CHECK(wait4(-1, &status, 0, &usage) == child && usage.ru_maxrss > 0);
    SHOW(wait(NULL));

    child = sleeper();
    SHOW(waitpid(child, &status, WNOHANG));
    SHOW(setpgid(child, 0));
    for (int i = 0; i < 2; i++) {
        kill(child, i ? SIGTSTP : SIGSTOP);
        SHOW(waitpid(child, &status, WUNTRACED) - child + WSTOPSIG(status));
        kill(child, SIGCONT);
        SHOW(waitpid(child, &status, WCONTINUED) - child + WIFCONTINUED(status));
    }
    pid_t second = sleeper();
    SHOW(setpgid(second, child) + killpg(child, SIGHUP));
    while (waitpid(-child, &status, 0) > 0)
        SHOW(WTERMSIG(status));

    IN_FORK(CHECK(setsid() == getpid() && getsid(0) == getpgrp()), SHOW(setsid()));

    // An orphan comes to the nearest reaper, and hears of its parent's death.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    int ready[2];
    SHOW(pipe(ready));
    IN_FORK(START_CHILD(fork, prctl(PR_SET_PDEATHSIG, SIGUSR1), dprintf(ready[1], "!"), pause()),
            SHOW(read(ready[0], &status, 1)));
    SHOW(wait(&status) > 0 ? WTERMSIG(status) : -1);

    signal(SIGCHLD, SIG_IGN);
    START_CHILD(fork);
    SHOW(wait(NULL));
    return 0;
}
