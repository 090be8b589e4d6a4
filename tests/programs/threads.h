// Starts and joins groups of threads. Each is given its number.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "report.h"

static inline pthread_t start(void *(*body)(void *), long number)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    pthread_t thread;
    if ((errno = pthread_create(&thread, &attributes, body, (void *)number))) {
        perror("pthread_create");
        exit(1);
    }
    return thread;
}

static inline long join(pthread_t thread)
{
    void *result;
    pthread_join(thread, &result);
    return (long)result;
}

// Gives the sum of their results.
static inline long run_together(long count, void *(*body)(void *))
{
    pthread_t threads[count];
    long sum = 0;
    for (long i = 0; i < count; i++)
        threads[i] = start(body, i);
    for (long i = 0; i < count; i++)
        sum += join(threads[i]);
    return sum;
}
