// One or two instructions of each recent extension that this CPU has, with each kind of address
// that the translator must change. Older assemblers do not know them, so some are given as bytes.
#include <cpuid.h>
#include <stdint.h>
#include <sys/mman.h>

#include "fault.h"

// Often enough for a trace.
#define ROUNDS 200

static uint64_t global[8] __attribute__((aligned(64)));
static __thread uint64_t local[8] __attribute__((aligned(64)));
static int features;

static void fill(uint64_t *words)
{
    for (int i = 0; i < 8; i++)
        words[i] = 0x3c003e0141004200 + i * 0x0101010101010101;
}

static uint64_t sum(const uint64_t *words, int count)
{
    return count == 0 ? 0 : sum(words, count - 1) * 31 + words[count - 1];
}

// `start` runs up to the ModRM byte, whose middle field names register 0. The instruction may use
// the first two vector registers, and RAX and RDX. `end` is its immediate, of `extra` bytes.
#define RUN(start, address, end, pointer) \
    do { \
        uint64_t out[6], rax = global[0], rdx = 5; \
        for (int round = 0; round < ROUNDS; round++) \
            __asm__ volatile("vmovdqu global(%%rip), %%ymm0; vmovdqu global+32(%%rip), %%ymm1;" \
                             "cmp %%rax, %%rdx;" start ";" address ";" end ";" \
                             "pushf; pop 32(%2); vmovdqu %%ymm0, (%2); vzeroupper" \
                             : "+a"(rax), "+d"(rdx) \
                             : "r"(out), "S"(pointer) \
                             : "xmm0", "xmm1", "cc", "memory"); \
        out[4] &= 0x8d5, out[5] = rax; \
        printf(" %016lx", sum(out, 6) + sum(global, 8) + sum(local, 8)); \
    } while (0)

#define WITH_MEMORY(start, end, extra) \
    do { \
        fill(global), fill(local); \
        RUN(".byte " start, ".byte 0x06", end, global); \
        RUN(".byte " start, ".byte 0x05; .long global - . - 4 - " extra, end, 0); \
        RUN(".byte 0x64, " start, ".byte 0x04, 0x25; .long local@tpoff", end, 0); \
        TRY(RUN(".byte " start, ".byte 0x06", end, absent), absent); \
    } while (0)

static int has(const char *name, unsigned word, int bit)
{
    if (word >> bit & 1)
        features += printf("%s\n", name);
    return word >> bit & 1;
}

// It calls other functions, so it keeps nothing below the stack pointer, where PUSHF writes.
__attribute__((noinline)) static void run_all(char *absent)
{
    unsigned eax, ebx, ecx, edx, first_edx;
    __cpuid_count(7, 0, eax, ebx, ecx, first_edx);
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    if (has("AVX512-FP16", first_edx, 23)) {
        WITH_MEMORY("0x62, 0xf5, 0x74, 0x28, 0x58", "", "0");            // vaddph
        WITH_MEMORY("0x62, 0xf3, 0x7c, 0x28, 0x08", ".byte 1", "1");     // vrndscaleph
        WITH_MEMORY("0x62, 0xf5, 0x7e, 0x08, 0x11", "", "0");            // vmovsh, which stores
        WITH_MEMORY("0x62, 0xf5, 0xfe, 0x08, 0x2d", "", "0");            // vcvtsh2si
        WITH_MEMORY("0x62, 0xf5, 0x7c, 0x08, 0x2f", "", "0");            // vcomish
        RUN(".byte 0x62, 0xf5, 0x74, 0x28, 0x58", ".byte 0x46, 1", "", global);
    }
    if (has("AVX-IFMA", eax, 23))
        WITH_MEMORY("0xc4, 0xe2, 0xf5, 0xb4", "", "0");
    if (has("AVX-VNNI-INT8", edx, 4))
        WITH_MEMORY("0xc4, 0xe2, 0x77, 0x50", "", "0");
    if (has("AVX-VNNI-INT16", edx, 10))
        WITH_MEMORY("0xc4, 0xe2, 0x76, 0xd2", "", "0");
    if (has("AVX-NE-CONVERT", edx, 5))
        WITH_MEMORY("0xc4, 0xe2, 0x7e, 0xb0", "", "0");
    if (has("CMPccXADD", eax, 7))
        WITH_MEMORY("0xc4, 0xe2, 0xe9, 0xe4", "", "0");
    if (has("SM3", eax, 1))
        WITH_MEMORY("0xc4, 0xe3, 0x71, 0xde", ".byte 2", "1");
    if (has("SM4", eax, 2))
        WITH_MEMORY("0xc4, 0xe2, 0x77, 0xda", "", "0");
    if (has("SHA512", eax, 0))
        RUN(".byte 0xc4, 0xe2, 0x7f, 0xcd", ".byte 0xc1", "", 0);
    // A patch corrects the encoding of these two.
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("vaes")) {
        has("VAES", 1, 0);
        WITH_MEMORY("0x62, 0xf2, 0x75, 0x28, 0xdc", "", "0");
        WITH_MEMORY("0x62, 0xf3, 0x75, 0x28, 0x44", ".byte 1", "1");
    }
}

int main(void)
{
    catch_faults();
    run_all(mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (features == 0)
        SKIP("this CPU has none of the recent extensions");
    return 0;
}
