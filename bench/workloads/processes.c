// The cost of a child process: `processes fork|spawn TOUCHED_MIB RESERVED_MIB`.
// Prints a result to compare on stdout, and the microseconds for each child on stderr.
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHILDREN 30

extern char **environ;

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    long touched = (atol(argv[2]) << 20) + 1, reserved = atol(argv[3]) << 20, total = 0;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, touched + reserved, PROT_READ | PROT_WRITE, flags, -1, 0);
    memset(memory, 1, touched);

    double start = microseconds();
    for (int i = 0; i < CHILDREN; i++) {
        pid_t child = -1;
        int status;
        if (!strcmp(argv[1], "spawn"))
            posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ);
        else if ((child = fork()) == 0)
            _exit(memory[touched - 1]);
        if (waitpid(child, &status, 0) != child)
            abort();
        total += status;
    }
    fprintf(stderr, "%f\n", (microseconds() - start) / CHILDREN);
    printf("%ld\n", total);
    return 0;
}
