// Private and shared file mappings, and their coherence with the process's own reads and writes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fault.h"

#define PAGE 4096L
#define READ_WRITE (PROT_READ | PROT_WRITE)

static char *view;

static int byte_at(int fd, long offset)
{
    char byte = -1;
    return pread(fd, &byte, 1, offset) == 1 ? byte : -2;
}

static void private_mapping(int fd)
{
    view = mmap(NULL, 4 * PAGE, READ_WRITE, MAP_PRIVATE, fd, PAGE);
    SHOW(view[0] + view[PAGE + 9]);
    SHOW(view[PAGE + 10]);
    TRY(PEEK(view + 2 * PAGE + 3), view);
    SHOW(write(fd, view + 2 * PAGE, 1));
    view[0] = 'x';
    SHOW(byte_at(fd, PAGE));
    SHOW(madvise(view, PAGE, MADV_DONTNEED));
    SHOW(view[0]);
    munmap(view, 4 * PAGE);
}

static void shared_mapping(int fd)
{
    view = mmap(NULL, 4 * PAGE, READ_WRITE, MAP_SHARED, fd, 0);
    view[1] = 'b';
    SHOW(byte_at(fd, 1));
    view[2] = 'c';
    SHOW(pwrite(fd, "d", 1, 3) + lseek(fd, PAGE, SEEK_SET) + write(fd, "e", 1));
    printf("%.4s %.2s\n", view, view + PAGE);
    SHOW(pread(fd, view + PAGE + 1, 3, 1));
    SHOW(byte_at(fd, PAGE + 3));
    TRY(POKE(view + 3 * PAGE), view);
    SHOW(ftruncate(fd, 6 * PAGE));
    TRY(POKE(view + 3 * PAGE), view);
    view = mremap(view, 4 * PAGE, 6 * PAGE, MREMAP_MAYMOVE);
    view[5 * PAGE] = 'f';
    SHOW(msync(view, 6 * PAGE, MS_SYNC));
    SHOW(byte_at(fd, 3 * PAGE) + byte_at(fd, 5 * PAGE));
    view[4] = 'g';
    SHOW(munmap(view, PAGE));
    SHOW(byte_at(fd, 4));
    // This reaches the file only when the process exits.
    view[PAGE + 7] = 'h';
}

int main(void)
{
    catch_faults();
    static char contents[2 * PAGE + 10];
    memset(contents, 'a', sizeof contents);
    int fd = open("file", O_RDWR | O_CREAT, 0600);
    SHOW(write(fd, contents, sizeof contents));
    private_mapping(fd);
    shared_mapping(fd);

    int gone = open("gone", O_RDWR | O_CREAT, 0600), read_only = open("gone", O_RDONLY);
    SHOW(write(gone, "kept", 4));
    SHOW(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, read_only, 0));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open("gone", O_WRONLY), 0));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open(".", O_RDONLY), 0));
    view = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, read_only, 0);
    SHOW(mprotect(view, PAGE, READ_WRITE));
    SHOW(close(gone) + close(read_only) + unlink("gone"));
    puts(view);

    view = mmap(NULL, 2 * PAGE, READ_WRITE, MAP_PRIVATE, open("/dev/zero", O_RDWR), 0);
    SHOW(++view[PAGE]);
    view = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    SHOW(++view[0] + madvise(view, PAGE, MADV_DONTNEED));
    SHOW(view[0]);
    return 0;
}
