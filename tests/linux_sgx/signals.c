// Makes ENCLU and CPUID behave as on a CPU with SGX. Both trap here, so all of the program's signal
// handlers are called from here too.
#include "machine.h"

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MASK_OF(signal) BIT((signal)-1)
#define FAULT_SIGNALS                                                                              \
    (MASK_OF(SIGILL) | MASK_OF(SIGTRAP) | MASK_OF(SIGBUS) | MASK_OF(SIGFPE) | MASK_OF(SIGSEGV) |   \
     MASK_OF(SIGSYS))

enum { STACK_SIZE = 256 << 10, SGX_LEAF = 0x12, EPC_SIZE = 16 << 20 };

struct cpu_model model;
bool has_sgx2;

// As `rt_sigaction` takes them.
static struct action {
    void (*handler)(int, siginfo_t *, ucontext_t *);
    unsigned long flags, restorer, mask;
} actions[65];

static __thread struct {
    // Where the ENCLU was.
    ucontext_t context;
    siginfo_t deferred[16];
    int deferred_count;
    // The exception behind the next signal of this number. It may merge with one that was sent.
    int raised_signal;
    struct exception raised;
    char *stack;
} thread;

static pthread_key_t stack_key;

static uint64_t set_mask(uint64_t mask)
{
    uint64_t old;
    raw_syscall(SYS_rt_sigprocmask, SIG_SETMASK, (long)&mask, (long)&old, sizeof mask, 0, 0);
    return old;
}

static uint64_t mask_of(const ucontext_t *context)
{
    return context->uc_sigmask.__val[0];
}

uint64_t enter_kernel(void)
{
    uint64_t old = set_mask(~FAULT_SIGNALS);
    in_kernel = true;
    return old;
}

void leave_kernel(uint64_t mask)
{
    in_kernel = false;
    set_mask(mask);
}

static bool trap_cpuid(bool traps)
{
    return !raw_syscall(SYS_arch_prctl, ARCH_SET_CPUID, !traps, 0, 0, 0, 0);
}

void cpuid_count(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b, unsigned *c, unsigned *d)
{
    enum { SGX = 1 << 2, OSPKE = 1 << 4, LAUNCH_CONTROL = 1 << 30, SGX1 = 1, SGX2 = 2, EDECCSSA = 1 << 11 };
    trap_cpuid(false);
    __cpuid_count(leaf, subleaf, *a, *b, *c, *d);
    trap_cpuid(true);
    if (leaf == 0 && *a < SGX_LEAF) {
        *a = SGX_LEAF;
    } else if (leaf == 7 && subleaf == 0) {
        // The simulator has taken the protection keys for itself.
        *b |= SGX, *c = (*c | LAUNCH_CONTROL) & ~OSPKE;
    } else if (leaf == SGX_LEAF) {
        unsigned size_limit = __builtin_ctzl(model.max_enclave_size) + 1;
        const unsigned leaves[][4] = {
            {has_sgx2 ? SGX1 | SGX2 | EDECCSSA : SGX1, model.miscselect, 0, size_limit << 8},
            {model.attributes, model.attributes >> 32, model.xfrm, model.xfrm >> 32},
            {1, 0, EPC_SIZE | 1, 0},
            {0},
        };
        const unsigned *answer = leaves[min(subleaf, 3)];
        *a = answer[0], *b = answer[1], *c = answer[2], *d = answer[3];
    }
}

static void emulate_cpuid(greg_t *registers)
{
    unsigned a, b, c, d;
    cpuid_count(registers[REG_RAX], registers[REG_RCX], &a, &b, &c, &d);
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

static void defer(const siginfo_t *info)
{
    if (thread.deferred_count == sizeof thread.deferred / sizeof *info)
        fatal("too many signals during one entry");
    thread.deferred[thread.deferred_count++] = *info;
}

static void send_to_self(const siginfo_t *info)
{
    raw_syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), info->si_signo, (long)info, 0, 0);
}

static void handle_exception(greg_t *registers, struct exception fault)
{
    static const int signals[32] = {
        [0] = SIGFPE, [VECTOR_DB] = SIGTRAP, [VECTOR_UD] = SIGILL, [12] = SIGBUS,
        [16] = SIGFPE, [17] = SIGBUS, [19] = SIGFPE,
    };
    int signal = signals[fault.vector] ?: SIGSEGV;
    fault.address &= PAGE_MASK;
    if (fault.vector == VECTOR_PF && uses_linux)
        signal = handle_page_fault(&fault);
    if (signal && !fix_up_vdso(registers, &fault)) {
        thread.raised = fault, thread.raised_signal = signal;
        send_to_self(&(siginfo_t){.si_signo = signal, .si_code = 1, .si_addr = (void *)fault.address});
    }
}

// On a stack of its own, since the simulator's traps need the signal stack.
static _Noreturn void run_enclu(void)
{
    greg_t *registers = thread.context.uc_mcontext.gregs;
    struct device *device = device_at(registers[REG_RBX], registers[REG_RBX] + 1);
    struct exception fault = {VECTOR_GP, 0, 0};
    in_kernel = true;
    if (!device || cpu_enclu(device->enclave, registers, mask_of(&thread.context), &fault)) {
        set_mask(~0UL);
        handle_exception(registers, fault);
    }
    for (int i = 0; i < thread.deferred_count; i++)
        send_to_self(&thread.deferred[i]);
    thread.deferred_count = 0;
    trap_cpuid(true);
    in_kernel = false;
    // This also gives back the signal stack and the mask, and a clean floating-point state.
    thread.context.uc_mcontext.fpregs = NULL;
    if (!thread.context.uc_stack.ss_size)
        thread.context.uc_stack.ss_flags = SS_DISABLE;
    __asm__ volatile("mov %0, %%rsp; syscall" : : "r"(&thread.context), "a"(SYS_rt_sigreturn) : "memory");
    __builtin_unreachable();
}

static _Noreturn void begin_enclu(const ucontext_t *context)
{
    if (!thread.stack)
        pthread_setspecific(stack_key, thread.stack = malloc(STACK_SIZE));
    memcpy(&thread.context, context, offsetof(ucontext_t, uc_sigmask) + sizeof(uint64_t));
    __asm__ volatile("mov %0, %%rsp; call *%1" : : "r"(thread.stack + STACK_SIZE), "r"(run_enclu) : "memory");
    __builtin_unreachable();
}

static void call_handler(int signal, siginfo_t *info, ucontext_t *context)
{
    struct action action = actions[signal];
    if ((void *)action.handler == SIG_IGN && info->si_code <= 0)
        return;
    if ((void *)action.handler == SIG_IGN || (void *)action.handler == SIG_DFL) {
        raw_syscall(SYS_rt_sigaction, signal, (long)&(struct action){0}, 0, sizeof action.mask, 0, 0);
        return send_to_self(info);
    }
    set_mask(mask_of(context) | action.mask | (action.flags & SA_NODEFER ? 0 : MASK_OF(signal)));
    action.handler(signal, info, context);
}

static void on_signal(int signal, siginfo_t *info, ucontext_t *context)
{
    greg_t *registers = context->uc_mcontext.gregs;
    const char *code = (char *)registers[REG_RIP];
    bool is_fault = FAULT_SIGNALS & MASK_OF(signal) && info->si_code > 0;
    bool is_refused = registers[REG_TRAPNO] == VECTOR_UD || registers[REG_TRAPNO] == VECTOR_GP;
    if (signal == thread.raised_signal) {
        registers[REG_TRAPNO] = thread.raised.vector;
        registers[REG_ERR] = thread.raised.error_code;
        thread.raised_signal = 0;
    } else if (is_fault && is_refused && !strncmp(code, "\x0f\x01\xd7", 3)) {
        begin_enclu(context);
    } else if (is_fault && is_refused && !strncmp(code, "\x0f\xa2", 2)) {
        return emulate_cpuid(registers);
    }
    call_handler(signal, info, context);
}

long set_action(int signal, const void *new, void *old)
{
    const struct action *action = new;
    bool is_fault = signal > 0 && signal <= 64 && FAULT_SIGNALS & MASK_OF(signal);
    if (!is_fault && (!action || (unsigned long)action->handler <= 1 || signal <= 0 || signal > 64 ||
                      signal == SIGKILL || signal == SIGSTOP))
        return raw_syscall(SYS_rt_sigaction, signal, (long)new, (long)old, sizeof(uint64_t), 0, 0);
    uint64_t mask = enter_kernel();
    if (old)
        *(struct action *)old = actions[signal];
    if (action) {
        actions[signal] = *action;
        cpu_catch(signal);
    }
    leave_kernel(mask);
    return 0;
}

void start_signals(void)
{
    pthread_key_create(&stack_key, free);
    model = cpu_start(has_sgx2, on_signal, defer);
    if (!trap_cpuid(true))
        fatal("this CPU cannot make CPUID fault");
}
