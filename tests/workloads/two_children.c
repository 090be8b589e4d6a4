// The first child leaves a secret wherever it can, and exits. The second prints its pid, and waits
// for the end of its input.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (256 << 10)

static void spread_secret(void)
{
    static volatile char mask = 0x55;
    char secret[9] = "a secret";
    for (int at = 0; at < 8; at++)
        secret[at] ^= mask;
    // So much of it that the second child cannot overwrite it all by chance.
    char *code = mmap(NULL, SIZE, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *end = code;
    while (end < code + SIZE - 16)
        end = mempcpy(mempcpy(end, "\x48\xb8", 2), secret, 8); // mov rax, SECRET
    *end = '\xc3';
    ((void (*)(void))code)();
    char *data = mmap(NULL, 3 * SIZE, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int part = 0; part < 3; part++)
        memcpy(data + part * SIZE, code, SIZE);
    mprotect(data + SIZE, SIZE, PROT_READ);
    munmap(data + 2 * SIZE, SIZE);
    // The runtime copies arguments until it finds that they are too many.
    static char word[4096], *arguments[2000];
    for (int at = 0; at < 4088; at += 8)
        memcpy(word + at, secret, 8);
    for (int at = 0; at < 1999; at++)
        arguments[at] = word;
    execv("/bin/true", arguments);
prctl(PR_SET_NAME, secret);
    __asm__ volatile("movq %0, %%xmm9; mov %0, %%r15; mov $231, %%eax; xor %%edi, %%edi; syscall"
                     :
                     : "m"(secret));
}

int main(void)
{
    if (!fork())
        spread_secret();
    wait(NULL);
    if (!fork()) {
        dprintf(1, "%d\n", getpid());
        _exit(read(0, &(char){0}, 1));
    }
    return wait(NULL) < 0;
}
