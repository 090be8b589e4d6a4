// Threads touch the same new pages at once, while each also maps, protects and unmaps its own.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "threads.h"

enum { PAGE = 4096, THREADS = 4, ROUNDS = 6, SHARED_PAGES = 600, OWN_PAGES = 40 };

static pthread_barrier_t barrier;
static char *contested;

static char *new_pages(long count)
{
    return mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void *work(void *number)
{
    long sum = 0;
    for (int round = 0; round < ROUNDS; round++) {
        if (!number)
            contested = new_pages(SHARED_PAGES);
        pthread_barrier_wait(&barrier);
        for (int page = 0; page < SHARED_PAGES; page++)
            sum += __atomic_add_fetch(contested + page * PAGE, 1, __ATOMIC_RELAXED);
        char *own = memset(new_pages(OWN_PAGES), 1, OWN_PAGES * PAGE);
        mprotect(own, OWN_PAGES * PAGE, PROT_READ);
        sum += own[round * PAGE];
        munmap(own, OWN_PAGES * PAGE);
        pthread_barrier_wait(&barrier);
        // Pages that cannot be written are removed, and not kept for later.
        if (!number && round % 2)
            mprotect(contested, SHARED_PAGES * PAGE, PROT_READ);
        if (!number)
            munmap(contested, SHARED_PAGES * PAGE);
    }
    return (void *)sum;
}

int main(void)
{
    pthread_barrier_init(&barrier, NULL, THREADS);
    SHOW(run_together(THREADS, work));
    if (!fork())
        _exit(SHOW(run_together(THREADS, work)) < 0);
    int status;
    return wait(&status) < 0 || status;
}
