// `copy_tree FROM TO` copies what a directory holds, with links, modes, flags, extended attributes
// and times. It uses only the plainest calls, so that a fault of the file system's shows in the test of
// a program that meets it, and not in every test that copies files.
#include <err.h>
#include <fcntl.h>
#include <fts.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { MOST_LINKED = 100 };

static char buffer[1 << 16], to[PATH_MAX];

#define TRY(call) checked(call, #call)

static long checked(long result, const char *call)
{
    if (result < 0)
        err(1, "%s: %s", to, call);
    return result;
}

// The first copy of a file that has several names, or NULL if this is that one.
static const char *earlier_name(const struct stat *status)
{
    static struct { ino_t inode; char *name; } linked[MOST_LINKED];
    for (int i = 0; status->st_nlink > 1; i++) {
        if (i == MOST_LINKED)
            errx(1, "too many files have several names");
        if (!linked[i].name)
            return linked[i].inode = status->st_ino, linked[i].name = strdup(to), NULL;
        if (linked[i].inode == status->st_ino)
            return linked[i].name;
    }
    return NULL;
}

static void copy_contents(const char *from)
{
    int in = TRY(open(from, O_RDONLY)), out = TRY(open(to, O_WRONLY | O_CREAT | O_EXCL, 0600));
    for (long count; (count = TRY(read(in, buffer, sizeof buffer))) > 0;)
        if (TRY(write(out, buffer, count)) != count)
            errx(1, "%s: a short write", to);
    TRY(close(in) | close(out));
}

static void copy_extended_attributes(const char *from)
{
    char names[4096];
    long length = llistxattr(from, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        long size = TRY(lgetxattr(from, name, buffer, sizeof buffer));
        // What is lost here shows when the program looks for it.
        lsetxattr(to, name, buffer, size, 0);
    }
}

static void copy_flags(const char *from)
{
    int in = open(from, O_RDONLY), out = open(to, O_RDONLY), wanted = 0, flags = 0;
    ioctl(in, FS_IOC_GETFLAGS, &wanted);
    wanted &= FS_NODUMP_FL | FS_NOATIME_FL;
    if (wanted && ioctl(out, FS_IOC_GETFLAGS, &flags) == 0)
        ioctl(out, FS_IOC_SETFLAGS, &(int){flags | wanted});
    close(in), close(out);
}

// The times come last, since each other step may change them.
static void copy_attributes(const char *from, const struct stat *status)
{
    copy_extended_attributes(from);
    if (S_ISREG(status->st_mode) || S_ISDIR(status->st_mode))
        copy_flags(from);
    if (!S_ISLNK(status->st_mode))
        TRY(chmod(to, status->st_mode & 07777));
    struct timespec times[] = {status->st_atim, status->st_mtim};
    TRY(utimensat(AT_FDCWD, to, times, AT_SYMLINK_NOFOLLOW));
}

static void copy(const char *from, const struct stat *status)
{
    const char *earlier = earlier_name(status);
    if (earlier) {
        TRY(link(earlier, to));
    } else if (S_ISREG(status->st_mode)) {
        copy_contents(from);
    } else if (S_ISLNK(status->st_mode)) {
        buffer[TRY(readlink(from, buffer, PATH_MAX))] = 0;
        TRY(symlink(buffer, to));
    } else {
        TRY(mknod(to, status->st_mode, status->st_rdev));
    }
    copy_attributes(from, status);
}

int main(int count, char **words)
{
    if (count != 3)
        errx(2, "usage: copy_tree FROM TO");
    FTS *tree = fts_open((char *[]){words[1], NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    for (FTSENT *entry; (entry = fts_read(tree));) {
        snprintf(to, sizeof to, "%s%s", words[2], entry->fts_path + strlen(words[1]));
        if (entry->fts_info == FTS_ERR || entry->fts_info == FTS_DNR || entry->fts_info == FTS_NS)
            errx(1, "%s: %s", entry->fts_path, strerror(entry->fts_errno));
        if (entry->fts_info == FTS_DP)
            copy_attributes(entry->fts_path, entry->fts_statp);
        else if (entry->fts_info != FTS_D)
            copy(entry->fts_path, entry->fts_statp);
        else if (entry->fts_level > FTS_ROOTLEVEL)
            TRY(mkdir(to, 0700));
    }
    return 0;
}
