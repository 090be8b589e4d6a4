// A child has a copy of its parent's memory and state, and nothing that Linux keeps from it.
#include <fcntl.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "children.h"
#include "signals.h"

static __thread int own = 7;
static volatile int caught;

static void note(int signal)
{
    caught = signal;
}

static char *page_of(char byte)
{
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memset(page, byte, 4096);
}

static void memory(void)
{
    char *plain = page_of(1), *closed = page_of(2), *wiped = page_of(3), *kept_back = page_of(4);
    mprotect(closed, 4096, PROT_NONE);
    SHOW(madvise(wiped, 4096, MADV_WIPEONFORK));
    SHOW(madvise(kept_back, 4096, MADV_DONTFORK));
    IN_FORK(SHOW(plain[9]++ + own++), SHOW(wiped[9]), SHOW(msync(kept_back, 4096, MS_ASYNC)),
            mprotect(closed, 4096, PROT_READ), SHOW(closed[9]), IN_FORK(SHOW(plain[9] + own)));
    IN_FORK(SHOW(closed[0]));
    SHOW(plain[9] + own + wiped[9] + kept_back[9]);

    // A file's page that was changed to zeros, and is read-only now; and one that the file has.
    int fd = open("file", O_RDWR | O_CREAT, 0600);
    SHOW(write(fd, plain, 4096) + write(fd, plain, 4096));
    char *file = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    char *untouched = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE, fd, 0);
    SHOW(madvise(file, 4096, MADV_WIPEONFORK));
    memset(file, 0, 4096);
    mprotect(file, 8192, PROT_READ);
    close(fd);
    unlink("file");
    IN_FORK(SHOW(file[5]), SHOW(file[4096]), SHOW(untouched[5]), *(volatile char *)file = 1);

    char *end = sbrk(100);
    *end = 9;
    IN_FORK(SHOW(*end), CHECK(sbrk(1 << 20) == end + 100), end[1 << 20] = 1);
}

static void signals(void)
{
    static char stack[1 << 16];
    sigset_t pending;
    stack_t seen;
    handle(SIGUSR1, note, SA_ONSTACK);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    change_mask(SIG_BLOCK, SIGUSR2);
    raise(SIGUSR2);
    alarm(100);
    IN_FORK(raise(SIGUSR1), SHOW(caught), SHOW(blocked()), sigpending(&pending),
            SHOW(pending.__val[0]), SHOW(alarm(0)), sigaltstack(NULL, &seen), SHOW(seen.ss_size));
    CHECK(alarm(0) > 0);

    pid_t child = START_CHILD(fork, for (;;) continue);
    kill(child, SIGTERM);
    SHOW(ending_of(child));
}

static void descriptors(void)
{
    int ends[2], poller = epoll_create1(0), random = open("/dev/urandom", O_RDONLY);
    struct epoll_event event = {EPOLLIN, {.u64 = 42}};
    long ours[2], theirs[2];
    SHOW(pipe(ends) + epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event));
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){50, 60});
    IN_FORK(SHOW(getrandom(theirs, 8, 0) + read(random, theirs + 1, 8)),
            SHOW(write(ends[1], theirs, 16)), SHOW(epoll_wait(poller, &event, 1, 0)),
            SHOW(event.data.u64), SHOW(dup(0)), SHOW(dup2(0, 50)), close(ends[0]));
    SHOW(getrandom(ours, 8, 0) + read(random, ours + 1, 8) + read(ends[0], theirs, 16));
    CHECK(ours[0] != theirs[0] && ours[1] != theirs[1]);
}

static int on_own_stack(void *stack)
{
    return (unsigned long)((char *)&stack - (char *)stack) < 1 << 16;
}

static void identity(void)
{
    static char stack[1 << 16];
    static pid_t told;
    pid_t parent = getpid();
    IN_FORK(CHECK(getppid() == parent && getpid() != parent && gettid() == getpid()));
    SHOW(ending_of(syscall(SYS_fork) ?: (_exit(3), 0)));

    pid_t child = syscall(SYS_clone, CLONE_CHILD_SETTID | SIGCHLD, 0, NULL, &told);
    SHOW(ending_of(child ?: (_exit(told == getpid()), 0)));
    child = clone(on_own_stack, stack + sizeof stack, CLONE_PARENT_SETTID | SIGCHLD, stack, &told);
    CHECK(told == child);
    SHOW(ending_of(child));

    siginfo_t info;
    clone(on_own_stack, stack + sizeof stack, CLONE_PIDFD | SIGCHLD, stack, &told);
    SHOW(waitid(P_PIDFD, told, &info, WEXITED) + info.si_status);
    SHOW(syscall(SYS_clone, CLONE_SIGHAND | SIGCHLD, 0));
}

int main(void)
{
    memory();
    signals();
    descriptors();
    identity();
    return 0;
}
