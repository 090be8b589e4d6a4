// Instructions that an enclave forbids raise the signal that they raise on any Linux machine.
#include "insn_probe.h"

static char buffer[16];

// The fault comes once the loop is hot enough to have become a trace.
static void fault_in_a_trace(void)
{
    PROBE("1: dec %%rdi; jnz 1b; inc %%rdi; dec %%rax; jnz 1b; in $0x80, %%al", 500, 500);
    PROBE("1: mov %%eax, %%esi; shr $10, %%esi; shl $3, %%esi; mov %%esi, %%es; inc %%eax; jmp 1b",
          0, 0);
    SHOW(probe_registers[REG_RAX]);
}

int main(void)
{
    PROBE("in $0x80, %%al", 0, 0);
    PROBE("nop; in (%%dx), %%eax", 0, 0);
    PROBE("out %%al, $0x80", 0, 0);
    PROBE("insb", 0, buffer);
    PROBE("rep insb", 0, buffer);
    PROBE("mov %%rdi, %%rsi; outsb", 0, buffer);
    PROBE("mov %%rdi, %%rsi; rep outsb", 0, buffer);
    PROBE("rdpmc", 0, 0);
    PROBE("hlt", 0, 0);
    PROBE("cli", 0, 0);
    PROBE("sysretq", 0, 0);
    PROBE("int $0", 0, 0);
    PROBE("nop; int $0x21", 0, 0);
    PROBE("int $0x81", 0, 0);
    PROBE("int $4", 0, 0);
    PROBE("int3", 0, 0);
    PROBE(".byte 0xcd, 3", 0, 0);
    PROBE("int1", 0, 0);
    PROBE("ud2", 0, 0);
    PROBE("nop; .byte 0xce", 0, 0); // INTO
    PROBE("encls", 0, 0);
    PROBE("vmfunc", 0, 0);
    fault_in_a_trace();
    return 0;
}
