// Access control lists and an inode's flags: how they are kept, handed down and enforced.
#include "children.h"
#include <fcntl.h>
#include <grp.h>
#include <linux/fs.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#define ACCESS "system.posix_acl_access"
#define DEFAULT "system.posix_acl_default"
#define SET(path, name, ...) set_list(path, name, (struct entry[]){__VA_ARGS__, {0, 0, 0}})

enum { OWNER = 1, USER = 2, OWNING_GROUP = 4, GROUP = 8, MASK = 16, OTHER = 32 };

struct entry { uint16_t tag, rights; uint32_t id; };
static struct { uint32_t version; struct entry entries[8]; } list = {.version = 2};

static int set_list(const char *path, const char *name, const struct entry *entries)
{
    int count = 0;
    for (; entries[count].tag; count++)
        list.entries[count] = entries[count];
    return setxattr(path, name, &list, 4 + 8 * count, 0);
}

static void describe(const char *path)
{
    struct stat status;
    stat(path, &status);
    printf("%s: %o", path, status.st_mode);
    for (const char **name = (const char *[]){ACCESS, DEFAULT, NULL}; *name; name++) {
        long size = getxattr(path, *name, &list, sizeof list);
        printf(" |");
        for (struct entry *it = list.entries; it < list.entries + (size - 4) / 8; it++)
            printf(" %d:%d:%d", it->tag, (int)it->id, it->rights);
    }
    puts("");
}

static void try_as(int user, int group)
{
    IN_FORK(if (setgroups(0, NULL) || setgid(group) || setuid(user)) _exit(1);
            printf("%d.%d: %d %d\n", user, group, access("file", R_OK), access("file", W_OK));
            SHOW(removexattr("file", ACCESS)));
}

static void lists(void)
{
    if (SET("file", ACCESS, {OWNER, 6, 0}, {OWNING_GROUP, 4, 0}, {OTHER, 1, 0}) && errno == EOPNOTSUPP)
        SKIP("this file system has no access control lists");
    describe("file");
    SHOW(SET("file", ACCESS, {OWNER, 6, 0}, {USER, 6, 0}, {OWNING_GROUP, 0, 0}, {OTHER, 0, 0}));
    SHOW(SET("file", ACCESS, {OWNING_GROUP, 0, 0}, {OWNER, 6, 0}, {OTHER, 0, 0}));
    SHOW(SET("file", DEFAULT, {OWNER, 6, 0}, {OWNING_GROUP, 0, 0}, {OTHER, 0, 0}));
    SHOW(SET("file", ACCESS, {OWNER, 6, 0}, {USER, 6, 41}, {USER, 0, 42}, {OWNING_GROUP, 0, 0},
             {GROUP, 2, 51}, {MASK, 6, 0}, {OTHER, 4, 0}));
    describe("file");
    try_as(41, 50), try_as(42, 51), try_as(43, 51), try_as(43, 50);
    SHOW(chmod("file", 0640));
    describe("file");
    try_as(41, 50);
    SHOW(removexattr("file", ACCESS));
    SHOW(removexattr("file", ACCESS));
    describe("file");

    umask(077);
    SHOW(mkdir("tree", 0777));
    SHOW(SET("tree", DEFAULT, {OWNER, 7, 0}, {USER, 5, 41}, {OWNING_GROUP, 5, 0}, {MASK, 7, 0}, {OTHER, 4, 0}));
    SHOW(close(creat("tree/file", 0666)) | mkdir("tree/inner", 0750) | mkfifo("tree/fifo", 0640));
    describe("tree"), describe("tree/file"), describe("tree/inner"), describe("tree/fifo");
}

static int set_flags(int fd, int wanted)
{
    int flags = 0, all = FS_IMMUTABLE_FL | FS_APPEND_FL | FS_NODUMP_FL;
    ioctl(fd, FS_IOC_GETFLAGS, &flags);
    printf("flags were %x\n", flags & all);
    return ioctl(fd, FS_IOC_SETFLAGS, &(int){(flags & ~all) | wanted});
}

static void try_changes(void)
{
    SHOW(close(open("tree/file", O_WRONLY)));
    SHOW(close(open("tree/file", O_WRONLY | O_APPEND)));
    SHOW(truncate("tree/file", 0));
    SHOW(chmod("tree/file", 0660));
    SHOW(link("tree/file", "second"));
    SHOW(unlink("second"));
    SHOW(setxattr("tree/file", "user.name", "", 0, 0));
    SHOW(rename("tree/file", "tree/moved") || rename("tree/moved", "tree/file"));
}

static void flags(void)
{
    int file = open("tree/file", O_RDONLY), tree = open("tree", O_RDONLY);
    for (int *flag = (int[]){FS_IMMUTABLE_FL, FS_APPEND_FL, FS_NODUMP_FL, 0}; *flag; flag++)
        SHOW(set_flags(file, *flag)), try_changes();
    SHOW(set_flags(tree, FS_APPEND_FL));
    SHOW(close(creat("tree/new", 0600)));
    SHOW(unlink("tree/new"));
    SHOW(set_flags(tree, FS_NODUMP_FL));
    SHOW(set_flags(open("tree/newer", O_CREAT, 0600), 0));
}

int main(void)
{
    SHOW(close(creat("file", 0600)) | chmod(".", 0755));
    lists();
    flags();
    return 0;
}
