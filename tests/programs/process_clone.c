// `clone3`, and the flags with which a child is not quite that of `fork`.
#include "children.h"
#include <fcntl.h>
#include <linux/sched.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#define CLONE3(...) syscall(SYS_clone3, &(struct clone_args){__VA_ARGS__}, sizeof(struct clone_args))

static long flags;

static pid_t start(void)
{
    return syscall(SYS_clone, flags, 0, 0, 0, 0);
}

static int end_of(pid_t child, int options)
{
    int status;
    return child < 0 || waitpid(child, &status, options) != child ? -1 : WEXITSTATUS(status);
}

static void on_signal(int number)
{
    (void)number;
}

static void refusals(void)
{
    static uint64_t longer[600] = {[11] = 1};
    SHOW(syscall(SYS_clone3, NULL, 0L));
    SHOW(syscall(SYS_clone3, NULL, 64L));
    SHOW(syscall(SYS_clone3, longer, 63L));
    SHOW(syscall(SYS_clone3, longer, 96L));
    SHOW(syscall(SYS_clone3, longer, sizeof longer));
    SHOW(CLONE3(.flags = SIGCHLD));
    SHOW(CLONE3(.flags = 1ULL << 50));
    SHOW(CLONE3(.exit_signal = 65));
    SHOW(CLONE3(.stack = 4096));
    SHOW(CLONE3(.stack_size = 4096));
    SHOW(CLONE3(.set_tid_size = 1));
    SHOW(CLONE3(.flags = CLONE_SIGHAND));
    SHOW(CLONE3(.flags = CLONE_THREAD));
    SHOW(CLONE3(.flags = CLONE_FS | CLONE_NEWNS));
    SHOW(CLONE3(.flags = CLONE_PARENT, .exit_signal = SIGCHLD));
    SHOW(CLONE3(.flags = CLONE_VM | CLONE_SIGHAND | CLONE_CLEAR_SIGHAND));
    SHOW(CLONE3(.flags = CLONE_PIDFD, .pidfd = 8, .exit_signal = SIGCHLD));
}

static void with_a_structure(void)
{
    int pidfd = -1, id = 0;
    signal(SIGUSR1, on_signal);
    signal(SIGUSR2, SIG_IGN);
    pid_t child = CLONE3(.flags = CLONE_PIDFD | CLONE_PARENT_SETTID | CLONE_CLEAR_SIGHAND,
                         .pidfd = (uintptr_t)&pidfd, .parent_tid = (uintptr_t)&id,
                         .exit_signal = SIGCHLD);
    if (child == 0)
        _exit((signal(SIGUSR1, SIG_DFL) == SIG_DFL) + 2 * (signal(SIGUSR2, SIG_DFL) == SIG_IGN));
    CHECK(id == child);
    SHOW(poll(&(struct pollfd){pidfd, POLLIN, 0}, 1, -1));
    SHOW(end_of(child, 0));
    SHOW(close(pidfd));
}

static void other_signals(const char *program)
{
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &set, NULL);
    flags = SIGRTMIN;
    pid_t child = START_CHILD(start, _exit(7));
    CHECK(sigwaitinfo(&set, &info) == SIGRTMIN && info.si_pid == child);
    printf("code %d, status %d\n", info.si_code, info.si_status);
    SHOW(wait(NULL));
    SHOW(end_of(-child, 0));
    SHOW(end_of(child, __WCLONE));

    flags = 0;
    child = START_CHILD(start, _exit(8));
    CHECK(waitpid(-1, NULL, __WALL) == child);
    SHOW(waitpid(-1, NULL, __WALL));
    SHOW(waitpid(-1, NULL, __WCLONE));

    flags = CLONE_VM | CLONE_VFORK;
    static char stack[1 << 16];
    int run(void *);
    SHOW(end_of(clone(run, stack + sizeof stack, flags, (void *)program), 0));
}

int run(void *program)
{
    return execl(program, program, "ends", NULL);
}

static void shared_directory(void)
{
    mkdir("inner", 0755);
    umask(022);
    flags = CLONE_FS | SIGCHLD;
    SHOW(end_of(START_CHILD(start, umask(027); _exit(chdir("inner"))), 0));
    SHOW(close(creat("file", 0666)));
    struct stat status;
    SHOW(stat("../inner/file", &status));
    printf("%o\n", status.st_mode);
    IN_FORK(umask(077); _exit(access("file", F_OK) || chdir("..")));
    SHOW(end_of(START_CHILD(start, unshare(CLONE_FS); umask(077); _exit(chdir(".."))), 0));
    SHOW(access("file", F_OK));
    SHOW(umask(022));
    SHOW(chdir(".."));
}

static void sibling(void)
{
    int ends[2];
    pid_t own = getpid(), second = 0;
    SHOW(pipe(ends));
    flags = CLONE_PARENT | SIGCHLD;
    IN_FORK(second = START_CHILD(start, _exit(getppid() == own ? 5 : 6));
            SHOW(wait(NULL)); _exit(write(ends[1], &second, sizeof second)));
    SHOW(read(ends[0], &second, sizeof second));
    SHOW(end_of(second, 0));
}

static void namespaces(void)
{
    struct utsname before, after;
    uname(&before);
    flags = CLONE_NEWUSER | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNET | SIGCHLD;
    SHOW(end_of(START_CHILD(start, SHOW(sethostname("inner", 5)); uname(&after);
                            IN_FORK(uname(&after); CHECK(!strcmp(after.nodename, "inner")))), 0));
    uname(&after);
    CHECK(!strcmp(before.nodename, after.nodename));
    flags = CLONE_NEWIPC | CLONE_SYSVSEM | SIGCHLD;
    SHOW(start());
}

static void *nothing(void *argument)
{
    return argument;
}

// Each new thread has the host allocate.
static void *churn(void *is_over)
{
    for (pthread_t thread; !__atomic_load_n((int *)is_over, __ATOMIC_SEQ_CST);)
        if (pthread_create(&thread, NULL, nothing, NULL) == 0)
            pthread_join(thread, NULL);
    return NULL;
}

static void among_threads(void)
{
    int is_over = 0, count = 0;
    pthread_t thread;
    pthread_create(&thread, NULL, churn, &is_over);
    flags = 0;
    for (int i = 0; i < 10; i++)
        count += end_of(START_CHILD(start, _exit(1)), __WALL);
    __atomic_store_n(&is_over, 1, __ATOMIC_SEQ_CST);
    pthread_join(thread, NULL);
    SHOW(count);
}

int main(int count, char **words)
{
    if (count > 1)
        return 9;
    if (syscall(SYS_clone3, NULL, 0L) && errno == ENOSYS)
        SKIP("this kernel, or a container around it, lacks clone3");
    refusals();
    with_a_structure();
    other_signals(words[0]);
    shared_directory();
    sibling();
    namespaces();
    among_threads();
    return 0;
}
