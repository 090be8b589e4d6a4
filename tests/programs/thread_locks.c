// Mutexes of every kind exclude, conditions wake, and a dead owner's robust lock passes on.
#include <sched.h>
#include <semaphore.h>
#include <unistd.h>

#include "threads.h"

#define THREADS 16

static pthread_mutex_t mutex;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static sem_t locked;
static volatile long counter, inside;

static void set_up(int protocol, int robustness)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, protocol);
    pthread_mutexattr_setrobust(&attributes, robustness);
    pthread_mutex_init(&mutex, &attributes);
    counter = 0;
}

static void *add(void *unused)
{
    long overlaps = (long)unused * 0;
    for (int round = 0; round < 300; round++) {
        pthread_mutex_lock(&mutex);
        overlaps += inside++;
        long seen = counter;
        if (round % 30 == 0)
            sched_yield();
        counter = seen + 1;
        inside--;
        pthread_mutex_unlock(&mutex);
    }
    return (void *)overlaps;
}

static void *take_turns(void *number)
{
    pthread_mutex_lock(&mutex);
    for (int round = 0; round < 10; round++) {
        while (counter % THREADS != (long)number)
            pthread_cond_wait(&changed, &mutex);
        counter++;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

static void *die_holding(void *delay)
{
    pthread_mutex_lock(&mutex);
    sem_post(&locked);
    usleep((long)delay);
    return NULL;
}

int main(void)
{
    const int protocols[] = {PTHREAD_PRIO_NONE, PTHREAD_PRIO_INHERIT};
    for (int i = 0; i < 2; i++) {
        set_up(protocols[i], PTHREAD_MUTEX_STALLED);
        SHOW(run_together(THREADS, add));
        SHOW(counter);
        counter = 0;
        SHOW(run_together(THREADS, take_turns) + counter);

        // The owner dies before the next thread asks, and while it waits.
        for (long delay = 0; delay <= 50000; delay += 50000) {
            set_up(protocols[i], PTHREAD_MUTEX_ROBUST);
            pthread_t owner = start(die_holding, delay);
            delay ? sem_wait(&locked) : join(owner) + sem_wait(&locked);
            SHOW(pthread_mutex_lock(&mutex));
            SHOW(pthread_mutex_consistent(&mutex) + pthread_mutex_unlock(&mutex));
        }
    }
    return 0;
}
