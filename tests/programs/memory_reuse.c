// Memory that is new, freed, moved or dropped holds what Linux says, and the heap and stack grow.
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "report.h"

#define MIB (1L << 20)

static char *map(long size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int all_are(const char *bytes, long size, char value)
{
    return bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1);
}

static long use_stack(long depth)
{
    volatile char frame[4096];
    frame[0] = 1;
    return depth ? use_stack(depth - 1) + frame[0] : 0;
}

int main(void)
{
    int clean = 0;
    for (int round = 0; round < 40; round++) {
        char *block = map(64 * MIB);
        clean += all_are(block + round * MIB, MIB, 0);
        memset(block + round * MIB, 1, 2 * MIB);
        munmap(block, 64 * MIB);
    }
    SHOW(clean);

    char *block = map(3 * MIB);
    memset(block, 2, 3 * MIB);
    SHOW(madvise(block + MIB, MIB, MADV_DONTNEED));
    CHECK(all_are(block, MIB, 2) && all_are(block + MIB, MIB, 0));
    SHOW(mremap(block, MIB, 2 * MIB, 0));
    char *moved = mremap(block, MIB, 8 * MIB, MREMAP_MAYMOVE);
    CHECK(moved != block && all_are(moved, MIB, 2) && all_are(moved + MIB, 7 * MIB, 0));
    SHOW(madvise(block, MIB, MADV_DONTNEED));
    CHECK(mremap(moved, 8 * MIB, MIB, 0) == moved && mremap(moved, MIB, 2 * MIB, 0) == moved);
    CHECK(mremap(moved, MIB, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, block + MIB) == block + MIB);
    CHECK(all_are(block + MIB, 2 * MIB, 2));
    unsigned char resident[2];
    SHOW(mincore(block + MIB, 8192, resident));
    SHOW(resident[0] & resident[1] & 1);
    SHOW(mincore(block, 4096, resident));

    char *grown = NULL;
    for (long size = 4096; size <= 32 * MIB; size += 4096)
        (grown = realloc(grown, size))[size - 1] = (char)(size >> 12);
    SHOW(grown[5 * 4096 - 1]);

    char *start = sbrk(0);
    start += -(long)start & 4095;
    SHOW(brk(start + 2 * MIB));
    memset(start, 3, 2 * MIB);
    SHOW(brk(start + MIB) + brk(start + 2 * MIB));
    CHECK(all_are(start, MIB, 3) && all_are(start + MIB, MIB, 0));
    SHOW(brk((void *)(1L << 47)));

    SHOW(setrlimit(RLIMIT_STACK, &(struct rlimit){11 * MIB, 11 * MIB}));
    SHOW(use_stack(10 * 256));
    SHOW(setrlimit(RLIMIT_AS, &(struct rlimit){200 * MIB, 200 * MIB}));
    CHECK(map(300 * MIB) == MAP_FAILED && errno == ENOMEM);
    CHECK(map(MIB) != MAP_FAILED);
    return 0;
}
