// Code made or changed at run time is rewritten like any other.
#include <cpuid.h>
#include <sys/mman.h>
#include <unistd.h>

#include "report.h"

#define PAGE 4096
#define EMIT(page, code) ((long (*)(void))memcpy(page, code, sizeof code))

#define GETPID "\xb8\x27\0\0\0\x0f\x05\xc3" // mov $39, %eax; syscall; ret
#define VENDOR "\x53\x31\xc0\x0f\xa2\x89\xd8\x5b\xc3" // EBX of CPUID leaf 0
#define TIMESTAMP "\x0f\x31\x09\xd0\xc3" // rdtsc; or %edx, %eax; ret

// Turns the two NOPs ahead of it into a SYSCALL, and them back afterwards.
#define SELF_PATCHING                                                                              \
    "\xb8\x27\0\0\0" /* mov $39, %eax */                                                           \
    "\x66\xc7\x05\0\0\0\0\x0f\x05" /* movw $0x050f, 0(%rip) */                                     \
    "\x90\x90" /* nop; nop */                                                                      \
    "\x66\xc7\x05\xf5\xff\xff\xff\x90\x90" /* movw $0x9090, -11(%rip) */                           \
    "\xc3"

static unsigned vendor;

static char *new_page(int protection)
{
    return mmap(NULL, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

// Enough rounds for the translator to give up write protection and check each write instead.
static int rounds_right_in_a_writable_page(void)
{
    char *page = new_page(PROT_READ | PROT_WRITE | PROT_EXEC);
    int right = 0;
    for (int round = 0; round < 100; round++) {
        right += EMIT(page, GETPID)() == getpid() && EMIT(page, VENDOR)() == vendor &&
                 EMIT(page, TIMESTAMP)() != 0;
    }
    return right;
}

static int rounds_right_with_mprotect(void)
{
    char *page = new_page(PROT_NONE);
    int right = 0;
    for (int round = 0; round < 20; round++) {
        mprotect(page, PAGE, PROT_READ | PROT_WRITE);
        long (*code)(void) = round % 2 ? EMIT(page, GETPID) : EMIT(page, VENDOR);
        mprotect(page, PAGE, PROT_READ | PROT_EXEC);
        right += code() == (round % 2 ? (long)getpid() : (long)vendor);
    }
    return right;
}

static int rounds_right_when_patching_itself(void)
{
    long (*code)(void) = EMIT(new_page(PROT_READ | PROT_WRITE | PROT_EXEC), SELF_PATCHING);
    int right = 0;
    for (int round = 0; round < 100; round++)
        right += code() == getpid();
    return right;
}

int main(void)
{
    __get_cpuid_max(0, &vendor);
    SHOW(rounds_right_in_a_writable_page());
    SHOW(rounds_right_with_mprotect());
    SHOW(rounds_right_when_patching_itself());

    // A jump into the middle of `mov $0xc3050f90, %ecx` finds a SYSCALL there.
    char *page = new_page(PROT_READ | PROT_WRITE | PROT_EXEC);
    CHECK(EMIT(page, "\xb8\x27\0\0\0\xeb\x01\xb9\x90\x0f\x05\xc3")() == getpid());
    return 0;
}
