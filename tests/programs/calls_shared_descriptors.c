// Threads and processes that use one descriptor at the same time.
#include "report.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOG = 40, LOGS = 20, RECORDS = 1500, READERS = 3 };

static atomic_int is_over;
static atomic_long written;

static void *write_log(void *unused)
{
    while (!is_over)
        written += write(LOG, "line\n", 5);
    return unused;
}

// Each line must go whole into one of the logs.
static void rotate_logs(void)
{
    pthread_t writer;
    int logs[LOGS];
    for (int i = 0; i < LOGS; i++) {
        logs[i] = open("log", O_RDWR | O_CREAT | O_APPEND, 0600);
        unlink("log");
        dup2(logs[i], LOG);
        if (i == 0)
            pthread_create(&writer, NULL, write_log, NULL);
        for (long before = written; written == before;)
            sched_yield();
    }
    is_over = 1;
    pthread_join(writer, NULL);
    long found = 0, count;
    char text[4096];
    for (int i = 0; i < LOGS; i++)
        for (off_t at = 0; (count = pread(logs[i], text, sizeof text, at)) > 0; at += count)
            found += count;
    CHECK(found == written);
}

static void read_in_turns(void)
{
    static int records[RECORDS];
    int fd = open("records", O_RDWR | O_CREAT, 0600), counts[2], total = 0;
    SHOW(pwrite(fd, records, sizeof records, 0));
    SHOW(pipe(counts));
    for (int i = 0; i < READERS; i++) {
        if (fork() == 0) {
            int count = 0;
            while (read(fd, records, sizeof *records) > 0)
                count++;
            _exit(write(counts[1], &count, sizeof count) < 0);
        }
    }
    for (int count; wait(NULL) > 0 && read(counts[0], &count, sizeof count) > 0;)
        total += count;
    SHOW(total);
}

int main(void)
{
    rotate_logs();
    read_in_turns();
}
