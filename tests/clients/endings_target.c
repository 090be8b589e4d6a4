/* Ends in the way that its argument names, while one thread spins and another is blocked. */
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *way;
static _Atomic int running;

static int is(const char *name) {
    return strcmp(way, name) == 0;
}

static void *spin(void *unused) {
    for (running++;;) {
    }
    return unused;
}

static void *block(void *unused) {
    for (running++;;)
        pause();
    return unused;
}

static void *end(void *unused) {
    char *mask[] = {"grep", "SigBlk", "/proc/self/status", NULL};
    pid_t child = 0;
    if (is("fault"))
        *(volatile int *)unused = 0;
    if (is("abort"))
        abort();
    if (is("alarm")) {
        ualarm(10000, 0);
        spin(NULL);
    }
    if (is("exec") || is("exec-in-thread")) {
        execv("/no/such/file", mask);
        execvp("grep", mask);
    }
    if (is("fork") && (child = fork()) == 0)
        exit(0);
    if (is("spawn"))
        posix_spawnp(&child, "grep", NULL, NULL, mask, environ);
    if (child != 0)
        waitpid(child, NULL, 0);
    exit(3);
}

int main(int argc, char **argv) {
    way = argv[argc - 1];
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_SETMASK, &blocked, NULL);

    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
    if (is("exec-in-thread")) {
        while (running < 1)
            usleep(100);
        pthread_create(&thread, NULL, end, NULL);
        block(NULL);
    }
    pthread_create(&thread, NULL, block, NULL);
    while (running < 2)
        usleep(100);
    end(NULL);
}
