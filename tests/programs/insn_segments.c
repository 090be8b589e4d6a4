// Segment loads and far transfers, all of which an enclave forbids.
#include "insn_probe.h"

enum { KERNEL_DATA = 0x18, USER_DATA = 0x2b, USER_CODE = 0x33, IN_ABSENT_LDT = 0x1237 };

struct __attribute__((packed)) far_pointer {
    unsigned offset;
    unsigned short selector;
};

struct far_pointer good = {0x1234, USER_DATA}, bad = {0x1234, KERNEL_DATA};
__thread unsigned short thread_selector = USER_CODE;

static void loads(void)
{
    PROBE("mov %%edi, %%ds; mov %%ds, %%eax", 0, USER_DATA);
    PROBE("mov %%edi, %%ds; mov %%ds, %%eax", 1, 0);
    PROBE("mov %%di, %%es; mov %%es, %%eax", 0, USER_DATA & ~3);
    PROBE("mov %%edi, %%gs; mov %%gs, %%eax", 0, USER_CODE);
    PROBE("mov %%edi, %%ss", 0, USER_DATA);
    PROBE("mov %%edi, %%ecx; mov %%ecx, %%es; mov %%ecx, %%eax", 0, USER_DATA);
    PROBE("mov 4(%%rdi), %%es; mov %%es, %%eax", 0, &good);
    PROBE("mov good+4(%%rip), %%ds; mov %%ds, %%eax", 0, 0);
    PROBE("mov %%fs:thread_selector@tpoff, %%es; mov %%es, %%eax", 0, 0);
    PROBE("mov %%rsp, %%rax; push %%rdi; pop %%gs; sub %%rsp, %%rax", 0, USER_DATA);
    PROBE("mov %%rsp, %%rax; push %%di; popw %%gs; sub %%rsp, %%rax", 0, 0);
    PROBE("lgs (%%rdi), %%eax", -1, &good);
    PROBE("lss good(%%rip), %%eax", -1, 0);
    PROBE("lgs (%%rax), %%eax; mov %%gs, %%eax", &good, 0);
}

static void refused_loads(void)
{
    PROBE("mov %%edi, %%ds", 0, KERNEL_DATA);
    PROBE("nop; mov %%edi, %%es", 0, IN_ABSENT_LDT);
    PROBE("nop; mov %%edi, %%fs", 0, KERNEL_DATA);
    PROBE("mov %%edi, %%gs", 0, 0xfff8);
    PROBE("mov %%edi, %%ss", 0, 0);
    PROBE("mov %%edi, %%ss", 0, USER_CODE);
    PROBE("push %%rdi; pop %%fs", 0, KERNEL_DATA);
    PROBE("lfs (%%rdi), %%eax", 7, &bad);
    SHOW(probe_registers[REG_RAX]);
    PROBE("mov (%%rdi), %%ds", 0, NULL);
}

static void far_transfers(void)
{
    PROBE("push %%rdi; lea 1f(%%rip), %%rdx; push %%rdx; lretq; ud2; 1: inc %%eax", 0, USER_CODE);
    PROBE("mov %%rsp, %%rdx; push $0x2b; push %%rdx; pushf; push %%rdi; lea 1f(%%rip), %%rdx; "
          "push %%rdx; iretq; ud2; 1: inc %%eax",
          0, USER_CODE);
}

int main(void)
{
    loads();
    refused_loads();
    far_transfers();
    return 0;
}
