// Calls that Linux refuses, each with the errno that it checks for first.
#include "report.h"
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/futex.h>
#include <linux/kcmp.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <unistd.h>

static char page[4096];

static long map(size_t length, int flags, int fd)
{
    return mmap(NULL, length, PROT_READ, flags, fd, 0) == MAP_FAILED ? -1 : 0;
}

static void on_a_file(int fd)
{
    struct statx extended;
    struct itimerspec timer;
    SHOW(map(0, MAP_PRIVATE, fd));
    SHOW(map(sizeof page, MAP_SHARED_VALIDATE | 0x200000, fd));
    void *locked = mmap(NULL, sizeof page, PROT_READ, MAP_SHARED | MAP_LOCKED, fd, 0);
    SHOW(msync(locked, sizeof page, MS_INVALIDATE));
    SHOW(munlock(locked, sizeof page));
    SHOW(msync(locked, sizeof page, MS_INVALIDATE));
    SHOW(statx(AT_FDCWD, "file", 1 << 29, STATX_MODE, &extended));
    SHOW(statx(AT_FDCWD, "file", 0, STATX__RESERVED, &extended));
    SHOW(syscall(SYS_readv, fd, &(struct iovec){page, (size_t)-1}, 1));
    SHOW(timerfd_gettime(fd, &timer));
    SHOW(syscall(SYS_kcmp, getpid(), getpid(), KCMP_FILE, fd, fd));
    SHOW(openat(fd, "name", O_RDONLY));
}

static void on_a_path_descriptor(int fd)
{
    struct stat status;
    SHOW(read(fd, page, 1));
    SHOW(write(fd, page, 1));
    SHOW(lseek(fd, 0, SEEK_END));
    SHOW(flock(fd, LOCK_SH));
    SHOW(fsync(fd));
    SHOW(fchmod(fd, 0644));
    SHOW(ftruncate(fd, 0));
    SHOW(map(sizeof page, MAP_PRIVATE, fd));
    SHOW(fcntl(fd, F_GETFL));
    SHOW(fstat(fd, &status) ?: status.st_size);
}

static long unknown_option(int family, int level)
{
    int value;
    return getsockopt(socket(family, SOCK_STREAM, 0), level, 9999, &value, &(socklen_t){4});
}

static void capabilities_of_version_1(void)
{
    struct __user_cap_header_struct old = {_LINUX_CAPABILITY_VERSION_1, 0};
    struct __user_cap_header_struct new = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct narrow[2] = {[1] = {.permitted = 7}}, wide[2];
    SHOW(syscall(SYS_capget, &old, narrow));
    SHOW(syscall(SYS_capget, &new, wide));
    CHECK(narrow[0].permitted == wide[0].permitted && narrow[1].permitted == 7);
    SHOW(syscall(SYS_capset, &old, narrow));
    SHOW(syscall(SYS_capget, &new, wide) ?: wide[1].permitted);
}

int main(void)
{
    int fd = open("file", O_RDWR | O_CREAT, 0600), word = 0;
    SHOW(write(fd, page, sizeof page));
    on_a_file(fd);
    on_a_path_descriptor(open("file", O_PATH | O_WRONLY));
    SHOW(dup3(500, 500, 0));
    SHOW(symlink("absent", "link"));
    SHOW(execveat(AT_FDCWD, "link", (char *[]){"link", NULL}, environ, AT_SYMLINK_NOFOLLOW));
    SHOW(unlink("link"));
    void *hidden = mmap(NULL, sizeof page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SHOW(syscall(SYS_futex, &word, FUTEX_CMP_REQUEUE, 1, 1L, hidden, 0));
    SHOW(unknown_option(AF_INET, 4000));
    SHOW(unknown_option(AF_INET, IPPROTO_TCP));
    SHOW(unknown_option(AF_UNIX, 4000));
    SHOW(unknown_option(AF_UNIX, SOL_SOCKET));
    capabilities_of_version_1();
}
