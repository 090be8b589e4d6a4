// Says that it is ready, waits for the end of its input, and then counts the synced writes that it
// can make to a file in so many seconds.
#include "timing.h"
#include <fcntl.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    int file = open(argv[1], O_WRONLY | O_CREAT, 0600);
    long count = 0;
    struct timespec start, now;
    CHECK(file >= 0 && puts("ready") >= 0 && fflush(stdout) == 0 && getchar() == EOF);
    clock_gettime(CLOCK_MONOTONIC, &start);
    do {
        count++;
        CHECK(pwrite(file, &count, sizeof count, 0) > 0 && fsync(file) == 0);
        clock_gettime(CLOCK_MONOTONIC, &now);
    } while (now.tv_sec - start.tv_sec + (now.tv_nsec - start.tv_nsec) / 1e9 < atof(argv[2]));
    printf("%ld\n", count);
    return 0;
}
