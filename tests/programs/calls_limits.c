// The limits on data, address space and descriptors, which Ratel keeps for itself.
#include "children.h"
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { MIB = 1 << 20, WRITABLE = PROT_READ | PROT_WRITE };

static char *map(long size, int prot, int sharing)
{
    return mmap(NULL, size, prot, sharing | MAP_ANONYMOUS, -1, 0);
}

static void data(void)
{
    struct rlimit limit;
    SHOW(syscall(SYS_getrlimit, RLIMIT_DATA, &limit));
    limit.rlim_cur = 24 * MIB;
    SHOW(syscall(SYS_setrlimit, RLIMIT_DATA, &limit));
    char *first = map(16 * MIB, WRITABLE, MAP_PRIVATE), *closed = map(16 * MIB, 0, MAP_PRIVATE);
    CHECK(first != MAP_FAILED && closed != MAP_FAILED);
    CHECK(map(16 * MIB, WRITABLE, MAP_SHARED) != MAP_FAILED);
    SHOW(map(16 * MIB, WRITABLE, MAP_PRIVATE));
    SHOW(mprotect(closed, 16 * MIB, WRITABLE));
    SHOW(mremap(first, 16 * MIB, 32 * MIB, MREMAP_MAYMOVE));
    SHOW(sbrk(16 * MIB));
    CHECK(sbrk(MIB) != (void *)-1);
    CHECK(mmap(first, 16 * MIB, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == first);
    IN_FORK(SHOW(map(16 * MIB, WRITABLE, MAP_PRIVATE)));
    SHOW(mprotect(first, 16 * MIB, PROT_READ));
    SHOW(mprotect(closed, 16 * MIB, WRITABLE));
    limit.rlim_cur = 48 * MIB;
    SHOW(setrlimit(RLIMIT_DATA, &limit));
    SHOW(mprotect(first, 16 * MIB, WRITABLE));
}

// Only a privileged process can undo this.
static void lower_and_raise(int resource, rlim_t low)
{
    struct rlimit limit = {low, low};
    SHOW(setrlimit(resource, &limit));
    limit = (struct rlimit){2 * low, 2 * low};
    SHOW(setrlimit(resource, &limit));
    SHOW(getrlimit(resource, &limit));
    printf("%lu %lu\n", limit.rlim_cur, limit.rlim_max);
}

int main(void)
{
    data();
    lower_and_raise(RLIMIT_DATA, 64 * MIB);
    lower_and_raise(RLIMIT_AS, 1L << 32);
    lower_and_raise(RLIMIT_NOFILE, 50);
    SHOW(dup2(1, 70));
    return 0;
}
