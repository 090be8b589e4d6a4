// A signal reaches the thread that it is for, or one that does not block it, whatever that does.
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

static __thread volatile int runs;
static atomic_long total;
static sem_t ready, sent;

static void count(int signal)
{
    runs += signal != 0;
}

static void add_value(int signal, siginfo_t *info, void *context)
{
    total += signal && context ? info->si_int : 0;
}

static void *await_signal(void *how)
{
    sigset_t none = set_of(0), set = set_of(SIGUSR1);
    struct signalfd_siginfo info;
    sem_post(&ready);
    switch ((long)how) {
    case 0: // It is already pending when the wait begins.
        sem_wait(&sent);
        sigsuspend(&none);
        break;
    case 1: sigsuspend(&none); break;
    case 2: runs = sigwaitinfo(&set, NULL); break;
    case 3:
        change_mask(SIG_UNBLOCK, SIGUSR1);
        while (!runs)
            continue;
        break;
    case 4:
        change_mask(SIG_UNBLOCK, SIGUSR1);
        while (!runs)
            usleep(1000000);
        break;
    default: runs = (int)read(signalfd(-1, &set, 0), &info, sizeof info);
    }
    return (void *)(long)runs;
}

static void *send_values(void *target)
{
    for (int value = 1; value <= 200; value++)
        while (pthread_sigqueue((pthread_t)target, SIGRTMIN, (union sigval){.sival_int = value}))
            continue;
    return NULL;
}

static void on_timer(union sigval value)
{
    total = value.sival_int;
    sem_post(&ready);
}

int main(void)
{
    handle(SIGUSR1, count, 0);
    change_mask(SIG_BLOCK, SIGUSR1);
    for (long how = 0; how < 6; how++) {
        for (int to_process = 0; to_process < 2; to_process++) {
            pthread_t thread = start(await_signal, how);
            sem_wait(&ready);
            usleep(20000);
            to_process ? kill(getpid(), SIGUSR1) : pthread_kill(thread, SIGUSR1);
            if (how == 0)
                sem_post(&sent);
            printf("way %ld, to the %s: %ld\n", how, to_process ? "process" : "thread", join(thread));
        }
    }
    SHOW(runs);

    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = add_value, .sa_flags = SA_SIGINFO}, NULL);
    pthread_t senders[3];
    for (int i = 0; i < 3; i++)
        senders[i] = start(send_values, (long)pthread_self());
    while (total != 3 * 20100)
        continue;
    SHOW(join(senders[0]) + join(senders[1]) + join(senders[2]) + total);

    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_value.sival_int = 5};
    event.sigev_notify_function = on_timer;
    SHOW(timer_create(CLOCK_MONOTONIC, &event, &timer));
    timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1000000}}, NULL);
    SHOW(sem_wait(&ready) + total);
    // glibc has every thread make this call, by a signal.
    SHOW(setuid(getuid()));
    return 0;
}
