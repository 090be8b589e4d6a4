// Litmus tests for x86's order of memory accesses, between processes. Each variable has a page of
// its own. Every count is of an outcome that x86 forbids.
#include <sched.h>
#include <sys/mman.h>

#include "children.h"

enum { ROUNDS = 300 };

typedef struct {
    _Alignas(4096) volatile int round[ROUNDS];
} Variable;

static struct {
    Variable x, y, seen[4], arrived;
    // One instruction writes both halves of `straddling`, which lie in two pages.
    struct __attribute__((packed)) {
        char before[4092];
        volatile unsigned long straddling;
    };
} *shared;

#define X shared->x.round[round]
#define Y shared->y.round[round]
#define SEEN(index) shared->seen[index].round[round]
#define FENCE __asm__ volatile("mfence" : : : "memory")

static void meet(int round, int processes)
{
    __atomic_fetch_add(&shared->arrived.round[round], 1, __ATOMIC_SEQ_CST);
    while (shared->arrived.round[round] < processes)
        sched_yield();
}

static void message_passing(int role, int round)
{
    if (role == 0)
        X = 1, Y = 1;
    else
        SEEN(0) = Y, SEEN(1) = !X;
}

static void load_buffering(int role, int round)
{
    if (role == 0)
        SEEN(0) = X, Y = 1;
    else
        SEEN(1) = Y, X = 1;
}

static void fenced_store_buffering(int role, int round)
{
    if (role == 0) {
        X = 1;
        FENCE;
        SEEN(0) = !Y;
    } else {
        Y = 1;
        FENCE;
        SEEN(1) = !X;
    }
}

static void independent_reads(int role, int round)
{
    if (role < 2)
        *(role ? &X : &Y) = 1;
    else if (role == 2)
        SEEN(0) = X && !Y;
    else
        SEEN(1) = Y && !X;
}

static void two_pages_at_once(int role, int round)
{
    for (int time = 0; time < 20; time++)
        shared->straddling = role + round;
}

static int forbidden(int processes, void (*step)(int, int))
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t children[4];
    int count = 0;
    for (int role = 0; role < processes; role++)
        children[role] = START_CHILD(fork, for (int round = 0; round < ROUNDS; round++) {
            meet(round, processes);
            step(role, round);
        });
    for (int role = 0; role < processes; role++)
        count += ending_of(children[role]) != 0;
    for (int round = 0; round < ROUNDS; round++)
        count += SEEN(0) && SEEN(1);
    return count;
}

int main(void)
{
    SHOW(forbidden(2, message_passing));
    SHOW(forbidden(2, load_buffering));
    SHOW(forbidden(2, fenced_store_buffering));
    SHOW(forbidden(4, independent_reads));
    SHOW(forbidden(2, two_pages_at_once));
}
