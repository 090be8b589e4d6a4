// Processes share public memory of every kind, and locks in it.
#include <fcntl.h>
#include <linux/futex.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "children.h"
#include "threads.h"

struct shared {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    sem_t posted;
    volatile int counter;
};

static void set_up(struct shared *shared, int protocol)
{
    pthread_mutexattr_t mutex;
    pthread_condattr_t condition;
    pthread_mutexattr_init(&mutex);
    pthread_mutexattr_setpshared(&mutex, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&mutex, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setprotocol(&mutex, protocol);
    pthread_mutex_init(&shared->mutex, &mutex);
    pthread_condattr_init(&condition);
    pthread_condattr_setpshared(&condition, PTHREAD_PROCESS_SHARED);
    pthread_cond_init(&shared->changed, &condition);
    sem_init(&shared->posted, 1, 0);
}

static void take_turns(struct shared *shared, int parity)
{
    pthread_mutex_lock(&shared->mutex);
    for (int round = 0; round < 200; round++) {
        while (shared->counter % 2 != parity)
            pthread_cond_wait(&shared->changed, &shared->mutex);
        shared->counter++;
        pthread_cond_signal(&shared->changed);
    }
    pthread_mutex_unlock(&shared->mutex);
}

static void use(struct shared *shared, int protocol)
{
    // Were the memory not shared, the rest would wait for ever.
    IN_FORK(shared->counter = 1);
    if (SHOW(shared->counter) != 1)
        return;
    shared->counter = 0;
    set_up(shared, protocol);
    pid_t child = START_CHILD(fork, take_turns(shared, 1), pthread_mutex_lock(&shared->mutex),
                              sem_post(&shared->posted), usleep(30000));
    take_turns(shared, 0);
    sem_wait(&shared->posted);
    SHOW(pthread_mutex_lock(&shared->mutex));
    SHOW(pthread_mutex_consistent(&shared->mutex) + pthread_mutex_unlock(&shared->mutex));
    SHOW(ending_of(child) + shared->counter);
    SHOW(syscall(SYS_futex, &shared->counter, FUTEX_WAIT, 400, &(struct timespec){0, 1000}));
    SHOW(syscall(SYS_futex, &shared->counter, FUTEX_WAIT, 1, NULL));
}

static void *map(int fd)
{
    int flags = MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : ftruncate(fd, 4096));
    return mmap(NULL, 4096, PROT_READ | PROT_WRITE, flags, fd, 0);
}

int main(void)
{
    char name[32];
    sprintf(name, "/ratel-test-%d", getpid());
    use(map(-1), PTHREAD_PRIO_NONE);
    use(map(-1), PTHREAD_PRIO_INHERIT);
    use(map(open("file", O_RDWR | O_CREAT, 0600)), PTHREAD_PRIO_NONE);
    use(map(shm_open(name, O_RDWR | O_CREAT, 0600)), PTHREAD_PRIO_NONE);
    SHOW(shm_unlink(name) + unlink("file"));

    sem_t *named = sem_open(name, O_CREAT, 0600, 0);
    IN_FORK(sem_close(named), SHOW(sem_post(sem_open(name, 0))));
    SHOW(sem_wait(named) + sem_unlink(name));

    struct shmid_ds status;
    int segment = shmget(IPC_PRIVATE, 10000, 0600);
    char *first = shmat(segment, NULL, 0), *second = shmat(segment, NULL, SHM_RDONLY);
    SHOW(shmctl(segment, IPC_RMID, NULL));
    use((void *)first, PTHREAD_PRIO_NONE);
    IN_FORK(first[9999] = 3, shmctl(segment, IPC_STAT, &status), SHOW(status.shm_nattch));
    IN_FORK(SHOW(second[9999]), *(volatile char *)second = 1);
    SHOW(shmdt(first + 4096));
    SHOW(shmdt(first));
    SHOW(shmdt(first));
    CHECK(shmat(segment, first, 0) == first);
    SHOW(shmat(segment, first, 0));
    SHOW(shmat(segment, first + 1, 0));
    SHOW(shmdt(first) + shmctl(segment, IPC_STAT, &status) + status.shm_segsz);
    SHOW(status.shm_nattch);
    SHOW(shmdt(second));
    SHOW(shmat(segment, NULL, 0));
    return 0;
}
