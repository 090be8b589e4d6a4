// Once munmap has returned, a touch of the range faults, whatever other threads map and unmap.
#include <sys/mman.h>

#include "fault.h"
#include "threads.h"

enum { PAGE = 4096, SIZE = 8 * PAGE, FLAGS = MAP_PRIVATE | MAP_ANONYMOUS };

static volatile int is_done;

// Its pages are at ever new addresses, so they displace the freed ones that Ratel keeps.
static void *churn(void *unused)
{
    for (long round = 0; round < 3000; round++) {
        char *place = (char *)0x7000000 + round % 400 * SIZE;
        munmap(memset(mmap(place, SIZE, PROT_WRITE, FLAGS, -1, 0), 1, SIZE), SIZE);
    }
    is_done = 1;
    return unused;
}

int main(void)
{
    char *const block = (char *)0x6000000; // The heap, whose start is random, is never there.
    static long readable, dirty;
    catch_faults();
    pthread_t thread = start(churn, 0);
    while (!is_done) {
        if (mmap(block, SIZE, PROT_READ | PROT_WRITE, FLAGS | MAP_FIXED_NOREPLACE, -1, 0) != block)
            return 1;
        dirty += block[PAGE];
        munmap(memset(block, 1, SIZE), SIZE);
        for (volatile int touch = 0; touch < 2; touch++)
            if (!sigsetjmp(fault_return, 1))
                PEEK(block + PAGE), readable++;
    }
    SHOW(readable);
    SHOW(dirty);
    return join(thread);
}
