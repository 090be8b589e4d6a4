// Runs part of a test program in a child process, and reports how that ended.
#pragma once

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "report.h"

// The exit code, or minus the signal.
static inline int ending_of(pid_t child)
{
    int status;
    if (child < 0)
        return -1000 - errno;
    while (waitpid(child, &status, 0) != child)
        if (errno != EINTR)
            abort();
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// Starts a child that runs the statements and exits with 0. Yields its id.
#define START_CHILD(starter, ...) \
    ({                            \
        fflush(stdout);           \
        pid_t child_ = starter(); \
        if (child_ == 0) {        \
            __VA_ARGS__;          \
            _exit(0);             \
        }                         \
        child_;                   \
    })

#define IN_FORK(...) printf("fork: %d\n", ending_of(START_CHILD(fork, __VA_ARGS__)))
#define IN_VFORK(...) printf("vfork: %d\n", ending_of(START_CHILD(vfork, __VA_ARGS__)))
