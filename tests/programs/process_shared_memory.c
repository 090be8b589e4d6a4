// Each kind of shared memory, from several processes.
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include "children.h"

enum { PAGE = 4096, READ_WRITE = PROT_READ | PROT_WRITE };

static void *shared(size_t size, int fd)
{
    return mmap(NULL, size, READ_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
}

static int memory_file(size_t size)
{
    int fd = memfd_create("memory", 0);
    return ftruncate(fd, size) ? -1 : fd;
}

static void is_seen_both_ways(const char *kind, volatile char *memory)
{
    memory[0] = 1;
    IN_FORK(memory[2 * PAGE] = memory[0] + 1);
    printf("%s: %d\n", kind, memory[2 * PAGE]);
}

static void each_kind(void)
{
    char name[40];
    sprintf(name, "/shared-memory-%d", getpid());
    int segment = shmget(IPC_PRIVATE, 3 * PAGE, 0600), named = shm_open(name, O_RDWR | O_CREAT, 0600);
    SHOW(ftruncate(named, 3 * PAGE));
    is_seen_both_ways("anonymous", shared(3 * PAGE, -1));
    is_seen_both_ways("memfd", shared(3 * PAGE, memory_file(3 * PAGE)));
    is_seen_both_ways("System V", shmat(segment, NULL, 0));
    is_seen_both_ways("POSIX", shared(3 * PAGE, named));
    IN_FORK(SHOW(((char *)shared(3 * PAGE, shm_open(name, O_RDWR, 0)))[2 * PAGE]));
    struct shmid_ds status;
    SHOW(shmctl(segment, IPC_STAT, &status));
    SHOW(status.shm_segsz);
    // Under --jail, each attachment counts twice.
    SHOW(status.shm_nattch > 0);
    SHOW(shmctl(segment, IPC_RMID, NULL) + shm_unlink(name));
    SHOW(shm_open(name, O_RDWR, 0));

    sem_t *semaphore = sem_open(name, O_CREAT, 0600, 0);
    pid_t child = START_CHILD(fork, sem_wait(semaphore), sem_wait(semaphore));
    SHOW(sem_post(semaphore) + sem_post(semaphore) + ending_of(child) + sem_unlink(name));
}

static void buffers_of_calls(void)
{
    int ends[2], fd = memory_file(8 * PAGE);
    char *memory = shared(8 * PAGE, fd), text[6] = "";
    SHOW(pipe(ends));
    IN_FORK(memset(memory, 'x', 4 * PAGE));
    pid_t child = START_CHILD(fork, SHOW(read(ends[0], memory + 5 * PAGE - 2, 5)));
    if (write(ends[1], memory + PAGE - 2, 5) == 5)
        SHOW(ending_of(child));
    SHOW(pread(fd, text, 5, 5 * PAGE - 2));
    SHOW(pwrite(fd, "file", 4, 5 * PAGE));
    printf("%s %s\n", text, memory + 5 * PAGE - 2);
    SHOW(madvise(memory, PAGE, MADV_FREE));
    IN_FORK(SHOW(ftruncate(fd, PAGE)));
    IN_FORK(SHOW(memory[5 * PAGE]));
}

static void one_page_at_two_addresses(void)
{
    int fd = memory_file(PAGE);
    char *ring = shared(2 * PAGE, -1), *from = ring, *to = ring + PAGE + 2048;
    for (int half = 0; half < 2; half++)
        mmap(ring + half * PAGE, PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    __asm__ volatile("movq %1, (%0)" : : "r"(ring + PAGE - 4), "r"(0x6867666564636261) : "memory");
    size_t count = 100;
    __asm__ volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(count) : : "memory");
    printf("%.8s %s %s\n", ring + PAGE - 4, ring, ring + 2048);
}

// A process that spins, sleeps, crashes, is killed or is stopped keeps nothing from the others.
static void pages_come_back(void)
{
    volatile int *word = shared(2 * PAGE, -1), *other = word + PAGE / sizeof(int);
    int status, signals[] = {SIGKILL, SIGSTOP, SIGTERM};
    IN_FORK(*word = 1, raise(SIGSEGV));
    IN_FORK(++*word, raise(SIGKILL));
    IN_FORK(++*word, execl("/proc/self/exe", "self", "exits", NULL));
    SHOW(*word);
    for (int round = 0; round < 6; round++) {
        *other = 0;
        pid_t child = START_CHILD(fork, ++*word; *other = 1; for (;;) if (round % 2) pause());
        while (!*other)
            usleep(100);
        kill(child, signals[round / 2]);
        waitpid(child, &status, WUNTRACED);
        printf("%x %d\n", status, *word);
        if (WIFSTOPPED(status))
            SHOW(kill(child, SIGKILL) + ending_of(child));
    }
    pid_t child = START_CHILD(fork, ++*word, raise(SIGSTOP), ++*word);
    SHOW(waitpid(child, &status, WUNTRACED) == child ? ++*word : 0);
    SHOW(kill(child, SIGCONT) + ending_of(child));
    SHOW(*word);
}

static void vfork_child_kills_itself(void)
{
    int ends[2];
    char byte;
    if (pipe(ends) != 0)
        return;
    pid_t child = vfork();
    if (child == 0)
        kill(getpid(), SIGKILL);
    close(ends[1]);
    SHOW(read(ends[0], &byte, 1));
    SHOW(ending_of(child));
}

int main(int count, char **arguments)
{
    if (count > 1 && arguments[1])
        return 0;
    each_kind();
    buffers_of_calls();
    one_page_at_two_addresses();
    pages_come_back();
    vfork_child_kills_itself();
}
