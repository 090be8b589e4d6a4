// String instructions whose counts exceed the guard of a small enclave under --isolate.
#include <sys/mman.h>

#include "fault.h"

#define SIZE (3L << 19)

static char *first, *second;

#define STRING(code, from, to, count)                                                              \
    do {                                                                                           \
        char *rsi = (from), *rdi = (to), is_equal;                                                 \
        long rcx = (count);                                                                        \
        __asm__ volatile("cmp %%eax, %%eax; " code "; cld; sete %3"                                \
                         : "+S"(rsi), "+D"(rdi), "+c"(rcx), "=d"(is_equal)                         \
                         : "a"(7)                                                                  \
                         : "memory", "cc");                                                        \
        printf("%s: %ld %ld %ld %d, %d\n", code, rsi - first, rdi - second, rcx, is_equal,         \
               memcmp(first, second, SIZE) == 0);                                                  \
    } while (0)

static void run_off(char *start, long step)
{
    if (step > 0)
        STRING("rep stosb", first, start, -1);
    else
        STRING("std; rep stosb", first, start, -1);
}

int main(void)
{
    // Each has a page without access on both sides.
    first = mmap(NULL, 2 * SIZE + 3 * 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    first += 4096;
    second = first + SIZE + 4096;
    mprotect(first, SIZE, PROT_READ | PROT_WRITE);
    mprotect(second, SIZE, PROT_READ | PROT_WRITE);
    for (long at = 0; at < SIZE; at++)
        first[at] = 8 + at % 101;

    STRING("rep movsb", first, second, SIZE);
    STRING("repe cmpsb", first, second, SIZE);
    second[1000] = 7;
    STRING("repe cmpsw", first, second, -1);
    STRING("repne scasb", first, second, -1);
    STRING("std; repne scasb", first, second + SIZE - 1, SIZE);
    STRING("rep stosl", first, second, SIZE / 4);
    STRING("std; rep movsq", first + SIZE - 8, second + SIZE - 8, SIZE / 8);

    catch_faults();
    TRY(run_off(second + SIZE - 100, 1), second);
    SHOW(fault_registers[REG_RCX]);
    TRY(run_off(second + 100, -1), second);
    SHOW(fault_registers[REG_RCX]);
    return 0;
}
