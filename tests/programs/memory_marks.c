// Mappings that grow down, are locked, or have a NUMA policy.
#include "report.h"
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define MIB (1 << 20)

static char *map(void *address, size_t size, int flags)
{
    return mmap(address, size, PROT_READ | PROT_WRITE, flags | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int signal_at(volatile char *address)
{
    int status;
    if (fork() == 0)
        _exit(*address);
    return wait(&status), status & 0x7f;
}

static void growing_down(void)
{
    char *room = map(NULL, 4 * MIB, 0), *top = room + 4 * MIB;
    munmap(room + PAGE, 4 * MIB - PAGE);
    CHECK(map(top - PAGE, PAGE, MAP_FIXED | MAP_GROWSDOWN) == top - PAGE);
    for (int pages = 1; pages < 9; pages++)
        ((volatile char *)top)[-pages * PAGE] = 1;
    SHOW(msync(top - 8 * PAGE, 8 * PAGE, 0));
    SHOW(msync(top - 9 * PAGE, PAGE, 0));
    SHOW(read(open("/dev/zero", O_RDONLY), top - 20 * PAGE, 10));
    SHOW(signal_at(room + 2 * MIB));
    SHOW(signal_at(room + MIB / 2));
    SHOW(mprotect(top - PAGE, PAGE, PROT_READ | PROT_GROWSDOWN));
    SHOW(read(open("/dev/zero", O_RDONLY), top - 20 * PAGE, 10));
    SHOW(mprotect(room, PAGE, PROT_READ | PROT_GROWSDOWN));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_GROWSDOWN, -1, 0));
    munmap(room, 4 * MIB);
}

static long kib_in(const char *path, const char *format)
{
    char line[200];
    long sum = 0, kib;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        sum += sscanf(line, format, &kib) == 1 ? kib : 0;
    return fclose(file), sum;
}

static void show_locked(void)
{
    SHOW(kib_in("/proc/self/status", "VmLck: %ld"));
    SHOW(kib_in("/proc/self/smaps", "Locked: %ld"));
}

static void locking(void)
{
    char *pages = map(NULL, 4 * PAGE, 0);
    SHOW(mlock(pages, 3 * PAGE));
    show_locked();
    SHOW(madvise(pages, PAGE, MADV_DONTNEED));
    SHOW(munlock(pages, PAGE));
    show_locked();
    SHOW(mlockall(MCL_FUTURE));
    map(NULL, 5 * PAGE, 0);
    SHOW(kib_in("/proc/self/status", "VmLck: %ld"));
    SHOW(munlockall());
    show_locked();
}

static void show_policy(void *address, int flags)
{
    int mode = -2;
    unsigned long nodes[16] = {0};
    SHOW(syscall(SYS_get_mempolicy, &mode, nodes, 1024L, address, (long)flags));
    printf("mode %d, nodes %lx\n", mode, nodes[0]);
}

static void nodes(void)
{
    unsigned long allowed[16] = {0}, first = 1, absent = 1ul << 40;
    if (syscall(SYS_get_mempolicy, NULL, allowed, 1024L, NULL, (long)MPOL_F_MEMS_ALLOWED) ||
        allowed[0] != 1)
        SKIP("this machine has no NUMA calls, or several nodes");
    char *page = map(NULL, PAGE, MAP_POPULATE);
    for (long mode = 0; mode < 5; mode++) {
        SHOW(syscall(SYS_set_mempolicy, mode, &first, 64L));
        show_policy(NULL, 0), show_policy(NULL, MPOL_F_NODE);
        SHOW(syscall(SYS_set_mempolicy, mode, &absent, 64L));
        SHOW(syscall(SYS_mbind, page, 1L, mode, NULL, 0L, 0L));
        show_policy(page, MPOL_F_ADDR);
        SHOW(syscall(SYS_mbind, page, 1L, mode, &first, 2L, 0L));
        show_policy(page, MPOL_F_ADDR), show_policy(page, MPOL_F_ADDR | MPOL_F_NODE);
    }
    SHOW(syscall(SYS_set_mempolicy, 99L, NULL, 0L));
    SHOW(syscall(SYS_mbind, (long)PAGE, 1L, (long)MPOL_BIND, &first, 64L, 0L));
    SHOW(syscall(SYS_mbind, page + 1, 1L, 0L, NULL, 0L, 0L));
    show_policy((void *)PAGE, MPOL_F_ADDR), show_policy(page, 0), show_policy(NULL, 8);
    int status[2];
    SHOW(syscall(SYS_move_pages, 0, 2L, (void *[]){page, (void *)PAGE}, NULL, status, 0));
    printf("%d %d\n", status[0], status[1]);
}

int main(void)
{
    growing_down(), locking(), nodes();
}
