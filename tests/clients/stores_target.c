/* The program for stores.c: four threads store 1,000 times each, and each asks once. */
#include <pthread.h>
#include <stdio.h>

volatile int watched;

__attribute__((noipa)) long answer(void) {
    return 1;
}

static void *work(void *unused) {
    (void)unused;
    for (int i = 0; i < 1000; i++)
        watched = i;
    return (void *)answer();
}

int main(void) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < 4; i++) {
        void *result;
        pthread_join(threads[i], &result);
        printf("%ld ", (long)result);
    }
}
