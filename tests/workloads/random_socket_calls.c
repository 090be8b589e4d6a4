// `random_socket_calls PORT SEED ROUNDS` serves connections with random calls, and prints what each
// gives. Its peer is `tests/socket_peer.py`, which does only what it is told, so Linux always prints
// the same.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define CONNECTIONS 5
// More than this on the way could fill a window, and then the bytes would arrive when they like.
#define MOST_UNREAD 24000

static struct connection {
    int fd, mode, unread, unsent;
} connections[CONNECTIONS];

static int port, control, events, pipe_signals;
static unsigned long state;
static unsigned char bytes[MOST_UNREAD];
static char *program, *volatile nowhere = (char *)8;

static unsigned below(unsigned limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

static int some_size(void)
{
    return 1 + below(below(8) ? 200 : 12000);
}

static int connected(void)
{
    struct sockaddr_in peer = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (connect(fd, (void *)&peer, sizeof peer) || setsockopt(fd, SOL_TCP, TCP_NODELAY, &on, 4))
        exit(2);
    return fd;
}

// Waits until the peer has done it, and prints its answer.
static void order(const char *what, int index, int count)
{
    char answer[64] = "";
    dprintf(control, "%s %d %d\n", what, index, count);
    if (recv(control, answer, sizeof answer - 1, 0) <= 0)
        exit(3);
    printf("peer: %s %d %d: %s\n", what, index, count, answer);
}

static void watch(int index, int operation)
{
    struct epoll_event event = {EPOLLIN | connections[index].mode, {.u32 = index}};
    epoll_ctl(events, operation, connections[index].fd, &event);
}

static void open_connection(int index)
{
    const int modes[] = {0, EPOLLET, EPOLLET | EPOLLRDHUP, EPOLLONESHOT};
    connections[index] = (struct connection){connected(), modes[below(4)], 0, 0};
    fcntl(connections[index].fd, F_SETFL, O_NONBLOCK);
    order("accept", index, 0);
    watch(index, EPOLL_CTL_ADD);
}

static long show(const char *name, long result, long length)
{
    unsigned sum = 0;
    for (long at = 0; at < result && at < length; at++)
        sum = 31 * sum + bytes[at];
    printf("%s = %ld %s %x\n", name, result, result < 0 ? strerrorname_np(errno) : "", sum);
    return result < 0 ? 0 : result;
}

static void *receive(void *argument)
{
    struct connection *it = argument;
    int size = below(2) ? MOST_UNREAD : some_size(), first = below(size + 1), way = below(4);
    struct iovec pieces[] = {{bytes, first}, {bytes + first, size - first}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2, .msg_flags = 99};
    long result = way == 0   ? read(it->fd, bytes, size)
                  : way == 1 ? recv(it->fd, bytes, size, MSG_DONTWAIT)
                  : way == 2 ? readv(it->fd, pieces, 2)
                             : recvmsg(it->fd, &message, 0);
    it->unread -= show("read", result, size);
    printf("flags %d\n", message.msg_flags);
    return NULL;
}

static void *transmit(void *argument)
{
    struct connection *it = argument;
    int size = some_size(), first = below(size + 1), way = below(4);
    struct iovec pieces[] = {{bytes, first}, {bytes + first, size - first}};
    if (it->unsent + size > MOST_UNREAD)
        return NULL;
    memset(bytes, below(256), size);
    long result = way == 0   ? write(it->fd, bytes, size)
                  : way == 1 ? send(it->fd, bytes, size, MSG_NOSIGNAL)
                  : way == 2 ? writev(it->fd, pieces, 2)
                             : sendmsg(it->fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, 0);
    it->unsent += show("write", result, 0);
    return NULL;
}

static void in_thread(void *(*work)(void *), struct connection *it)
{
    pthread_t thread;
    pthread_create(&thread, NULL, work, it);
    pthread_join(thread, NULL);
}

// The child reads, perhaps after an `execve`, or writes and is killed.
static void in_child(struct connection *it, int way)
{
    char number[12];
    int status;
    sprintf(number, "%d", it->fd);
    fflush(stdout);
    if (fork() == 0) {
        if (way == 0)
            execl(program, program, number, NULL);
        way == 1 ? receive(it) : transmit(it);
        fflush(stdout);
        raise(SIGKILL);
    }
    wait(&status);
    printf("child: %x\n", status);
}

static void replace(int index, int resets)
{
    struct connection *it = &connections[index];
    if (resets)
        setsockopt(it->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(it->fd);
    order("read", index, 0);
    open_connection(index);
}

static void make_a_call(int index)
{
    struct connection *it = &connections[index];
    struct pollfd polled = {it->fd, POLLIN | POLLOUT | POLLRDHUP, 0};
    int choice = below(400), value = 0;
    if (choice < 190)
        receive(it);
    else if (choice < 350)
        transmit(it);
    else if (choice < 360)
        show("peek", recv(it->fd, bytes, 100, MSG_PEEK), 100);
    else if (choice < 370)
        show("FIONREAD", ioctl(it->fd, FIONREAD, &value) ?: value, 0);
    else if (choice < 375)
        show("poll", poll(&polled, 1, 0) * polled.revents, 0);
    else if (choice < 378)
        show("read to nowhere", read(it->fd, nowhere, 1), 0);
    else if (choice < 381)
        show("shutdown", shutdown(it->fd, below(4) ? SHUT_WR : SHUT_RD), 0);
    else if (choice < 384) {
        struct connection copy = {.fd = dup(it->fd)};
        receive(&copy);
        close(copy.fd);
        it->unread += copy.unread;
    } else if (choice < 392)
        in_thread(choice % 2 ? receive : transmit, it);
    else if (choice < 393 && below(3) == 0)
        in_child(it, below(3));
    else if (choice < 399)
        replace(index, below(2));
    else
        order(below(2) ? "reset" : "end", index, 0);
}

static void serve_a_round(void)
{
    struct epoll_event ready[CONNECTIONS];
    int masks[CONNECTIONS] = {0};
    for (int index = 0; index < CONNECTIONS; index++) {
        struct connection *it = &connections[index];
        int size = some_size();
        // A slow peer leaves the bytes lying for some rounds.
        if (below(3) == 0)
            order("read", index, 0), it->unsent = 0;
        if (below(3) && it->unread + size <= MOST_UNREAD)
            order("send", index, size), it->unread += size;
        if (it->mode == EPOLLONESHOT && below(2))
            watch(index, EPOLL_CTL_MOD);
    }
    for (int waits = 1 + below(2); waits--;) {
        for (int count = epoll_wait(events, ready, CONNECTIONS, 0); count--;)
            masks[ready[count].data.u32] = ready[count].events;
        for (int index = 0; index < CONNECTIONS; index++)
            printf("%x%c", masks[index], index == CONNECTIONS - 1 ? '\n' : ' '), masks[index] = 0;
        for (int calls = below(16); calls--;)
            make_a_call(below(CONNECTIONS));
    }
}

static void count_signal(int number)
{
    pipe_signals += number == SIGPIPE;
}

int main(int argc, char **argv)
{
    static char output[1 << 20];
    if (argc == 2)
        return !!(show("after execve", read(atoi(argv[1]), bytes, 50), 50) > 50);
    setvbuf(stdout, output, _IOFBF, sizeof output);
    signal(SIGPIPE, count_signal);
    program = argv[0], port = atoi(argv[1]), state = atol(argv[2]);
    control = connected(), events = epoll_create1(0);
    for (int index = 0; index < CONNECTIONS; index++)
        open_connection(index);
    for (int rounds = atoi(argv[3]); rounds--;)
        serve_a_round();
    printf("SIGPIPE: %d\n", pipe_signals);
    return 0;
}
