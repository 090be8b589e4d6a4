// Holes, residency, locks, and mappings that stay behind when they move.
#include "report.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, SIZE = 3 * PAGE, WRITABLE = PROT_READ | PROT_WRITE };

static char *map(int prot, int sharing, int fd)
{
    return mmap(NULL, SIZE, prot, sharing | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
}

static int filled_file(void)
{
    static char bytes[SIZE];
    int fd = memfd_create("filled", 0);
    SHOW(write(fd, memset(bytes, 'f', SIZE), SIZE));
    return fd;
}

static void punch(char *pages)
{
    memset(pages, 'm', SIZE);
    SHOW(madvise(pages + PAGE, PAGE, MADV_REMOVE));
    printf("%d %d %d\n", pages[PAGE - 1], pages[PAGE], pages[2 * PAGE]);
}

static void holes(void)
{
    int fd = filled_file();
    punch(map(WRITABLE, MAP_PRIVATE, -1));
    punch(map(WRITABLE, MAP_PRIVATE, fd));
    punch(map(WRITABLE, MAP_SHARED, -1));
    punch(map(WRITABLE, MAP_SHARED, fd));
    char bytes[2];
    SHOW(pread(fd, bytes, 2, PAGE - 1));
    printf("%d %d\n", bytes[0], bytes[1]);
}

static void show_residency(char *pages)
{
    unsigned char resident[3];
    SHOW(mincore(pages, SIZE, resident));
    printf("%d %d %d\n", resident[0], resident[1], resident[2]);
}

static void residency(void)
{
    int fd = filled_file();
    SHOW(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, PAGE, PAGE));
    show_residency(map(PROT_NONE, MAP_PRIVATE, fd));
    show_residency(map(PROT_NONE, MAP_SHARED, fd));
    show_residency(map(PROT_NONE, MAP_PRIVATE, -1));

    char *locked = map(WRITABLE, MAP_PRIVATE, -1);
    SHOW(mlock2(locked, SIZE, MLOCK_ONFAULT));
    SHOW(mlock(locked, SIZE));
    show_residency(locked);
    SHOW(munlock(locked, SIZE));
    SHOW(munmap(locked, PAGE));
    SHOW(mlock(locked, SIZE));
    SHOW(mlockall(0));
    SHOW(mlockall(MCL_FUTURE | MCL_ONFAULT));
    SHOW(munlockall());
}

static void move_out_of(char *old)
{
    enum { KEEP = MREMAP_MAYMOVE | MREMAP_DONTUNMAP };
    old[PAGE] = 'o';
    SHOW(mremap(old, SIZE, SIZE, MREMAP_DONTUNMAP, NULL));
    SHOW(mremap(old, SIZE, PAGE, KEEP, NULL));
    char *new = mremap(old, SIZE, SIZE, KEEP, NULL);
    printf("%d %d %d\n", old[PAGE], new[PAGE], new[0]);
    old[0] = 'n';
    CHECK(mremap(old, SIZE, SIZE, KEEP | MREMAP_FIXED, new) == new);
    printf("%d %d\n", old[0], new[0]);
}

static void code_stays_runnable(void)
{
    static const char give_seven[] = "\xb8\x07\0\0\0\xc3";
    char *old = map(WRITABLE | PROT_EXEC, MAP_PRIVATE, -1);
    SHOW(((int (*)(void))memcpy(old, give_seven, sizeof give_seven))());
    char *new = mremap(old, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    memcpy(old, give_seven, sizeof give_seven);
    old[1] = 8;
    printf("%d %d\n", ((int (*)(void))old)(), ((int (*)(void))new)());
}

static void second_addresses(void)
{
    char *first = map(WRITABLE, MAP_SHARED, -1);
    char *second = mremap(first + PAGE, 0, PAGE, MREMAP_MAYMOVE);
    if (SHOW(second == MAP_FAILED))
        return;
    *second = 's';
    SHOW(first[PAGE]);
    SHOW(mremap(first, 0, PAGE, 0));
    SHOW(mremap(map(WRITABLE, MAP_PRIVATE, -1), 0, PAGE, MREMAP_MAYMOVE));
    move_out_of(first);
}

// With an argument, it leaves out what needs public shared memory.
int main(int count, char **arguments)
{
    (void)arguments;
    holes();
    residency();
    move_out_of(map(WRITABLE, MAP_PRIVATE, -1));
    move_out_of(map(WRITABLE, MAP_PRIVATE, filled_file()));
    code_stays_runnable();
    if (count == 1)
        second_addresses();
    return 0;
}
