// Linux's own asynchronous I/O.
#include "children.h"
#include "newer.h"
#include "signals.h"
#include "threads.h"
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

static aio_context_t context;
static struct io_event events[4];
static struct timespec no_time;

static struct iocb request(int fd, int operation, const void *buffer, long count, long offset)
{
    return (struct iocb){.aio_data = 77, .aio_lio_opcode = operation, .aio_fildes = fd,
                         .aio_buf = (long)buffer, .aio_nbytes = count, .aio_offset = offset};
}

static long submit(struct iocb *one)
{
    return syscall(SYS_io_submit, context, 1L, &one);
}

static long reap(long least, struct timespec *timeout)
{
    return syscall(SYS_io_getevents, context, least, 4L, events, timeout);
}

static long result_of(struct iocb one)
{
    EXPECT(submit(&one), 1);
    EXPECT(reap(1, NULL), 1);
    EXPECT(events->data == 77 && events->obj == (unsigned long)&one && events->res2 == 0, 1);
    return events->res;
}

static void transfers(int fd)
{
    char text[16] = "";
    int ends[2];
    struct iovec out[] = {{"wo", 2}, {"rld", 3}}, in[] = {{text + 5, 2}, {text + 7, 8}};
    EXPECT(result_of(request(fd, IOCB_CMD_PWRITE, "hello", 5, 0)), 5);
    EXPECT(result_of(request(fd, IOCB_CMD_PWRITEV, out, 2, 5)), 5);
    EXPECT(result_of(request(fd, IOCB_CMD_FSYNC, NULL, 0, 0)), 0);
    EXPECT(result_of(request(fd, IOCB_CMD_FDSYNC, NULL, 0, 0)), 0);
    EXPECT(result_of(request(fd, IOCB_CMD_PREAD, text, 5, 5)), 5);
    EXPECT(result_of(request(fd, IOCB_CMD_PREADV, in, 2, 4)), 6);
    EXPECT(strcmp(text, "worldoworld"), 0);
    EXPECT(result_of(request(fd, IOCB_CMD_PREAD, text, 5, 99)), 0);
    EXPECT(result_of(request(fd, IOCB_CMD_PREAD, (void *)8, 5, 0)), -EFAULT);
    EXPECT(lseek(fd, 0, SEEK_CUR), 0);
    EXPECT(pipe(ends), 0);
    EXPECT(result_of(request(ends[1], IOCB_CMD_PWRITE, "abc", 3, 0)), 3);
    EXPECT(result_of(request(ends[0], IOCB_CMD_PREAD, text, 9, 0)), 3);

    struct iocb good = request(fd, IOCB_CMD_PREAD, text, 1, 0), bad = good;
    eventfd_t completed;
    bad.aio_offset = -1;
    EXPECT(submit(&bad), -EINVAL);
    bad = request(fd, 99, text, 1, 0);
    EXPECT(submit(&bad), -EINVAL);
    bad = request(ends[0], IOCB_CMD_PWRITE, text, 1, 0);
    EXPECT(submit(&bad), -EBADF);
    EXPECT(submit(NULL), -EFAULT);
    good.aio_flags = IOCB_FLAG_RESFD;
    good.aio_resfd = fd;
    EXPECT(submit(&good), -EINVAL);
    good.aio_resfd = eventfd(0, 0);
    EXPECT(syscall(SYS_io_submit, context, 4L, (struct iocb *[]){&good, &good, &bad, &good}), 2);
    EXPECT(reap(2, NULL), 2);
    EXPECT(eventfd_read(good.aio_resfd, &completed) + completed, 2);
    EXPECT(syscall(SYS_io_cancel, context, &good, events), -EINVAL);
}

static void *reap_two(void *unused)
{
    return (void *)reap(2, unused);
}

static void ignore(int signal)
{
    (void)signal;
}

static void waiting(int fd)
{
    struct iocb one = request(fd, IOCB_CMD_PWRITE, "H", 1, 0);
    EXPECT(reap(1, &no_time), 0);
    EXPECT(reap(0, NULL), 0);
    EXPECT(reap(5, NULL), -EINVAL);
    EXPECT(submit(&one), 1);
    EXPECT(reap(2, &(struct timespec){0, 2000000}), 1);
    pthread_t reaper = start(reap_two, 0);
    for (int i = 0; i < 2; i++) {
        usleep(5000);
        EXPECT(submit(&one), 1);
    }
    EXPECT(join(reaper), 2);

    if (!exists(SYS_io_pgetevents))
        return;
    sigset_t nothing = set_of(0);
    long mask[] = {(long)&nothing, 8};
    handle(SIGUSR1, ignore, SA_RESTART);
    change_mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    EXPECT(syscall(SYS_io_pgetevents, context, 1L, 4L, events, NULL, mask), -EINTR);
    EXPECT(submit(&one), 1);
    EXPECT(syscall(SYS_io_pgetevents, context, 1L, 4L, events, NULL, mask), 1);
    EXPECT(blocked(), 1 << (SIGUSR1 - 1));
}

static void contexts(int fd)
{
    EXPECT(syscall(SYS_io_setup, 0, &context), -EINVAL);
    EXPECT(syscall(SYS_io_setup, 8, &context), 0);
    EXPECT(syscall(SYS_io_setup, 8, &context), -EINVAL);
    // libaio reads the memory at a context's id.
    (void)*(volatile char *)context;
    transfers(fd);
    waiting(fd);
    EXPECT(ending_of(START_CHILD(fork, EXPECT(reap(0, NULL), -EINVAL))), 0);

    struct iocb one = request(fd, IOCB_CMD_PWRITE, "H", 1, 0);
    long accepted = 0;
    while (submit(&one) == 1)
        accepted++;
    EXPECT(errno == EAGAIN && accepted >= 8, 1);
    EXPECT(syscall(SYS_io_destroy, context), 0);
    EXPECT(syscall(SYS_io_destroy, context), -EINVAL);
    EXPECT(submit(&one), -EINVAL);
}

int main(void)
{
    if (exists(SYS_io_setup))
        contexts(open("file", O_RDWR | O_CREAT, 0600));
    unlink("file");
    puts("as expected");
    return 0;
}
