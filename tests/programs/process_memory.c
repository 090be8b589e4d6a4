// One process reads and writes the memory of another, whatever that one is doing.
#include "children.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum { SIZE = 200 << 10, PAGE = 4096 };

static char block[SIZE], copy[SIZE];
static volatile long word;

static long move(int writes, pid_t pid, void *local, const volatile void *remote, size_t length)
{
    struct iovec here = {local, length}, there = {(void *)remote, length};
    return (writes ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0);
}

static void await_word(pid_t pid, long value)
{
    for (long seen = 0; move(0, pid, &seen, &word, sizeof seen) > 0 && seen != value;)
        usleep(1000);
}

static void of_a_busy_child(void)
{
    char *pages = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pid_t child = START_CHILD(fork, memset(block, 'c', SIZE); mprotect(pages + PAGE, PAGE, PROT_READ);
                              munmap(pages + 2 * PAGE, PAGE); for (word = 1; word == 1;);
                              _exit(word + (block[SIZE - 1] == 'p')));
    await_word(child, 1);
    SHOW(move(0, child, copy, block, SIZE));
    CHECK(copy[0] == 'c' && !memcmp(copy, copy + 1, SIZE - 1) && block[0] == 0);
    SHOW(move(0, child, copy, pages, 3 * PAGE));
    SHOW(move(1, child, copy, pages, 3 * PAGE));
    SHOW(move(1, child, copy, pages + PAGE, 1));
    SHOW(move(0, child, copy, NULL, 1));
    SHOW(move(0, child, NULL, block, 1));
    memset(copy, 'p', SIZE);
    SHOW(move(1, child, copy, block, SIZE));
    SHOW(move(1, child, &(long){40}, &word, sizeof word));
    SHOW(waitid(P_PID, child, &(siginfo_t){0}, WEXITED | WNOWAIT));
    SHOW(move(0, child, copy, block, 1));
    SHOW(ending_of(child));
    SHOW(move(0, child, copy, block, 1));
}

// Its call must not notice.
static void of_a_waiting_child(void)
{
    int ends[2];
    SHOW(pipe(ends));
    pid_t child = START_CHILD(fork, word = 1; long count = read(ends[0], copy, 9); _exit(count + word));
    await_word(child, 1);
    usleep(20000);
    SHOW(move(1, child, &(long){20}, &word, sizeof word));
    SHOW(write(ends[1], "abc", 3));
    SHOW(ending_of(child));
}

// Nor may a transfer end early, or a timeout start over.
static void of_a_child_in_a_transfer(void)
{
    int ends[2];
    SHOW(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){PAGE}, sizeof(int));
    struct iovec halves[] = {{block, SIZE / 2}, {block + SIZE / 2, SIZE / 2}};
    struct timeval limit = {.tv_usec = 50000};
    pid_t child = START_CHILD(fork, word = 1; SHOW(writev(ends[1], halves, 2));
                              SHOW(recv(ends[1], copy, 4, MSG_WAITALL));
                              setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
                              SHOW(read(ends[1], copy, 1)); fflush(stdout));
    await_word(child, 1);
    close(ends[1]);
    for (long left = SIZE, count = 1; left > 0 && count > 0; left -= count) {
        move(0, child, copy, block, 1);
        count = read(ends[0], copy, 8 * PAGE);
    }
    for (int i = 0; i < 4; i++) {
        send(ends[0], "a", 1, MSG_NOSIGNAL);
        usleep(5000);
        move(0, child, copy, block, 1);
    }
    await_word(child, 2);
    SHOW(ending_of(child));
}

static int read_often(pid_t pid)
{
    int count = 0;
    for (int i = 0; i < 50; i++)
        count += move(0, pid, copy, block, 100) == 100;
    return count;
}

static void of_each_other(void)
{
    pid_t parent = getpid();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pid_t child = START_CHILD(fork, int count = read_often(parent); await_word(parent, 2); _exit(count));
    SHOW(read_often(child));
    word = 2;
    SHOW(ending_of(child));
}

int main(void)
{
    of_a_busy_child();
    of_a_waiting_child();
    of_a_child_in_a_transfer();
    of_each_other();
    return 0;
}
