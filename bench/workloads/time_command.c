// `time_command REPORT LIMIT_SECONDS COMMAND...` runs the command, and writes to the file REPORT its
// seconds, its CPU seconds, its peak resident KiB and its wait status. A child's peak starts at its
// parent's, so the parent must be smaller than Python.
#include "timing.h"
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t child;

static void give_up(int unused)
{
    (void)unused;
    kill(child, SIGKILL);
}

int main(int argc, char **argv)
{
    CHECK(argc > 3);
    // Whoever sees the child's output may send it at once.
    sigset_t alarms, before;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarms, &before);
    double start = now();
    CHECK((child = fork()) >= 0);
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &before, NULL);
        execvp(argv[3], argv + 3);
        perror(argv[3]);
        _exit(127);
    }
    signal(SIGALRM, give_up);
    sigprocmask(SIG_UNBLOCK, &alarms, NULL);
    alarm(atoi(argv[2]));

    int status;
    struct rusage usage;
    CHECK(wait4(child, &status, 0, &usage) == child);
    double seconds = now() - start;
    alarm(0);
    FILE *report = fopen(argv[1], "w");
    CHECK(report);
    struct timeval cpu;
    timeradd(&usage.ru_utime, &usage.ru_stime, &cpu);
    fprintf(report, "%.9f %ld.%06ld %ld %d\n", seconds, cpu.tv_sec, cpu.tv_usec, usage.ru_maxrss, status);
    return fclose(report) != 0;
}
