// poll, select and epoll, with their timeouts and signal masks.
#include "report.h"
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

static int full[2], empty[2];
static sigset_t mask;
static const struct timespec moment = {0, 1000000};

static void polls(void)
{
    struct pollfd entries[] = {
        {full[0], POLLIN, 0}, {empty[0], POLLIN, -1}, {empty[1], POLLIN | POLLOUT, 0},
        {-7, POLLIN, -1},     {900, POLLIN, 0},
    };
    SHOW(poll(entries, 5, -1));
    for (int i = 0; i < 5; i++)
        printf("%d %x %x\n", entries[i].fd, entries[i].events, entries[i].revents);
    SHOW(poll(NULL, 0, 1));
    SHOW(ppoll(entries + 1, 1, &moment, &mask));
    SHOW(ppoll(entries, 1, &(struct timespec){0, -1}, NULL));
    SHOW(syscall(SYS_poll, entries, -1, 0));
}

static void selects(void)
{
    fd_set readable, writable;
    struct timeval timeout = {0, 2000};
    FD_ZERO(&readable);
    FD_SET(full[0], &readable);
    FD_SET(empty[0], &readable);
    FD_SET(200, &readable);
    FD_ZERO(&writable);
    FD_SET(empty[1], &writable);
    SHOW(select(empty[1] + 1, &readable, &writable, NULL, NULL));
    printf("%d %d %d\n", FD_ISSET(full[0], &readable), FD_ISSET(empty[0], &readable),
           FD_ISSET(200, &readable));
    SHOW(select(FD_SETSIZE, &writable, NULL, NULL, &timeout));
    printf("%ld %ld\n", timeout.tv_sec, timeout.tv_usec);
    SHOW(pselect(full[0] + 1, &readable, NULL, NULL, &moment, &mask));
    FD_SET(30, &readable);
    SHOW(select(31, &readable, NULL, NULL, NULL));
    SHOW(select(-1, NULL, NULL, NULL, &timeout));
}

static void epolls(void)
{
    struct epoll_event events[4], watch = {EPOLLIN | EPOLLONESHOT, {.u64 = 0x1122334455667788}};
    int epoll = SHOW(epoll_create1(EPOLL_CLOEXEC));
    SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, full[0], &watch));
    SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, full[0], &watch));
    SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, 900, &watch));
    SHOW(epoll_wait(epoll, events, 4, -1));
    printf("%x %lx\n", events->events, events->data.u64);
    SHOW(epoll_pwait(epoll, events, 4, 1, &mask));

    // The watch outlives the descriptor, since a copy is open.
    watch = (struct epoll_event){EPOLLIN, {.u64 = 5}};
    SHOW(epoll_ctl(epoll, EPOLL_CTL_MOD, full[0], &watch));
    SHOW(dup(full[0]));
    SHOW(close(full[0]) + close(full[1]));
    SHOW(epoll_wait(epoll, events, 4, -1));
    printf("%x %lx\n", events->events, events->data.u64);
    SHOW(epoll_ctl(epoll, EPOLL_CTL_DEL, empty[0], NULL));
    SHOW(syscall(SYS_epoll_wait, epoll, events, 0, 0));
}

int main(void)
{
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    SHOW(pipe(full) + pipe(empty));
    SHOW(write(full[1], "x", 1));
    polls();
    selects();
    epolls();
    SHOW(sigprocmask(SIG_BLOCK, NULL, &mask));
    SHOW(sigismember(&mask, SIGUSR1));
    return 0;
}
