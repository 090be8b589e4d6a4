// 64 threads meet at a barrier, then hand a token round by spinning, without any system call.
#include <stdatomic.h>

#include "threads.h"

#define SPINNERS 8

static pthread_barrier_t barrier;
static atomic_long token;

static void *meet(void *number)
{
    long leaders = 0;
    for (int round = 0; round < 5; round++)
        leaders += pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD;
    for (long round = 0; (long)number < SPINNERS && round < 3; round++) {
        while (token != round * SPINNERS + (long)number)
            continue;
        token++;
    }
    return (void *)leaders;
}

int main(void)
{
    pthread_barrier_init(&barrier, NULL, 64);
    SHOW(run_together(64, meet));
    SHOW(token);
    return 0;
}
