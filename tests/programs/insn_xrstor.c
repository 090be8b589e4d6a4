// XRSTOR loads what it is asked to, and leaves the registers and flags alone, even if it faults.
#include <asm/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "insn_probe.h"

#define SSE "mov $0x1234000000000002, %%rax; xor %%edx, %%edx; "
#define ROUND_TRIP(load) "movq %%rcx, %%xmm7; " SSE "xsave (%%rdi); pxor %%xmm7, %%xmm7; stc; " load

static _Alignas(64) __attribute__((used)) char image[16384];

int main(void)
{
    syscall(SYS_arch_prctl, ARCH_SET_GS, image - 64);
    PROBE(ROUND_TRIP("xrstor (%%rdi); adc $0, %%rax"), 0, image);
    PROBE(ROUND_TRIP("xrstor64 image(%%rip); movq %%xmm7, %%rax"), 0, image);
    PROBE(ROUND_TRIP("xrstor %%gs:64; movq %%xmm7, %%rax"), 0, image);
    PROBE(ROUND_TRIP("sub %%rax, %%rdi; xrstor (%%rdi, %%rax); movq %%xmm7, %%rax"), 0, image);
    PROBE(ROUND_TRIP("sub %%rcx, %%rdi; xrstor (%%rdi, %%rcx); movq %%xmm7, %%rax"), 0, image);
    PROBE(ROUND_TRIP("mov $1, %%al; xrstor (%%rdi); movq %%xmm7, %%rax"), 0, image);
    PROBE(SSE "xrstor (%%rdi)", 0, 64);
    SHOW(probe_registers[REG_RAX]);
    PROBE(SSE "xrstor64 8(%%rdi)", 0, image);
    SHOW(probe_registers[REG_RAX]);
    return 0;
}
