// Pointers that are null, unmapped, read-only, or good for only part of their range.
#include "report.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096 };

// Three adjacent pages.
static char *good, *read_only, *closed;

static void files(void)
{
    int fd = open("file", O_RDWR | O_CREAT, 0600);
    SHOW(syscall(SYS_read, fd, closed, 8L));
    SHOW(syscall(SYS_write, fd, closed, 8L));
    SHOW(syscall(SYS_write, fd, closed, 0L));
    SHOW(syscall(SYS_write, fd, NULL, 8L));
    SHOW(syscall(SYS_write, fd, -4096L, 8L));
    SHOW(syscall(SYS_write, 900, closed, 8L));
    SHOW(syscall(SYS_write, open("/dev/null", O_WRONLY), closed, 8L));
    SHOW(syscall(SYS_write, fd, good, 3L * PAGE));
    SHOW(syscall(SYS_pread64, fd, read_only, 8L, 0L));
    SHOW(syscall(SYS_pread64, fd, good, 2L * PAGE, 0L));
    SHOW(syscall(SYS_pread64, fd, good, -1L, 0L));
    SHOW(syscall(SYS_writev, fd, closed, 1L));
    SHOW(writev(fd, (struct iovec[]){{closed, 8}}, 1));
    SHOW(preadv(fd, (struct iovec[]){{good, 8}, {closed, 8}, {good, 8}}, 3, 0));
    SHOW(syscall(SYS_fstat, fd, read_only - 8));
    SHOW(syscall(SYS_fcntl, fd, F_GETLK, closed));
    SHOW(syscall(SYS_ioctl, fd, FIONREAD, read_only));
    SHOW(syscall(SYS_ioctl, fd, TCGETS, closed));
    SHOW(syscall(SYS_openat, AT_FDCWD, closed, O_RDONLY));
    SHOW(syscall(SYS_openat, AT_FDCWD, NULL, O_RDONLY));
    SHOW(syscall(SYS_stat, "missing", closed));
    SHOW(syscall(SYS_getcwd, closed, 4096L));
    SHOW(syscall(SYS_getdents64, open(".", O_RDONLY), read_only, 4096L));
}

static void sockets(void)
{
    int pair[2];
    socklen_t len = 16;
    SHOW(syscall(SYS_pipe2, read_only, 0));
    SHOW(syscall(SYS_socketpair, AF_UNIX, SOCK_DGRAM, 0, closed));
    SHOW(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair));
    SHOW(pair[0]);
    SHOW(syscall(SYS_write, pair[0], closed - 4, 8L));
    SHOW(syscall(SYS_sendto, pair[0], closed - 4, 8L, 0, NULL, 0));
    SHOW(recv(pair[1], good, 8, 0));
    SHOW(syscall(SYS_sendmsg, pair[0], closed, 0));
    SHOW(syscall(SYS_connect, pair[0], closed, 16));
    SHOW(syscall(SYS_getsockname, pair[0], closed, &len));
    SHOW(syscall(SYS_getsockname, pair[0], good, closed));
    SHOW(syscall(SYS_setsockopt, pair[0], SOL_SOCKET, SO_SNDBUF, closed, 4));
    SHOW(syscall(SYS_poll, closed, 1, 0));
    SHOW(syscall(SYS_select, 1, closed, NULL, NULL, NULL));
    SHOW(syscall(SYS_select, 0, NULL, NULL, NULL, read_only));
}

int main(void)
{
    good = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    read_only = good + PAGE;
    closed = read_only + PAGE;
    strcpy(closed - 2, ".");
    SHOW(mprotect(read_only, PAGE, PROT_READ) + mprotect(closed, PAGE, PROT_NONE));
    SHOW(access(closed - 2, F_OK));
    files();
    sockets();
    SHOW(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, read_only));
    SHOW(syscall(SYS_nanosleep, closed, NULL));
    SHOW(syscall(SYS_nanosleep, read_only, closed));
    SHOW(syscall(SYS_uname, NULL));
    SHOW(syscall(SYS_getrandom, read_only, 8L, 0));
    SHOW(syscall(SYS_rt_sigaction, SIGUSR1, closed, NULL, 8L));
    SHOW(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, read_only, 8L));
    return 0;
}
