// /proc/self/exe leads to the program's file, also after that is renamed or deleted.
#include <sys/stat.h>

#include "children.h"
#include "self.h"

static struct stat own;

static int is_own(int result, const struct stat *found)
{
    return result == 0 && found->st_dev == own.st_dev && found->st_ino == own.st_ino;
}

static void show_name(void)
{
    puts(strrchr(target_at(AT_FDCWD, "/proc/self/exe"), '/'));
    fflush(stdout);
}

static void look(void)
{
    int self = open("/proc/self", O_PATH);
    struct stat found;
    struct statx extended;
    show_name();
    puts(strrchr(target_at(self, "exe"), '/'));
    puts(strrchr(target_at(open("/proc/self/exe", O_PATH | O_NOFOLLOW), ""), '/'));
    CHECK(is_own(stat("/proc/thread-self/exe", &found), &found));
    CHECK(is_own(fstatat(self, "task/../exe", &found, 0), &found));
    CHECK(is_own(fstat(openat(self, "exe", O_RDONLY), &found), &found));
    CHECK(is_own(fstat(open("link", O_RDONLY), &found), &found));
    CHECK(!statx(self, "exe", 0, STATX_INO, &extended) && extended.stx_ino == own.st_ino);
    SHOW(lstat("/proc/self/exe", &found) + found.st_mode);
    SHOW(open("/proc/self/exe", O_RDONLY | O_NOFOLLOW));
    SHOW(readlink("/proc/self/exe", text, 3));
    SHOW(readlink("/proc/self/exe", text, 0));
}

int main(int argc, char **argv)
{
    if (argc == 1) {
        int copy = creat("copy", 0700);
        CHECK(write(copy, text, load("/proc/self/exe")) > 0 && !close(copy));
        return execl("./copy", "copy", "look", NULL);
    }
    if (!strcmp(argv[1], "name")) {
        show_name();
        return 0;
    }
    SHOW(stat("copy", &own) + symlink("/proc/self/exe", "link"));
    look();
    SHOW(chmod("copy", 0600) + access("/proc/self/exe", R_OK));
    SHOW(access("/proc/self/exe", X_OK));
    SHOW(chmod("copy", 0700) + rename("copy", "moved"));
    IN_FORK(show_name());
    SHOW(unlink("moved"));
    look();
    IN_FORK(execl("link", "link", "name", NULL));
    IN_VFORK(execveat(open("/proc/self", O_PATH), "exe", (char *[]){"", "name", NULL}, environ, 0));
    return 0;
}
