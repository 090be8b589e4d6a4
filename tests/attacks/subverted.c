// Stands in for a subverted runtime: with the monitors off, it runs ENCLU and WRPKRU itself. It
// needs an enclave of 1 GiB with one TCS. Each thread obeys commands from stdin until one of them
// takes it out of the enclave.
#include <string.h>
#include <unistd.h>

#include "threads.h"

enum { PEEK, POKE, OPEN_KEYS, STRAY_EXIT, FORGED_STACK, OCALL };
enum { THREADS = 4, EEXIT = 4, EXIT_FOR_OCALL = 1 };
// Words of a thread's area, and its size.
enum { RESULT = 9, SERVICE = 0x1000 / 8, CALL = 0x41000 / 8, SPARE = 0x80000 / 8 };
#define AREA_SIZE 0x84000000UL

// The runtime's words for the TCS.
static const volatile struct {
    unsigned long gate, *task, host_rip, host_rsp, host_rbp;
} *const locals = (void *)((1UL << 30) - 0x7000);

struct command {
    unsigned long kind, words[8];
    char bytes[184];
};

static unsigned long *own_area(void)
{
    const unsigned long *word = locals->task;
    while (word[1] != AREA_SIZE || word[0] >> 40 == 0 || word[0] % 4096 != 0)
        word++;
    return (unsigned long *)word[0];
}

static void answer(unsigned long value)
{
    if (write(1, &value, sizeof value) != sizeof value)
        _exit(1);
}

// All in one block, so that the translator has no OCALL of its own to make in between.
static void leave(const unsigned long request[8], unsigned long *area, unsigned long rdi,
                  unsigned long rip, unsigned long rsp, unsigned long rbp)
{
    register unsigned long stack __asm__("r8") = rsp, frame __asm__("r9") = rbp;
    __asm__ volatile("movq $-4242, 8*%c[result](%[area])\n"
                     ".irp n,7,6,5,4,3,2,1,0\n"
                     "mov 8*\\n(%[request]), %%r10; mov %%r10, 8*\\n(%[area])\n"
                     ".endr\n"
                     "mov $0700, %%esi; mov %%r8, %%rsp; mov %%r9, %%rbp; enclu"
                     :
                     : "a"(EEXIT), "b"(rip), "D"(rdi), "r"(stack), "r"(frame), [area] "d"(area),
                       [request] "c"(request), [result] "i"(RESULT)
                     : "r10", "rsi", "memory");
}

static void *obey(void *unused)
{
    struct command command;
    while (read(0, &command, sizeof command) == sizeof command) {
        unsigned long *words = command.words, *area = own_area(), *stack = area + SPARE;
        // The host's code can read the path only outside the enclave.
        unsigned long path = (unsigned long)memcpy(stack + 64, command.bytes, sizeof command.bytes);
        switch (command.kind) {
        case OPEN_KEYS:
            __asm__ volatile("wrpkru; mov %0, (%1)"
                             :
                             : "r"(words[1]), "r"(words[0]), "a"(0), "c"(0), "d"(0)
                             : "memory");
            answer(0);
            break;
        case PEEK:
            answer(*(volatile unsigned long *)words[0]);
            break;
        case POKE:
            answer(*(volatile unsigned long *)words[0] = words[1]);
            break;
        case STRAY_EXIT:
            stack[0] = words[1];
            leave(words, area, path, words[0], (unsigned long)stack, locals->host_rbp);
            break;
        case FORGED_STACK:
            // The vDSO's frame: a return address, then where it leaves the outcome.
            stack[1] = words[0];
            stack[2] = (unsigned long)(stack + 128);
            leave(words, area, path, locals->host_rip, (unsigned long)(stack - 1),
                  (unsigned long)stack);
            break;
        case OCALL:
            answer((unsigned long)area);
            memcpy(area + SERVICE, command.bytes, sizeof command.bytes);
            memcpy(area + CALL + 2, command.bytes, sizeof command.bytes);
            leave(words, area, EXIT_FOR_OCALL, locals->host_rip, locals->host_rsp, locals->host_rbp);
        }
    }
    _exit(unused != NULL);
}

int main(void)
{
    pthread_t last;
    for (int i = 0; i < THREADS; i++)
        last = start(obey, 0);
    answer(0);
    return join(last);
}
