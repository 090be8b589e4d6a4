// `batched_echo PORT CONNECTIONS THREADS` connects so often, and sends back what each connection
// brings. Some first bytes make it do more after that reply, which has probably been queued.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int events, port;
static atomic_int open_count, resets;
static volatile char *shared;
static char *program;

static void add_connection(int mode)
{
    struct sockaddr_in peer = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (connect(fd, (void *)&peer, sizeof peer) || setsockopt(fd, SOL_TCP, TCP_NODELAY, &on, 4))
        exit(2);
    // A connection that Go accepts has this value, which means no limit.
    setsockopt(fd, SOL_TCP, TCP_NOTSENT_LOWAT, &(int){open_count % 2 ? -1 : 0}, 4);
    fcntl(fd, F_SETFL, O_NONBLOCK);
    open_count++;
    epoll_ctl(events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | mode, {.fd = fd}});
}

static void *write_mark(void *unused)
{
    return write(1, "!", 1) == 1 ? unused : NULL;
}

static void after_reply(char order)
{
    static char large[1 << 18];
    pthread_t thread;
    switch (order) {
    case 'C': // computes
        for (volatile int for_ever = 1; for_ever;)
            continue;
        break;
    case 'W':
        write_mark(NULL);
        break;
    case 'T':
        pthread_create(&thread, NULL, write_mark, NULL);
        pthread_join(thread, NULL);
        break;
    case 'F':
        if (fork() == 0)
            _exit(!!write_mark(NULL));
        wait(NULL);
        break;
    case 'E':
        execl(program, program, NULL);
        break;
    case 'X':
        _exit(0);
    case 'K':
        raise(SIGKILL);
        break;
    case 'M':
        shared = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, open("shared", O_RDWR), 0);
        break;
    case 'S':
        ++*shared;
        for (volatile int rounds = 200000; rounds; rounds--)
            continue;
        break;
    case 'L': // waits for room in a pipe, for longer than a queued send may wait
        if (write(1, large, sizeof large) != sizeof large)
            exit(4);
    }
}

static void *serve(void *is_one_of_many)
{
    struct epoll_event ready[64];
    char bytes[4096];
    for (;;)
        for (int count = epoll_wait(events, ready, 64, -1); count-- > 0;) {
            int fd = ready[count].data.fd;
            long length = read(fd, bytes, sizeof bytes);
            if (length > 0 && bytes[0] == 'Q') // computes, with no reply
                after_reply('C');
            if (length > 0 && send(fd, bytes, length, MSG_NOSIGNAL) == length)
                after_reply(bytes[0]);
            else if (length == 0 || errno != EAGAIN) {
                resets += length != 0 && errno == ECONNRESET;
                close(fd);
                if (--open_count == 0)
                    exit(!dprintf(1, "%d resets\n", resets));
                continue;
            }
            if (is_one_of_many)
                epoll_ctl(events, EPOLL_CTL_MOD, fd,
                          &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.fd = fd}});
        }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc == 1)
        return !!write_mark(NULL);
    int threads = atoi(argv[3]);
    program = argv[0], port = atoi(argv[1]), events = epoll_create1(0);
    getppid(); // From here on, a lying host lies more.
    for (int count = atoi(argv[2]); count--;)
        add_connection(threads > 1 ? EPOLLONESHOT : 0);
    for (pthread_t thread; threads > 1; threads--)
        pthread_create(&thread, NULL, serve, argv);
    serve(atoi(argv[3]) > 1 ? argv : NULL);
}
