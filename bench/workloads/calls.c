// Single system calls. `touch` takes the MiB that it maps at a time.
#include "timing.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// musl comes without the kernel's headers.
#define FUTEX_WAKE_PRIVATE 129
#define PAGE 4096

static const char *path = "/etc/passwd";
static int ends[2];
static long region_size;

static void null_call(void)
{
    CHECK(getppid() > 0);
}

static void read_clock(void)
{
    static double last;
    double time = now();
    CHECK(time >= last);
    last = time;
}

static void own_id(void)
{
    CHECK(getpid() > 0);
}

static void flip_mask(void)
{
    static sigset_t wanted = {0}, previous;
    static int blocked;
    sigaddset(&wanted, SIGUSR1);
    CHECK(sigprocmask(blocked ? SIG_UNBLOCK : SIG_BLOCK, &wanted, &previous) == 0);
    CHECK(sigismember(&previous, SIGUSR1) == blocked);
    blocked = !blocked;
}

static void random_bytes(void)
{
    unsigned long words[2] = {0};
    CHECK(getrandom(words, sizeof words, 0) == sizeof words && words[0] != words[1]);
}

static void wake_nobody(void)
{
    static int word;
    CHECK(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1) == 0);
}

static void open_null(void)
{
    CHECK((ends[1] = open("/dev/null", O_WRONLY)) >= 0);
}

static void write_byte(void)
{
    CHECK(write(ends[1], "x", 1) == 1);
}

static void stat_file(void)
{
    struct stat status;
    CHECK(stat(path, &status) == 0 && S_ISREG(status.st_mode));
}

static void open_and_close(void)
{
    CHECK(close(open(path, O_RDONLY)) == 0);
}

// A signed image leaves a file that its program writes to the host.
static void make_host_file(void)
{
    static const char text[1024];
    int file = open(path = "small-file", O_WRONLY | O_CREAT, 0600);
    CHECK(write(file, text, sizeof text) == sizeof text && close(file) == 0);
}

static void read_whole_file(void)
{
    static char bytes[1 << 16];
    struct stat status;
    int file = open(path, O_RDONLY);
    CHECK(fstat(file, &status) == 0 && read(file, bytes, sizeof bytes) == status.st_size);
    CHECK(close(file) == 0);
}

static void open_file(void)
{
    CHECK((ends[0] = open(path, O_RDONLY)) >= 0);
}

static void read_again(void)
{
    char bytes[256];
    CHECK(pread(ends[0], bytes, sizeof bytes, 0) > 0);
}

static void open_pipe(void)
{
    CHECK(pipe(ends) == 0);
}

static void through_pipe(void)
{
    char byte = 0;
    write_byte();
    CHECK(read(ends[0], &byte, 1) == 1 && byte == 'x');
}

static char *map(long size)
{
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void map_and_unmap(void)
{
    CHECK(munmap(map(16 * PAGE), 16 * PAGE) == 0);
}

static void touch_page(void)
{
    static char *region;
    static long offset;
    if (offset == 0)
        region = map(region_size);
    CHECK(__atomic_exchange_n(region + offset, 1, __ATOMIC_RELAXED) == 0);
    if ((offset += PAGE) == region_size) {
        CHECK(munmap(region, region_size) == 0);
        offset = 0;
    }
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {
        {"null", null_call, NULL},
        {"time", read_clock, NULL},
        {"pid", own_id, NULL},
        {"mask", flip_mask, NULL},
        {"random", random_bytes, NULL},
        {"futex", wake_nobody, NULL},
        {"discard", write_byte, open_null},
        {"stat", stat_file, NULL},
        {"open", open_and_close, NULL},
        {"reread", read_again, open_file},
        {"whole", read_whole_file, NULL},
        {"stat-host", stat_file, make_host_file},
        {"whole-host", read_whole_file, make_host_file},
        {"pipe", through_pipe, open_pipe},
        {"map", map_and_unmap, NULL},
        {"touch", touch_page, NULL},
    };
    region_size = number(argc, argv, 0) << 20;
    repeat(argc, argv, operations, COUNT(operations), 1);
    return 0;
}
