// The rules of openat2, and paths that are only too long once they are made absolute.
#include "report.h"
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static long open_by(int directory, const char *path, int flags, int resolve)
{
    struct open_how how = {.flags = flags, .mode = flags & O_CREAT ? 0600 : 0, .resolve = resolve};
    long fd = syscall(SYS_openat2, directory, path, &how, sizeof how);
    return fd < 0 ? -1 : close(fd);
}

static void rules(void)
{
    SHOW(mkdir("top", 0700));
    int top = open("top", O_PATH);
    SHOW(open_by(top, "inner", O_WRONLY | O_CREAT, RESOLVE_BENEATH));
    SHOW(open_by(top, "../outer", O_WRONLY | O_CREAT, 0));
    SHOW(symlink("inner", "top/near") | symlink("../outer", "top/far") | symlink("/inner", "top/abs"));
    SHOW(open_by(top, "../outer", O_RDONLY, RESOLVE_BENEATH));
    SHOW(open_by(top, "inner/../inner", O_RDONLY, 0));
    SHOW(open_by(top, "near", O_RDONLY, RESOLVE_BENEATH));
    SHOW(open_by(top, "far", O_RDONLY, RESOLVE_BENEATH));
    SHOW(open_by(top, "abs", O_RDONLY, RESOLVE_BENEATH));
    SHOW(open_by(top, "abs", O_RDONLY, RESOLVE_IN_ROOT));
    SHOW(open_by(top, "far", O_RDONLY, RESOLVE_IN_ROOT));
    SHOW(open_by(top, "near", O_RDONLY, RESOLVE_NO_SYMLINKS));
    SHOW(open_by(top, "near", O_PATH | O_NOFOLLOW, RESOLVE_NO_SYMLINKS));
    SHOW(open_by(AT_FDCWD, "/proc/self/cwd/outer", O_RDONLY, RESOLVE_NO_MAGICLINKS));
    SHOW(open_by(top, "/proc/self", O_RDONLY, RESOLVE_NO_XDEV));
    SHOW(open_by(top, "inner", O_RDONLY, 1 << 20));
    SHOW(open_by(top, "inner", O_PATH | O_RDWR, 0));
    SHOW(syscall(SYS_openat2, top, "inner", &(struct open_how){0}, 8));
    SHOW(unlink("top/near") | unlink("top/far") | unlink("top/abs"));
}

static void long_paths(void)
{
    enum { STEP = 200, DEPTH = 20 };
    static char path[PATH_MAX + 1];
    memset(path, 'd', PATH_MAX);
    for (int end = STEP; end <= STEP * DEPTH; end += STEP) {
        path[end] = 0;
        if (mkdir(path, 0700))
            SHOW(-1);
        path[end] = '/';
    }
    SHOW(open(path, O_WRONLY | O_CREAT, 0600));
    path[PATH_MAX - 1] = 0;
    SHOW(write(open(path, O_WRONLY | O_CREAT, 0600), "deep", 4));
    struct stat status;
    SHOW(stat(path, &status) ?: status.st_size);
    SHOW(unlink(path));
    for (int end = STEP * DEPTH; end > 0; end -= STEP) {
        path[end] = 0;
        if (rmdir(path))
            SHOW(-1);
    }
}

int main(void)
{
    rules();
    long_paths();
}
