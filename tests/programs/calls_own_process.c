// The calls that reach into a process, aimed at the caller's own.
#include "newer.h"
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

enum { PAGE = 4096 };

static void memory(char *pages)
{
    char text[16] = "", *closed = pages + 2 * PAGE;
    struct iovec near[] = {{text, 3}, {NULL, 0}, {text + 3, 9}};
    struct iovec far[] = {{"scatter", 7}, {"ed", 2}};
    EXPECT(process_vm_readv(getpid(), near, 3, far, 2, 0), 9);
    EXPECT(strcmp(text, "scattered"), 0);
    EXPECT(process_vm_writev(getpid(), far, 2, &(struct iovec){pages + PAGE - 4, 99}, 1, 0), 9);
    EXPECT(strcmp(pages + PAGE - 4, "scattered"), 0);
    EXPECT(process_vm_readv(getpid(), near, 3, &(struct iovec){closed - 5, 9}, 1, 0), 5);
    EXPECT(process_vm_readv(getpid(), near, 3, &(struct iovec){closed, 9}, 1, 0), -EFAULT);
    EXPECT(process_vm_writev(getpid(), near, 3, far, 2, 0), -EFAULT);
    EXPECT(process_vm_readv(getpid(), near, 3, far, 2, 1), -EINVAL);
    EXPECT(process_vm_readv(getpid(), near, 0, far, 2, 0), 0);
    EXPECT(process_vm_readv(INT_MAX, near, 3, far, 2, 0), -ESRCH);
}

static void advice(int self, char *pages)
{
    struct iovec ranges[] = {{pages, PAGE}, {pages + PAGE, PAGE}, {pages + 1, PAGE}};
    EXPECT(syscall(SYS_process_madvise, self, ranges, 2L, MADV_COLD, 1), -EINVAL);
    EXPECT(syscall(SYS_process_madvise, 0, ranges, 2L, MADV_COLD, 0), -EBADF);
    // Older kernels want CAP_SYS_NICE even for this.
    long advised = syscall(SYS_process_madvise, self, ranges, 3L, MADV_COLD, 0);
    if (advised != -1 || errno != EPERM || getenv("EVERY_CALL_EXISTS"))
        EXPECT(advised, 2 * PAGE);
}

static void descriptors(int self)
{
    int ends[2], taken = 0;
    char letter;
    EXPECT(pipe(ends), 0);
    int copy = syscall(SYS_pidfd_getfd, self, ends[1], 0);
    EXPECT(fcntl(copy, F_GETFD), FD_CLOEXEC);
    EXPECT(write(copy, "x", 1) + read(ends[0], &letter, 1), 2);
    EXPECT(syscall(SYS_pidfd_getfd, self, ends[1], 1), -EINVAL);
    EXPECT(syscall(SYS_pidfd_getfd, ends[0], ends[1], 0), -EBADF);
    // Ratel's own start at the limit that the program is told of.
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    for (rlim_t fd = limit.rlim_max; fd < limit.rlim_max + 8; fd++)
        taken += syscall(SYS_pidfd_getfd, self, fd, 0) != -1;
    EXPECT(taken, 0);
}

int main(void)
{
    char *pages = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int self = syscall(SYS_pidfd_open, getpid(), 0);
    mprotect(pages + 2 * PAGE, PAGE, PROT_NONE);
    if (exists(SYS_process_vm_readv))
        memory(pages);
    if (exists(SYS_process_madvise))
        advice(self, pages);
    if (exists(SYS_pidfd_getfd))
        descriptors(self);
    puts("as expected");
    return 0;
}
