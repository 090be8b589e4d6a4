// A threaded program forks and spawns: the child sees one moment, and the other threads go on.
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>

#include "children.h"
#include "threads.h"

// Far apart, so that they travel at different times.
static volatile long counters[1 << 18];
static volatile int done, sleeps;
#define FIRST counters[0]
#define LAST counters[(1 << 18) - 1]

static void *count(void *unused)
{
    while (!done)
        FIRST++, LAST++;
    return unused;
}

static void *sleep_once(void *unused)
{
    usleep(300000);
    sleeps++;
    return unused;
}

static void *nothing(void *unused)
{
    return unused;
}

static void *churn(void *unused)
{
    while (!done) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) == 0)
            close(ends[0]), close(ends[1]);
        // New code keeps the translator busy.
        char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *code = (char)0xc3;
        ((void (*)(void))code)();
        munmap(code, 4096);
        join(start(nothing, 0));
    }
    return unused;
}

static int check_child(void)
{
    long lead = FIRST - LAST;
    for (int i = 0; i < 4; i++)
        dup(0);
    return (lead != 0 && lead != 1) + join(start(nothing, 0)) + (gettid() != getpid());
}

static void *have_children(void *unused)
{
    long wrong = (long)unused * 0;
    for (int round = 0; round < 4 || !sleeps; round++) {
        pid_t child;
        wrong += ending_of(fork() ?: (_exit(check_child()), 0)) != 0;
        wrong += posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ);
        wrong += ending_of(child) != 0;
    }
    return (void *)wrong;
}

int main(void)
{
    memset((void *)(counters + 1), 1, sizeof counters - 16);
    pthread_t others[] = {start(count, 0), start(sleep_once, 0), start(churn, 0)};
    SHOW(run_together(2, have_children));
    done = 1;
    SHOW(join(others[0]) + join(others[1]) + join(others[2]));
    return 0;
}
