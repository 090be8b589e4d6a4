// Makes calls under a host that lies, and exits with 3 at a result that Linux could not give. Every
// buffer ends at a page that cannot be touched, and has a canary before it.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, CANARY = 0xa5, ROUNDS = 40, DESCRIPTORS = 1 << 20 };

static unsigned char arena[2 * PAGE] __attribute__((aligned(PAGE)));
static size_t taken;
static char is_open[DESCRIPTORS] = {1, 1, 1};

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (dprintf(2, "impossible at line %d\n", __LINE__), _exit(3)))
#define RESULT(call, most) \
    ({ \
        long result_ = (call); \
        REQUIRE(result_ == -1 ? is_errno(errno) : result_ >= 0 && result_ <= (long)(most)); \
        for (size_t at_ = 0; at_ < PAGE - taken; at_++) \
            REQUIRE(arena[at_] == CANARY); \
        result_; \
    })
#define OPENED(call) \
    ({ \
        int fd_ = RESULT(call, DESCRIPTORS - 1); \
        REQUIRE(fd_ < 0 || !is_open[fd_]++); \
        fd_; \
    })

// Drivers and NFS let out some that have no name.
static int is_errno(int number)
{
    return strerrorname_np(number) || (number >= 517 && number <= 531);
}

static void *buffer(size_t size)
{
    memset(arena, CANARY, PAGE);
    return arena + PAGE - (taken = size);
}

static void release(int fd)
{
    if (fd >= 0) {
        RESULT(close(fd), 0);
        is_open[fd] = 0;
    }
}

static void use_files(const char *directory)
{
    int top = OPENED(open(directory, O_RDONLY | O_DIRECTORY));
    int fd = OPENED(openat(top, "file", O_RDWR | O_CREAT, 0600));
    RESULT(pwrite(fd, "contents", 8, 0), 8);
    RESULT(read(fd, buffer(5), 5), 5);
    RESULT(readv(fd, &(struct iovec){buffer(2), 2}, 1), 2);
    RESULT(fstat(fd, buffer(sizeof(struct stat))), 0);
    RESULT(flistxattr(fd, buffer(16), 16), 16);
    RESULT(symlinkat("file", top, "link"), 0);
    RESULT(readlinkat(top, "link", buffer(3), 3), 3);
    RESULT(renameat(top, "link", top, "moved"), 0);
    char *entries = buffer(200);
    for (long at = 0, end = RESULT(getdents64(top, entries, 200), 200); at < end;) {
        struct dirent64 *entry = (void *)(entries + at);
        REQUIRE(entry->d_reclen > 20 && (at += entry->d_reclen) <= end);
        REQUIRE(memchr(entry->d_name, 0, entry->d_reclen - 19) && !strchr(entry->d_name, '/'));
    }
    RESULT(unlinkat(top, "moved", 0), 0);
    release(OPENED(dup(fd)));
    release(fd);
    release(top);
}

// What is protected comes right, or not at all.
static void read_protected(const char *path)
{
    int fd = OPENED(open(path, O_RDONLY));
    char *text = buffer(20);
    long count = RESULT(read(fd, text, 20), 20);
    REQUIRE(count == -1 || (count == 8 && memcmp(text, "contents", 8) == 0));
    release(fd);
}

static void use_sockets(void)
{
    int pair[2];
    if (RESULT(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair), 0) != 0)
        return;
    OPENED(pair[0]), OPENED(pair[1]);
    struct { struct cmsghdr head; int fd; } rights = {{CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS}, pair[0]};
    char byte = 0;
    struct iovec piece = {&byte, 1};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    RESULT(sendmsg(pair[0], &message, MSG_NOSIGNAL), 1);
    struct pollfd *watched = buffer(sizeof *watched);
    *watched = (struct pollfd){.fd = pair[1], .events = POLLIN};
    REQUIRE(RESULT(poll(watched, 1, 0), 1) == -1 || watched->fd == pair[1]);
    int poller = OPENED(epoll_create1(0));
    RESULT(epoll_ctl(poller, EPOLL_CTL_ADD, pair[1], &(struct epoll_event){.events = EPOLLIN}), 0);
    RESULT(epoll_wait(poller, buffer(sizeof(struct epoll_event)), 1, 0), 1);
    message.msg_control = buffer(sizeof rights);
    if (RESULT(recvmsg(pair[1], &message, 0), 1) >= 0) {
        REQUIRE(message.msg_controllen <= sizeof rights);
        struct cmsghdr *part = CMSG_FIRSTHDR(&message);
        REQUIRE(!part || (part->cmsg_len >= sizeof *part && part->cmsg_len <= message.msg_controllen));
        if (part && part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS && part->cmsg_len >= CMSG_LEN(4))
            release(OPENED(*(int *)CMSG_DATA(part)));
    }
    RESULT(send(pair[0], &byte, 1, MSG_NOSIGNAL), 1);
    RESULT(read(pair[1], buffer(1), 1), 1);
    int network = OPENED(socket(AF_INET, SOCK_DGRAM, 0));
    socklen_t length = 8;
    REQUIRE(RESULT(getsockname(network, buffer(8), &length), 0) != 0 || length <= 128);
    length = 4;
    REQUIRE(RESULT(getsockopt(network, SOL_SOCKET, SO_TYPE, buffer(4), &length), 0) != 0 || length <= 4);
    release(network), release(poller), release(pair[0]), release(pair[1]);
}

static void use_the_rest(void)
{
    static struct timespec latest;
    struct timespec now;
    RESULT(nanosleep(&(struct timespec){0, 1}, NULL), 0);
    if (RESULT(clock_gettime(CLOCK_MONOTONIC, &now), 0) == 0) {
        REQUIRE(now.tv_nsec >= 0 && now.tv_nsec < 1000000000);
        REQUIRE(now.tv_sec > latest.tv_sec || (now.tv_sec == latest.tv_sec && now.tv_nsec >= latest.tv_nsec));
        latest = now;
    }
    struct utsname *names = buffer(sizeof *names);
    REQUIRE(RESULT(uname(names), 0) != 0 || memchr(names->release, 0, sizeof names->release));
    RESULT(syscall(SYS_sched_getaffinity, 0, 128, buffer(128)), 128);
    char *memory = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) {
        REQUIRE(memory[1 << 19]++ == 0);
        RESULT(mprotect(memory, 1 << 20, PROT_READ), 0);
        RESULT(munmap(memory, 1 << 20), 0);
    }
}

int main(void)
{
    buffer(0);
    REQUIRE(RESULT(mprotect(arena + PAGE, PAGE, PROT_NONE), 0) <= 0);
    // From here on the host lies far more often.
    getppid();
    for (int round = 0; round < ROUNDS; round++) {
        int turn = (round + getpid()) % 5;
        if (turn < 2)
            use_files(turn ? "plain" : "/tmp");
        else if (turn == 2)
            read_protected("trusted"), read_protected("sealed/file");
        else if (turn == 3)
            use_sockets();
        else
            use_the_rest();
    }
    return 0;
}
