// Atomics, futexes and mutexes that processes contend for.
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

#include "children.h"

enum { PROCESSES = 3, ROUNDS = 3000 };

static struct {
    _Alignas(4096) long atomic;
    _Alignas(4096) pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_barrier_t barrier;
    int turn, words[2];
    _Alignas(4096) long guarded;
} *shared;

static void make_mutex(int robustness, int protocol)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, robustness);
    pthread_mutexattr_setprotocol(&attributes, protocol);
    pthread_mutex_init(&shared->mutex, &attributes);
}

static void in_each(void (*work)(int))
{
    pid_t children[PROCESSES];
    for (int index = 0; index < PROCESSES; index++)
        children[index] = START_CHILD(fork, pthread_barrier_wait(&shared->barrier), work(index));
    for (int index = 0; index < PROCESSES; index++)
        SHOW(ending_of(children[index]));
}

static void count(int index)
{
    for (int round = 0; round < ROUNDS; round++) {
        __atomic_fetch_add(&shared->atomic, 1 + index, __ATOMIC_SEQ_CST);
        pthread_mutex_lock(&shared->mutex);
        shared->guarded++;
        pthread_mutex_unlock(&shared->mutex);
    }
}

static void take_turns(int index)
{
    pthread_mutex_lock(&shared->mutex);
    for (int round = 0; round < 50; round++, shared->turn++, pthread_cond_broadcast(&shared->changed))
        while (shared->turn % PROCESSES != index)
            pthread_cond_wait(&shared->changed, &shared->mutex);
    pthread_mutex_unlock(&shared->mutex);
}

static long futex(int *word, int operation, int value, long fourth, int last)
{
    return syscall(SYS_futex, word, operation, value, fourth, word + 1, last);
}

static void owner_dies(int signal)
{
    shared->turn = 0;
    pid_t owner = START_CHILD(fork, pthread_mutex_lock(&shared->mutex), shared->turn = 1, pause());
    while (!__atomic_load_n(&shared->turn, __ATOMIC_SEQ_CST))
        usleep(100);
    pid_t killer = START_CHILD(fork, usleep(20000), kill(owner, signal));
    CHECK(pthread_mutex_lock(&shared->mutex) == EOWNERDEAD);
    SHOW(pthread_mutex_consistent(&shared->mutex) + pthread_mutex_unlock(&shared->mutex));
    SHOW(ending_of(owner) + ending_of(killer));
}

// Public memory cannot pass a lock on after SIGKILL, so that is tried only with an argument.
int main(int argc, char **argv)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t of_barrier;
    pthread_barrierattr_init(&of_barrier);
    pthread_barrierattr_setpshared(&of_barrier, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &of_barrier, PROCESSES);
    pthread_condattr_t of_condition;
    pthread_condattr_init(&of_condition);
    pthread_condattr_setpshared(&of_condition, PTHREAD_PROCESS_SHARED);
    pthread_cond_init(&shared->changed, &of_condition);

    for (int protocol = PTHREAD_PRIO_NONE; protocol <= PTHREAD_PRIO_INHERIT; protocol++) {
        make_mutex(PTHREAD_MUTEX_ROBUST, protocol);
        in_each(count);
        printf("%ld %ld\n", shared->atomic, shared->guarded);
        if (argc > 1 && argv[1])
            owner_dies(SIGKILL);
        owner_dies(SIGTERM);
    }
    make_mutex(PTHREAD_MUTEX_STALLED, PTHREAD_PRIO_NONE);
    shared->turn = 0;
    in_each(take_turns);
    SHOW(shared->turn);

    int *word = shared->words;
    SHOW(futex(word, FUTEX_WAIT, 1, 0, 0));
    SHOW(futex(word, FUTEX_WAIT, 0, (long)&(struct timespec){0, 1000000}, 0));
    pid_t waiter = START_CHILD(fork, while (!word[1]) futex(word, FUTEX_WAIT, 0, 0, 0));
    while (futex(word, FUTEX_CMP_REQUEUE, 0, 1, 0) != 1)
        usleep(100);
    SHOW(futex(word, FUTEX_WAKE, 1, 0, 0));
    SHOW(futex(word, FUTEX_WAKE_OP, 1, 1, FUTEX_OP(FUTEX_OP_SET, 1, FUTEX_OP_CMP_EQ, 0)));
    SHOW(ending_of(waiter));
}
