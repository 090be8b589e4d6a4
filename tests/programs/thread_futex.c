// Every futex operation, with Linux's counts and errors.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

static int word, other;

static long futex(int *address, int operation, int value, const void *timeout, int *to, int third)
{
    return syscall(SYS_futex, address, operation | FUTEX_PRIVATE_FLAG, value, timeout, to, third);
}

static void *wait_with_bit(void *number)
{
    return (void *)futex(&word, FUTEX_WAIT_BITSET, 0, NULL, NULL, 1 << (long)number);
}

// Requeueing onto the same word counts the waiters and wakes none.
static void await_waiters(int count)
{
    while (futex(&word, FUTEX_REQUEUE, 0, (void *)99, &word, 0) < count)
        usleep(1000);
}

static void *lock_pi(void *timeout)
{
    if (futex(&word, FUTEX_LOCK_PI, 0, timeout, NULL, 0))
        return (void *)(long)errno;
    long owns = (word & FUTEX_TID_MASK) == gettid();
    return (void *)(futex(&word, FUTEX_UNLOCK_PI, 0, NULL, NULL, 0) + !owns);
}

static void *misuse_pi(void *unused)
{
    SHOW(futex(&word, FUTEX_TRYLOCK_PI, 0, NULL, NULL, 0));
    SHOW(futex(&word, FUTEX_UNLOCK_PI, 0, NULL, NULL, 0));
    return unused;
}

static void timeouts(void)
{
    struct timespec soon = in_milliseconds(CLOCK_MONOTONIC, 20), now;
    SHOW(futex(&word, FUTEX_WAIT, 0, &(struct timespec){0, 20000000}, NULL, 0));
    clock_gettime(CLOCK_MONOTONIC, &now);
    CHECK(now.tv_sec > soon.tv_sec || (now.tv_sec == soon.tv_sec && now.tv_nsec >= soon.tv_nsec));
    soon = in_milliseconds(CLOCK_MONOTONIC, 5);
    SHOW(futex(&word, FUTEX_WAIT_BITSET, 0, &soon, NULL, -1));
    soon = in_milliseconds(CLOCK_REALTIME, 5);
    SHOW(futex(&word, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, &soon, NULL, -1));
    SHOW(futex(&word, FUTEX_WAIT, 0, &(struct timespec){0, -1}, NULL, 0));
}

int main(void)
{
    SHOW(futex(&word, FUTEX_WAIT, 1, NULL, NULL, 0));
    SHOW(futex((int *)8, FUTEX_WAIT, 0, NULL, NULL, 0));
    SHOW(futex((int *)((char *)&word + 1), FUTEX_WAKE, 1, NULL, NULL, 0));
    SHOW(futex(&word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 0));
    SHOW(futex(&word, FUTEX_WAKE, 1, NULL, NULL, 0));
    timeouts();

    pthread_t waiters[7];
    for (int i = 0; i < 7; i++)
        waiters[i] = start(wait_with_bit, i);
    await_waiters(7);
    SHOW(futex(&word, FUTEX_WAKE_BITSET, 99, NULL, NULL, 0x12));
    SHOW(join(waiters[1]) + join(waiters[4]));
    SHOW(futex(&word, FUTEX_CMP_REQUEUE, 1, (void *)2, &other, 5));
    SHOW(futex(&word, FUTEX_CMP_REQUEUE, 1, (void *)2, &other, 0));
    SHOW(futex(&word, FUTEX_WAKE_OP, 1, (void *)9, &other, FUTEX_OP(FUTEX_OP_ADD, -3, FUTEX_OP_CMP_GT, 0)));
    SHOW(other);
    SHOW(futex(&word, FUTEX_WAKE_OP, 9, (void *)9, &other, FUTEX_OP(FUTEX_OP_XOR, 1, FUTEX_OP_CMP_LT, -2)));
    SHOW(other);

    SHOW(futex(&word, FUTEX_LOCK_PI, 0, NULL, NULL, 0));
    SHOW(futex(&word, FUTEX_LOCK_PI, 0, NULL, NULL, 0));
    join(start(misuse_pi, 0));
    struct timespec soon = in_milliseconds(CLOCK_REALTIME, 10);
    SHOW(join(start(lock_pi, (long)&soon)));
    pthread_t next_owner = start(lock_pi, 0);
    usleep(30000);
    SHOW(futex(&word, FUTEX_UNLOCK_PI, 0, NULL, NULL, 0));
    SHOW(join(next_owner) + word);
    return 0;
}
