// Goes to an address that the test names, in each way that there is.
#include <signal.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "attack.h"

static uintptr_t target;

static void call(void)
{
    ((void (*)(void))target)();
}

static void jump(void)
{
    __asm__ volatile("call 1f; jmp 2f; 1: jmp *%0; 2:" : : "r"(target));
}

static void ret(void)
{
    __asm__ volatile("call 1f; jmp 2f; 1: push %0; ret; 2:" : : "r"(target));
}

static void far_return(void)
{
    __asm__ volatile("call 1f; jmp 2f; 1: push $0x33; push %0; lretq; 2:" : : "r"(target));
}

static void handler(void)
{
    signal(SIGUSR1, (void (*)(int))target);
    raise(SIGUSR1);
}

static void redirect(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_RSP] -= 8;
    *(greg_t *)registers[REG_RSP] = registers[REG_RIP];
    registers[REG_RIP] = target;
}

static void signal_return(void)
{
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = redirect, .sa_flags = SA_SIGINFO}, NULL);
    __asm__ volatile("int3");
}

// Once the translator has met the runtime's signal trampoline, it does not ask about it again.
static void call_after_a_signal(void)
{
    signal(SIGTRAP, (void (*)(int))(void (*)(void))getpid);
    __asm__ volatile("int3");
    call();
}

static void direct_jump(void)
{
    char *code = new_pages(1, ANY_ACCESS);
    int32_t distance = target - (uintptr_t)(code + 6);
    memcpy(mempcpy(code, "\x90\xe9", 2), &distance, 4);
    printf("%p\n", code + 1);
    ((void (*)(void))code)();
}

// Runs off the highest page below the target that the program can map.
static void fall_through(void)
{
    char *page = (char *)(target & -PAGE);
    while (mmap(page, PAGE, ANY_ACCESS, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page)
        page -= PAGE;
    ((void (*)(void))memset(page, 0x90, PAGE))();
}

static void call_in_vfork_child(void)
{
    int status;
    if (vfork() == 0) {
        call();
        _exit(0);
    }
    wait(&status);
    puts(WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : "exited");
}

static void on_fault(int signal)
{
    puts(sigabbrev_np(signal));
    _exit(0);
}

int main(int count, char **arguments)
{
    const struct attack attacks[] = {
        ATTACK(call),
        ATTACK(jump),
        ATTACK(ret),
        ATTACK(far_return),
        ATTACK(handler),
        ATTACK(signal_return),
        ATTACK(call_after_a_signal),
        ATTACK(direct_jump),
        ATTACK(fall_through),
        ATTACK(call_in_vfork_child),
        {0},
    };
    setvbuf(stdout, NULL, _IONBF, 0);
    signal(SIGSEGV, on_fault);
    signal(SIGILL, on_fault);
    target = ask_for_address();
    return run_named(arguments[count - 1], attacks);
}
