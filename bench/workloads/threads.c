// Threads, signals and locks. `mutex` takes the number of threads.
#include "timing.h"
#include <pthread.h>
#include <signal.h>

#define LOCKINGS (1L << 22)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile long done;
static long contenders;

static void *count_once(void *unused)
{
    done++;
    return unused;
}

static void *count_under_lock(void *unused)
{
    for (long round = 0; round < LOCKINGS / contenders; round++) {
        pthread_mutex_lock(&mutex);
        done++;
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

static void run_together(long count, void *(*body)(void *), long expected)
{
    pthread_t threads[count];
    done = 0;
    for (long i = 0; i < count; i++)
        CHECK(pthread_create(&threads[i], NULL, body, NULL) == 0);
    for (long i = 0; i < count; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(done == expected);
}

static void create_and_join(void)
{
    run_together(1, count_once, 1);
}

static void contend(void)
{
    CHECK(contenders > 0);
    run_together(contenders, count_under_lock, LOCKINGS / contenders * contenders);
}

static void count_signal(int signal)
{
    done += signal == SIGUSR1;
}

static void raise_signal(void)
{
    done = 0;
    CHECK(raise(SIGUSR1) == 0 && done == 1);
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"create", create_and_join, NULL},
        {"signal", raise_signal, NULL},
        {"mutex", contend, NULL},
    };
    contenders = number(argc, argv, 0);
    signal(SIGUSR1, count_signal);
    repeat(argc, argv, operations, COUNT(operations), contenders ? LOCKINGS : 1);
    return 0;
}
