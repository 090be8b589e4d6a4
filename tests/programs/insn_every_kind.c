// Has every kind of forbidden instruction translated, then waits for the end of stdin, so that
// test_illegal_instructions.py can look at the code cache. A UD2 keeps them from running.
#include <cpuid.h>
#include <sys/mman.h>
#include <unistd.h>

#include "insn_probe.h"

#define TRANSLATE(code) PROBE("ud2; " code, 0, 0)

int main(void)
{
    TRANSLATE("cpuid; rdtsc; rdtscp; rdpmc; getsec; vmcall; vmmcall; vmfunc");
    TRANSLATE("enclu; encls; enclv; rdpkru; wrpkru; xbegin 1f; 1:");
    TRANSLATE("rdfsbase %%rax; rdgsbase %%eax; wrfsbase %%rax; wrgsbase %%eax");
    TRANSLATE("sgdt (%%rdi); sidt (%%rdi); sldt %%eax; str (%%rdi); smsw %%rax");
    TRANSLATE("in $1, %%al; out %%al, $1; insb; rep insb; outsb; rep outsb");
    TRANSLATE("mov %%eax, %%ds; mov (%%rdi), %%ss; pop %%fs; pop %%gs");
    TRANSLATE("lss (%%rdi), %%eax; lfs (%%rdi), %%eax; lgs (%%rdi), %%eax");
    TRANSLATE("syscall");
    TRANSLATE("sysenter");
    TRANSLATE("int $0x80");
    TRANSLATE("int $0x21");
    TRANSLATE("int1");
    TRANSLATE("iretq");
    TRANSLATE("lretq");
    TRANSLATE("lretq $8");
    TRANSLATE("ljmp *(%%rdi)");
    TRANSLATE("lcall *(%%rdi)");

    // In a trace.
    unsigned eax, ebx, ecx, edx;
    for (int i = 0; i < 200; i++)
        __asm__ volatile("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(0));

    // In generated code: ud2; cpuid; rdtsc; syscall.
    static const char generated[] = "\x0f\x0b\x0f\xa2\x0f\x31\x0f\x05";
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS,
                      -1, 0);
    if (sigsetjmp(probe_exit, 1) == 0)
        ((void (*)(void))memcpy(page, generated, sizeof generated))();

    puts("translated");
    fflush(stdout);
    char byte;
    return read(0, &byte, 1);
}
