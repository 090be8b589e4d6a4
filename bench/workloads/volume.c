// Works on the names in the working directory. The number is how many files, or how many bytes.
#include "timing.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static long amount;

static void make_files(void)
{
    char name[40];
    for (long i = mkdir("tree", 0700) == 0 ? 0 : amount; i < amount; i++) {
        sprintf(name, "tree/%ld", i);
        CHECK(close(creat(name, 0600)) == 0);
    }
}

static void make_large_file(void)
{
    int file = open("large", O_WRONLY | O_CREAT | O_EXCL, 0600);
    CHECK(file < 0 || (posix_fallocate(file, 0, amount) == 0 && close(file) == 0));
}

static void rename_twice(void)
{
    CHECK(rename("tree", "moved") == 0 && rename("moved", "tree") == 0);
}

static void find_any(void)
{
    char name[40];
    sprintf(name, "tree/%ld", next_random() % amount);
    CHECK(access(name, R_OK) == 0);
}

static void change_any(void)
{
    int file = open("large", O_WRONLY);
    CHECK(pwrite(file, "x", 1, next_random() * 16 % amount) == 1 && close(file) == 0);
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"rename", rename_twice, make_files},
        {"find", find_any, make_files},
        {"change", change_any, make_large_file},
    };
    amount = number(argc, argv, 0);
    repeat(argc, argv, operations, COUNT(operations), 1);
    return 0;
}
