// `futex_waitv` on words that processes share.
#include "children.h"
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

enum { WAITV = 449, WAKE = 1, SIZE_32 = 2, COUNT = 3 };

static struct { uint64_t value, address, flags; } list[COUNT];

static long wait_for_any(long milliseconds)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long rest = until.tv_nsec + milliseconds * 1000000;
    until = (struct timespec){until.tv_sec + rest / 1000000000, rest % 1000000000};
    return syscall(WAITV, list, COUNT, 0, &until, CLOCK_MONOTONIC);
}

int main(void)
{
    uint32_t *words = mmap(NULL, COUNT << 12, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < COUNT; i++)
        list[i].address = (uintptr_t)&words[i << 10], list[i].flags = SIZE_32;
    if (SHOW(wait_for_any(10)) && errno == ENOSYS && syscall(WAITV, NULL, 0, 0, 0, 0) && errno == ENOSYS)
        SKIP("this kernel lacks futex_waitv");
    list[2].value = 1;
    SHOW(wait_for_any(10));
    list[2].value = 0;
    for (int i = 0; i < COUNT; i++) {
        pid_t child = START_CHILD(fork, while (syscall(SYS_futex, list[i].address, WAKE, 1) == 0) usleep(1000));
        SHOW(wait_for_any(60000));
        SHOW(ending_of(child));
        SHOW(syscall(SYS_futex, list[(i + 1) % COUNT].address, WAKE, 1));
    }
    return 0;
}
