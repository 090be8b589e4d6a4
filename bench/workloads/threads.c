// The cost of one operation on threads, signals or locks: `threads create|signal|mutex COUNT`.
// Prints a result to compare on stdout, and the microseconds for each operation on stderr.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LOCKINGS 20000000L

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile long done;

static void *count_once(void *unused)
{
    done++;
    return unused;
}

static void *count_under_lock(void *rounds)
{
    for (long round = 0; round < (long)rounds; round++) {
        pthread_mutex_lock(&mutex);
        done++;
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

static void count_signal(int signal)
{
    done += signal == SIGUSR1;
}

static void run_together(long count, void *(*body)(void *), long argument)
{
    pthread_t threads[count];
    for (long i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, body, (void *)argument))
            abort();
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    long count = atol(argv[2]);
    signal(SIGUSR1, count_signal);
    double start = microseconds();
    if (!strcmp(argv[1], "mutex"))
        run_together(count, count_under_lock, LOCKINGS / count);
    else if (!strcmp(argv[1], "create"))
        while (done < count)
            run_together(1, count_once, 0);
    else
        while (done < count)
            raise(SIGUSR1);
    fprintf(stderr, "%f\n", (microseconds() - start) / done);
    printf("%ld\n", done);
    return 0;
}
