// One thread changes a call's path and buffer while another makes it: what was checked is what is
// used. Threads also open, close and map at once.
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "threads.h"

// The first names a file that Ratel answers for, and the second one that the host does.
static _Alignas(16) char path[16] = "/proc/self/exe";
static struct iovec piece = {"aaaaaaaaaaaaaaaa", 4};
static atomic_int done;

static void *flip(void *unused)
{
    for (unsigned turn = 0; !done; turn++) {
        *(volatile long *)(path + 8) = turn % 2 ? *(const long *)"lf/exe\0" : *(const long *)"lf/cwd\0";
        *(volatile size_t *)&piece.iov_len = turn % 2 ? 4 : 16;
    }
    return unused;
}

static void *churn(void *number)
{
    long wrong = 0;
    for (int round = 0; round < 300; round++) {
        int fd = open("/dev/null", O_RDONLY);
        long *block = mmap(NULL, 1 << 17, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        wrong += block[9000];
        block[9000] = (long)number;
        wrong += close(fd) + (block[9000] != (long)number) + munmap(block, 1 << 17);
    }
    return (void *)wrong;
}

int main(int argc, char **argv)
{
    char *program = realpath(argv[argc - 1], NULL), *directory = getcwd(NULL, 0);
    int ends[2], strange_links = 0, strange_writes = 0;
    SHOW(pipe(ends));
    pthread_t flipper = start(flip, 0);
    for (int round = 0; round < 3000; round++) {
        char text[PATH_MAX] = "";
        if (readlink(path, text, sizeof text) > 0)
            strange_links += strcmp(text, program) && strcmp(text, directory);
        long count = writev(ends[1], &piece, 1);
        strange_writes += read(ends[0], text, 64) != count || memcmp(text, piece.iov_base, count);
    }
    done = 1;
    join(flipper);
    SHOW(strange_links);
    SHOW(strange_writes);
    SHOW(run_together(6, churn));
    return 0;
}
