// The program finds only its own descriptors, and may do what it likes with every number.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "children.h"
#include "self.h"

// Ratel's own start at the hard limit.
static void look_from(int first)
{
    int directory = open("/proc/self/fd", O_RDONLY), found = 0;
    struct stat status;
    for (int fd = first; fd < first + 8; fd++) {
        found += !lstat(FORMAT("/proc/self/fd/%d", fd), &status);
        found += !fstatat(directory, FORMAT("%d", fd), &status, 0);
        found += !access(FORMAT("/proc/thread-self/fdinfo/%d", fd), F_OK);
        found += open(FORMAT("/dev/fd/%d", fd), O_RDONLY) >= 0;
        found += !!strcmp(target_at(directory, FORMAT("../fd/%d", fd)), "ENOENT");
        found += fcntl(fd, F_GETFD) >= 0;
    }
    SHOW(found + close(directory));
}

// With room for one entry at a time, in the older format.
static void list_slowly(void)
{
    int directory = open("/proc/self/fdinfo", O_RDONLY);
    while (syscall(SYS_getdents, directory, text, 32) > 0)
        printf("%s ", text + 18);
    SHOW(close(directory));
}

static void show_info(int fd)
{
    load(FORMAT("/proc/self/fdinfo/%d", fd));
    printf("%d: at %lu, flags %lo\n", fd, value_of("pos:", 10), value_of("flags:", 8));
}

static void still_works(const char *name, const char *untouched)
{
    SHOW(untouched[0]);
    IN_FORK(SHOW(untouched[1]); show_directory("/proc/self/fd"));
    IN_VFORK(execl("/proc/self/exe", name, "list", NULL));
}

int main(int argc, char **argv)
{
    show_directory("/proc/self/fd");
    if (argc > 1)
        return 0;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    show_directory("/dev/fd/");
    list_slowly();
    look_from(limit.rlim_max);
    IN_FORK(look_from(limit.rlim_max); show_directory(FORMAT("/proc/%d/fd", getppid())));

    int file = open("data", O_RDWR | O_CREAT | O_CLOEXEC, 0600), own = open("/proc/self/maps", 0);
    SHOW(pwrite(file, "ab", 2, 0) + pwrite(file, "cd", 2, 1 << 20));
    SHOW(pwrite(file, "ef", 2, 2 << 20));
    SHOW(read(own, text, 7) + lseek(file, 5, SEEK_SET));
    show_info(file);
    show_info(own);
    show_info(open("data", O_RDONLY | O_NOFOLLOW));
    SHOW(dup2(file, 300));
    SHOW(load("/proc/self/status") > 0 ? value_of("FDSize:", 10) : 0);
    char *mapped = mmap(NULL, 3 << 20, PROT_READ, MAP_PRIVATE, file, 0);

    // Only the output stays open.
    SHOW(close_range(0, 0, 0) + close_range(2, ~0U, 0));
    still_works(argv[0], mapped);

    int last = limit.rlim_cur - 1, closed = 0;
    for (int fd = last; fd > last - 200; fd--)
        closed -= dup2(1, fd) != fd;
    SHOW(dup2(1, last + 1));
    for (int fd = 2; fd < last + 200; fd++)
        closed += !close(fd);
    SHOW(closed);
    still_works(argv[0], mapped + (1 << 20));

    IN_FORK(close_range(0, ~0U, 0); _exit(mapped[2 << 20] + open("data", O_RDONLY)));
    IN_FORK(close_range(0, ~0U, 0); execl("/bin/sh", "sh", "-c", "exit 7", NULL));
    fflush(stdout);
    return execl("/proc/self/exe", argv[0], "list", NULL);
}
