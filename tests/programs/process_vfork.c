// A vfork child shares its parent's memory, and has descriptors, signals and an id of its own.
#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "children.h"
#include "signals.h"

static volatile int shared, caught;

static void note(int signal)
{
    caught += signal;
}

static void spawn(const char *path, const char *script)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none = set_of(0);
    pid_t child;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 7, "made", O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addchdir_np(&actions, "/");
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);
    char *arguments[] = {"sh", "-c", (char *)script, NULL}, *variables[] = {"A=b", NULL};
    int error = posix_spawn(&child, path, &actions, &attributes, arguments, variables);
    SHOW(error ?: ending_of(child));
}

int main(void)
{
    static pid_t parent;
    struct rlimit limit;
    parent = getpid();
    handle(SIGUSR1, note, 0);
    IN_VFORK(shared = getppid() == parent && getpid() != parent && gettid() == getpid(), _exit(4));
    SHOW(shared);

    IN_VFORK(close(1), signal(SIGUSR1, SIG_IGN), change_mask(SIG_BLOCK, SIGINT), umask(0777),
             setrlimit(RLIMIT_AS, &(struct rlimit){1 << 20, 1 << 20}));
    SHOW(raise(SIGUSR1) + caught + blocked());
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur > 1 << 20 && malloc(1 << 22));

    IN_VFORK(raise(SIGUSR1));
    SHOW(caught);
    IN_VFORK(raise(SIGTERM));
    IN_VFORK(raise(SIGKILL));
    IN_VFORK(*(volatile int *)8 = 0);
    IN_VFORK(ualarm(20000, 0), pause());
    IN_VFORK(ualarm(20000, 0), sleep(100));
    IN_VFORK(execl("/missing", "missing", NULL), shared = errno);
    SHOW(shared);

    // The parent's handler waits until the child is done.
    IN_VFORK(kill(parent, SIGUSR1), usleep(20000), shared = caught);
    SHOW(caught - shared);

    change_mask(SIG_BLOCK, SIGUSR2);
    spawn("/bin/sh", "echo $A $PWD; echo written >&7; kill -USR2 $$");
    spawn("/missing", "");
    spawn("/etc/passwd", "");
    SHOW(system("exit 3"));
    SHOW(waitpid(-1, NULL, WNOHANG));
    return 0;
}
