// A parent can move its child to another process group only until the child calls `execve`.
#include "report.h"
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    char byte;
    if (argc > 1)
        return write(9, "x", 1), pause();
    for (int executes = 1; executes >= 0; executes--) {
        int ends[2];
        pid_t child = pipe(ends) ?: fork();
        if (child == 0 && dup2(ends[1], 9) && executes)
            execl(argv[0], argv[0], "child", NULL);
        if (child == 0)
            return main(2, argv);
        SHOW(read(ends[0], &byte, 1));
        SHOW(setpgid(child, -1));
        SHOW(setpgid(child, child));
        kill(child, SIGKILL), wait(NULL);
    }
}
