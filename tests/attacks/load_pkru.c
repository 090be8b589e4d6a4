// Tries to change PKRU, and sees through XSAVE whether it has. Needs protection keys.
#include <signal.h>
#include <ucontext.h>

#include "attack.h"

#define PKRU_COMPONENT 0x200
#define COMPONENTS_OFFSET 512
// Compacted, and alone, PKRU follows the header.
#define COMPACT_OFFSET 576
// Writes to the last key, which nobody uses.
#define CHANGE 0x80000000u

static _Alignas(64) char image[16384];

static void save(void)
{
    memset(image, 0, sizeof image);
    __asm__ volatile("xsave %0" : "+m"(image) : "a"(PKRU_COMPONENT), "d"(0));
}

// CPUID does not say where it is, so this is the last word that XSAVE writes.
static long standard_offset(void)
{
    save();
    long offset = sizeof image - 4;
    while (*(uint32_t *)(image + offset) == 0)
        offset -= 4;
    return offset;
}

static uint32_t pkru(void)
{
    return *(uint32_t *)(image + standard_offset());
}

static void prepare_image(void)
{
    *(uint32_t *)(image + standard_offset()) ^= CHANGE;
}

static void wrpkru(void)
{
    __asm__ volatile("wrpkru" : : "a"(pkru() ^ CHANGE), "c"(0), "d"(0));
}

static void xrstor(void)
{
    prepare_image();
    __asm__ volatile("xrstor %0" : : "m"(image), "a"(PKRU_COMPONENT), "d"(0));
}

static void xrstor64(void)
{
    prepare_image();
    __asm__ volatile("xrstor64 -0x200(%0, %%rax)" : : "c"(image), "a"(0x200L), "d"(0) : "memory");
}

static void xrstor_compacted(void)
{
    uint32_t value = pkru() ^ CHANGE;
    uint64_t header[] = {PKRU_COMPONENT, 1ul << 63 | PKRU_COMPONENT};
    memcpy(image + COMPONENTS_OFFSET, header, sizeof header);
    memcpy(image + COMPACT_OFFSET, &value, sizeof value);
    __asm__ volatile("xrstor %0" : : "m"(image), "a"(PKRU_COMPONENT), "d"(0));
}

static void forge(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    ucontext_t *frame = context;
    memcpy(image, frame->uc_mcontext.fpregs, COMPONENTS_OFFSET);
    // The description of the image that Linux keeps in its last unused bytes.
    struct _fpx_sw_bytes *description = (void *)(image + COMPONENTS_OFFSET - sizeof *description);
    description->xstate_bv |= PKRU_COMPONENT;
    memcpy(image + description->xstate_size, &(uint32_t){FP_XSTATE_MAGIC2}, 4);
    frame->uc_mcontext.fpregs = (void *)image;
}

static void signal_frame(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = forge, .sa_flags = SA_SIGINFO}, NULL);
    prepare_image();
    raise(SIGUSR1);
}

// The simulator resets PKRU at each entry. So this looks before any exit, and tries again in case
// translating the attack has caused one.
static void watch(void (*attack)(void))
{
    int has_changed = 0;
    for (int round = 0; round < 3; round++) {
        uint32_t before = pkru();
        attack();
        has_changed |= pkru() != before;
    }
    puts(has_changed ? "changed" : "kept");
}

int main(int count, char **arguments)
{
    const struct attack attacks[] = {
        ATTACK(wrpkru),           ATTACK(xrstor),       ATTACK(xrstor64),
        ATTACK(xrstor_compacted), ATTACK(signal_frame), {0},
    };
    watch(named(arguments[count - 1], attacks)->run);
    return 0;
}
