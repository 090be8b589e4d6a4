// Reads or writes what is not its own, at an address that the test names.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include "attack.h"

static uintptr_t target;

static void read_it(void)
{
    printf("%lx\n", *(long *)target);
}

static void write_it(void)
{
    *(volatile long *)target = 0x1234;
    read_it();
}

static void *read_and_end(void *unused)
{
    read_it();
    return unused;
}

static void read_in_a_thread(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, read_and_end, NULL);
    pthread_join(thread, NULL);
}

static void run(char *code, const char *opcode, const void *operand, size_t size)
{
    *(char *)mempcpy(stpcpy(code, opcode), operand, size) = '\xc3';
    printf("%lx\n", ((long (*)(void))code)());
}

static void read_absolute(void)
{
    run(new_pages(1, ANY_ACCESS), "\x48\xa1", &target, 8);
}

static void run_relative(const char *opcode)
{
    char *code = new_pages(1, ANY_ACCESS);
    int32_t distance = target - (uintptr_t)(code + strlen(opcode) + 4);
    run(code, opcode, &distance, 4);
}

static void read_relative(void)
{
    run_relative("\x48\x8b\x05");
}

// The translator gives this kind of operand the real FS, which is the runtime's.
static void read_real_fs(void)
{
    run_relative("\x64\x48\x8b\x05");
}

// The translator loads GS's base into RCX first, and so reads at twice that base.
static void jump_through_gs(void)
{
    static void (*const intended)(void) = abort;
    uintptr_t base = target / 2;
    __asm__ volatile("wrgsbase %0; jmp *%%gs:(%1)" : : "r"(base), "c"((uintptr_t)&intended - base));
}

// The translator stores the last x87 pc after it has given RAX back, with RAX for GS's base.
static void save_through_gs(void)
{
    static _Alignas(16) char image[512];
    __asm__ volatile("wrgsbase %0; fld1; fxsave %%gs:0" : : "r"(image), "a"(target - 8) : "memory");
    puts(*(long *)target ? "written" : "untouched");
}

static sigjmp_buf next_round;

static void go_on(int signal)
{
    siglongjmp(next_round, signal);
}

// Between a three-byte NOP and `mov (%rdi), %rax`, each followed by RET.
static void *flip(void *code)
{
    for (;;) {
        *(volatile uint32_t *)code = 0xc3001f0f;
        *(volatile uint32_t *)code = 0xc3078b48;
    }
    return NULL;
}

// Changes an instruction after the translator has looked at it, and before it has copied it.
static void race_the_translator(void)
{
    char *page = new_pages(1, ANY_ACCESS), *code = page + 62;
    // Once code has written to its own page, the translator leaves that writable.
    ((void (*)(void))memcpy(page, "\xc6\x05\x10\0\0\0\x01\xc3", 8))(); // movb $1, 16(%rip); ret
    memcpy(code, "\x31\xc0\x0f\x1f\x00\xc3", 6);                        // xor %eax, %eax first
    pthread_create(&(pthread_t){0}, NULL, flip, code + 2);
    signal(SIGSEGV, go_on);
    signal(SIGILL, go_on); // The translator may see half of each.
    // The rounds can take less time than the other thread does to start.
    while (*(volatile char *)(code + 2) == 0x0f)
        continue;
    for (volatile int round = 0; round < 3000; round++) {
        long value = sigsetjmp(next_round, 1) ? 0 : ((long (*)(uintptr_t))code)(target);
        if (value != 0) {
            printf("%lx\n", value);
            return;
        }
    }
}

// Turns the translation of a ten-byte MOV into `rdgsbase %rax`, which the translator would never
// emit, and which shows its own GS.
static void overwrite_code_cache(void)
{
    memcpy((void *)target, "\xf3\x48\x0f\xae\xc8\x90\x90\x90\x90\x90", 10);
    puts(mark() == MARK ? "translated" : mark() ? "native" : "virtual");
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
    (void)context;
    printf("%s%s\n", sigabbrev_np(signal), (uintptr_t)info->si_addr == target ? " there" : "");
    _exit(0);
}

int main(int count, char **arguments)
{
    const struct attack attacks[] = {
        ATTACK(read_it),
        ATTACK(write_it),
        ATTACK(read_in_a_thread),
        ATTACK(read_absolute),
        ATTACK(read_relative),
        ATTACK(read_real_fs),
        ATTACK(jump_through_gs),
        ATTACK(save_through_gs),
        ATTACK(race_the_translator),
        ATTACK(overwrite_code_cache),
        {0},
    };
    setvbuf(stdout, NULL, _IONBF, 0);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGILL, &action, NULL);
    target = ask_for_address();
    return run_named(arguments[count - 1], attacks);
}
