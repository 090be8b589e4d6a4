// Makes COUNT calls that only the host can answer, and prints the microseconds for one on stderr.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    long count = argc == 2 ? atol(argv[1]) : 0, answered = 0;
    double start = microseconds();
    for (long i = 0; i < count; i++)
        answered += getppid() > 0;
    fprintf(stderr, "%f\n", (microseconds() - start) / count);
    printf("%ld\n", answered);
    return count == 0;
}
