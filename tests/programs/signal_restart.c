// Which calls a handler restarts, and which fail with EINTR, is Linux's choice for each.
#include <linux/futex.h>
#include <poll.h>
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

static int ends[2], word;
static volatile int ticks;
static sigjmp_buf escape;

// Lets a restarted call finish, well after the tick that interrupts one that is not.
static void release_later(int signal)
{
    if (++ticks == 8) {
        word = signal;
        (void)!write(ends[1], "x", 1);
    }
}

static void leave(int signal)
{
    siglongjmp(escape, signal);
}

#define INTERRUPTED(call) \
    do { \
        ticks = word = 0; \
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends); \
        tick_every(20000); \
        long result = (call); \
        int error = errno; \
        tick_every(0); \
        errno = error; \
        report_value(#call, result); \
        close(ends[0]), close(ends[1]); \
    } while (0)

static long read_with_timeout(char *byte)
{
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){9, 0}, sizeof(struct timeval));
    return read(ends[0], byte, 1);
}

int main(void)
{
    char byte;
    struct timespec long_time = {9, 0}, left = {0, 0};
    struct epoll_event event;
    int epoll = epoll_create1(0);
    for (int flags = 0; flags <= SA_RESTART; flags += SA_RESTART) {
        handle(SIGALRM, release_later, flags);
        INTERRUPTED(read(ends[0], &byte, 1));
        INTERRUPTED(read_with_timeout(&byte));
        INTERRUPTED(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL));
        INTERRUPTED(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &long_time));
        INTERRUPTED(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, -1));
        INTERRUPTED(select(0, NULL, NULL, NULL, NULL));
        INTERRUPTED(epoll_wait(epoll, &event, 1, -1));
        INTERRUPTED(pause());
        INTERRUPTED(nanosleep(&long_time, &left));
        CHECK(left.tv_sec > 0 && left.tv_sec < 9);
    }

    // Neither an ignored nor a blocked signal interrupts anything.
    handle(SIGALRM, SIG_IGN, 0);
    INTERRUPTED(poll(NULL, 0, 90));
    handle(SIGALRM, release_later, 0);
    change_mask(SIG_BLOCK, SIGALRM);
    INTERRUPTED(usleep(90000));
    change_mask(SIG_UNBLOCK, SIGALRM);
    SHOW(ticks);

    // Nor is a call that cannot block ever interrupted.
    int failures = 0;
    ticks = 9;
    for (tick_every(500); ticks < 400;)
        failures += syscall(SYS_getppid) < 0 || access(".", F_OK) < 0;
    tick_every(0);
    SHOW(failures);

    handle(SIGALRM, leave, SA_RESTART);
    SHOW(pipe(ends));
    if (!sigsetjmp(escape, 1))
        SHOW((ualarm(10000, 0), read(ends[0], &byte, 1)));
    if (!sigsetjmp(escape, 1))
        for (ualarm(10000, 0);;)
            continue;
    SHOW(blocked());
    return 0;
}
