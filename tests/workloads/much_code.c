// Runs more code than a small code cache holds, twice over, while other threads are blocked in a
// call, make calls, and branch indirectly. The argument is the number of pages of code.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "report.h"
#include "threads.h"

enum { PAGE = 4096, FUNCTION = 256 };

static volatile int done;
static int busy[2], quiet[2];

static void ignore(int signal)
{
    (void)signal;
}

static void *write_until_done(void *unused)
{
    long count = (long)unused;
    for (; !done; usleep(100))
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

static long successor(long number)
{
    return number + 1;
}

static void *count_mistakes(void *unused)
{
    long (*volatile function)(long) = successor;
    long mistakes = (long)unused;
    for (long i = 0; !done; i++)
        mistakes += function(i) != i + 1;
    return (void *)mistakes;
}

int main(int argc, char **argv)
{
    int size = atoi(argv[argc - 1]) * PAGE;
    char *code = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int at = 0; at < size; at += FUNCTION) {
        // mov $at, %eax, many times; ret
        for (int move = at; move < at + FUNCTION - 1; move += 5) {
            code[move] = '\xb8';
            memcpy(code + move + 1, &at, sizeof at);
        }
        code[at + FUNCTION - 1] = '\xc3';
    }
    SHOW(mprotect(code, size, PROT_READ | PROT_EXEC) + pipe(busy) + pipe(quiet));
    signal(SIGUSR1, ignore);
    pthread_t blocked = start(read_to_the_end, quiet[0]);
    pthread_t others[] = {
        start(write_until_done, 0), start(read_to_the_end, busy[0]), start(count_mistakes, 0)};

    int wrong = 0;
    for (int round = 0; round < 2; round++)
        for (int at = 0; at < size; at += FUNCTION) {
            wrong += ((int (*)(void))(code + at))() != at;
            if (at % PAGE == 0)
                pthread_kill(others[at / PAGE % 3], SIGUSR1);
        }
    done = 1;
    SHOW(wrong);
    SHOW(join(others[0]) - join(others[1]));
    SHOW(join(others[2]));
    SHOW(write(quiet[1], "x", 1) + close(quiet[1]));
    SHOW(join(blocked));
    return 0;
}
