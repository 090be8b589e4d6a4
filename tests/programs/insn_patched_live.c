// A write to one page of generated code takes effect there, and leaves its neighbours right.
#include <pthread.h>
#include <sys/mman.h>

#include "report.h"

#define PAGE 4096
#define ROUNDS 150

static char *area;
static volatile int version;

static int call(char *code)
{
    return ((int (*)(void))code)();
}

// Once it has read a version, it must never run older code.
static void *count_stale_runs(void *stale)
{
    for (int wanted; (wanted = version) < ROUNDS;)
        *(int *)stale += call(area + 2 * PAGE + 3) < wanted;
    return NULL;
}

int main(void)
{
    area = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    // xor %eax, %eax; jnz away; mov $0, %eax; ret. The immediate lies across the edge of a page.
    char *across = memcpy(area + PAGE - 7, "\x31\xc0\x75\x20\xb8\0\0\0\0\xc3", 10);
    int right = 0;
    for (int round = 0; round < ROUNDS; round++) {
        area[PAGE - 1] = round;
        right += call(across) == round << 8;
        area[PAGE] = 1;
        right += call(across) == (round << 8 | 1 << 16);
        area[PAGE] = 0;
    }
    SHOW(right);

    int stale = 0;
    pthread_t runner;
    memcpy(area + 2 * PAGE + 3, "\xb8\0\0\0\0\xc3", 6);
    pthread_create(&runner, NULL, count_stale_runs, &stale);
    for (int round = 1; round <= ROUNDS; round++) {
        *(volatile char *)(area + 2 * PAGE + 4) = round;
        version = round;
        right += call(area + 2 * PAGE + 3) == round;
    }
    pthread_join(runner, NULL);
    SHOW(right);
    SHOW(stale);
}
