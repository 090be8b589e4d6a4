// Every route to a file of /proc/self gives the program's, and the usual calls work on it.
#include <linux/openat2.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "self.h"

#define IS_OWN(opening) CHECK(read_all(opening) == (long)strlen(name) + 1 && !strcmp(text, name))

static int open_how(int directory, const char *path, int resolve)
{
    struct open_how how = {.flags = O_RDONLY, .resolve = resolve};
    return syscall(SYS_openat2, directory, path, &how, sizeof how);
}

static void routes(const char *name)
{
    int proc = open("/proc", O_PATH), self = open("/proc/self", O_RDONLY);
    IS_OWN(syscall(SYS_open, "//proc/./self/cmdline", O_RDONLY));
    IS_OWN(open(FORMAT("/proc/%d/task/%d/cmdline", getpid(), gettid()), O_RDONLY));
    IS_OWN(open("/proc/thread-self/cmdline", O_RDONLY | O_NOFOLLOW));
    IS_OWN(open("/proc/self/fd/../cmdline", O_RDONLY));
    IS_OWN(open("/dev/fd/../cmdline", O_RDONLY));
    IS_OWN(openat(self, "cmdline", O_RDONLY));
    IS_OWN(openat(proc, "self/cmdline", O_RDONLY));
    IS_OWN(open_how(self, "cmdline", RESOLVE_BENEATH));
    IS_OWN(open_how(proc, "/self/cmdline", RESOLVE_IN_ROOT));

    SHOW(symlink("/proc/self", "me") + symlink("me/cmdline", "one") + symlink("one", "two"));
    IS_OWN(open("me/cmdline", O_RDONLY));
    IS_OWN(open("two", O_RDONLY));
    IS_OWN(open_how(AT_FDCWD, "two", 0));
    IS_OWN(open(FORMAT("/dev/fd/%d", open("two", O_PATH)), O_RDONLY));
    SHOW(open("two", O_RDONLY | O_NOFOLLOW));
    SHOW(open("/proc/self/cmdline/", O_RDONLY));

    int here = open(".", O_PATH);
    SHOW(fchdir(self));
    IS_OWN(open("cmdline", O_RDONLY));
    IS_OWN(open("../self/./cmdline", O_RDONLY));
    SHOW(fchdir(here));
}

// Files that only have the same names, and links to ordinary files, are left alone.
static void others(void)
{
    const char *names[] = {"cmdline", "exe", "mem", "urandom", "0", "1000-2000"};
    for (size_t at = 0; at < sizeof names / sizeof *names; at++) {
        int fd = creat(names[at], 0600);
        SHOW(write(fd, "plain", 5) + close(fd));
        show_text(names[at], load(names[at]));
    }
    SHOW(symlink("made", "dangling") + symlink("loop", "loop"));
    SHOW(open("dangling", O_WRONLY | O_CREAT | O_EXCL, 0600));
    SHOW(fcntl(open("dangling", O_WRONLY | O_CREAT, 0600), F_GETFL));
    SHOW(open("loop", O_RDONLY));
    SHOW(fcntl(open("made", O_RDONLY), F_GETFL));
    SHOW(fcntl(dup(open("made", O_RDONLY | O_NOFOLLOW)), F_GETFL));
}

static void calls(void)
{
    int fd = open("/proc/self/status", O_RDONLY);
    char head[3], rest[3];
    SHOW(readv(fd, (struct iovec[]){{head, 3}, {rest, 3}}, 2));
    CHECK(!memcmp(head, "Nam", 3) && !memcmp(rest, "e:\t", 3));
    SHOW(lseek(dup(fd), 1, SEEK_CUR));
    show_text("next", read(fd, text, 4));
    SHOW(lseek(fd, 0, SEEK_END));
    SHOW(lseek(fd, -1, SEEK_SET));
    SHOW(pread(fd, text, 1, -1));
    SHOW(pread(fd, text, 1, 1 << 20));
    SHOW(syscall(SYS_pread64, fd, 8L, 1L, 0L));
    SHOW(write(fd, "x", 1));
    SHOW(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, fd, 0));
    SHOW(sendfile(open("/dev/null", O_WRONLY | O_NOFOLLOW), fd, NULL, 10));
    struct stat status;
    SHOW(fstat(fd, &status) + status.st_size + status.st_mode);

    // Fresh contents come with a read at the start, and only then.
    SHOW(pread(fd, text, sizeof text, 0) > 0);
    unsigned long before = value_of("VmSize:", 10);
    CHECK(mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    SHOW(lseek(fd, 0, SEEK_SET) + read(fd, text, 1));
    CHECK(mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    SHOW(read(fd, text, sizeof text) > 0);
    SHOW(value_of("VmSize:", 10) - before);
    SHOW(pread(fd, text, sizeof text, 0) > 0);
    SHOW(value_of("VmSize:", 10) - before);
}

int main(int argc, char **argv)
{
    routes(argv[argc - 1]);
    others();
    calls();
    return 0;
}
