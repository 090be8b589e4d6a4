// For programs that time one operation: `PROGRAM MILLISECONDS OPERATION [NUMBERS...]`.
// They print a result to compare on stdout, and "SECONDS OPERATIONS" on stderr.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

struct operation {
    const char *name;
    void (*run)(void);
    void (*prepare)(void);
};

static inline _Noreturn void fail(const char *condition)
{
    fprintf(stderr, "not true: %s\n", condition);
    exit(1);
}

static inline double now(void)
{
    struct timespec time;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &time) == 0);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline unsigned long next_random(void)
{
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 32;
}

static inline long number(int argc, char **argv, int index)
{
    return argc > 3 + index ? atol(argv[3 + index]) : 0;
}

// Repeats the operation that the arguments name. A call of it counts as `weight` operations.
// With 0 milliseconds all else is done, which shows what is not the operations' cost.
static inline void repeat(int argc, char **argv, const struct operation *known, size_t count,
                          long weight)
{
    const struct operation *chosen = known;
    while (chosen < known + count && (argc < 3 || strcmp(chosen->name, argv[2])))
        chosen++;
    if (chosen == known + count) {
        fprintf(stderr, "usage: %s MILLISECONDS OPERATION [NUMBERS...]\noperations:", argv[0]);
        for (size_t i = 0; i < count; i++)
            fprintf(stderr, " %s", known[i].name);
        fputs("\n", stderr);
        exit(2);
    }
    if (chosen->prepare)
        chosen->prepare();
    chosen->run();

    double limit = atof(argv[1]) / 1e3, start = now(), elapsed = 0;
    long done = 0, batch = 1;
    while (elapsed < limit) {
        for (long i = 0; i < batch; i++)
            chosen->run();
        done += batch;
        double before = elapsed;
        elapsed = now() - start;
        // Reading the clock may cost more than the operation.
        if (elapsed - before < limit / 32)
            batch *= 2;
    }
    fprintf(stderr, "%.9f %ld\n", elapsed, done * weight);
    printf("%s passed its checks\n", chosen->name);
}
