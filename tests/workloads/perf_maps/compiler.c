// A JIT in small: it puts one function after another at the same address, and names each in its perf
// map. Its argument is the name of the last. The map has all the flaws that a reader should survive.
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// push rbp; mov rbp, rsp; call rdi; pop rbp; ret
static const char WITH_FRAME[] = "\x55\x48\x89\xe5\xff\xd7\x5d\xc3";
// sub rsp, 8; call rdi; add rsp, 8; ret
static const char TRAMPOLINE[] = "\x48\x83\xec\x08\xff\xd7\x48\x83\xc4\x08\xc3";

static char *code;

// On a busy machine, a thread that often reads its CPU clock is seldom running at a timer's tick.
static void spin(void)
{
    for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 8;)
        for (volatile int step = 0; step < 20000000; step++)
            ;
}

static void run(void)
{
    ((void (*)(void (*)(void)))code)(spin);
}

static int open_map(void)
{
    char path[40];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    int map = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    // A plain run would leave it in the host's /tmp.
    assert(write(map, "\n", 1) == 1 && unlink(path) == 0);
    return map;
}

int main(int count, char **words)
{
    code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int map = open_map();
    memcpy(code, WITH_FRAME, sizeof WITH_FRAME);
    dprintf(map, "\xef\xbb\xbf%lx 10 first\r\n\r\nno entry\n%lx 0 empty\n", (long)code, (long)code);
    run();

    memcpy(code, TRAMPOLINE, sizeof TRAMPOLINE);
    dprintf(map, "%p 0x", code);
    assert(writev(map, (struct iovec[]){{"10 sec", 6}, {"ond\n", 4}}, 2) == 10);
    if (!fork()) {
        run();
        dprintf(open_map(), "%lx 10 child's\n", (long)code);
        run();
        _exit(0);
    }
    wait(NULL);

    for (int other = 1; other <= 3000; other++)
        dprintf(map, "%lx 10 unused\n", (long)code + 16 * other);
    dprintf(map, "%lx 10 %s\n", (long)code, words[count - 1]);
    run();
}
