// `slow_patterns NAME` shows one slow pattern that `ratel report` should find, and
// `slow_patterns NAME fixed` does the same work without it.
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SEEN __attribute__((noinline, noclone))

static int is_fixed, number;
static char **arguments;
static volatile long *counters;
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

// These write to `data/log`, which the tests make an encrypted file.
SEEN static void append_records(void)
{
    FILE *log = fopen("data/log", "a");
    setvbuf(log, NULL, is_fixed ? _IOFBF : _IOLBF, 0);
    for (int record = 0; record < 5000; record++)
        fprintf(log, "%039d\n", record);
    assert(fclose(log) == 0);
}

SEEN static void send_records(void)
{
    int from = open(arguments[0], O_RDONLY), log = open("data/log", O_WRONLY | O_CREAT, 0600);
    for (int left = is_fixed ? 25 : 5000, size = is_fixed ? 8000 : 40; left--;)
        assert(sendfile(log, from, &(off_t){0}, size) == size);
}

SEEN static void copy_records(void)
{
    int from = open("data/source", O_RDWR | O_CREAT, 0600), log = open("data/log", O_WRONLY | O_CREAT, 0600);
    assert(!ftruncate(from, 8000));
    for (int left = is_fixed ? 25 : 5000, size = is_fixed ? 8000 : 40; left--;)
        assert(copy_file_range(from, &(off_t){0}, log, NULL, size, 0) == size);
}

SEEN static void sync_records(void)
{
    static char record[4096];
    int log = open("data/log", O_WRONLY | O_CREAT, 0600);
    for (int left = 60; left--;) {
        assert(write(log, record, sizeof record) == sizeof record);
        assert((is_fixed && left) || fsync(log) == 0);
    }
}

SEEN static void sync_mapping(void)
{
    int log = open("data/log", O_RDWR | O_CREAT, 0600);
    assert(!ftruncate(log, 4096));
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, log, 0);
    for (int left = 200; left--;) {
        ++*page;
        assert(!msync(page, 4096, is_fixed && left ? MS_ASYNC : MS_SYNC));
    }
}

SEEN static void write_through(void)
{
    static char record[100];
    int log = open("data/log", O_WRONLY | O_CREAT | (is_fixed ? 0 : O_DSYNC), 0600);
    for (int left = 60; left--;)
        assert(write(log, record, sizeof record) == sizeof record);
}

static void in_children(int count, void (*job)(void))
{
    for (number = 0; number < count; number++)
        if (!fork()) {
            job();
            _exit(0);
        }
    for (int status; count--;)
        assert(wait(&status) > 0 && status == 0);
}

static void append_from_children(void)
{
    in_children(3, append_records);
}

// Each child has more work than its start costs, so that it is not short-lived.
SEEN static void fork_workers(void)
{
    for (int round = 0; round < (is_fixed ? 1 : 12); round++) {
        if (!fork()) {
            stay_busy(is_fixed ? 12 * 30000000 : 30000000);
            _exit(0);
        }
        assert(wait(NULL) > 0);
    }
}

SEEN static void spawn_programs(void)
{
    for (int round = 0; round < 12; round++) {
        assert(!posix_spawn(NULL, arguments[0], NULL, NULL, (char *[]){"child", "none", NULL}, NULL));
        assert(wait(NULL) > 0);
    }
}

// The rounds that are left are in the environment, and the fixed form does them in one go.
SEEN static void exec_again(void)
{
    const char *left = getenv("LEFT") ?: "............";
    compute(1000 * (is_fixed ? strlen(left) : 1));
    if (*left && !is_fixed) {
        setenv("LEFT", strdup(left + 1), 1);
        execv(arguments[0], arguments);
        abort();
    }
}

SEEN static void count_up(void)
{
    volatile long *own = counters + number * (is_fixed ? 4096 / sizeof *own : 1);
    for (int round = 0; round < 400; round++) {
        ++*own;
        usleep(200);
    }
}

static void share_a_page(void)
{
    counters = mmap(NULL, 4 * 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    counters += 4096 / sizeof *counters;
    in_children(2, count_up);
}

// The function returns a constant, or in the fixed form, its argument.
static void patch(int is_ever_writable_and_executable)
{
    int rights = PROT_READ | PROT_EXEC | (is_ever_writable_and_executable ? PROT_WRITE : 0);
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, is_fixed ? "\x89\xf8\xc3..." : "\xb8....\xc3", 6);
    assert(!mprotect(code, 4096, rights));
    for (int round = 0; round < (rights & PROT_WRITE ? 200000 : 2000); round++) {
        if (!is_fixed) {
            assert(rights & PROT_WRITE || !mprotect(code, 4096, PROT_READ | PROT_WRITE));
            memcpy(code + 1, &round, sizeof round);
            assert(rights & PROT_WRITE || !mprotect(code, 4096, rights));
        }
        assert(((int (*)(int))code)(round) == round);
    }
}

static void patch_code(void)
{
    patch(1);
}

static void patch_protected_code(void)
{
    patch(0);
}

SEEN static void drop_small_blocks(void)
{
    char *memory = mmap(NULL, 256 << 10, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 0; round < 5000; round++) {
        memset(memory, round, 256 << 10);
        assert(is_fixed || !madvise(memory, 256 << 10, MADV_DONTNEED));
    }
}

// No pattern fits this: the calls are few and their buffers are large.
SEEN static void write_much(void)
{
    static char block[1 << 20];
    int file = open("big", O_WRONLY | O_CREAT, 0600);
    for (int round = 0; round < (is_fixed ? 0 : 400); round++)
        assert(pwrite(file, block, sizeof block, round % 8 * sizeof block) == sizeof block);
    stay_busy(20000000);
}

SEEN static void write_many(void)
{
    static char block[1 << 20], name[16];
    for (int round = 0; round < 400; round++) {
        sprintf(name, "big%d", round);
        int file = open(name, O_WRONLY | O_CREAT, 0600);
        assert(write(file, block, sizeof block) == sizeof block && !close(file) && !unlink(name));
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
        {"compute", only_compute},        {"append_records", append_records},
        {"sync_records", sync_records},   {"append_from_children", append_from_children},
        {"write_through", write_through}, {"fork_workers", fork_workers},
        {"exec_again", exec_again},       {"share_a_page", share_a_page},
        {"patch_code", patch_code},       {"patch_protected_code", patch_protected_code},
        {"write_much", write_much},       {"drop_small_blocks", drop_small_blocks},
        {"write_many", write_many},       {"sync_mapping", sync_mapping},
        {"send_records", send_records},   {"copy_records", copy_records},
        {"spawn_programs", spawn_programs},
    };
    is_fixed = count > 2;
    arguments = words;
    for (size_t at = 0; at < sizeof all / sizeof *all; at++)
        if (!strcmp(words[1], all[at].name))
            all[at].run();
}
