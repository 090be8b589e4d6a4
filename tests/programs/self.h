// Reads the files under /proc/self.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "report.h"

// What was read last, with a NUL after it.
static char text[1 << 20];

// Reads to the end and closes. Yields the length, or -1.
static inline long read_all(int fd)
{
    long length = 0, count = -1;
    while (fd >= 0 && (count = read(fd, text + length, sizeof text - 1 - length)) > 0)
        length += count;
    text[length] = 0;
    if (fd >= 0)
        close(fd);
    return count < 0 ? -1 : length;
}

static inline long load(const char *path)
{
    return read_all(open(path, O_RDONLY));
}

// Prints what was read, with | for a NUL.
static inline void show_text(const char *what, long length)
{
    printf("%s: %s", what, length < 0 ? strerrorname_np(errno) : "");
    for (long at = 0; at < length; at++)
        putchar(text[at] ? text[at] : '|');
    puts("");
    fflush(stdout);
}

// The number after a key, such as "VmRSS:", in what was read last.
static inline unsigned long value_of(const char *key, int base)
{
    return strtoul(strstr(text, key) + strlen(key), NULL, base);
}

// A field of the `stat` that was read last. The first is 1.
static inline unsigned long field(int number)
{
    char *at = strrchr(text, ')');
    while (number-- > 2)
        at = strchr(at, ' ') + 1;
    return strtoul(at, NULL, 10);
}

// Each use has a buffer of its own.
#define FORMAT(...)                                  \
    ({                                               \
        static char formatted_[PATH_MAX];            \
        snprintf(formatted_, PATH_MAX, __VA_ARGS__); \
        formatted_;                                  \
    })

// Where a link leads, or the error's name.
static inline const char *target_at(int directory, const char *path)
{
    static char target[PATH_MAX];
    long length = readlinkat(directory, path, target, sizeof target - 1);
    if (length < 0)
        return strerrorname_np(errno);
    target[length] = 0;
    return target;
}

static inline void show_directory(const char *path)
{
    DIR *directory = opendir(path);
    for (struct dirent *entry; (entry = readdir(directory));)
        printf("%s ", entry->d_name);
    puts("");
    fflush(stdout);
    closedir(directory);
}

static inline int count_entries(const char *path)
{
    DIR *directory = opendir(path);
    int count = -2;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}
