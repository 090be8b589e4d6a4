// Four kernels whose threads meet at barriers. The number is that of the threads, and the result
// does not depend on it. One operation starts the threads, solves the problem and joins them.
#include "timing.h"
#include <complex.h>
#include <math.h>
#include <pthread.h>

#define MOST_THREADS 16
// A thread's share of 0 to `count`.
#define EACH(i, count) for (long i = (count) * id / threads; i < (count) * (id + 1) / threads; i++)

static long threads;
static pthread_barrier_t barrier;
static void (*kernel)(long id);
static const void *result;
static size_t result_size;

static void meet(void)
{
    pthread_barrier_wait(&barrier);
}

static double fraction(void)
{
    return next_random() / 4294967296.0;
}

static void choose(void (*body)(long), const void *output, size_t size)
{
    kernel = body;
    result = output;
    result_size = size;
}

// FFT: Stockham's form, which sorts as it goes, between two arrays.

#define POINTS (1L << 18)
#define TRANSFORMS 8
static double complex samples[POINTS], roots[POINTS / 2], spectra[2][POINTS];

static void fft(long id)
{
    for (int round = 0; round < TRANSFORMS; round++) {
        const double complex *from = samples;
        for (long stride = 1, stage = 0; stride < POINTS; stride *= 2, stage++) {
            double complex *to = spectra[stage % 2];
            EACH (i, POINTS / 2) {
                long group = i & -stride;
                to[i + group] = from[i] + from[i + POINTS / 2];
                to[i + group + stride] = (from[i] - from[i + POINTS / 2]) * roots[group];
            }
            from = to;
            meet();
        }
    }
}

static void prepare_fft(void)
{
    for (long i = 0; i < POINTS; i++)
        samples[i] = fraction();
    for (long i = 0; i < POINTS / 2; i++)
        roots[i] = cexp(-2 * M_PI * I * i / POINTS);
    choose(fft, spectra, sizeof spectra);
}

// LU: by blocks, without pivoting, of a matrix with a dominant diagonal.

#define ORDER 864L
#define BLOCK 32L
static double matrix[ORDER][ORDER], factors[ORDER][ORDER];

// Applies the pivots from `pivots` on to the block whose corner is at `top` and `left`.
static void eliminate(long pivots, long top, long left)
{
    for (long k = pivots; k < pivots + BLOCK; k++)
        for (long row = top > k ? top : k + 1; row < top + BLOCK; row++) {
            if (left == pivots)
                factors[row][k] /= factors[k][k];
            double multiple = factors[row][k];
            for (long column = left > k ? left : k + 1; column < left + BLOCK; column++)
                factors[row][column] -= multiple * factors[k][column];
        }
}

static void lu(long id)
{
    EACH (row, ORDER)
        memcpy(factors[row], matrix[row], sizeof *matrix);
    meet();
    for (long k = 0; k < ORDER; k += BLOCK) {
        long rest = k + BLOCK, blocks = (ORDER - rest) / BLOCK;
        if (id == 0)
            eliminate(k, k, k);
        meet();
        EACH (i, blocks) {
            eliminate(k, k, rest + i * BLOCK);
            eliminate(k, rest + i * BLOCK, k);
        }
        meet();
        EACH (i, blocks * blocks)
            eliminate(k, rest + i / blocks * BLOCK, rest + i % blocks * BLOCK);
        meet();
    }
}

static void prepare_lu(void)
{
    for (long row = 0; row < ORDER; row++)
        for (long column = 0; column < ORDER; column++)
            matrix[row][column] = fraction() + (row == column ? ORDER : 0);
    choose(lu, factors, sizeof factors);
}

// Radix sort: a byte at a time, with a histogram for each thread.

#define KEYS (1L << 20)
#define SORTS 10
static unsigned keys[KEYS], sorted[2][KEYS];
static long histograms[MOST_THREADS][256];

static void radix(long id)
{
    for (int pass = 0; pass < 4 * SORTS; pass++) {
        const unsigned *from = pass % 4 ? sorted[(pass + 1) % 2] : keys;
        long shift = pass % 4 * 8, places[256], before = 0;
        memset(histograms[id], 0, sizeof *histograms);
        EACH (i, KEYS)
            histograms[id][from[i] >> shift & 255]++;
        meet();
        for (int digit = 0; digit < 256; digit++)
            for (long thread = 0; thread < threads; thread++) {
                if (thread == id)
                    places[digit] = before;
                before += histograms[thread][digit];
            }
        EACH (i, KEYS)
            sorted[pass % 2][places[from[i] >> shift & 255]++] = from[i];
        meet();
    }
}

static void prepare_radix(void)
{
    for (long i = 0; i < KEYS; i++)
        keys[i] = next_random();
    choose(radix, sorted[1], sizeof sorted[1]);
}

// N-body: every pair, with softened gravity.

#define BODIES 1024L
#define STEPS 20
static struct body {
    double place[3], speed[3];
} first_bodies[BODIES], bodies[BODIES];

static void pull(struct body *body, const struct body *other)
{
    double x = other->place[0] - body->place[0], y = other->place[1] - body->place[1],
           z = other->place[2] - body->place[2], square = x * x + y * y + z * z + 1e-4,
           strength = 1e-6 / (square * sqrt(square));
    body->speed[0] += x * strength;
    body->speed[1] += y * strength;
    body->speed[2] += z * strength;
}

static void nbody(long id)
{
    EACH (i, BODIES)
        bodies[i] = first_bodies[i];
    for (int step = 0; step < STEPS; step++) {
        meet();
        EACH (i, BODIES) {
            struct body body = bodies[i];
            for (long other = 0; other < BODIES; other++)
                pull(&body, &bodies[other]);
            memcpy(bodies[i].speed, body.speed, sizeof body.speed);
        }
        meet();
        EACH (i, BODIES)
            for (int axis = 0; axis < 3; axis++)
                bodies[i].place[axis] += bodies[i].speed[axis];
    }
}

static void prepare_nbody(void)
{
    for (long i = 0; i < BODIES; i++)
        for (int axis = 0; axis < 3; axis++)
            first_bodies[i].place[axis] = fraction();
    choose(nbody, bodies, sizeof bodies);
}

static void *work(void *id)
{
    kernel((long)id);
    return NULL;
}

static void solve(void)
{
    pthread_t others[MOST_THREADS];
    CHECK(threads >= 1 && threads <= MOST_THREADS);
    CHECK(pthread_barrier_init(&barrier, NULL, threads) == 0);
    for (long id = 1; id < threads; id++)
        CHECK(pthread_create(&others[id], NULL, work, (void *)id) == 0);
    kernel(0);
    for (long id = 1; id < threads; id++)
        CHECK(pthread_join(others[id], NULL) == 0);
    pthread_barrier_destroy(&barrier);
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"fft", solve, prepare_fft},
        {"lu", solve, prepare_lu},
        {"radix", solve, prepare_radix},
        {"nbody", solve, prepare_nbody},
    };
    threads = number(argc, argv, 0);
    repeat(argc, argv, operations, COUNT(operations), 1);

    unsigned long digest = 0, word;
    for (size_t offset = 0; offset < result_size; offset += sizeof word) {
        memcpy(&word, (const char *)result + offset, sizeof word);
        digest = digest * 1000003 + word;
    }
    printf("%016lx\n", digest);
    return 0;
}
