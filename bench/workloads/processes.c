// Child processes. The numbers are the MiB that the parent has touched, and has only reserved.
#include "timing.h"
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static char *const true_command[] = {"/bin/true", NULL};
static char *last_touched;

static void wait_for(pid_t child, int expected)
{
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == expected);
}

static void fork_only(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(*last_touched);
    wait_for(child, 7);
}

static void fork_and_exec(void)
{
    pid_t child = fork();
    if (child == 0) {
        execv(true_command[0], true_command);
        _exit(127);
    }
    wait_for(child, 0);
}

static void spawn(void)
{
    pid_t child;
    CHECK(posix_spawn(&child, true_command[0], NULL, NULL, true_command, environ) == 0);
    wait_for(child, 0);
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"fork", fork_only, NULL},
        {"exec", fork_and_exec, NULL},
        {"spawn", spawn, NULL},
    };
    long touched = (number(argc, argv, 0) << 20) + 1, reserved = number(argc, argv, 1) << 20;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, touched + reserved, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    memset(memory, 7, touched);
    last_touched = memory + touched - 1;
    repeat(argc, argv, operations, COUNT(operations), 1);
    return 0;
}
