// File data, attributes, locks, and the calls that move data between descriptors.
#include "report.h"
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/openat2.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

static char text[64];

static void data(int fd)
{
    SHOW(write(fd, "hello, world", 12));
    SHOW(pwrite(fd, "W", 1, 7));
    SHOW(lseek(fd, -5, SEEK_END));
    SHOW(read(fd, text, sizeof text));
    SHOW(pread(fd, text + 5, 5, 0));
    puts(text);
    SHOW(lseek(fd, -1, SEEK_SET));
    SHOW(ftruncate(fd, 1L << 33));
    SHOW(lseek(fd, 0, SEEK_END));
    SHOW(truncate("file", 12));
    SHOW(fallocate(fd, 0, 0, 20));
    SHOW(posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL));
    SHOW(readahead(fd, 0, 20));
    SHOW(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));
    SHOW(fdatasync(fd));
    SHOW(fsync(fd));
}

static void attributes(int fd)
{
    struct stat status;
    struct statx extended;
    struct statfs system;
    int flags;
    SHOW(fchmod(fd, 0604));
    SHOW(fchown(fd, -1, getegid()));
    SHOW(futimens(fd, (struct timespec[]){{1, 2}, {3, 4}}));
    SHOW(stat("file", &status));
    printf("%o %ld %ld\n", status.st_mode, status.st_size, status.st_mtim.tv_sec);
    SHOW(statx(AT_FDCWD, "file", 0, STATX_BASIC_STATS, &extended));
    CHECK(extended.stx_ino == status.st_ino && extended.stx_size == 20);
    SHOW(fstatfs(fd, &system));
    SHOW(system.f_namelen);
    SHOW(access("file", R_OK | W_OK));
    SHOW(faccessat(AT_FDCWD, "file", X_OK, AT_EACCESS));
    SHOW(ioctl(fd, FS_IOC_GETFLAGS, &flags));

    SHOW(setxattr("file", "user.colour", "green", 5, XATTR_CREATE));
    SHOW(fsetxattr(fd, "user.colour", "red", 3, XATTR_CREATE));
    SHOW(getxattr("file", "user.colour", NULL, 0));
    SHOW(lgetxattr("file", "user.colour", text, 2));
    SHOW(fgetxattr(fd, "user.colour", text, sizeof text));
    puts(text);
    SHOW(listxattr("file", NULL, 0));
    SHOW(flistxattr(fd, text, sizeof text));
    puts(text);
    SHOW(removexattr("file", "user.colour"));
    SHOW(fremovexattr(fd, "user.colour"));
}

static void locks(int fd)
{
    int other = open("file", O_RDWR);
    struct flock range = {.l_type = F_WRLCK, .l_start = 2, .l_len = 5};
    struct flock all = {.l_type = F_RDLCK};
    SHOW(flock(fd, LOCK_EX));
    SHOW(flock(other, LOCK_SH | LOCK_NB));
    SHOW(fcntl(fd, F_SETLKW, &range));
    SHOW(fcntl(other, F_OFD_SETLK, &all));
    SHOW(fcntl(other, F_OFD_GETLK, &all));
    printf("%d %ld %ld\n", all.l_type, all.l_start, all.l_len);
    CHECK(all.l_pid == getpid());
}

static void transfers(int fd)
{
    int copy = SHOW(creat("copy", 0600)), first[2], second[2];
    off_t from = 7;
    SHOW(ioctl(copy, FICLONE, 900));
    SHOW(sendfile(copy, fd, &from, 3));
    SHOW(copy_file_range(fd, &from, copy, NULL, 2, 0));
    SHOW(from);
    SHOW(pipe(first) + pipe(second));
    from = 0;
    SHOW(splice(fd, &from, first[1], NULL, 5, 0));
    SHOW(tee(first[0], second[1], 100, 0));
    SHOW(splice(second[0], NULL, copy, NULL, 100, 0));
    struct open_how how = {.flags = O_RDONLY, .resolve = RESOLVE_BENEATH};
    SHOW(syscall(SYS_openat2, AT_FDCWD, "../copy", &how, sizeof how));
    int again = SHOW(syscall(SYS_openat2, AT_FDCWD, "copy", &how, sizeof how));
    SHOW(read(again, text, sizeof text));
    printf("%.10s\n", text);
}

int main(void)
{
    umask(022);
    SHOW(umask(027));
    SHOW(open("file", O_RDONLY));
    int fd = SHOW(open("file", O_RDWR | O_CREAT | O_EXCL, 0666));
    SHOW(open("file", O_RDWR | O_CREAT | O_EXCL, 0666));
    data(fd);
    attributes(fd);
    locks(fd);
    transfers(fd);

    int memory = SHOW(memfd_create("sealed", MFD_ALLOW_SEALING));
    SHOW(fcntl(memory, F_ADD_SEALS, F_SEAL_GROW));
    SHOW(fcntl(memory, F_GET_SEALS));
    SHOW(write(memory, "x", 1));
    return 0;
}
