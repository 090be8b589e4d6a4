/* Joins runs to dispatch, flushes and signals. The monitors make the runs, and keep them
 * in a cache of their own: see dynamorio-sgx/runs.
 *
 * A branch that misses comes here without a context switch. Only for a new page, or an
 * instruction that no run can hold, does the thread go on to dispatch.
 */

#include "../globals.h"
#include "../fragment.h"
#include "../fcache.h"
#include "../link.h"
#include "../unix/signal_private.h"
#include "../unix/tls.h"
#include "arch.h"
#include "runs.h"
#include <stddef.h>
#include <sys/mman.h>

/* These five are as the monitors define them. */
typedef struct {
    byte *code[2], *heap[2];
    void (*miss)(void);
    uint segment_bases[2];
    app_pc program_end;
} setup_t;

enum { CODE, NEEDS_PAGE, SPECIAL, FULL };
typedef struct {
    uint outcome;
    byte *address;
    app_pc pc, source;
    bool is_hot;
} resolution_t;

typedef struct {
    void (*resolve)(uint miss, app_pc pc, resolution_t *out);
    bool (*admit)(app_pc page, bool is_writable);
    void (*invalidate)(app_pc start, app_pc end);
    void (*clear)(void);
    app_pc (*recover)(cache_pc at, reg_t registers[17], void *gs_base);
    cache_pc entry;
} run_calls_t;

/* A trip from a run to a fragment and back takes as long as a thousand instructions. So
 * DynamoRIO gets the blocks that follow a hot special one, in the hope that they close a loop.
 */
#define BLOCKS_OF_A_LOOP 32

enum { INDIRECT = -1, ENTRY = -2 };

/* It ends the page at the thread's GS base. */
typedef struct {
    size_t own_blocks; /* So many of the next tags are DynamoRIO's to translate. */
    resolution_t last; /* Unless its outcome is CODE, what dispatch is asked to do. */
    app_pc next;
    int miss;
    reg_t r11, rcx;
    app_pc called;
} slots_t;

#define SLOTS (4096 - sizeof(slots_t))
#define SLOT(field) (SLOTS + offsetof(slots_t, field))
_Static_assert(sizeof(os_local_state_t) <= SLOTS, "the slots are taken");

extern bool can_always_delay[];

static setup_t setup;
static run_calls_t calls;
DECLARE_CXTSWPROT_VAR(static mutex_t lock, INIT_LOCK_FREE(runs_lock));

#define LOCKED(statement) (d_r_mutex_lock(&lock), statement, d_r_mutex_unlock(&lock))

static slots_t *
slots_of(dcontext_t *dcontext)
{
    return (slots_t *)((byte *)dcontext->local_state - os_tls_offset(0) + SLOTS);
}

/* The registers that a call may change. The flags are as LAHF and SETO leave them. */
typedef struct {
    byte xmm[16][16];
    reg_t flags, rax, rdx, rsi, rdi, r8, r9, r10, rsp, has_direction;
    /* Where to go on, in the cache and by way of dispatch, and with which RAX for that. */
    cache_pc code, dispatch;
    const linkstub_t *exit;
    reg_t padding;
} frame_t;

__attribute__((used)) static void
on_miss(dcontext_t *dcontext, app_pc r11, frame_t *frame)
{
    slots_t *slots = slots_of(dcontext);
    LOCKED(calls.resolve(slots->miss, slots->miss == ENTRY ? slots->next : r11, &slots->last));
    dcontext->next_tag = slots->last.pc;
    frame->code = slots->last.outcome == CODE ? slots->last.address : NULL;
    frame->dispatch = fcache_return_routine(dcontext);
    frame->exit = get_asynch_linkstub();
}

#define EACH_XMM(before, after)                                                    \
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n" before after \
    "\n.endr\n"

/* RCX and R11 are in their slots. From runs_return on, it only reads what it has saved,
 * so a signal can make that part start over. It then cannot miss the signal.
 */
__attribute__((naked, used)) static void
miss_routine(void)
{
    asm("mov %%gs:%c[dcontext], %%rcx\n"
        "mov %c[dstack](%%rcx), %%rcx\n"
        "mov %%rsp, %c[rsp]-%c[size](%%rcx)\n"
        "lea -%c[size](%%rcx), %%rsp\n"
        "mov %%rax, 264(%%rsp); mov %%rdx, 272(%%rsp); mov %%rsi, 280(%%rsp)\n"
        "mov %%rdi, 288(%%rsp); mov %%r8, 296(%%rsp); mov %%r9, 304(%%rsp)\n"
        "mov %%r10, 312(%%rsp)\n"
        "lahf; seto %%al; mov %%rax, %c[flags](%%rsp)\n"
        /* DF and AC, which are seldom set. POPF is slow. */
        "pushf; pop %%rax; mov %%rax, %c[rare](%%rsp)\n"
        "test $0x40400, %%eax; jz 1f; push $2; popf; 1:\n"
        EACH_XMM("movaps %%xmm\\n, ", "16*\\n(%%rsp)")
        "mov %%gs:%c[dcontext], %%rdi; mov %%r11, %%rsi; mov %%rsp, %%rdx\n"
        "call %P[on_miss]\n"

        ".globl runs_return, runs_return_end; .hidden runs_return, runs_return_end\n"
        "runs_return:\n"
        "mov %%gs:%c[dcontext], %%rcx\n"
        "mov %c[dstack](%%rcx), %%rsp; sub $%c[size], %%rsp\n"
        "mov %c[code](%%rsp), %%r11; mov 264(%%rsp), %%rdx\n"
        "test %%r11, %%r11; jz 2f; cmpb $0, %c[pending](%%rcx); jle 3f\n"
        "2: mov %%rdx, %%gs:%c[xax]; mov %c[exit](%%rsp), %%rdx; mov %c[dispatch](%%rsp), %%r11\n"
        "3: mov %%r11, %%gs:%c[next]\n"
        EACH_XMM("movaps 16*\\n(%%rsp), ", "%%xmm\\n")
        "testl $0x40400, %c[rare](%%rsp); jz 4f; push %c[rare](%%rsp); popf; 4:\n"
        "mov %c[flags](%%rsp), %%rax; add $0x7f, %%al; sahf; mov %%rdx, %%rax\n"
        "mov 272(%%rsp), %%rdx; mov 280(%%rsp), %%rsi; mov 288(%%rsp), %%rdi\n"
        "mov 296(%%rsp), %%r8; mov 304(%%rsp), %%r9; mov 312(%%rsp), %%r10\n"
        "mov %%gs:%c[rcx], %%rcx; mov %%gs:%c[r11], %%r11; mov %c[rsp](%%rsp), %%rsp\n"
        "jmp *%%gs:%c[next]\n"
        "runs_return_end:\n"
        :
        : [dcontext] "i"(TLS_DCONTEXT_SLOT), [xax] "i"(TLS_XAX_SLOT),
          [dstack] "i"(offsetof(dcontext_t, dstack)),
          [pending] "i"(offsetof(dcontext_t, signals_pending)), [size] "i"(sizeof(frame_t)),
          [flags] "i"(offsetof(frame_t, flags)), [rsp] "i"(offsetof(frame_t, rsp)),
          [rare] "i"(offsetof(frame_t, has_direction)), [code] "i"(offsetof(frame_t, code)),
          [dispatch] "i"(offsetof(frame_t, dispatch)), [exit] "i"(offsetof(frame_t, exit)),
          [next] "i"(SLOT(next)), [rcx] "i"(SLOT(rcx)), [r11] "i"(SLOT(r11)),
          [on_miss] "i"(on_miss));
}

extern byte runs_return[] __attribute__((visibility("hidden")));
extern byte runs_return_end[] __attribute__((visibility("hidden")));

static byte *
reserve(byte *address, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address == NULL ? 0 : MAP_FIXED);
    return mmap_syscall(address, size, PROT_NONE, flags, -1, 0);
}

/* The code follows DynamoRIO's own. */
DR_API const setup_t *
dr_reserve_run_cache(void)
{
    size_t code_size = DYNAMO_OPTION(run_code_size), heap_size = DYNAMO_OPTION(run_heap_size);
    if (code_size == 0)
        return NULL;
    app_pc base = (app_pc)DYNAMO_OPTION(vm_base);
    byte *code = reserve(base + DYNAMO_OPTION(vm_size), code_size);
    byte *heap = reserve(NULL, heap_size);
    if (!mmap_syscall_succeeded(code) || !mmap_syscall_succeeded(heap))
        return NULL;
    setup = (setup_t) { { code, code + code_size },
                        { heap, heap + heap_size },
                        miss_routine,
                        { os_get_app_tls_base_offset(SEG_FS), os_get_app_tls_base_offset(SEG_GS) },
                        base };
    return &setup;
}

DR_API bool
dr_is_debug_build(void)
{
    return IF_DEBUG_ELSE(true, false);
}

DR_API void
dr_register_runs(const run_calls_t *given)
{
    calls = *given;
}

/* Has DynamoRIO watch the page, as for a fragment of its own. */
static bool
admit(dcontext_t *dcontext, app_pc page)
{
    void *areas = NULL;
    uint flags = 0;
    app_pc end;
    SHARED_BB_LOCK();
    /* As a transfer it raises no fault, but it fails if the flags differ. */
    bool may_run = check_thread_vm_area(dcontext, page, page, &areas, &flags, &end, true);
    if (!may_run) {
        flags = FRAG_SELFMOD_SANDBOXED;
        may_run = check_thread_vm_area(dcontext, page, page, &areas, &flags, &end, true);
    }
    vm_area_destroy_list(dcontext, areas);
    SHARED_BB_UNLOCK();
    bool has_room = true;
    if (may_run)
        LOCKED(has_room = calls.admit(page, TEST(FRAG_SELFMOD_SANDBOXED, flags)));
    if (!has_room)
        schedule_reset(RESET_ALL);
    return may_run && has_room;
}

fragment_t *
runs_enter(dcontext_t *dcontext, fragment_t *wrapper)
{
    if (calls.entry == NULL || dcontext->next_tag >= setup.program_end)
        return NULL;
    slots_t *slots = slots_of(dcontext);
    uint asked = slots->last.pc == dcontext->next_tag ? slots->last.outcome : CODE;
    slots->last.outcome = CODE;
    if (asked == SPECIAL && slots->last.is_hot)
        slots->own_blocks = BLOCKS_OF_A_LOOP;
    if (asked == CODE && slots->own_blocks > 0) {
        slots->own_blocks--;
        return NULL;
    }
    if (asked == FULL)
        schedule_reset(RESET_ALL);
    if (asked == NEEDS_PAGE ? !admit(dcontext, slots->last.address) : asked != CODE)
        return NULL;
    slots->next = dcontext->next_tag;
    *wrapper = (fragment_t) { .tag = dcontext->next_tag,
                              .flags = FRAG_FAKE | FRAG_SHARED,
                              .start_pc = calls.entry };
    return wrapper;
}

bool
runs_last_branch(dcontext_t *dcontext, uint *link_flags, app_pc *source)
{
    slots_t *slots = slots_of(dcontext);
    if (slots->last.outcome == CODE || slots->last.pc != dcontext->next_tag)
        return false;
    app_pc popped = NULL;
    d_r_safe_read((app_pc *)get_mcontext(dcontext)->xsp - 1, sizeof(popped), &popped);
    *source = slots->last.source;
    *link_flags = slots->miss != INDIRECT     ? LINK_DIRECT
        : slots->called == dcontext->next_tag ? LINK_INDIRECT | LINK_CALL
        : popped == dcontext->next_tag        ? LINK_INDIRECT | LINK_RETURN
                                              : LINK_INDIRECT | LINK_JMP;
    slots->last.outcome = CODE;
    slots->called = NULL;
    return true;
}

void
runs_invalidate(app_pc start, app_pc end)
{
    if (calls.entry != NULL && start < end)
        LOCKED(calls.invalidate(start, end));
}

void
runs_clear(void)
{
    if (calls.entry != NULL)
        LOCKED(calls.clear());
}

void
runs_exit(void)
{
    calls.entry = NULL;
    DELETE_LOCK(lock);
}

/* Makes the context the program's. */
static void
recover(dcontext_t *dcontext, sigcontext_t *sc)
{
    unsigned long *places[17] = { &sc->rax, &sc->rcx, &sc->rdx, &sc->rbx, &sc->rsp, &sc->rbp,
                                  &sc->rsi, &sc->rdi, &sc->r8,  &sc->r9,  &sc->r10, &sc->r11,
                                  &sc->r12, &sc->r13, &sc->r14, &sc->r15, &sc->eflags };
    reg_t registers[17];
    for (int i = 0; i < 17; i++)
        registers[i] = *places[i];
    byte *gs_base = (byte *)slots_of(dcontext) - SLOTS;
    LOCKED(sc->rip = (reg_t)calls.recover((cache_pc)sc->rip, registers, gs_base));
    for (int i = 0; i < 17; i++)
        *places[i] = registers[i];
}

/* Says whether the fault was only a write to a page that DynamoRIO watches. */
static bool
allow_write(dcontext_t *dcontext, cache_pc writer, app_pc pc, app_pc target)
{
    if (!was_executable_area_writable(target))
        return false;
    /* To go on, the writer would have its own page watched again. DynamoRIO translates it,
     * finds that out, and leaves the page writable.
     */
    if (PAGE_START(target) == PAGE_START(pc) ||
        PAGE_START(target) == PAGE_START(pc + MAX_INSTR_LENGTH))
        slots_of(dcontext)->last = (resolution_t) { SPECIAL, .pc = pc };
    else
        handle_modified_code(dcontext, writer, pc, target, NULL);
    return true;
}

bool
runs_take_signal(dcontext_t *dcontext, int sig, void *siginfo, void *ucontext)
{
    kernel_siginfo_t *info = siginfo;
    sigcontext_t *sc = SIGCXT_FROM_UCXT((kernel_ucontext_t *)ucontext);
    cache_pc at = (cache_pc)sc->rip;
    if (at >= runs_return && at < runs_return_end)
        sc->rip = (reg_t)runs_return;
    if (at < setup.code[0] || at >= setup.code[1])
        return false;

    recover(dcontext, sc);
    /* DynamoRIO's own signals are sent, and so are the runtime's requests to it. */
    bool is_fault = !can_always_delay[sig] && sig != SIGSYS && info->si_code > 0;
    bool writes = sig == SIGSEGV && sc->trapno == 14 && TEST(2, sc->err);
    if (is_fault && !(writes && allow_write(dcontext, at, (app_pc)sc->rip, info->si_addr)))
        dynamorio_syscall(RATEL_GATE_PROGRAM_STATE, 2, ucontext, siginfo);

    dcontext->next_tag = (app_pc)sc->rip;
    dcontext->local_state->spill_space.xax = sc->rax;
    sc->rax = (reg_t)get_asynch_linkstub();
    sc->rip = (reg_t)fcache_return_routine(dcontext);
    return is_fault;
}
