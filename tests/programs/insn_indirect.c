// Calls, returns and indirect jumps keep all state, find the right code, and let signals in.
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#include "report.h"

#define PAGE 4096
// Targets this far apart share a chain in the translator's table.
#define STRIDE 0x10000
#define TARGETS 8
#define ANY_ACCESS (PROT_READ | PROT_WRITE | PROT_EXEC)
#define ARITHMETIC_FLAGS 0x8d5

static char *new_targets(void *where)
{
    int placement = where ? MAP_FIXED_NOREPLACE : 0;
    return mmap(where, TARGETS * STRIDE, ANY_ACCESS, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
}

static void emit_return(char *at, int value)
{
    memcpy(at, "\xb8\0\0\0\0\xc3", 6); // mov $value, %eax; ret
    memcpy(at + 1, &value, 4);
}

static void each_target_is_itself(char *area)
{
    for (int target = 0; target < TARGETS; target++)
        emit_return(area + target * STRIDE, target);
    // Each round replaces another member of the chain.
    for (int round = 0; round <= TARGETS; round++) {
        for (int call = 0; call < 3 * TARGETS; call++)
            printf("%d", ((int (*)(void))(area + call % TARGETS * STRIDE))());
        putchar('\n');
        emit_return(area + round * 3 % TARGETS * STRIDE, 9 - round % 2);
    }
}

// Goes through each kind of transfer, with these flags, and says whether all is as it was.
static int keeps_state(uint64_t flags)
{
    uint64_t rax = 1, rcx = 2, after = flags, below;
    register uint64_t r11 __asm__("r11") = 3;
    __asm__ volatile("lea -256(%%rsp), %%rsp; push %3; popf; movq $4, -16(%%rsp)\n"
                     "call 1f; lea 1f(%%rip), %%rdx; call *%%rdx\n"
                     "lea 2f(%%rip), %%rdx; jmp *%%rdx\n"
                     "1: ret\n"
                     "2: pushf; pop %3; mov -16(%%rsp), %4; lea 256(%%rsp), %%rsp"
                     : "+a"(rax), "+c"(rcx), "+r"(r11), "+S"(after), "=D"(below)
                     :
                     : "rdx", "cc", "memory");
    return rax == 1 && rcx == 2 && r11 == 3 && below == 4 && (after & ARITHMETIC_FLAGS) == flags;
}

static sigjmp_buf escape;
static volatile int ticks, wrong_states;
static greg_t seen[NGREG];

static void on_tick(int signal, siginfo_t *info, void *context)
{
    (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (registers[REG_R12] != 0x5eed || ticks == 300)
        return;
    wrong_states += registers[REG_RAX] != 1 || registers[REG_RCX] != 2 || registers[REG_R11] != 3;
    if (++ticks == 300)
        siglongjmp(escape, signal);
}

// A ring of indirect jumps and returns, without one direct branch.
static int wrong_states_in_an_endless_ring(char *area)
{
    for (int target = 0; target < TARGETS; target++) {
        char *at = area + target * STRIDE, *next = area + (target + 1) % TARGETS * STRIDE;
        // mov $next, %rdx; then jmp *%rdx, or push %rdx; ret
        memcpy(at, "\x48\xba", 2);
        memcpy(at + 2, &next, 8);
        memcpy(at + 10, target % 2 ? "\xff\xe2" : "\x52\xc3", 2);
    }
    ticks = wrong_states = 0;
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO}, NULL);
    if (!sigsetjmp(escape, 1)) {
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
        __asm__ volatile("lea -128(%%rsp), %%rsp; mov $3, %%r11; mov $0x5eed, %%r12; jmp *%%rdx"
                         :
                         : "a"(1), "c"(2), "d"(area)
                         : "r11", "r12");
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    return wrong_states;
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
    (void)info;
    memcpy(seen, ((ucontext_t *)context)->uc_mcontext.gregs, sizeof seen);
    siglongjmp(escape, signal);
}

// Runs the code, after a branch that is not taken, on a stack that cannot be used.
static void fault_in(char *page, const char *name, const char *code)
{
    memcpy(page, "\x48\x85\xe4\x74\x7f\x90", 6); // test %rsp, %rsp; jz away; nop
    memcpy(page + 6, code, 5);
    if (!sigsetjmp(escape, 1)) {
        __asm__ volatile("mov $3, %%r11; mov $64, %%rsp; jmp *%%rdx"
                         :
                         : "a"(1), "c"(2), "d"(page)
                         : "r11");
    }
    printf("%s: at +%lld, rsp %lld, rax %lld, rcx %lld, r11 %lld\n", name,
           seen[REG_RIP] - (greg_t)page, seen[REG_RSP], seen[REG_RAX], seen[REG_RCX], seen[REG_R11]);
}

int main(void)
{
    static char stack[65536];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGSEGV,
              &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);

    int kept = 0;
    for (uint64_t flags = 0; flags <= ARITHMETIC_FLAGS; flags++)
        kept += keeps_state(flags & ARITHMETIC_FLAGS);
    SHOW(kept);

    // The translator has shorter code for addresses below 2 GiB.
    char *areas[] = {new_targets(NULL), new_targets((void *)0x4000000)};
    for (int area = 0; area < 2; area++) {
        each_target_is_itself(areas[area]);
        SHOW(wrong_states_in_an_endless_ring(areas[area]));
        fault_in(areas[area], "call", "\xe8\0\0\0\0");
        fault_in(areas[area], "indirect call", "\xff\xd2\x90\x90\x90");
        fault_in(areas[area], "return", "\xc3\x90\x90\x90\x90");
        fault_in(areas[area], "jump through memory", "\xff\x21\x90\x90\x90");
    }
}
