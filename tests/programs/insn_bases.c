// The program has FS and GS bases of its own, although the real ones are in use.
#include <asm/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "insn_probe.h"

static unsigned long first[2] = {11, 12}, second[2] = {21, 22};

static unsigned long base(int code)
{
    unsigned long value = 1;
    return syscall(SYS_arch_prctl, code, &value) == 0 ? value : 1;
}

int main(void)
{
    unsigned long fs = base(ARCH_GET_FS);
    CHECK(fs == (unsigned long)__builtin_thread_pointer());
    SHOW(base(ARCH_GET_GS));
    PROBE("rdfsbase %%rax; sub %%rdi, %%rax", 1, fs);
    PROBE("rdfsbase %%eax; sub %%rdi, %%rax", -1, fs & 0xffffffff);
    PROBE("mov %%fs, %%eax", 1, 0);

    SHOW(syscall(SYS_arch_prctl, ARCH_SET_GS, first));
    PROBE("mov %%gs:8, %%rax", 0, 0);
    PROBE("rdgsbase %%rax; sub %%rdi, %%rax", 1, first);
    PROBE("wrgsbase %%rdi; mov %%gs:0, %%rax", 0, second);
    CHECK(base(ARCH_GET_GS) == (unsigned long)second);
    PROBE("wrgsbase %%edi; rdgsbase %%rax", 0, 0xffffffff12345678);
    PROBE("mov %%rdi, %%rcx; wrgsbase %%rcx; rdgsbase %%rax; sub %%rcx, %%rax", 1, first);
    PROBE("rdfsbase %%rsi; wrfsbase %%rdi; mov %%fs:8, %%rax; wrfsbase %%rsi", 0, second);
    PROBE("stc; wrgsbase %%rdi; rdgsbase %%rsi; setc %%al", 0, first);
    PROBE("mov %%edi, %%gs; rdgsbase %%rax", 1, 0x2b);

    PROBE("nop; wrfsbase %%rdi", 0, 1ul << 62);
    SHOW(syscall(SYS_arch_prctl, ARCH_SET_FS, 1ul << 62));
    SHOW(syscall(SYS_arch_prctl, ARCH_GET_FS, NULL));
    SHOW(syscall(SYS_arch_prctl, ARCH_GET_GS, "read-only"));
    CHECK(base(ARCH_GET_FS) == fs);
    return 0;
}
