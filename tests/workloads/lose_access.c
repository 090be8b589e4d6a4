// Does what each argument names, and then starts a child, a grandchild and another program.
#include <fcntl.h>
#include <grp.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "report.h"

static int in_child(int (*body)(void))
{
    int status = -1;
    pid_t child = fork();
    if (!child)
        _exit(body());
    return child < 0 || waitpid(child, &status, 0) < 0 ? -1 : status >> 8;
}

static int own_user(void)
{
    return getuid() % 100;
}

static int grandchild(void)
{
    return in_child(own_user);
}

static int after_vfork(void)
{
    int status = -1;
    if (!vfork())
        _exit(7);
    return wait(&status) < 0 ? -1 : status >> 8;
}

int main(int argc, char **argv)
{
    for (char **word = argv + 1; word < argv + argc; word++) {
        if (!strcmp(*word, "chroot"))
            SHOW(chroot(".") || chdir("/"));
        if (!strcmp(*word, "setuid"))
            SHOW(setgroups(0, NULL) || setgid(65534) || setuid(65534));
        if (!strcmp(*word, "descriptors")) {
            SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
            while (dup(0) >= 0)
                continue;
        }
    }
    SHOW(in_child(own_user));
    SHOW(in_child(grandchild));
    SHOW(after_vfork());
    // Whatever helps Ratel is no child of the program's.
    SHOW(waitpid(-1, NULL, __WALL));
    return 0;
}
