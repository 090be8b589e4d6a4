// Each thread makes the next and exits at once, often before that one has begun to run.
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "threads.h"

static void *pass_on(void *left)
{
    if (!left) {
        puts("the last thread ran");
        exit(0);
    }
    pthread_detach(start(pass_on, (long)left - 1));
    return NULL;
}

int main(void)
{
    // On one processor, a new thread tends to wait until its maker has finished.
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    start(pass_on, 100);
    syscall(SYS_exit, 0);
}
