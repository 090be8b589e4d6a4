// All 32 vector registers and the masks survive whatever takes a thread out of its translation.
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

#define EACH_VECTOR                                                                                \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
#define EACH_MASK ".irp n,0,1,2,3,4,5,6,7\n"
#define LOAD(from)                                                                                 \
    EACH_VECTOR "vmovdqu64 64*\\n(" from "), %%zmm\\n\n.endr\n" EACH_MASK                          \
                "kmovw 2048+2*\\n(" from "), %%k\\n\n.endr\n"
#define STORE(to)                                                                                  \
    EACH_VECTOR "vmovdqu64 %%zmm\\n, 64*\\n(" to ")\n.endr\n" EACH_MASK                            \
                "kmovw %%k\\n, 2048+2*\\n(" to ")\n.endr\n"

static unsigned char before[2064], after[2064], junk[2064], *page;
static volatile int handled;

static void clobber(int signal)
{
    if (signal == SIGSEGV)
        mprotect(page, 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    __asm__ volatile(LOAD("%0") : : "r"(junk) : "memory");
    handled++;
}

#define SURVIVES(name, code)                                                                       \
    do {                                                                                           \
        memset(after, 0, sizeof after);                                                            \
        handled = 0;                                                                               \
        __asm__ volatile(LOAD("%0") code "\n" STORE("%1")                                          \
                         :                                                                         \
                         : "r"(before), "r"(after), "r"(page), "m"(handled)                        \
                         : "rax", "rbx", "rcx", "rdx", "r11", "memory");                           \
        printf("%s: %d\n", name, memcmp(before, after, sizeof after) == 0);                        \
    } while (0)

int main(void)
{
    // The C library's first use of YMM17 is in finding this name.
    puts(program_invocation_short_name);
    if (!__builtin_cpu_supports("avx512f"))
        SKIP("this CPU has no AVX-512");
    for (unsigned i = 0; i < sizeof before; i++)
        before[i] = i * 7 + i / 256 + 1;
    page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    handle(SIGSEGV, clobber, 0);
    handle(SIGALRM, clobber, 0);

    SURVIVES("a new block", "jz 1f; 1: jnz 2f; 2:");
    SURVIVES("a call", "mov $110, %%eax; syscall");
    SURVIVES("cpuid", "xor %%eax, %%eax; cpuid");
    SURVIVES("a fault", "movb $0xc3, (%2)");
    SURVIVES("rewritten code", "sub $128, %%rsp; call *%2; movb $0xc3, (%2); add $128, %%rsp");
    ualarm(2000, 2000);
    SURVIVES("signals", "1: cmpl $10, %3; jl 1b");
    ualarm(0, 0);
    return 0;
}
