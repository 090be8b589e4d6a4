// futex_wait, futex_wake, futex_requeue and futex_waitv.
#include "children.h"
#include "newer.h"
#include "signals.h"
#include "threads.h"
#include <linux/futex.h>
#include <sys/mman.h>

enum { WAKE = 454, WAIT = 455, REQUEUE = 456 };
enum { PRIVATE = FUTEX_32 | FUTEX_PRIVATE_FLAG };
static const long ANY = FUTEX_BITSET_MATCH_ANY;

static int words[3];

static struct futex_waitv on(int *word, int value)
{
    return (struct futex_waitv){.val = value, .uaddr = (long)word, .flags = PRIVATE};
}

static long classic(int *word, int operation, long count)
{
    return syscall(SYS_futex, word, operation | FUTEX_PRIVATE_FLAG, count, 99L, word, 0L);
}

// Requeueing onto the same word counts the waiters and wakes none.
static void await_waiters(int *word, int count)
{
    while (classic(word, FUTEX_REQUEUE, 0) < count)
        usleep(1000);
}

static void *wait_with_bit(void *number)
{
    return (void *)syscall(WAIT, words, 0L, 1L << (long)number, PRIVATE, NULL, 0);
}

static void *wait_for_any(void *unused)
{
    struct futex_waitv all[] = {on(words, 0), on(words + 1, 0), on(words + 2, 0)};
    return (void *)syscall(SYS_futex_waitv, all, 3, 0, unused, 0);
}

static void one_word(void)
{
    struct timespec soon = in_milliseconds(CLOCK_REALTIME, 2);
    EXPECT(syscall(WAIT, words, 0L, ANY, PRIVATE, &soon, CLOCK_REALTIME), -ETIMEDOUT);
    EXPECT(syscall(WAIT, words, 0L, ANY, PRIVATE, &soon, CLOCK_BOOTTIME), -EINVAL);
    EXPECT(syscall(WAIT, words, 1L, ANY, PRIVATE, NULL, 0), -EAGAIN);
    EXPECT(syscall(WAIT, words, 1L << 32, ANY, PRIVATE, NULL, 0), -EINVAL);
    EXPECT(syscall(WAIT, 8L, 0L, ANY, PRIVATE, NULL, 0), -EFAULT);
    EXPECT(syscall(WAKE, words, ANY, 1, FUTEX_PRIVATE_FLAG), -EINVAL);
    EXPECT(syscall(WAKE, words, 0L, 1, PRIVATE), -EINVAL);

    pthread_t waiters[4];
    for (int i = 0; i < 4; i++)
        waiters[i] = start(wait_with_bit, i);
    await_waiters(words, 4);
    EXPECT(syscall(WAKE, words, ANY, 0, PRIVATE), 0);
    EXPECT(syscall(WAKE, words, 4L, 9, PRIVATE), 1);
    EXPECT(join(waiters[2]), 0);
    struct futex_waitv pair[] = {on(words, 1), on(words + 1, 0)};
    EXPECT(syscall(REQUEUE, pair, 0, 1, 9), -EAGAIN);
    pair[0].val = 0;
    EXPECT(syscall(REQUEUE, pair, 0, 1, 9), 3);
    EXPECT(syscall(WAKE, words + 1, ANY, 9, PRIVATE), 2);
    EXPECT(join(waiters[0]) | join(waiters[1]) | join(waiters[3]), 0);

    int *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = START_CHILD(fork, EXPECT(syscall(WAIT, shared, 0L, ANY, FUTEX_32, NULL, 0), 0));
    while (syscall(WAKE, shared, ANY, 1, FUTEX_32) == 0)
        usleep(1000);
    EXPECT(ending_of(child), 0);
}

static void ignore(int signal)
{
    (void)signal;
}

static void several_words(void)
{
    struct futex_waitv two[] = {on(words, 0), on(words + 1, 0)};
    struct timespec soon = in_milliseconds(CLOCK_MONOTONIC, 2);
    EXPECT(syscall(SYS_futex_waitv, two, 2, 0, &soon, CLOCK_MONOTONIC), -ETIMEDOUT);
    EXPECT(syscall(SYS_futex_waitv, two, 1, 0, &soon, CLOCK_MONOTONIC), -ETIMEDOUT);
    EXPECT(syscall(SYS_futex_waitv, two, 0, 0, NULL, 0), -EINVAL);
    EXPECT(syscall(SYS_futex_waitv, two, FUTEX_WAITV_MAX + 1, 0, NULL, 0), -EINVAL);
    handle(SIGALRM, ignore, 0);
    tick_every(5000);
    EXPECT(syscall(SYS_futex_waitv, two, 2, 0, NULL, 0), -EINTR);
    tick_every(0);
    two[1].val = 1;
    EXPECT(syscall(SYS_futex_waitv, two, 2, 0, NULL, 0), -EAGAIN);

    pthread_t waiter = start(wait_for_any, 0);
    await_waiters(words + 2, 1);
    EXPECT(classic(words + 1, FUTEX_WAKE, 9), 1);
    EXPECT(join(waiter), 1);
    EXPECT(classic(words, FUTEX_WAKE, 9) + classic(words + 2, FUTEX_WAKE, 9), 0);
}

int main(void)
{
    if (exists(WAIT))
        one_word();
    if (exists(SYS_futex_waitv))
        several_words();
    puts("as expected");
    return 0;
}
