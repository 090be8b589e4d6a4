// Waiters that move from a plain futex to one that names its owner.
#include "signals.h"
#include "threads.h"
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static int condition, lock;

static long futex(int *word, int operation, int value, const void *fourth, int *other)
{
    return syscall(SYS_futex, word, operation | FUTEX_PRIVATE_FLAG, value, fourth, other, 0);
}

static void *wait_and_unlock(void *unused)
{
    long result = futex(&condition, FUTEX_WAIT_REQUEUE_PI, 0, unused, &lock);
    long owns = (lock & FUTEX_TID_MASK) == gettid();
    return (void *)(long)(result == 0 && owns && !futex(&lock, FUTEX_UNLOCK_PI, 0, NULL, NULL));
}

static void release(int count, int is_held)
{
    pthread_t waiters[count];
    long moved = 0, owners = 0;
    if (is_held)
        SHOW(futex(&lock, FUTEX_LOCK_PI, 0, NULL, NULL));
    for (int i = 0; i < count; i++)
        waiters[i] = start(wait_and_unlock, 0);
    // A plain wake-up fails once there is such a waiter.
    while (futex(&condition, FUTEX_WAKE, 1, NULL, NULL) == 0)
        usleep(1000);
    SHOW(errno == EINVAL);
    while ((moved += futex(&condition, FUTEX_CMP_REQUEUE_PI, 1, (void *)9, &lock)) < count)
        usleep(1000);
    if (is_held) {
        CHECK(lock == (int)(gettid() | FUTEX_WAITERS));
        SHOW(futex(&lock, FUTEX_UNLOCK_PI, 0, NULL, NULL));
    }
    for (int i = 0; i < count; i++)
        owners += join(waiters[i]);
    printf("%ld moved, %ld owned the lock, which is now %d\n", moved, owners, lock);
}

int main(void)
{
    struct timespec soon = in_milliseconds(CLOCK_MONOTONIC, 2);
    SHOW(futex(&condition, FUTEX_WAIT_REQUEUE_PI, 0, &soon, &lock));
    SHOW(futex(&condition, FUTEX_WAIT_REQUEUE_PI, 1, NULL, &lock));
    SHOW(futex(&condition, FUTEX_WAIT_REQUEUE_PI, 0, NULL, &condition));
    SHOW(futex(&condition, FUTEX_CMP_REQUEUE_PI, 2, NULL, &lock));
    SHOW(futex(&condition, FUTEX_CMP_REQUEUE_PI, 1, NULL, &lock));
    release(1, 0);
    release(4, 0);
    release(4, 1);
    return 0;
}
