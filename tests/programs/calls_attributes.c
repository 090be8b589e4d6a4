// The older and the newest calls on names and attributes, which libc does not choose by itself.
#include "report.h"
#include <fcntl.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { CACHESTAT = 451, FCHMODAT2, SETXATTRAT = 463, GETXATTRAT, LISTXATTRAT, REMOVEXATTRAT };
enum { FILE_GETATTR = 468, FILE_SETATTR };

static char text[64];

static void describe(const char *name)
{
    struct stat status;
    if (SHOW(syscall(SYS_lstat, name, &status)) == 0)
        printf("%s: %o, %ld links, %ld.%ld\n", name, status.st_mode, status.st_nlink,
               status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

static void names(int here)
{
    SHOW(syscall(SYS_utime, "file", (long[]){5, 6}));
    SHOW(syscall(SYS_chmod, "file", 0640));
    describe("file");
    SHOW(syscall(SYS_utimes, "file", (long[]){5, 0, 7, 8}));
    SHOW(syscall(SYS_fchmodat, here, "file", 0604));
    SHOW(linkat(here, "file", here, "hard", 0));
    SHOW(syscall(SYS_renameat, here, "hard", here, "moved"));
    describe("moved");
    SHOW(syscall(SYS_futimesat, here, "file", (long[]){5, 0, 9, 10}));
    SHOW(syscall(FCHMODAT2, here, "file", 0644, AT_SYMLINK_NOFOLLOW));
    describe("file");
    SHOW(syscall(SYS_faccessat, here, "file", R_OK));
    SHOW(syscall(SYS_faccessat, here, "file", X_OK));
    SHOW(syscall(SYS_mknod, "plain", S_IFREG | 0600, 0));

    SHOW(symlink("nowhere", "soft"));
    SHOW(chown("file", geteuid(), getegid()));
    SHOW(chown("soft", geteuid(), getegid()));
    SHOW(lchown("soft", geteuid(), getegid()));
    SHOW(fchownat(here, "soft", -1, getegid(), AT_SYMLINK_NOFOLLOW));
}

static void extended(int here)
{
    SHOW(lsetxattr("soft", "user.shape", "round", 5, 0));
    SHOW(lsetxattr("file", "user.shape", "round", 5, 0));
    SHOW(llistxattr("file", text, sizeof text));
    puts(text);
    SHOW(lremovexattr("file", "user.shape"));

    struct {
        const char *value;
        uint32_t size, flags;
        uint64_t future;
    } given = {"square", 7, XATTR_CREATE, 0}, wanted = {text, 0, 0, 0};
    int is_known = SHOW(syscall(SETXATTRAT, here, "file", 0, "user.shape", &given, 16L)) == 0;
    SHOW(syscall(SETXATTRAT, here, "file", 0, "user.shape", &given, sizeof given));
    SHOW(syscall(GETXATTRAT, here, "file", 0, "user.shape", &wanted, 16L));
    wanted.size = 3;
    SHOW(syscall(GETXATTRAT, here, "file", 0, "user.shape", &wanted, 16L));
    wanted.size = sizeof text;
    SHOW(syscall(GETXATTRAT, here, "file", 0, "user.shape", &wanted, 16L));
    puts(text);
    SHOW(syscall(LISTXATTRAT, here, "file", 0, text, sizeof text));
    puts(text);
    if (is_known) {
        given.future = 1;
        wanted.value = NULL;
        SHOW(syscall(SETXATTRAT, here, "file", 0, "user.shape", &given, sizeof given));
        SHOW(syscall(SETXATTRAT, here, "file", 0, "user.shape", &given, 8L));
        SHOW(syscall(GETXATTRAT, here, "file", 0, "user.shape", &wanted, 16L));
    }
    SHOW(syscall(REMOVEXATTRAT, here, "file", 0, "user.shape"));
    SHOW(getxattr("file", "user.shape", text, sizeof text));

    enum { NO_DUMP = 0x80 };
    uint64_t attributes[3] = {NO_DUMP};
    SHOW(syscall(FILE_SETATTR, here, "file", attributes, sizeof attributes, 0));
    attributes[0] = 0;
    SHOW(syscall(FILE_GETATTR, here, "file", attributes, sizeof attributes, 0));
    SHOW(attributes[0] & NO_DUMP);
}

static void handles(int here)
{
    union {
        struct file_handle head;
        char bytes[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    } first = {0}, second = {0}, other = {0};
    struct statx status;
    int mount = -1;
    statx(here, "file", 0, STATX_MNT_ID, &status);
    SHOW(name_to_handle_at(here, "file", &first.head, &mount, 0));
    SHOW(first.head.handle_bytes);
    CHECK(mount == (int)status.stx_mnt_id);
    second.head.handle_bytes = other.head.handle_bytes = MAX_HANDLE_SZ;
    SHOW(name_to_handle_at(here, "file", &first.head, &mount, 0));
    SHOW(name_to_handle_at(here, "moved", &second.head, &mount, 0));
    SHOW(name_to_handle_at(here, "plain", &other.head, &mount, 0));
    CHECK(!memcmp(&first, &second, sizeof first) && memcmp(&first, &other, sizeof first));
}

int main(void)
{
    struct statfs system;
    uint64_t cached[5] = {0};
    int here = open(".", O_RDONLY), fd = SHOW(syscall(SYS_open, "file", O_RDWR | O_CREAT, 0600));
    SHOW(write(fd, "text", 4));
    SHOW(syscall(CACHESTAT, fd, (uint64_t[]){0, 0}, cached, 0));
    SHOW(cached[0]);
    SHOW(statfs("file", &system));
    SHOW(system.f_type);
    names(here);
    extended(here);
    handles(here);
    SHOW(syncfs(fd));
    SHOW(syscall(SYS_sync));
    return 0;
}
