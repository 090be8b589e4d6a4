// What `mseal` forbids.
#include "newer.h"
#include <sys/mman.h>

#define MSEAL 462
#define PAGE 4096L

int main(void)
{
    if (exists(MSEAL)) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS;
        char *free = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
        char *writable = free + PAGE, *fixed = free + 2 * PAGE;
        EXPECT(mprotect(fixed, PAGE, PROT_READ) | munmap(fixed + PAGE, PAGE), 0);
        EXPECT(syscall(MSEAL, writable, 3 * PAGE, 0L), -ENOMEM);
        EXPECT(syscall(MSEAL, writable + 1, PAGE, 0L), -EINVAL);
        EXPECT(syscall(MSEAL, writable, PAGE, 1L), -EINVAL);
        EXPECT(syscall(MSEAL, writable, 2 * PAGE, 0L), 0);
        EXPECT(munmap(fixed, PAGE), -EPERM);
        EXPECT(mprotect(fixed, PAGE, PROT_WRITE), -EPERM);
        EXPECT(mmap(fixed, PAGE, PROT_READ, flags | MAP_FIXED, -1, 0), -EPERM);
        EXPECT(mremap(fixed, PAGE, 2 * PAGE, MREMAP_MAYMOVE), -EPERM);
        EXPECT(mremap(free, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, fixed), -EPERM);
        EXPECT(madvise(fixed, PAGE, MADV_DONTNEED), -EPERM);
        EXPECT(madvise(writable, PAGE, MADV_DONTNEED), 0);
        EXPECT(munmap(free, PAGE), 0);
    }
    puts("as expected");
}
