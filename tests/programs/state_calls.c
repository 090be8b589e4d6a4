// A call changes only RAX, RCX and R11, however it is answered, and goes on at the right place.
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

#define EACH_VECTOR ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"

struct state {
    unsigned char vectors[16][32];
    unsigned mxcsr;
    double x87;
};

static void clobber(int signal)
{
    (void)signal;
    __asm__ volatile("vzeroall; fninit");
}

static void survives(const char *name, long number, long first, long second, long third)
{
    struct state before = {.mxcsr = 0x7f80, .x87 = 1.5}, after = {0};
    unsigned usual = 0x1f80;
    uint64_t rcx, r11, flags, next;
    for (size_t at = 0; at < sizeof before.vectors; at++)
        before.vectors[at / 32][at % 32] = at * 7 + at / 256 + 1;
    __asm__ volatile(EACH_VECTOR "vmovdqu 32*\\n(%[before]), %%ymm\\n\n.endr\n"
                     "ldmxcsr 512(%[before]); fldl 520(%[before]); stc; std\n"
                     "syscall\n"
                     "1: mov %%r11, %[r11]; lea -128(%%rsp), %%rsp; pushfq; pop %[flags]\n"
                     "lea 128(%%rsp), %%rsp; cld; lea 1b(%%rip), %[next]\n" EACH_VECTOR
                     "vmovdqu %%ymm\\n, 32*\\n(%[after])\n.endr\n"
                     "stmxcsr 512(%[after]); fstpl 520(%[after]); ldmxcsr %[usual]"
                     : "+a"(number), "=&c"(rcx), [r11] "=&r"(r11), [flags] "=&r"(flags),
                       [next] "=&r"(next)
                     : "D"(first), "S"(second), "d"(third), [before] "r"(&before),
                       [after] "r"(&after), [usual] "m"(usual)
                     : "r11", "memory", "xmm0", "xmm1", "xmm2", "xmm3");
    printf("%s: vectors %d, mxcsr %#x, x87 %g, rcx %d, r11 %d, carry and direction %#lx\n", name,
           !memcmp(before.vectors, after.vectors, sizeof after.vectors), after.mxcsr, after.x87,
           rcx == next, r11 == flags, flags & 0x401);
}

// The call reads new code over itself and over what follows it.
static void overwritten_by_its_own_call(void)
{
    // xor %eax, %eax; syscall; mov $1, %eax; ret
    static const char old[] = "\x31\xc0\x0f\x05\xb8\x01\0\0\0\xc3";
    static const char new[] = "\x0f\x0b\x0f\x0b\xb8\x02\0\0\0\xc3";
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS,
                      -1, 0);
    int (*code)(int, void *, long) = memcpy(page, old, sizeof old), ends[2];
    SHOW(pipe(ends));
    SHOW(write(ends[1], new, sizeof new));
    SHOW(code(ends[0], page, 0));
    SHOW(code(ends[0], page, sizeof new));
}

// A buffer that one call has used may be gone at the next.
static void buffer_taken_away(void)
{
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SHOW(syscall(SYS_getrandom, page, 8, 0));
    SHOW(mprotect(page, 4096, PROT_READ));
    SHOW(syscall(SYS_getrandom, page, 8, 0));
    SHOW(syscall(SYS_rt_sigprocmask, SIG_BLOCK, page + 8, NULL, 8));
    SHOW(munmap(page, 4096));
    SHOW(syscall(SYS_rt_sigprocmask, SIG_BLOCK, page + 8, NULL, 8));
}

int main(void)
{
    overwritten_by_its_own_call();
    buffer_taken_away();
    if (!__builtin_cpu_supports("avx"))
        SKIP("this CPU has no AVX");
    int ends[2];
    char byte;
    SHOW(pipe(ends));
    handle(SIGUSR1, clobber, 0);
    handle(SIGALRM, clobber, 0);
    for (int round = 0; round < 2; round++) {
        survives("inside", SYS_getpid, 0, 0, 0);
        survives("outside", SYS_getppid, 0, 0, 0);
        survives("through the translator", SYS_brk, 0, 0, 0);
        survives("with a handler", SYS_kill, getpid(), SIGUSR1, 0);
        ualarm(2000, 2000);
        survives("interrupted", SYS_read, ends[0], (long)&byte, 1);
        ualarm(0, 0);
    }
    return 0;
}
