// `soak SECONDS`: threads come and go, take locks, pass items, map memory and signal each other,
// under a 1 kHz timer. Every result is checked. A hang shows as a run that never ends.
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

#define WORKERS 6

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER, inheriting;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static pthread_t workers[WORKERS];
static volatile long counters[2], turn;
static atomic_long ticks, values_received, wrong;
static __thread long identity;
static __thread volatile char *closed_page;

static void tick(int signal)
{
    ticks += signal == SIGALRM;
}

static void receive(int signal, siginfo_t *info, void *context)
{
    values_received += signal && context ? info->si_int : 0;
}

static void reopen(int signal, siginfo_t *info, void *context)
{
    if (!signal || !context || info->si_addr != closed_page)
        abort();
    mprotect(info->si_addr, 4096, PROT_READ | PROT_WRITE);
}

static void add_under(pthread_mutex_t *lock, volatile long *counter)
{
    pthread_mutex_lock(lock);
    long seen = *counter;
    for (volatile int delay = 0; delay < 200; delay++)
        continue;
    *counter = seen + 1;
    pthread_mutex_unlock(lock);
}

static void take_turn(long number)
{
    pthread_mutex_lock(&mutex);
    while (turn % WORKERS != number) {
        struct timespec limit = in_milliseconds(CLOCK_REALTIME, 1);
        // Half wait without a limit, so that a lost wake-up hangs.
        number % 2 ? pthread_cond_wait(&changed, &mutex) : pthread_cond_timedwait(&changed, &mutex, &limit);
    }
    turn++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

static void *work(void *number)
{
    int ends[2];
    identity = (long)number;
    workers[identity] = pthread_self();
    wrong += pipe(ends) != 0;
    pthread_barrier_wait(&barrier);
    for (long round = 0; round < 10; round++) {
        double sum = 0;
        for (int i = 1; i <= 20; i++) {
            add_under(&mutex, &counters[0]);
            sum += i * 0.5;
        }
        add_under(&inheriting, &counters[1]);
        take_turn(identity);
        pthread_t next = workers[(identity + 1) % WORKERS];
        pthread_sigqueue(next, SIGRTMIN, (union sigval){.sival_int = 3});

        long echoed = -1;
        closed_page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *closed_page = 9;
        wrong += write(ends[1], &round, 8) + read(ends[0], &echoed, 8) != 16;
        wrong += echoed != round || sum != 105 || identity != (long)number || *closed_page != 9;
        munmap((void *)closed_page, 4096);
    }
    pthread_barrier_wait(&barrier);
    wrong += close(ends[0]) + close(ends[1]);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(&inheriting, &attributes);
    pthread_barrier_init(&barrier, NULL, WORKERS);
    handle(SIGALRM, tick, SA_RESTART);
    handle(SIGWINCH, tick, SA_RESTART);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = receive, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = reopen, .sa_flags = SA_SIGINFO}, NULL);

    long teams = 0;
    time_t end = time(NULL) + atol(argv[argc - 1]);
    for (tick_every(1000); teams == 0 || time(NULL) < end; teams++)
        run_together(WORKERS, work);
    tick_every(0);

    long rounds = teams * WORKERS * 10;
    SHOW(wrong);
    CHECK(counters[0] == rounds * 20 && counters[1] == rounds && turn == rounds);
    CHECK(values_received == rounds * 3);
    CHECK(ticks > 0);
    return 0;
}
