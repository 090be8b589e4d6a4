// `changing_file PATH` opens a file, waits in several ways for a child to change it, and names each
// way after which it has seen the change.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PREAD, READ, FSTAT, SIGNAL, FLAG, MAPPING };
static const char *const NAMES[] = {"pread", "read", "fstat", "signal", "flag", "mapping"};

static volatile sig_atomic_t is_signalled;

static void note_signal(int number)
{
    is_signalled = number;
}

// A file is read ahead only if its time of access is the latest.
static void store(const char *path, const char *bytes, int length)
{
    int fd = open(path, O_WRONLY | O_CREAT, 0600);
    if (write(fd, bytes, length) != length || ftruncate(fd, length))
        _exit(2);
    futimens(fd, (struct timespec[]){{time(NULL) + 600, 0}, {0, UTIME_OMIT}});
    close(fd);
}

static char last_byte_seen(int way, int fd, volatile char *flag)
{
    struct stat status;
    char byte = 0;
    switch (way) {
    case PREAD:
        while (pread(fd, &byte, 1, 0) == 1 && byte == '0')
            continue;
        return byte;
    case READ:
        while (read(fd, &byte, 1) >= 0 && byte == '0')
            continue;
        return byte;
    case FSTAT:
        while (fstat(fd, &status) == 0 && status.st_size == 1)
            continue;
        return '1';
    default:
        while (way == SIGNAL ? !is_signalled : *flag != '1')
            continue;
        return read(fd, &byte, 1) == 1 ? byte : 0;
    }
}

int main(int argc, char **argv)
{
    const char *path = argv[argc - 1];
    signal(SIGUSR1, note_signal);
    for (int way = PREAD; way <= MAPPING; way++) {
        volatile char *flag = NULL;
        char byte;
        store(path, "0", 1);
        if (way == FLAG)
            flag = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (way == MAPPING)
            flag = mmap(NULL, 1, PROT_READ, MAP_SHARED, open(path, O_RDONLY), 0);
        if (fork() == 0) {
            usleep(50000);
            store(path, "11", 2);
            if (way == FLAG)
                *flag = '1';
            _exit(way == SIGNAL && kill(getppid(), SIGUSR1));
        }
        alarm(20);
        int fd = open(path, O_RDONLY);
        if (read(fd, &byte, 1) != 1 || close(fd))
            return 2;
        if (last_byte_seen(way, fd = open(path, O_RDONLY), flag) == '1')
            puts(NAMES[way]);
        close(fd), wait(NULL);
    }
}
