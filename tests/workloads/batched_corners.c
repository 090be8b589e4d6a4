// `batched_corners PORT` uses busy connections in unusual ways. The peer echoes, and resets a
// connection after it has echoed an R.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int events;

static int dial(int port)
{
    struct sockaddr_in peer = {AF_INET, port, {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (void *)&peer, sizeof peer) || fcntl(fd, F_SETFL, O_NONBLOCK))
        exit(2);
    setsockopt(fd, SOL_TCP, TCP_NODELAY, &(int){1}, 4);
    epoll_ctl(events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
    return fd;
}

// There are always two events, so the process counts as busy.
static void await_bytes(int fd)
{
    struct epoll_event ready[2];
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1);
    epoll_wait(events, ready, 2, -1);
}

static void begin_polling(void)
{
    events = epoll_create1(0);
    epoll_ctl(events, EPOLL_CTL_ADD, eventfd(1, 0), &(struct epoll_event){EPOLLIN, {0}});
}

static void exchange(int fd, char byte)
{
    if (write(fd, &byte, 1) != 1 || (await_bytes(fd), read(fd, &byte, 1) != 1))
        exit(3);
}

static int hears_of_reset(int fd, int way)
{
    char byte;
    int ends[2], status;
    struct mmsghdr message = {{.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1}, 0};
    if (way == 0 && fork() == 0)
        _exit(read(fd, &byte, 1) < 0 && errno == ECONNRESET);
    long result = way == 0   ? wait(&status)
                  : way == 1 ? (pipe(ends) ?: splice(fd, NULL, ends[1], NULL, 1, 0))
                  : way == 2 ? recvmmsg(fd, &message, 1, 0, NULL)
                             : (read(fd, &byte, 0) ?: read(fd, &byte, 1));
    return way == 0 ? WEXITSTATUS(status) : result < 0 && errno == ECONNRESET;
}

static void compute_for(long nanoseconds)
{
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < nanoseconds);
}

static void resets(int port)
{
    int unheard = 0;
    for (int round = 0; round < 60; round++) {
        int fd = dial(port);
        exchange(fd, 'a'), exchange(fd, 'R'), compute_for(500000);
        if (send(fd, "b", 1, MSG_NOSIGNAL) == 1) {
            poll(&(struct pollfd){fd, 0, 0}, 1, -1);
            unheard += !hears_of_reset(fd, round % 4);
        }
        close(fd);
    }
    printf("%d resets unheard\n", unheard);
}

static void own_connection(void)
{
    struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), missed = 0;
    if (bind(listener, (void *)&own, sizeof own) || listen(listener, 1))
        exit(2);
    getsockname(listener, (void *)&own, &(socklen_t){sizeof own});
    if (fork() != 0)
        exit(wait(NULL) < 0);
    begin_polling();
    int near = dial(own.sin_port), far = accept(listener, NULL, NULL);
    setsockopt(far, SOL_TCP, TCP_NODELAY, &(int){1}, 4);
    for (char round = 0, bytes[9]; round < 50; round++) {
        send(far, "a", 1, 0), await_bytes(near), send(far, "b", 1, 0);
        missed += read(near, bytes, sizeof bytes) != 2;
    }
    printf("%d own sends missed\n", missed);
}

int main(int argc, char **argv)
{
    struct itimerspec left;
    setbuf(stdout, NULL), begin_polling(), resets(htons(atoi(argv[argc - 1])));
    printf("timer 0 gives %ld\n", syscall(SYS_timer_gettime, 0, &left));
    own_connection();
}
