// No call is lost or made twice while signals arrive and the translator keeps stopping all threads,
// as it does when discarded code piles up behind a thread that is blocked.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "report.h"
#include "threads.h"

static volatile int done;
static int busy[2], quiet[2];

static void ignore(int signal)
{
    (void)signal;
}

static void *write_until_done(void *unused)
{
    long count = (long)unused;
    while (!done)
        count += write(busy[1], "x", 1);
    close(busy[1]);
    return (void *)count;
}

static void *read_to_the_end(void *fd)
{
    long count = 0;
    for (char byte; read((long)fd, &byte, 1) == 1;)
        count++;
    return (void *)count;
}

int main(void)
{
    SHOW(pipe(busy) + pipe(quiet));
    signal(SIGUSR1, ignore);
    pthread_t blocked = start(read_to_the_end, quiet[0]);
    pthread_t others[] = {start(write_until_done, 0), start(read_to_the_end, busy[0])};
    int right = 0;
    for (int round = 0; round < 400; round++) {
        // mov $SYS_getpid, %eax; syscall; ret
        static const char code[] = "\xb8\x27\0\0\0\x0f\x05\xc3";
        void *page = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        right += ((int (*)(void))memcpy(page, code, sizeof code))() == getpid();
        munmap(page, 4096);
        pthread_kill(others[round % 2], SIGUSR1);
    }
    done = 1;
    SHOW(right);
    SHOW(join(others[0]) - join(others[1]));
    SHOW(write(quiet[1], "x", 1) + close(quiet[1]));
    SHOW(join(blocked));
    return 0;
}
