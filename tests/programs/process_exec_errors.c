// Scripts, execveat, and each way in which execve fails and returns.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "children.h"

static char *arguments[] = {"first", "second", NULL};

static char *file(char *name, int mode, const char *text)
{
    int fd = open(name, O_WRONLY | O_CREAT | O_TRUNC, mode);
    dprintf(fd, "%s", text);
    close(fd);
    return name;
}

static long execute(int directory, const char *path, int flags)
{
    return syscall(SYS_execveat, directory, path, arguments, environ, flags);
}

#define TRY(...) IN_FORK(SHOW(execute(__VA_ARGS__)))

int main(void)
{
    SHOW(execute(AT_FDCWD, "missing", 0));
    SHOW(execute(AT_FDCWD, "", 0));
    SHOW(execute(AT_FDCWD, ".", 0));
    SHOW(execute(AT_FDCWD, "/bin/echo/x", 0));
    SHOW(execute(AT_FDCWD, "/bin/echo", 1));
    SHOW(execute(99, "echo", 0));
    SHOW(execute(AT_FDCWD, file("plain", 0600, "#!/bin/sh\n"), 0));
    SHOW(execute(AT_FDCWD, file("text", 0700, "echo\n"), 0));
    SHOW(execute(AT_FDCWD, file("empty", 0700, ""), 0));
    SHOW(execute(AT_FDCWD, file("windows", 0700, "#!/bin/sh\r\n"), 0));
    SHOW(execute(AT_FDCWD, file("loop", 0700, "#!./loop\n"), 0));
    SHOW(mkfifo("fifo", 0700) + execute(AT_FDCWD, "fifo", 0));
    SHOW(symlink("/bin/echo", "link") + execute(AT_FDCWD, "link", AT_SYMLINK_NOFOLLOW));

    static char large[1 << 17], *many[100];
    memset(large, 'x', sizeof large - 1);
    for (int i = 0; i < 99; i++)
        many[i] = large;
    SHOW(execv("/bin/true", many));
    IN_FORK(execv("/bin/true", many + 96));
    IN_VFORK(execv("/bin/true", many + 96));
    char *longer = memset(calloc(1, sizeof large + 1), 'x', sizeof large);
    SHOW(execl("/bin/true", longer, NULL));
    SHOW(syscall(SYS_execve, 8, arguments, environ));
    SHOW(syscall(SYS_execve, "/bin/true", 8, environ));
    SHOW(syscall(SYS_execve, "/bin/true", arguments, (long[]){8, 0}));

    int busy = open(file("busy", 0700, "#!/bin/echo\n"), O_WRONLY);
    TRY(AT_FDCWD, "busy", 0);
    close(busy);

    file("inner", 0700, "#!/bin/echo  one  argument \n");
    TRY(AT_FDCWD, file("outer", 0700, "#! ./inner option\n"), 0);
    TRY(open(".", O_PATH), "inner", 0);
    TRY(open("inner", O_RDONLY), "", AT_EMPTY_PATH);
    TRY(open("inner", O_RDONLY | O_CLOEXEC), "", AT_EMPTY_PATH);
    TRY(open("/bin/echo", O_PATH | O_CLOEXEC), "", AT_EMPTY_PATH);

    int nameless = memfd_create("copy", MFD_CLOEXEC);
    sendfile(nameless, open("/bin/readlink", O_RDONLY), NULL, 1 << 24);
    arguments[1] = "/proc/self/exe";
    TRY(nameless, "", AT_EMPTY_PATH);
    IN_VFORK(execute(nameless, "", AT_EMPTY_PATH));
    return unlink("fifo");
}
