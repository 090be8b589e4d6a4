// After a burst of calls, another host thread may be making them. Nothing must show that.
#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "children.h"
#include "signals.h"
#include "threads.h"

static char bytes[1 << 20];
static volatile pid_t signalled;
static int sink, ends[2];

#define BUSY(expression) (burst(), SHOW(expression))

static void burst(void)
{
    for (int i = 0; i < 200; i++)
        if (write(sink, "x", 1) != 1)
            abort();
}

static void note_thread(int signal)
{
    (void)signal;
    signalled = gettid();
}

static void was_signalled(void)
{
    CHECK(signalled == gettid());
    signalled = 0;
}

static void close_ends(void)
{
    close(ends[0]);
    close(ends[1]);
}

static void *raise_own_signals(void *unused)
{
    SHOW(pipe(ends));
    close(ends[0]);
    BUSY(write(ends[1], "x", 1));
    was_signalled();
    close(ends[1]);

    SHOW(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    close(ends[0]);
    BUSY(send(ends[1], "x", 1, 0));
    was_signalled();
    BUSY(send(ends[1], "x", 1, MSG_NOSIGNAL));
    SHOW(signalled);
    close(ends[1]);

    int file = memfd_create("limited", 0);
    struct rlimit old;
    getrlimit(RLIMIT_FSIZE, &old);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 16, old.rlim_max});
    lseek(file, (1 << 16) - 3, SEEK_SET);
    BUSY(write(file, "hello", 5));
    BUSY(write(file, "hello", 5));
    was_signalled();
    setrlimit(RLIMIT_FSIZE, &old);
    close(file);
    return unused;
}

static void wait_until_interrupted(void)
{
    tick_every(5000);
    burst();
    int is_interrupted = read(ends[0], bytes, 1) == -1 && errno == EINTR;
    tick_every(0);
    CHECK(is_interrupted);
}

static void *drain(void *unused)
{
    static char into[sizeof bytes];
    for (size_t left = sizeof into; left;)
        left -= read(ends[0], into, left);
    return unused;
}

static void blocking_ends(void)
{
    wait_until_interrupted();
    BUSY(write(ends[1], "abc", 3));
    BUSY(readv(ends[0], (struct iovec[]){{bytes, 1}, {bytes + 2, 9}}, 2));
    SHOW(bytes[0] + bytes[3]);

    pthread_t reader = start(drain, 0);
    BUSY(write(ends[1], bytes, sizeof bytes));
    join(reader);

    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    BUSY(read(ends[0], bytes, 1));
    fcntl(ends[0], F_SETFL, 0);
    wait_until_interrupted();
    close_ends();
}

// The number stands for a file, and then for something that waits.
static void reused_numbers(void)
{
    for (int way = 0; way < 3; way++) {
        int fd = open("/dev/zero", O_RDONLY), others[2];
        SHOW(pipe(others));
        BUSY(read(fd, bytes, 1));
        if (way == 1)
            BUSY(close(fd));
        if (way == 2)
            close_range(fd, fd, 0);
        SHOW(ends[0] = way ? dup(others[0]) : dup2(others[0], fd));
        wait_until_interrupted();
        close_range(fd, ~0, 0);
    }
}

static void datagrams(void)
{
    SHOW(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends));
    BUSY(write(ends[1], "", 0));
    BUSY(writev(ends[1], (struct iovec[]){{"ab", 2}, {"cd", 2}}, 2));
    BUSY(recv(ends[0], bytes, 9, 0));
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, 3}, .msg_iovlen = 1};
    BUSY(recvmsg(ends[0], &message, 0));
    SHOW(message.msg_flags);
    BUSY(recv(ends[0], bytes, 9, 0));
    BUSY(pread(ends[0], bytes, 9, 0));
    close_ends();
}

static void signals_by_descriptor(void)
{
    sigset_t set = set_of(SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    int fd = signalfd(-1, &set, SFD_NONBLOCK), epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    raise(SIGUSR1);
    BUSY(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    BUSY(epoll_wait(epoll, &event, 1, 0));
    BUSY(read(fd, bytes, 128));
    close_range(fd, ~0, 0);
}

static void count_threads(void)
{
    struct stat status;
    BUSY(stat("/proc/self/task", &status));
    SHOW(status.st_nlink);
    BUSY(fstatat(sink, "/proc/self/task", &status, AT_EMPTY_PATH));
    SHOW(status.st_nlink);
    DIR *directory = opendir("/proc/self/task");
    int entries = 0;
    for (burst(); readdir(directory);)
        entries++;
    SHOW(entries);
    closedir(directory);
    // This fails in a process with other threads.
    BUSY(unshare(CLONE_VM));
}

// Only root can change its user, and only root's writes leave the set-user-ID bit alone.
static void write_as_another_user(void)
{
    int file = memfd_create("program", 0);
    struct stat status;
    fchmod(file, 04777);
    BUSY(syscall(SYS_setresuid, 4000, 4000, 4000));
    BUSY(write(file, "x", 1));
    BUSY(fstat(file, &status));
    SHOW(status.st_mode);
}

static void signal_by_writing(void)
{
    SHOW(pipe(ends));
    handle(SIGIO, note_thread, 0);
    BUSY(fcntl(ends[0], F_SETOWN, getpid()));
    fcntl(ends[0], F_SETFL, O_ASYNC);
    signalled = 0;
    burst();
    CHECK(write(ends[1], "x", 1) == 1 && signalled);
}

int main(void)
{
    sink = open("/dev/null", O_WRONLY);
    handle(SIGALRM, note_thread, 0);
    handle(SIGPIPE, note_thread, 0);
    handle(SIGXFSZ, note_thread, 0);
    count_threads();
    join(start(raise_own_signals, 0));
    SHOW(pipe(ends));
    blocking_ends();
    SHOW(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    blocking_ends();
    reused_numbers();
    datagrams();
    signals_by_descriptor();
    burst();
    IN_FORK(write_as_another_user());
    signal_by_writing();
    return 0;
}
