// Memory that is mapped twice, or over another kind, as ring buffers and compilers do it.
#include "report.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define RW (PROT_READ | PROT_WRITE)
#define RX (PROT_READ | PROT_EXEC)

static char *map(void *address, size_t size, int prot, int flags, int fd)
{
    char *start = mmap(address, size, prot, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    if (start == MAP_FAILED)
        SHOW(-1), exit(1);
    return start;
}

static int file_of(size_t size, const char *directory)
{
    int fd = directory ? open(directory, O_TMPFILE | O_RDWR, 0600) : memfd_create("twice", 0);
    return ftruncate(fd, size) ? -1 : fd;
}

static void replaced(int first, int second)
{
    char *area = map(NULL, 2 * PAGE, RW, first, -1);
    area[0] = area[PAGE] = 1;
    volatile char *page = map(area + PAGE, PAGE, RW, second | MAP_FIXED, -1);
    CHECK(area[0] == 1 && *page == 0 && ++*page == 1);
    SHOW(madvise(area + PAGE, PAGE, MADV_DONTNEED) ?: *page);
    SHOW(munmap(area, 2 * PAGE));
}

static void *wait_at(void *word)
{
    return (void *)SHOW(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL));
}

static void ring(size_t size)
{
    int fd = file_of(size, NULL), ends[2];
    char *both = map(NULL, 2 * size, PROT_NONE, MAP_PRIVATE, -1), *seam = both + size, bytes[9];
    for (int half = 0; half < 2; half++)
        map(both + half * size, size, RW, MAP_SHARED | MAP_FIXED, fd);
    // One instruction stores on both sides of the seam.
    asm volatile("mov %1, (%0)" : : "r"(seam - 4), "r"(0x3837363534333231) : "memory");
    printf("%.4s %.4s\n", seam + size - 4, both);
    SHOW(pipe(ends) ?: write(ends[1], "abcdefgh", 8));
    SHOW(read(ends[0], seam - 2, 8));
    SHOW(pread(fd, bytes, 6, 0));
    printf("%.6s %.6s\n", bytes, both);
    SHOW(pwrite(fd, "X", 1, 1));
    printf("%.6s %.6s\n", both, seam);
    pthread_t thread;
    pthread_create(&thread, NULL, wait_at, both + 64);
    while (syscall(SYS_futex, seam + 64, FUTEX_WAKE, 1) == 0)
        sched_yield();
    pthread_join(thread, NULL), munmap(both, 2 * size), close(fd);
}

static void emit(char *code, int result)
{
    memcpy(code, (char[]){0xb8, result, 0, 0, 0, 0xc3}, 6);
}

static int call(char *code)
{
    return ((int (*)(void))code)();
}

static atomic_int emitted, seen;

static void *follow(void *code)
{
    long stale = 0;
    for (int round = 1; round < 100; seen = round++) {
        while (emitted != round)
            call((char *)code + 64);
        stale += call(code) != round;
    }
    return (void *)stale;
}

static void compile(char *run, char *edit, int fd)
{
    int stale = 0;
    for (int round = 1; round < 20; round++)
        emit(edit, round), stale += call(run) != round;
    SHOW(stale);
    SHOW(pwrite(fd, "\x2a", 1, 1));
    SHOW(call(run));

    // This stores the 9 in its own next instruction but one.
    memcpy(edit + 128, "\xc6\x07\x09\xeb\x00\xb8\x01\x00\x00\x00\xc3", 11);
    SHOW(((int (*)(char *))(run + 128))(edit + 134));
    if (fork() == 0)
        _exit(SHOW(call(run)));
    wait(NULL);
    SHOW(call(run));
    SHOW(madvise(edit, PAGE, MADV_REMOVE) ?: *(volatile char *)run);

    pthread_t thread;
    void *stale_in_thread;
    emit(edit + 64, 0), emitted = seen = 0;
    pthread_create(&thread, NULL, follow, run);
    for (int round = 1; round < 100; round++)
        for (emit(edit, round), emitted = round; seen != round;)
            sched_yield();
    pthread_join(thread, &stale_in_thread);
    SHOW(stale_in_thread);

    munmap(edit, PAGE);
    edit = map(NULL, PAGE, RW, MAP_SHARED, fd);
    emit(edit, 7), munmap(edit, PAGE);
    SHOW(call(run));
    munmap(run, PAGE), close(fd);
}

static void compile_for_a_parent(void)
{
    int fd = file_of(PAGE, NULL);
    char *run = map(NULL, PAGE, RX, MAP_SHARED, fd), *edit = map(NULL, PAGE, RW, MAP_SHARED, fd);
    emit(edit, 1);
    SHOW(call(run));
    if (fork() == 0) {
        SHOW(call(run));
        emit(edit, 2);
        _exit(SHOW(call(run)));
    }
    wait(NULL);
    SHOW(call(run));
}

// With an argument, it also does what only private shared memory allows.
int main(int argc, char **argv)
{
    replaced(MAP_SHARED, MAP_PRIVATE), replaced(MAP_PRIVATE, MAP_SHARED);
    ring(PAGE), ring(16 * PAGE);
    for (int way = 0; way < 4; way++) {
        int fd = file_of(PAGE, way == 3 ? "/tmp" : NULL);
        char *edit = way == 1 ? map(NULL, PAGE, RW, MAP_SHARED, fd) : NULL;
        char *run = map(NULL, PAGE, way == 2 ? PROT_NONE : RX, MAP_SHARED, fd);
        SHOW(mprotect(run, PAGE, RX));
        compile(run, edit ?: map(NULL, PAGE, RW, MAP_SHARED, fd), fd);
    }
    char *code = map(NULL, PAGE, RW | RX, MAP_SHARED, -1);
    for (int round = 1; round < 4; round++)
        emit(code, round), SHOW(call(code));
    if (argc > 1 && *argv[1])
        compile_for_a_parent();
}
