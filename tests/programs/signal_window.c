// A signal that comes just before a blocking call is not lost: the call would wait for ever.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"
#include "signals.h"

static int ends[2];
static volatile int word;

static void release(int signal)
{
    word = signal;
    (void)!write(ends[1], "x", 1);
}

int main(void)
{
    char byte;
    int rounds = 0;
    SHOW(pipe(ends));
    handle(SIGALRM, release, SA_RESTART);
    for (; rounds < 3000; rounds++) {
        word = 0;
        ualarm(1 + rounds % 40, 0);
        for (volatile int delay = 0; delay < rounds % 13 * 500; delay++)
            continue;
        if (rounds % 2)
            syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL);
        if (read(ends[0], &byte, 1) != 1)
            break;
    }
    SHOW(rounds);
    return 0;
}
