// One thread ends the process while others compute, sleep, wait on a lock and start new threads.
#include <unistd.h>

#include "threads.h"

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;

static void *nothing(void *unused)
{
    return unused;
}

static void *keep_busy(void *number)
{
    for (;;) {
        switch ((long)number) {
        case 0: pause(); break;
        case 1: pthread_mutex_lock(&held); break;
        case 2: join(start(nothing, 0)); break;
        case 3: getppid(); break;
        case 4: usleep(100000), puts("exiting"), exit(0);
        default: break;
        }
    }
}

int main(void)
{
    pthread_mutex_lock(&held);
    return (int)run_together(6, keep_busy) + 1;
}
