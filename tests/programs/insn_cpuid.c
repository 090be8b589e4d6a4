// CPUID answers, and changes nothing but its four registers.
#include <cpuid.h>

#include "insn_probe.h"

int main(void)
{
    unsigned eax, ebx, ecx, edx, vendor[3];
    __cpuid(0, eax, vendor[0], vendor[2], vendor[1]);
    printf("vendor %.12s\n", (char *)vendor);
    __cpuid(1, eax, ebx, ecx, edx);
    CHECK(edx & bit_SSE2);
    CHECK(ecx & bit_OSXSAVE);

    // The subleaf matters: 2 gives the size and the offset of the AVX state.
    __cpuid_count(0xd, 2, eax, ebx, ecx, edx);
    printf("AVX state: %u bytes at %u\n", eax, ebx);

#define CPUID_0 "push %%rbx; mov $0, %%eax; cpuid; pop %%rbx; "
    PROBE("push %%rbx; mov $-1, %%rbx; cpuid; or %%rbx, %%rax; or %%rcx, %%rax; or %%rdx, %%rax; "
          "shr $32, %%rax; pop %%rbx",
          0xffffffff00000000, 0);
    PROBE("stc; std; " CPUID_0 "pushf; cld; pop %%rax; and $0x401, %%eax", 0, 0);
    PROBE("mov %%rdi, %%r11; mov %%rdi, %%rsi; " CPUID_0 "lea (%%r11,%%rsi), %%rax", 0, 21);
    PROBE("mov %%rdi, -32(%%rsp); " CPUID_0 "mov -32(%%rsp), %%rax", 0, 42);
    PROBE("movq %%xmm0, %%rsi; movq %%rdi, %%xmm0; " CPUID_0
          "movq %%xmm0, %%rax; movq %%rsi, %%xmm0",
          0, 42);

    // Often enough to become a trace.
    int same = 0;
    for (int i = 0; i < 1000; i++) {
        __asm__ volatile("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(0));
        same += ebx == vendor[0];
    }
    SHOW(same);
    return 0;
}
