// The CPU must not take the upper parts of the vector registers to be in use unless they are: SSE
// code then runs several times slower. And parts that are in use must be kept.
#include <cpuid.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"

// AVX, and ZMM_Hi256.
#define UPPER_PARTS (1 << 2 | 1 << 6)

static void ignore(int number)
{
    (void)number;
}

// Runs `code` between VZEROUPPER and XGETBV, and then again with a value in YMM7.
#define TRY(name, number, first, second, code)                                                     \
    do {                                                                                           \
        unsigned long state = number, unused = number, in[4] = {1, 2, 3, 4}, out[4];               \
        __asm__ volatile("vzeroupper; sub $128, %%rsp;" code "; add $128, %%rsp;"                  \
                         "mov $1, %%ecx; xgetbv"                                                   \
                         : "+a"(state)                                                             \
                         : "D"(first), "S"(second)                                                 \
                         : "rbx", "rcx", "rdx", "r11", "memory");                                  \
        __asm__ volatile("vmovdqu %4, %%ymm7; sub $128, %%rsp;" code "; add $128, %%rsp;"          \
                         "vmovdqu %%ymm7, %1; vzeroupper"                                          \
                         : "+a"(unused), "=m"(out)                                                 \
                         : "D"(first), "S"(second), "m"(in)                                        \
                         : "rbx", "rcx", "rdx", "r11", "xmm7", "memory");                          \
        printf("%s: in use %lx, kept %d\n", name, state & UPPER_PARTS, !memcmp(in, out, 32));      \
    } while (0)

int main(void)
{
    unsigned features, unused;
    __cpuid_count(0xd, 1, features, unused, unused, unused);
    if (!__builtin_cpu_supports("avx") || !(features & 4))
        SKIP("this CPU does not say which state is in use");
    char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *code = '\xc3';
    signal(SIGUSR1, ignore);
    long pid = getpid();

    TRY("new code", 0, code, 0, "call *%%rdi");
    TRY("changed code", 0, code, 0, "movw $0xc390, (%%rdi); call *%%rdi");
    TRY("CPUID", 0, 0, 0, "cpuid");
    TRY("POPF", 0, 0, 0, "pushf; popf");
    TRY("a call that stays inside", SYS_getpid, 0, 0, "syscall");
    TRY("a call to the host", SYS_getppid, 0, 0, "syscall");
    TRY("a call on memory", SYS_munmap, code, 4096, "syscall");
    TRY("a signal", SYS_kill, pid, SIGUSR1, "syscall");
    return 0;
}
