// `many_threads live N` holds up to N threads at once, and says why it could make no more.
// `many_threads serial N` makes and joins N, one after another.
// Both then print how many host threads the process has.
#include <dirent.h>
#include <semaphore.h>
#include <unistd.h>

#include "threads.h"

static sem_t released;

static void *await_release(void *unused)
{
    sem_wait(&released);
    return unused;
}

static long count_host_threads(void)
{
    long count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks))
        count++;
    closedir(tasks);
    return count;
}

int main(int argc, char **argv)
{
    long wanted = atol(argv[argc - 1]), made = 0;
    pthread_t *threads = calloc(wanted, sizeof *threads);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    int serial = !strcmp(argv[1], "serial"), error = 0;
    for (; made < wanted && !(error = pthread_create(&threads[made], &small, await_release, NULL)); made++)
        if (serial)
            sem_post(&released), join(threads[made]);
    for (long i = 0; !serial && i < made; i++)
        sem_post(&released);
    for (long i = 0; !serial && i < made; i++)
        join(threads[i]);
    // A joined thread may take a moment more to be gone.
    for (int tries = 0; tries < 500 && count_host_threads() > 1; tries++)
        usleep(10000);
    printf("%ld made, %s, %ld left\n", made, error ? strerrorname_np(error) : "no error", count_host_threads());
    return 0;
}
