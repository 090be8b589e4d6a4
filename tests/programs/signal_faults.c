// Faults carry the program's own pc, and Linux's codes and addresses.
#include <fenv.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include "fault.h"
#include <sys/mman.h>

extern char at_load[], at_divide[], at_ud2[], after_int3[], at_divss[], at_fwait[];
static char aligned[32] __attribute__((aligned(16)));

static void __attribute__((noinline)) load(long address)
{
    __asm__ volatile("at_load: mov (%0), %%eax" : : "c"(address) : "rax");
}

static int __attribute__((noinline)) overflow(int depth)
{
    volatile char frame[512];
    frame[0] = (char)depth;
    return depth < 0 ? 0 : overflow(depth + 1) + frame[0];
}

static void divide_x87(void)
{
    const short unmasked = 0x37b;
    __asm__ volatile("fldcw %0; fld1; fldz; fdivrp; at_fwait: fwait" : : "m"(unmasked));
}

// The handler skips the instruction and leaves a result, as a language runtime might.
static void skip(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_RIP] += 2;
    registers[REG_RAX] = registers[REG_RCX] + registers[REG_R11] + signal + (long)info->si_addr;
    registers[REG_EFL] |= 1;
}

int main(void)
{
    catch_faults();
    TRY(load(16), 0);
    CHECK(fault_registers[REG_RIP] == (greg_t)at_load && fault_registers[REG_RCX] == 16);
    SHOW(fault_registers[REG_TRAPNO]);
    SHOW(fault_registers[REG_ERR]);
    TRY(load(1L << 46 | 24), 0);
    TRY(POKE(MAP_FAILED), 0);
    TRY(load(1L << 60), 0);
    SHOW(fault_registers[REG_TRAPNO]);
    TRY(POKE(at_load), at_load);
    TRY(__asm__ volatile("movaps (%0), %%xmm0" : : "r"(aligned + 1) : "xmm0"), 0);
    TRY(__asm__ volatile("mov (%%rsp,%0), %%eax" : : "r"(1L << 60) : "rax"), 0);
    TRY(((void (*)(void))8)(), 0);
    SHOW(fault_registers[REG_RIP]);

    TRY(__asm__ volatile("xor %%ecx, %%ecx; at_divide: div %%ecx" ::: "rax", "rcx", "rdx"), at_divide);
    TRY(__asm__ volatile("at_ud2: ud2"), at_ud2);
    TRY(__asm__ volatile("int3; after_int3:"), 0);
    CHECK(fault_registers[REG_RIP] == (greg_t)after_int3);
    _mm_setcsr(0x1f80 & ~_MM_MASK_DIV_ZERO);
    TRY(__asm__ volatile("at_divss: divss %1, %0" : : "x"(1.0f), "x"(0.0f)), at_divss);
    TRY(divide_x87(), at_fwait);

    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    SHOW(sigaltstack(&stack, NULL));
    TRY(overflow(0), fault_info.si_addr);

    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = skip, .sa_flags = SA_SIGINFO}, NULL);
    long total = 0;
    for (long round = 0; round < 300; round++) {
        long value;
        __asm__ volatile("mov $100, %%r11; clc; mov (%%rcx), %%eax; adc $0, %%rax"
                         : "=a"(value) : "c"(round) : "r11");
        total += value;
    }
    SHOW(total);
    return 0;
}
