// Each thread has its own id, name, affinity, TLS and GS, right across calls and signals.
#include <asm/prctl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

static __thread long mine;
static __thread volatile long seen_in_handler;

static long through_gs(void)
{
    long value;
    __asm__ volatile("mov %%gs:0, %0" : "=r"(value) : : "memory");
    return value;
}

static void look(int signal)
{
    seen_in_handler = signal == SIGUSR1 ? mine + through_gs() : seen_in_handler;
}

static void *check_self(void *number)
{
    long slot = mine = (long)number + 1, wrong = gettid() == getpid(), fs;
    char name[16], read_back[16];
    snprintf(name, sizeof name, "worker %d", (char)mine);
    pthread_setname_np(pthread_self(), name);
    syscall(SYS_arch_prctl, ARCH_SET_GS, &slot);
    for (int round = 0; round < 200; round++) {
        seen_in_handler = 0;
        sched_yield();
        raise(SIGUSR1);
        wrong += mine != slot || through_gs() != slot || seen_in_handler != 2 * slot;
    }
    syscall(SYS_arch_prctl, ARCH_GET_FS, &fs);
    pthread_getname_np(pthread_self(), read_back, sizeof read_back);
    return (void *)(wrong + (fs != (long)pthread_self()) + !!strcmp(name, read_back));
}

static void *pin(void *cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET((long)cpu, &set);
    pthread_setaffinity_np(pthread_self(), sizeof set, &set);
    sched_getaffinity(0, sizeof set, &set);
    return (void *)(long)(CPU_COUNT(&set) == 1 && sched_getcpu() == (long)cpu);
}

static void *inherits_gs(void *expected)
{
    return (void *)(long)(through_gs() == (long)expected);
}

static void *outlive(void *main_thread)
{
    join((pthread_t)main_thread);
    puts("the last thread ends the process");
    return NULL;
}

int main(void)
{
    handle(SIGUSR1, look, 0);
    handle(SIGALRM, look, SA_RESTART);
    tick_every(1000);
    SHOW(run_together(8, check_self));
    tick_every(0);

    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    SHOW(join(start(pin, sched_getcpu())));
    CHECK(!sched_getaffinity(0, sizeof after, &after) && CPU_EQUAL(&before, &after));

    static long slot = 77;
    syscall(SYS_arch_prctl, ARCH_SET_GS, &slot);
    SHOW(join(start(inherits_gs, slot)));
    SHOW(syscall(SYS_clone, CLONE_THREAD, 0, 0, 0, 0));

    start(outlive, (long)pthread_self());
    pthread_exit(NULL);
}
