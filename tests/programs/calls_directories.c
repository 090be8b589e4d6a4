// Names, links, listings and notifications.
#include "report.h"
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static char text[2 * PATH_MAX];

static void list(const char *path)
{
    struct dirent **entries;
    int count = SHOW(scandir(path, &entries, NULL, alphasort));
    for (int i = 0; i < count; i++)
        printf("  %s %d\n", entries[i]->d_name, entries[i]->d_type);
}

static void many_entries(void)
{
    SHOW(mkdir("many", 0700));
    for (int i = 0; i < 1500; i++) {
        snprintf(text, sizeof text, "many/%0*d", 1 + i % 200, i);
        close(creat(text, 0600));
    }
    DIR *directory = opendir("many");
    long count = 0, letters = 0;
    for (struct dirent *entry; (entry = readdir(directory)); count++) {
        letters += strlen(entry->d_name);
        unlinkat(dirfd(directory), entry->d_name, 0);
    }
    printf("%ld entries, %ld letters\n", count, letters);
    rewinddir(directory);
    SHOW(syscall(SYS_getdents64, dirfd(directory), text, 8));
    SHOW(syscall(SYS_getdents, dirfd(directory), text, sizeof text));
    SHOW(rmdir("many"));
}

int main(void)
{
    struct stat status;
    SHOW(mkdir("a", 0700));
    int a = SHOW(open("a", O_RDONLY | O_DIRECTORY));
    int events = SHOW(inotify_init1(IN_NONBLOCK));
    int watch = SHOW(inotify_add_watch(events, "a", IN_CREATE));
    SHOW(mkdirat(a, "b", 0700));
    SHOW(read(events, text, sizeof text));
    puts(text + sizeof(struct inotify_event));
    SHOW(inotify_rm_watch(events, watch));

    SHOW(mknodat(a, "file", S_IFREG | 0600, 0));
    SHOW(mkfifo("a/fifo", 0600));
    SHOW(link("a/file", "a/hard"));
    SHOW(symlinkat("no/such/target", a, "soft"));
    SHOW(readlink("a/soft", text, 5));
    SHOW(readlinkat(a, "soft", text, sizeof text));
    printf("%.14s\n", text);
    SHOW(readlink("a/file", text, sizeof text));
    SHOW(stat("a/soft", &status));
    SHOW(lstat("a/soft", &status));
    SHOW(status.st_size);
    SHOW(renameat2(a, "hard", a, "file", RENAME_NOREPLACE));
    SHOW(rename("a/hard", "a/b/moved"));
    SHOW(fstatat(a, "b/moved", &status, 0));
    SHOW(status.st_nlink);
    SHOW(fstatat(a, "", &status, AT_EMPTY_PATH));
    SHOW(fstatat(900, "/", &status, 0));
    SHOW(fstatat(900, "a", &status, 0));
    SHOW(rmdir("a"));
    list("a");

    SHOW(fchdir(a));
    SHOW(chdir("b"));
    CHECK(getcwd(text, sizeof text) && !strcmp(text + strlen(text) - 4, "/a/b"));
    SHOW(syscall(SYS_getcwd, text, 2));
    SHOW(chdir("../.."));
    SHOW(unlink("a/fifo"));
    SHOW(unlink("a/soft"));

    memset(text, '/', PATH_MAX);
    text[PATH_MAX] = 0;
    SHOW(access(text, F_OK));
    SHOW(access(text + 1, F_OK));
    SHOW(symlink(text, "long"));
    SHOW(access("", F_OK));
    many_entries();
    return 0;
}
