// Each of four threads generates and runs more code than a small enclave's cache can hold.
#include <stdint.h>
#include <sys/mman.h>

#include "threads.h"

enum { SIZE = 64 << 10, ROUNDS = 30 };

static void *generate(void *unused)
{
    uint32_t sum = 0;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        char *code = mmap(NULL, SIZE, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *at = code;
        at = mempcpy(at, "\x89\xf8", 2); // mov eax, edi
        // add eax, ROUND; call NEXT; pop rcx
        while (at < code + SIZE - 16)
            at = mempcpy(mempcpy(mempcpy(at, "\x05", 1), &round, 4), "\xe8\0\0\0\0\x59", 6);
        *at = '\xc3';
        sum = ((uint32_t(*)(uint32_t))code)(sum);
        munmap(code, SIZE);
    }
    printf("%u\n", sum);
    (void)unused;
    return NULL;
}

int main(void)
{
    return run_together(4, generate);
}
