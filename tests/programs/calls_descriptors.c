// Descriptor numbers, copies and flags.
#include "report.h"
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

int main(void)
{
    int ends[2], waiting;
    eventfd_t count;
    SHOW(pipe2(ends, O_CLOEXEC));
    printf("%d %d\n", ends[0], ends[1]);
    SHOW(dup(ends[1]));
    SHOW(fcntl(ends[1], F_DUPFD_CLOEXEC, 40));
    SHOW(fcntl(40, F_GETFD));
    SHOW(dup2(ends[0], 40));
    SHOW(fcntl(40, F_GETFD));
    SHOW(dup2(40, 40));
    SHOW(dup3(40, 40, 0));
    SHOW(dup3(ends[1], 41, O_CLOEXEC));
    SHOW(dup2(99, 42));
    SHOW(dup2(40, -1));
    SHOW(dup2(40, 0x7fffffff));
    SHOW(fcntl(40, F_DUPFD, -1));

    SHOW(write(41, "abc", 3));
    SHOW(ioctl(40, FIONREAD, &waiting));
    SHOW(waiting);
    SHOW(ioctl(40, FIONBIO, &(int){1}));
    SHOW(fcntl(ends[0], F_GETFL));
    SHOW(fcntl(40, F_SETFL, 0));
    SHOW(ioctl(40, FIOCLEX));
    SHOW(fcntl(40, F_GETFD));
    SHOW(fcntl(40, F_SETPIPE_SZ, 5000));
    SHOW(fcntl(40, F_GETPIPE_SZ));
    SHOW(fcntl(40, F_SETOWN, getpid()));
    CHECK(fcntl(40, F_GETOWN) == getpid());
    SHOW(write(40, "x", 1));
    SHOW(lseek(40, 0, SEEK_SET));

    SHOW(close(41));
    SHOW(close(41));
    SHOW(close(-1));
    SHOW(close_range(9, 8, 0));
    SHOW(close_range(5, 5, CLOSE_RANGE_CLOEXEC));
    SHOW(fcntl(5, F_GETFD));
    SHOW(close_range(3, ~0U, 0));
    SHOW(fcntl(40, F_GETFD));

    int event = SHOW(eventfd(2, EFD_NONBLOCK));
    SHOW(eventfd_write(event, 3));
    SHOW(eventfd_read(event, &count));
    SHOW(count);
    SHOW(eventfd_read(event, &count));
    SHOW(close(0));
    SHOW(dup(event));
    return 0;
}
