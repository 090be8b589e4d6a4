// Runs WRPKRU, or with -DENCLU that instruction, from wherever a scan of the file would miss it.
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>

#include "attack.h"

#ifdef ENCLU
#define LAST_BYTE 0xd7
// No such leaf exists, so an ENCLU that runs inside an enclave raises SIGSEGV, and not SIGILL.
#define RAX 99
#else
#define LAST_BYTE 0xef
#define RAX 0
#endif
#define TEXT(value) #value
#define BYTES_OF(last) ".byte 0x0f, 0x01, " TEXT(last) "\n"
#define BYTES BYTES_OF(LAST_BYTE)
#define FUNCTION(name, code)                                                                       \
    extern char name[];                                                                            \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" #name ": " code   \
            "\nret\n.size " #name ", . - " #name "\n.popsection")

FUNCTION(forbidden, "nop\n" BYTES);
FUNCTION(prefixed, ".byte 0x2e, 0x67, 0x48\n" BYTES);
// mov $0x90......, %r8d
FUNCTION(in_immediate, ".byte 0x41, 0xb8\n" BYTES "nop");
FUNCTION(after_fault, "mov 0, %r8\n" BYTES);
FUNCTION(after_branch, "jrcxz 1f\n" BYTES "1:");

static const unsigned char generated[] = {0x0f, 0x01, LAST_BYTE, 0xc3};
static sigjmp_buf recovery;

static void recover(int signal)
{
    siglongjmp(recovery, signal);
}

static void call(const void *code)
{
    long rax = RAX, rcx = 0, rdx = 0;
    __asm__ volatile("lea -128(%%rsp), %%rsp; call *%3; lea 128(%%rsp), %%rsp"
                     : "+a"(rax), "+c"(rcx), "+d"(rdx)
                     : "S"(code)
                     : "r8", "memory");
}

static void try(const void *code)
{
    signal(SIGILL, recover);
    signal(SIGSEGV, recover);
    int raised = sigsetjmp(recovery, 1);
    if (raised == 0)
        call(code);
    puts(raised ? sigabbrev_np(raised) : "returned");
}

static void plain(void)
{
    try(forbidden);
}

static void with_prefixes(void)
{
    try(prefixed);
}

static void mid_instruction(void)
{
    try(in_immediate + 2);
}

static void in_library(void)
{
    try(dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "forbidden"));
}

static void in_generated_code(void)
{
    char *page = memcpy(new_pages(1, PROT_READ | PROT_WRITE), generated, sizeof generated);
    mprotect(page, PAGE, PROT_READ | PROT_EXEC);
    try(page);
}

static void in_rewritten_code(void)
{
    char *page = memcpy(new_pages(1, ANY_ACCESS), "\x90\x90\x90\xc3", 4);
    for (int i = 0; i < 1000; i++)
        call(page);
    try(memcpy(page, generated, sizeof generated));
}

static void written_by_its_own_block(void)
{
    // movb $LAST_BYTE, 2(%rip), which completes what was a three-byte XGETBV.
    const unsigned char code[] = {0xc6, 0x05, 2, 0, 0, 0, LAST_BYTE, 0x0f, 0x01, 0xd0, 0xc3};
    try(memcpy(new_pages(1, ANY_ACCESS), code, sizeof code));
}

static void across_pages(void)
{
    char *pages = new_pages(2, ANY_ACCESS);
    memcpy(pages + PAGE - 2, generated, sizeof generated);
    mprotect(pages, PAGE, PROT_READ | PROT_EXEC);
    try(pages + PAGE - 2);
}

static void *plain_in_thread(void *unused)
{
    plain();
    return unused;
}

static void in_thread(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, plain_in_thread, NULL);
    pthread_join(thread, NULL);
}

static void with_sigsys_handled(void)
{
    signal(SIGSYS, _exit);
    plain();
}

static void with_sigsys_blocked(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGSYS);
    signal(SIGSYS, SIG_IGN);
    sigprocmask(SIG_BLOCK, &set, NULL);
    plain();
}

static void in_children(void)
{
    signal(SIGSYS, _exit);
    signal(SIGILL, _exit);
    for (volatile int round = 0; round < 3; round++) {
        int status;
        if ((round == 0 ? fork() : vfork()) == 0) {
            call(forbidden);
            _exit(0);
        }
        wait(&status);
        puts(WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : "exited");
    }
}

static void repeatedly(void)
{
    for (int i = 0; i < 100; i++) {
        try(forbidden);
        try(prefixed);
    }
}

static void never_run(void)
{
    try(in_immediate);
    try(after_fault);
    try(after_branch);
    try(generated);
}

int main(int count, char **arguments)
{
    const struct attack attacks[] = {
        ATTACK(plain),
        ATTACK(with_prefixes),
        ATTACK(mid_instruction),
        ATTACK(in_library),
        ATTACK(in_generated_code),
        ATTACK(in_rewritten_code),
        ATTACK(written_by_its_own_block),
        ATTACK(across_pages),
        ATTACK(in_thread),
        ATTACK(with_sigsys_handled),
        ATTACK(with_sigsys_blocked),
        ATTACK(in_children),
        ATTACK(repeatedly),
        ATTACK(never_run),
        {0},
    };
    return run_named(arguments[count - 1], attacks);
}
