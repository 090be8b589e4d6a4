// Runs seeded, random programs under a storm of signals. Each mixes what translation rewrites:
// branches, calls, returns, and operands that are relative to RIP or FS. A signal may stop one at
// any point of its translation, and must change nothing.
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#include "report.h"

enum { SIZE = 3 * 4096, PIECES = 400, PROGRAMS = 60, LOOPS = 3000 };

static unsigned char *code, *at, is_start[SIZE];
static uint64_t seed = 1;
static __thread uint64_t local;
static volatile int strays;

static unsigned below(unsigned limit)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 33) % limit;
}

static void put(const char *bytes, size_t length)
{
    is_start[at - code] = 1;
    at = mempcpy(at, bytes, length);
}

#define PUT(bytes) put(bytes, sizeof bytes - 1)
#define PUT32(bytes, value) (PUT(bytes), put32(value))
#define PUT_RELATIVE(bytes, target) (PUT(bytes), put32((target) - at - 4))

static void put32(int32_t value)
{
    at = mempcpy(at, &value, 4);
}

// On RAX, RCX, RDX, RSI and R11, of which translation borrows some. The carry goes from one to the
// next.
static void put_arithmetic(void)
{
    static const char all[][4] = {"\x48\x11\xc8", "\x4c\x11\xd9", "\x49\x19\xd3", "\x48\x11\xf2",
                                  "\x48\x11\xc6", "\x48\xd1\xd0", "\x49\x11\xc3"};
    put(all[below(7)], 3);
}

static void put_piece(unsigned char *data, unsigned char *function, unsigned char *popper)
{
    unsigned char *skip;
    switch (below(10)) {
    case 0: // adc rax, [rip + ...]; adc [rip + ...], rsi
        PUT_RELATIVE("\x48\x13\x05", data), PUT_RELATIVE("\x48\x11\x35", data);
        break;
    case 1: // adc fs:[...], r11; adc rsi, fs:[...]
        PUT32("\x64\x4c\x11\x1c\x25", (char *)&local - (char *)__builtin_thread_pointer());
        PUT32("\x64\x48\x13\x34\x25", (char *)&local - (char *)__builtin_thread_pointer());
        break;
    case 2:
        PUT_RELATIVE("\xe8", function);
        break;
    case 3: // push rax; call
        PUT("\x50"), PUT_RELATIVE("\xe8", popper);
        break;
    case 4: // lea r8, [rip + ...]; call r8
        PUT_RELATIVE("\x4c\x8d\x05", function), PUT("\x41\xff\xd0");
        break;
    case 5: // lea r8, [rip + 3]; jmp r8
        PUT32("\x4c\x8d\x05", 3), PUT("\x41\xff\xe0");
        break;
    case 6:
    case 7: // jb, jae, jmp or jrcxz
        put((char[]){"\x72\x73\xeb\xe3"[below(4)], 0}, 2), skip = at;
        for (int count = below(6); count >= 0; count--)
            put_arithmetic();
        skip[-1] = at - skip;
        break;
    default:
        put_arithmetic();
    }
}

static uint64_t run_one(void)
{
    unsigned char *data = code + SIZE, *function = at = code + below(4096), *popper, *start, *loop;
    memset(is_start, 0, SIZE);
    put_arithmetic(), PUT("\xc3");
    popper = at, PUT("\x48\x13\x54\x24\x08"), PUT("\xc2\x08\x00"); // adc rdx, [rsp + 8]; ret 8
    start = at, PUT("\x31\xc0"), PUT("\x49\x89\xfb"), loop = at;   // xor eax, eax; mov r11, rdi
    for (int piece = 0; piece < PIECES; piece++)
        put_piece(data, function, popper);
    PUT("\x48\xff\xcf"), PUT_RELATIVE("\x0f\x85", loop), PUT("\xc3"); // dec rdi; jnz; ret
    return ((uint64_t(*)(long, long, long, long))start)(LOOPS, 1, 2, 3) + local;
}

static void check_pc(int number, siginfo_t *info, void *context)
{
    uint64_t offset = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] - (uint64_t)code;
    strays += offset < SIZE && !is_start[offset];
    (void)number, (void)info;
}

int main(void)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = check_pc, .sa_flags = SA_SIGINFO}, NULL);
    uint64_t sum = 0;
    // Near enough to 0 for an absolute address, and not.
    for (int low = 0; low <= MAP_32BIT; low += MAP_32BIT) {
        code = mmap(NULL, SIZE + 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | low, -1, 0);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 400}, {0, 400}}, NULL);
        for (int program = 0; program < PROGRAMS / 2; program++)
            sum = sum * 31 + run_one();
        setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
        SHOW(sum >> 1);
    }
    SHOW(strays);
    return 0;
}
