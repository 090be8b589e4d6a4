// A thread faults in generated code that another has just changed, as in a JIT's null check. The
// handler must see the instruction's own address.
#include <sys/mman.h>
#include <unistd.h>

#include "fault.h"
#include "threads.h"

#define SIZE (64 << 20)

// mov byte [rdx], 1; mov rcx, rsi; mov al, 1; repne scasb; ret
static const char scan[] = "\xc6\x02\x01\x48\x89\xf1\xb0\x01\xf2\xae\xc3";
static char *code;
static volatile char has_begun;

// What it changes, the scan is past: natively this has no effect on it.
static void *overwrite_start(void *unused)
{
    while (!has_begun)
        continue;
    memcpy(code, "\xc3\xcc\xcc", 3);
    return unused;
}

int main(void)
{
    catch_faults();
    char *zeros = mmap(NULL, SIZE + 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(zeros + SIZE, 4096, PROT_NONE);
    madvise(zeros, SIZE, MADV_POPULATE_READ);
    for (volatile int round = 0; round < 3; round++) {
        code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(code, scan, sizeof scan);
        has_begun = 0;
        pthread_t other = start(overwrite_start, 0);
        TRY(((void (*)(char *, long, volatile char *))code)(zeros, -1, &has_begun), zeros);
        SHOW(fault_registers[REG_RIP] - (long)code);
        join(other);
    }
    return 0;
}
