// Registers, flags, vector and x87 state survive handlers that come at any instruction.
#include <immintrin.h>
#include <stdlib.h>

#include "report.h"
#include "signals.h"

static volatile int ticks, bad_starts;

static void clobber(int signal)
{
    unsigned long flags = __builtin_ia32_readeflags_u64();
    bad_starts += _mm_getcsr() != 0x1f80 || flags & 0x400;
    volatile long double scratch = signal;
    scratch *= scratch;
    _mm_setcsr(0x7f80);
    if (__builtin_cpu_supports("avx"))
        __asm__ volatile("vzeroall");
    else
        __asm__ volatile("pxor %xmm1, %xmm1");
    ticks++;
}

// Counts in every kind of register at once, with the direction and carry flags set.
static int stays_in_step(void)
{
    long wrong;
    __asm__ volatile("xor %%eax, %%eax; xor %%ecx, %%ecx; xor %%r11d, %%r11d; pxor %%xmm1, %%xmm1\n"
                     "pcmpeqq %%xmm2, %%xmm2; fldz; std; stc; movq $7, -64(%%rsp)\n"
                     "mov $20000, %%edx\n"
                     "1: lea 1(%%rax), %%rax; lea 1(%%rcx), %%rcx; lea 1(%%r11), %%r11\n"
                     "psubq %%xmm2, %%xmm1; fld1; faddp; dec %%edx; jnz 1b\n"
                     "adc -64(%%rsp), %%rax; cld; add %%rcx, %%rax; add %%r11, %%rax\n"
                     "movq %%xmm1, %%rcx; add %%rcx, %%rax; fistpq -64(%%rsp)\n"
                     "add -64(%%rsp), %%rax; sub $100008, %%rax"
                     : "=a"(wrong) : : "rcx", "rdx", "r11", "xmm1", "xmm2", "memory");
    return wrong == 0;
}

__attribute__((target("avx2"))) static int wide_stays_in_step(void)
{
    __m256i sum = _mm256_setzero_si256();
    for (int i = 0; i < 20000; i++) {
        sum = _mm256_add_epi64(sum, _mm256_set_epi64x(4, 3, 2, 1));
        __asm__ volatile("" : "+x"(sum));
    }
    // The upper half lives across a call and a handler too.
    __asm__ volatile("syscall" : "+x"(sum), "+a"((long){110}) : : "rcx", "r11");
    return sum[3] == 80000 && sum[0] == 20000;
}

int main(void)
{
    int wrong = 0;
    handle(SIGALRM, clobber, 0);
    _mm_setcsr(0x3f80);
    for (tick_every(700); ticks < 300;) {
        wrong += !stays_in_step();
        wrong += __builtin_cpu_supports("avx2") && !wide_stays_in_step();
    }
    tick_every(0);
    SHOW(wrong);
    SHOW(bad_starts);
    SHOW(_mm_getcsr() & ~0x3f);
    return 0;
}
