// What processes share. For `alone`, the number says whether the memory is a shared mapping. For
// `pipe`, it is the size of a message.
#include "timing.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 8 << 20 };

static volatile unsigned long *memory;
static long argument;
static pid_t child;
static int there[2], back[2];

static void map(int sharing)
{
    memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
}

static void start_child(void (*work)(void))
{
    CHECK((child = fork()) >= 0);
    while (child == 0)
        work();
}

static void wait_for_signal(void)
{
    pause();
}

static void prepare_alone(void)
{
    map(argument ? MAP_SHARED : MAP_PRIVATE);
    start_child(wait_for_signal);
    memset((void *)memory, 1, SIZE);
}

static void alone(void)
{
    for (int time = 0; time < 1000; time++)
        memory[next_random() % (SIZE / sizeof *memory)]++;
}

// A store that waits for its turn, so the page moves once and is never only read.
static void take_turn(unsigned long own)
{
    while (!__sync_bool_compare_and_swap(memory, own, !own))
        __builtin_ia32_pause();
}

static void childs_turn(void)
{
    take_turn(1);
}

static void prepare_turns(void)
{
    map(MAP_SHARED);
    start_child(childs_turn);
}

static void parents_turn(void)
{
    take_turn(0);
}

static void receive(int fd)
{
    for (long left = argument, count; left > 0; left -= count)
        CHECK((count = read(fd, (void *)memory, left)) > 0);
}

static void answer(void)
{
    receive(there[0]);
    CHECK(write(back[1], (void *)memory, argument) == argument);
}

static void prepare_pipes(void)
{
    map(MAP_PRIVATE);
    CHECK(pipe(there) == 0 && pipe(back) == 0);
    start_child(answer);
}

static void round_trip(void)
{
    CHECK(write(there[1], (void *)memory, argument) == argument);
    receive(back[0]);
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"alone", alone, prepare_alone},
        {"turns", parents_turn, prepare_turns},
        {"pipe", round_trip, prepare_pipes},
    };
    argument = number(argc, argv, 0);
    repeat(argc, argv, operations, COUNT(operations), 1);
    CHECK(kill(child, SIGKILL) == 0 && wait(NULL) == child);
    return 0;
}
