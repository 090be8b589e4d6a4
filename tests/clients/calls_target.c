/* The program for calls.c. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile sig_atomic_t rung;

static void ring(int signal) {
    rung = signal;
}

static void show(const char *name, long result) {
    printf("%s %ld\n", name, result < 0 ? -errno : result);
}

int main(void) {
    show("skipped", syscall(SYS_getppid));
    show("skipped exit", syscall(SYS_exit_group, 99));
    show("replaced", syscall(SYS_getuid));
    show("new result", syscall(SYS_getgid));
    show("refused", syscall(SYS_io_uring_setup, 0, 0));
    signal(SIGALRM, ring);
    ualarm(1000, 0);
    while (!rung) {
    }
    show("signal", rung);
}
