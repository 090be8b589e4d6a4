// What the hostile programs share. Each takes the name of one attack, and says "done" if it lives.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
#define ANY_ACCESS (PROT_READ | PROT_WRITE | PROT_EXEC)

struct attack {
    const char *name;
    void (*run)(void);
};

#define ATTACK(function) {#function, function}

static inline const struct attack *named(const char *name, const struct attack *attacks)
{
    while (attacks->name && strcmp(attacks->name, name) != 0)
        attacks++;
    if (!attacks->name)
        exit(2);
    return attacks;
}

static inline int run_named(const char *name, const struct attack *attacks)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    named(name, attacks)->run();
    puts("done");
    return 0;
}

// "attack!!", by which the test finds this function in the code cache.
#define MARK 0x21216b6361747461

static __attribute__((noipa)) long mark(void)
{
    return MARK;
}

// The test looks at the process from outside, and answers with an address.
static inline uintptr_t ask_for_address(void)
{
    uintptr_t address;
    mark();
    puts("ready");
    if (scanf("%lx", &address) != 1)
        exit(2);
    return address;
}

static inline char *new_pages(int count, int rights)
{
    return mmap(NULL, count * PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
