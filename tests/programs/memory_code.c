// Code that has run, and then changes by way of a call: the translation must follow, and a call
// that fails must leave everything as it was.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "children.h"

#define ALL (PROT_READ | PROT_WRITE | PROT_EXEC)
#define RUNS (PROT_READ | PROT_EXEC)
#define RETURNING(value) ((char[]){0xb8, value, 0, 0, 0, 0xc3})

static int run(char *code)
{
    return ((int (*)(void))code)();
}

// Three pages that each return `value`, and have done so.
static char *code_for(char value, int prot)
{
    char *code = mmap(NULL, 4 * 4096, ALL, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(code + 3 * 4096, 4096);
    for (int page = 0; page < 3; page++)
        memcpy(code + page * 4096, RETURNING(value), 6);
    mprotect(code, 3 * 4096, prot);
    return run(code) + run(code + 4096) + run(code + 8192) ? code : NULL;
}

static void show_rights(char *address)
{
    char line[512], rights[8];
    unsigned long start, end;
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx %7s", &start, &end, rights) && (long)address - start < end - start)
            puts(rights), fflush(stdout);
}

static void written_by_a_call(void)
{
    int ends[2];
    char *code = code_for(1, ALL);
    show_rights(code);
    SHOW(pipe(ends) + write(ends[1], RETURNING(2), 6));
    SHOW(read(ends[0], code + 4096, 6));
    SHOW(run(code) + run(code + 4096) * 10);
    code[4097] = 3;
    SHOW(run(code + 4096));
    SHOW(syscall(SYS_rt_sigprocmask, 0, NULL, code + 100, 8) + run(code));
    SHOW(mprotect(code, 4096, RUNS) + write(ends[1], "x", 1));
    SHOW(read(ends[0], code, 1));
}

static void discarded(void)
{
    int fd = open("code", O_RDWR | O_CREAT, 0700);
    SHOW(write(fd, RETURNING(4), 6));
    char *code = mmap(NULL, 4096, ALL, MAP_PRIVATE, fd, 0);
    code[1] = 5;
    SHOW(run(code));
    SHOW(madvise(code, 4096, MADV_DONTNEED) + run(code));
    code[1] = 6;
    SHOW(mprotect(code, 4096, RUNS) + run(code));
    SHOW(madvise(code, 4096, MADV_DONTNEED) + run(code));
}

static void moved(int prot)
{
    char *old = code_for(1, prot), *new = code_for(2, prot);
    CHECK(mremap(old, 8192, 8192, MREMAP_MAYMOVE | MREMAP_FIXED, new) == new);
    SHOW(run(new) + run(new + 4096) * 10 + run(new + 8192) * 100);
    show_rights(new);
    SHOW(mprotect(new, 4096, ALL));
    new[4097 * (prot == ALL) ?: 1] = 7;
    SHOW(run(new) + run(new + 4096) * 10);
    IN_FORK(run(old));

    char *code = code_for(3, prot);
    CHECK(mremap(code, 3 * 4096, 4 * 4096, 0) == code);
    SHOW(prot == ALL ? run(memcpy(code + 3 * 4096, RETURNING(8), 6)) : run(code));
    CHECK(mremap(code, 4 * 4096, 4096, 0) == code);
    SHOW(run(code));
    IN_FORK(run(code + 4096));
}

static void refused(int prot)
{
    char *code = code_for(1, prot);
    SHOW(munmap(code + 1, 4096));
    SHOW(munmap(code, 0));
    SHOW(mprotect(code + 1, 4096, PROT_NONE));
    SHOW(mprotect(code, 4096, 0x100));
    SHOW(mprotect(code, -4096, PROT_NONE));
    SHOW(mprotect(code, 0, PROT_NONE));
    SHOW(mmap(code, 4096, PROT_NONE, MAP_PRIVATE | MAP_FIXED, 99, 0));
    SHOW(mmap(code + 1, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    SHOW(mremap(code, 4096, 8192, 0));
    SHOW(mremap(code + 3 * 4096, 4096, 8192, MREMAP_MAYMOVE));
    SHOW(run(code) + run(code + 4096));
    if (prot == ALL)
        code[1] = 2, SHOW(run(code));

    // Up to the hole, the change is made.
    SHOW(munmap(code + 4096, 4096) + mprotect(code, 3 * 4096, PROT_READ));
    IN_FORK(run(code));
    SHOW(run(code + 8192));
    SHOW(mprotect(code + 8192, 1, PROT_READ) + mprotect(code, 3 * 4096, RUNS));
    SHOW(run(code));
    IN_FORK(run(code + 8192));
}

int main(void)
{
    written_by_a_call();
    discarded();
    for (int i = 0; i < 2; i++)
        moved(i ? ALL : RUNS), refused(i ? ALL : RUNS);
    char *code = code_for(1, RUNS);
    SHOW(munmap(code, 1));
    IN_FORK(run(code + 100));
    return 0;
}
