// `slow_patterns NAME` shows one slow pattern that `ratel report` should find, and
// `slow_patterns NAME fixed` does the same work without it.
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SEEN __attribute__((noinline, noclone))

static int is_fixed;
static sem_t turns[2];

SEEN static void compute(long steps)
{
    for (volatile long step = 0; step < steps; step++)
        ;
}

// So that the calls are far apart, however fast this machine is.
SEEN static void stay_busy(long nanoseconds)
{
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < nanoseconds);
}

SEEN static void ask_again(void)
{
    for (int round = 0; round < 5000; round++) {
        assert((is_fixed && round) || getppid() > 0);
        stay_busy(25000);
    }
}

SEEN static void write_lines(void)
{
    FILE *file = fopen("lines", "w");
    setvbuf(file, NULL, is_fixed ? _IOFBF : _IOLBF, 0);
    for (int line = 0; line < 10000; line++)
        fprintf(file, "line %04d\n", line);
    assert(fclose(file) == 0);
}

SEEN static void seek_and_read(void)
{
    static char byte;
    int file = open("/proc/self/exe", O_RDONLY);
    for (int at = 0; at < 5000; at++) {
        assert(is_fixed ? pread(file, &byte, 1, at) == 1 : lseek(file, at, SEEK_SET) == at && read(file, &byte, 1) == 1);
        stay_busy(25000);
    }
}

static void *work(void *items)
{
    compute(1000 * (long)items);
    return NULL;
}

SEEN static void start_threads(void)
{
    for (int round = 0; round < (is_fixed ? 1 : 200); round++) {
        pthread_t thread;
        assert(!pthread_create(&thread, NULL, work, (void *)(is_fixed ? 200L : 1L)));
        assert(!pthread_join(thread, NULL));
    }
}

SEEN static void start_processes(void)
{
    for (int round = 0; round < (is_fixed ? 1 : 12); round++) {
        if (!fork())
            _exit(work((void *)(is_fixed ? 12L : 1L)) != NULL);
        assert(wait(NULL) > 0);
    }
}

SEEN static void *take_turns(void *side)
{
    for (int round = 0; round < (is_fixed ? 10 : 3000); round++) {
        sem_wait(&turns[side != NULL]);
        stay_busy(is_fixed ? 300 * 2000 : 2000);
        sem_post(&turns[side == NULL]);
    }
    return NULL;
}

// On one core, a thread that spins for its turn never gets it.
static void hand_over(void)
{
    cpu_set_t one = {0};
    pthread_t thread;
    CPU_SET(sched_getcpu(), &one);
    assert(!sched_setaffinity(0, sizeof one, &one));
    sem_init(&turns[0], 0, 1);
    sem_init(&turns[1], 0, 0);
    assert(!pthread_create(&thread, NULL, take_turns, turns));
    take_turns(NULL);
    pthread_join(thread, NULL);
}

SEEN static void sweep_memory(void)
{
    long size = is_fixed ? 4 << 20 : 96 << 20;
    volatile char *memory = malloc(96 << 20);
    memset((char *)memory, 1, size);
    for (int round = 0; round < 100; round++) {
        for (long at = 0; at < size; at += 4096)
            memory[at]++;
        stay_busy(4000000);
    }
}

SEEN static void map_and_unmap(void)
{
    char *memory = NULL;
    for (int round = 0; round < 50; round++) {
        // Ratel keeps smaller blocks for their next use.
        if (!memory)
            memory = mmap(NULL, 12 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memset(memory, round, 12 << 20);
        if (!is_fixed && !munmap(memory, 12 << 20))
            memory = NULL;
    }
}

SEEN static void only_compute(void)
{
    for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 2;)
        compute(1000000);
}

int main(int count, char **words)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } all[] = {
        {"ask_again", ask_again},         {"write_lines", write_lines},
        {"seek_and_read", seek_and_read}, {"start_threads", start_threads},
        {"take_turns", hand_over},        {"start_processes", start_processes},
        {"sweep_memory", sweep_memory},   {"map_and_unmap", map_and_unmap},
        {"compute", only_compute},
    };
    is_fixed = count > 2;
    for (size_t at = 0; at < sizeof all / sizeof *all; at++)
        if (!strcmp(words[1], all[at].name))
            all[at].run();
}
