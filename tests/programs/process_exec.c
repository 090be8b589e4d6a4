// What survives execve and what does not, in the caller's process and in a vfork child's.
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "children.h"
#include "signals.h"
#include "threads.h"

static char *self;

static void nothing(int signal)
{
    (void)signal;
}

static int describe(char **arguments)
{
    struct sigaction action;
    struct rlimit limit;
    struct itimerspec timer;
    sigset_t pending;
    stack_t stack;
    char name[16];
    prctl(PR_GET_NAME, name);
    printf("%s, as %s, with %s and %s\n", name, arguments[0], arguments[1], environ[0]);
    CHECK(gettid() == getpid() && !strcmp((char *)getauxval(AT_EXECFN), "/proc/self/exe"));
    for (int fd = 3; fd < 6; fd++)
        SHOW(fcntl(fd, F_GETFD));
    for (int signal = SIGHUP; signal <= SIGQUIT; signal++)
        SHOW(sigaction(signal, NULL, &action) + (long)action.sa_handler + action.sa_flags);
    SHOW(sigpending(&pending) + pending.__val[0] + blocked());
    SHOW(sigaltstack(NULL, &stack) + stack.ss_flags);
    SHOW(getrlimit(RLIMIT_AS, &limit) + limit.rlim_cur);
    CHECK(mmap(NULL, 9L << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED);
    SHOW(timer_gettime(0, &timer));
    CHECK(alarm(0) > 0);
    return 5;
}

static void *change_and_execute(void *unused)
{
    static char stack[1 << 16];
    timer_t timer;
    open("/dev/null", O_RDONLY);
    open("/dev/null", O_RDONLY | O_CLOEXEC);
    fcntl(open("/dev/null", O_RDONLY | O_CLOEXEC), F_SETFD, 0);
    handle(SIGHUP, nothing, SA_RESTART);
    handle(SIGINT, SIG_IGN, SA_RESTART);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    change_mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    setrlimit(RLIMIT_AS, &(struct rlimit){8L << 30, 8L << 30});
    timer_create(CLOCK_MONOTONIC, NULL, &timer);
    alarm(100);
    execle(self, "another name", "an argument", NULL, (char *[]){"no equals sign", NULL});
    return unused;
}

static void *outlive(void *leader)
{
    return change_and_execute((void *)join((pthread_t)leader));
}

static void *stay(void *spins)
{
    for (;;)
        if (!spins)
            pause();
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return describe(argv);
    if (!*argv[0])
        return 6;
    self = "/proc/self/exe";
    IN_FORK(change_and_execute(NULL));
    IN_VFORK(change_and_execute(NULL));
    IN_FORK(start(stay, 0), start(stay, 1), change_and_execute(NULL));
    IN_FORK(start(stay, 1), start(change_and_execute, 0), stay(NULL));
    self = argv[0];
    IN_FORK(start(outlive, pthread_self()), pthread_exit(NULL));
    IN_FORK(execv(self, (char *[]){NULL}));
    return 0;
}
