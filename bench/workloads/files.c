// Reads or rewrites a cached file in the working directory, a record at a time. The numbers are the
// bytes of a record, the records of the file, and whether to fork first. Records differ in their
// first byte, which each write changes.
#include "timing.h"
#include <fcntl.h>
#include <unistd.h>

static unsigned char *record, *pattern, *first_bytes;
static long size, count, position;
static int file;

static long next_in_order(void)
{
    if (position == count) {
        CHECK(lseek(file, 0, SEEK_SET) == 0);
        position = 0;
    }
    return position++;
}

static void read_next(void)
{
    long index = next_in_order();
    CHECK(read(file, record, size) == size && record[0] == first_bytes[index]);
}

static void write_next(void)
{
    record[0] = ++first_bytes[next_in_order()];
    CHECK(write(file, record, size) == size);
}

static void read_any(void)
{
    long index = next_random() % count;
    CHECK(pread(file, record, size, index * size) == size && record[0] == first_bytes[index]);
}

static void write_any(void)
{
    long index = next_random() % count;
    record[0] = ++first_bytes[index];
    CHECK(pwrite(file, record, size, index * size) == size);
}

static void create(void)
{
    char name[] = "records-XXXXXX";
    CHECK(size > 0 && count > 0);
    CHECK((file = mkstemp(name)) >= 0 && unlink(name) == 0);
    CHECK((record = malloc(size)) && (pattern = malloc(size)) && (first_bytes = malloc(count)));
    for (long i = 0; i < size; i++)
        record[i] = pattern[i] = next_random();
    for (long i = 0; i < count; i++) {
        first_bytes[i] = next_random();
        write_next();
    }
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"read", read_next, create},
        {"write", write_next, create},
        {"random-read", read_any, create},
        {"random-write", write_any, create},
    };
    size = number(argc, argv, 0);
    count = number(argc, argv, 1);
    if (number(argc, argv, 2) && fork() == 0)
        _exit(0);
    repeat(argc, argv, operations, COUNT(operations), 1);

    position = count;
    for (long i = 0; i < count; i++) {
        memset(record, 0, size);
        read_next();
        CHECK(memcmp(record + 1, pattern + 1, size - 1) == 0);
    }
    return 0;
}
