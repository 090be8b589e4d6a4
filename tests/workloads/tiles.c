// AMX's tiles survive whatever takes a thread out of its translation, and pass through signal
// frames, threads, fork and execve as they do on Linux.
#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fault.h"

#pragma GCC target("amx-tile,amx-int8,xsave")
#define BARRIER __asm__ volatile("" ::: "memory")

enum { GET_PERMITTED = 0x1022, REQUEST = 0x1023, TILE_DATA = 18, AMX = 3 << 17, SIZE = 1024 };

static const struct {
    uint8_t palette, unused[15];
    uint16_t columns[16];
    uint8_t rows[16];
} config = {1, {0}, {64, 64, 64}, {16, 16, 16}};
static volatile int handled, is_empty_in_handler = 1, edits_frame;

static void load(char seed)
{
    char bytes[SIZE];
    for (int i = 0; i < SIZE; i++)
        bytes[i] = seed + i % 251;
    BARRIER;
    _tile_loadconfig(&config);
    _tile_loadd(1, bytes, 64);
    BARRIER;
}

static int holds(char seed)
{
    char bytes[SIZE];
    _tile_stored(1, bytes, 64);
    BARRIER;
    for (int i = 0; i < SIZE; i++)
        if (bytes[i] != (char)(seed + i % 251))
            return 0;
    return 1;
}

static int palette(void)
{
    char bytes[64];
    __asm__ volatile("sttilecfg %0" : "=m"(bytes));
    return bytes[0];
}

static int first_byte(void)
{
    char bytes[SIZE];
    _tile_stored(1, bytes, 64);
    BARRIER;
    return bytes[0];
}

static int is_permitted(void)
{
    uint64_t components = 0;
    syscall(SYS_arch_prctl, GET_PERMITTED, &components);
    return components >> TILE_DATA & 1;
}

static void clobber(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    is_empty_in_handler &= palette() == 0;
    if (edits_frame)
        ((char *)((ucontext_t *)context)->uc_mcontext.fpregs)[2816 + SIZE] = 99;
    load(7);
    handled++;
}

static void *in_thread(void *seed)
{
    int is_right = palette() == 1 && first_byte() == 0;
    load((long)seed);
    for (int round = 0; round < 20; round++, usleep(100))
        is_right &= holds((long)seed);
    return (void *)(long)is_right;
}

static void ask(void)
{
    static char small[4096], large[65536];
    SHOW(is_permitted());
    SHOW(sigaltstack(&(stack_t){small, 0, sizeof small}, NULL));
    SHOW(syscall(SYS_arch_prctl, REQUEST, TILE_DATA));
    SHOW(sigaltstack(&(stack_t){large, 0, sizeof large}, NULL));
    SHOW(syscall(SYS_arch_prctl, REQUEST, TILE_DATA - 1));
    SHOW(syscall(SYS_arch_prctl, REQUEST, 64));
    SHOW(syscall(SYS_arch_prctl, REQUEST, TILE_DATA));
    SHOW(is_permitted());
    SHOW(sigaltstack(&(stack_t){small, 0, sizeof small}, NULL));
    CHECK(getauxval(AT_MINSIGSTKSZ) > 11008);
}

static void compute(void)
{
    static int32_t product[256];
    load(1);
    _tile_loadd(2, &config, 0);
    for (int round = 0; round < 200; round++)
        _tile_dpbssd(0, 1, 2);
    _tile_stored(0, product, 64);
    BARRIER;
    SHOW(product[0] + 3 * product[255]);

    // Each row is on a page of its own, which nothing has touched.
    char *pages = mmap(NULL, 17 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    _tile_stored(1, pages, 1 << 20);
    _tile_zero(1);
    _tile_loadd(1, pages, 1 << 20);
    CHECK(holds(1));
    mprotect(pages + (5 << 20), 4096, PROT_NONE);
    TRY(_tile_loadd(1, pages, 1 << 20), pages);
}

static void take_signals(void)
{
    struct sigaction action = {.sa_sigaction = clobber, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGALRM, &action, NULL);
    load(2);
    CHECK(getppid() && usleep(1000) == 0 && holds(2));
    CHECK(raise(SIGALRM) == 0 && holds(2));
    int is_kept = 1;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
    while (handled < 10)
        is_kept &= holds(2);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    CHECK(is_kept && is_empty_in_handler);
    edits_frame = 1;
    raise(SIGALRM);
    SHOW(first_byte());

    static char image[11008] __attribute__((aligned(64)));
    load(3);
    _xsave64(image, AMX);
    _tile_release();
    _xrstor64(image, AMX);
    CHECK(holds(3));
}

int main(int argc, char **argv)
{
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    if ((edx >> 24 & 3) != 3 || (_xgetbv(0) & AMX) != AMX)
        SKIP("this CPU has no AMX");
    if (argc > 1)
        return SHOW(palette()) + SHOW(is_permitted());
    for (unsigned leaf = 0x1d; leaf <= 0x1e; leaf++) {
        __cpuid_count(leaf, leaf == 0x1d, eax, ebx, ecx, edx);
        printf("%x %x\n", ebx, ecx);
    }
    catch_faults();
    ask();
    compute();
    take_signals();

    pthread_t threads[3];
    for (long i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, in_thread, (void *)(10 + i));
    for (int i = 0; i < 3; i++) {
        void *is_right;
        CHECK(pthread_join(threads[i], &is_right) == 0 && is_right);
    }
    if (fork() == 0)
        return !SHOW(in_thread((void *)20));
    CHECK(wait(NULL) > 0 && holds(3));
    return execl(argv[0], argv[0], "again", NULL);
}
