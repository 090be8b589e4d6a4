// Waits end on time while other threads make the translator stop all threads, again and again.
#include <linux/futex.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "signals.h"
#include "threads.h"

#define WAYS 8
#define MILLISECONDS 500

static volatile int done;

// While it stays in its translated loop, the translator can free old code only by stopping it.
static void *spin(void *unused)
{
    while (!done)
        continue;
    return unused;
}

static void *discard_code(void *unused)
{
    while (!done) {
        char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *code = (char)0xc3;
        ((void (*)(void))code)();
        munmap(code, 4096);
    }
    return unused;
}

// Yields whether it waited long enough.
static void *wait_in_some_way(void *way)
{
    struct timespec time = {0, MILLISECONDS * 1000000}, left;
    struct timespec due = in_milliseconds(CLOCK_MONOTONIC, MILLISECONDS);
    sigset_t set = set_of(SIGUSR1);
    int word = 0;
    switch ((long)way) {
    case 0: nanosleep(&time, &left); break;
    case 1: nanosleep(&time, &time); break;
    case 2: syscall(SYS_nanosleep, &time, NULL); break;
    case 3: poll(NULL, 0, MILLISECONDS); break;
    case 4: ppoll(NULL, 0, &time, NULL); break;
    case 5: epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, MILLISECONDS); break;
    case 6: sigtimedwait(&set, NULL, &time); break;
    default: syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &time);
    }
    struct timespec now = in_milliseconds(CLOCK_MONOTONIC, 0);
    return (void *)(long)((now.tv_sec - due.tv_sec) * 1000000000 + now.tv_nsec - due.tv_nsec >= 0);
}

int main(void)
{
    pthread_t others[] = {start(spin, 0), start(discard_code, 0)};
    SHOW(run_together(WAYS, wait_in_some_way));
    done = 1;
    return (int)(join(others[0]) + join(others[1]));
}
