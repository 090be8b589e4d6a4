// Patches functions again and again while another thread calls them.
#include <sys/mman.h>

#include "threads.h"

// Each page gets too few writes to be left writable.
enum { PAGES = 8, VERSIONS = 90 };

static volatile int version;

// Once it has read a version, it must never run older code.
static void *count_stale_runs(void *code)
{
    long stale = 0;
    for (int wanted; (wanted = version) < VERSIONS;)
        stale += ((int (*)(void))code)() < wanted;
    return (void *)stale;
}

int main(void)
{
    long stale = 0;
    for (int page = 0; page < PAGES; page++) {
        char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        // mov $0, %eax; ret
        memcpy(code, "\xb8\0\0\0\0\xc3", 6);
        version = 0;
        pthread_t caller = start(count_stale_runs, (long)code);
        while (version < VERSIONS) {
            ((volatile char *)code)[1] = version + 1;
            version++;
            stale += ((int (*)(void))code)() < version;
        }
        stale += join(caller);
    }
    SHOW(stale);
    return 0;
}
