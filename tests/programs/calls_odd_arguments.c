// Gives the calls that Ratel emulates seeded mixtures of good and bad arguments, and prints each errno.
#include "report.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096L
#define COUNT(array) (sizeof(array) / sizeof *(array))

// Its pages are: two that can be written, a hole, one to read, one with no rights, and three more to
// write. A margin of the same size follows.
static char *arena;
static int file, read_only, ends[2];

// A letter for each argument says which values it gets. See `pick`.
static const struct {
    const char *name;
    long number;
    const char *shapes;
} CALLS[] = {
#define CALL(name, shapes) {#name, SYS_##name, shapes}
    CALL(mmap, "alpmfo"),           CALL(munmap, "al"),
    CALL(mprotect, "alp"),          CALL(mremap, "aLLra"),
    CALL(madvise, "alv"),           CALL(msync, "aln"),
    CALL(mincore, "alP"),           CALL(mlock, "al"),
    CALL(mlock2, "aln"),            CALL(munlock, "al"),
    CALL(shmdt, "a"),               CALL(getrandom, "Pzn"),
    CALL(rt_sigaction, "sPPz"),     CALL(rt_sigprocmask, "nPPz"),
    CALL(rt_sigpending, "Pz"),      CALL(rt_sigtimedwait, "PPTz"),
    CALL(sigaltstack, "PP"),        CALL(signalfd4, "fPzn"),
    CALL(kill, "iS"),               CALL(tkill, "iS"),
    CALL(tgkill, "iiS"),            CALL(rt_sigqueueinfo, "iSP"),
    CALL(rt_tgsigqueueinfo, "iiSP"), CALL(futex, "PxnTPn"),
    CALL(set_robust_list, "0z"),    CALL(get_robust_list, "iPP"),
    CALL(getrlimit, "nP"),          CALL(prlimit64, "in0P"),
    CALL(close_range, "hhn"),       CALL(process_vm_readv, "iPnPnn"),
    CALL(io_destroy, "a"),          CALL(io_submit, "anP"),
    CALL(io_getevents, "annPT"),    CALL(vmsplice, "fPnn"),
};

#define ONE_OF(...)                                                                                \
    do {                                                                                           \
        long values[] = {__VA_ARGS__};                                                             \
        int index = rand() % COUNT(values);                                                        \
        printf(" %c%d", shape, index);                                                             \
        return values[index];                                                                      \
    } while (0)

static long pick(char shape)
{
    long at = (long)arena;
    switch (shape) {
    case 'a': // an address
        ONE_OF(at, at + PAGE, at + 2 * PAGE, at + 3 * PAGE, at + 5 * PAGE, at + 1, -PAGE);
    case 'l': // a length
        ONE_OF(0, 1, PAGE, PAGE, 2 * PAGE, 3 * PAGE, -1L, -2 * PAGE);
    case 'L': // one that every kernel judges alike
        ONE_OF(0, 1, PAGE, PAGE, 2 * PAGE, 3 * PAGE);
    case 'P': // a pointer to zeros, or to nothing
        ONE_OF(at, at, at + 64, at + 1, 0, at + 2 * PAGE, at + 3 * PAGE, at + 4 * PAGE, -8L);
    case 'T': // the same, for a timeout
        ONE_OF(at, at, at + 3 * PAGE, at + 4 * PAGE);
    case 'p':
        ONE_OF(0, PROT_READ, PROT_READ | PROT_WRITE, 8, 0x10, PROT_GROWSDOWN, PROT_GROWSUP,
               PROT_GROWSDOWN | PROT_GROWSUP);
    case 'm':
        ONE_OF(MAP_FIXED, MAP_FIXED | 7, MAP_FIXED | MAP_PRIVATE, MAP_FIXED_NOREPLACE | MAP_PRIVATE,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, MAP_FIXED | MAP_SHARED,
               MAP_FIXED | MAP_SHARED_VALIDATE | MAP_ANONYMOUS);
    case 'r':
        ONE_OF(0, 0, MREMAP_FIXED, 4, 8);
    case 'v':
        ONE_OF(MADV_NORMAL, MADV_WILLNEED, MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_DONTFORK,
               MADV_WIPEONFORK, 22, 23, 77, -1);
    case 'x':
        ONE_OF(FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE, FUTEX_WAIT_BITSET_PRIVATE, FUTEX_WAKE_BITSET_PRIVATE,
               FUTEX_UNLOCK_PI_PRIVATE, FUTEX_WAKE_PRIVATE | FUTEX_CLOCK_REALTIME, FUTEX_FD, 99);
    case 'f':
        ONE_OF(file, read_only, ends[1], -1, 900);
    case 'h': // a descriptor that is not open
        ONE_OF(900, 901, -1);
    case 'o':
        ONE_OF(0, 0, PAGE, 1);
    case 'n':
        ONE_OF(0, 0, 1, 2, 3, 4, 1 << 20, -1);
    case 'z':
        ONE_OF(8, 8, 8, 0, 4, 24);
    case 's':
        ONE_OF(0, SIGUSR1, SIGKILL, 64, 65, -1);
    case 'S': // nothing is sent
        ONE_OF(0, 0, 65, -1);
    case 'i':
        ONE_OF(getpid(), getpid(), 0, 0x3ffffff0);
    default:
        return 0;
    }
}

static void lay_out(void)
{
    mmap(arena, 16 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    munmap(arena + 2 * PAGE, PAGE);
    mprotect(arena + 3 * PAGE, PAGE, PROT_READ);
    mprotect(arena + 4 * PAGE, PAGE, PROT_NONE);
}

int main(void)
{
    file = open("file", O_RDWR | O_CREAT, 0600), read_only = open("file", O_RDONLY);
    SHOW(ftruncate(file, 8 * PAGE) ?: pipe(ends));
    arena = mmap(NULL, 16 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SHOW(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
    srand(1);
    for (size_t call = 0; call < COUNT(CALLS); call++)
        for (size_t round = 0; round < 200 * strlen(CALLS[call].shapes); round++) {
            long a[6] = {0};
            lay_out();
            printf("%s", CALLS[call].name);
            for (int at = 0; CALLS[call].shapes[at]; at++)
                a[at] = pick(CALLS[call].shapes[at]);
            long result = syscall(CALLS[call].number, a[0], a[1], a[2], a[3], a[4], a[5]);
            printf(": %s\n", result == -1 ? strerrorname_np(errno) : "done");
            if (result >= 0 && CALLS[call].number == SYS_signalfd4)
                close(result);
        }
}
