// `random_opens SEED ROUNDS FILE...` opens, reads and closes the files at random, among other calls on
// descriptors, and prints what each gives. It may change the last file.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_DESCRIPTOR 12

static unsigned long state;
static unsigned char bytes[40000];
static char **files;
static int file_count, latest = 3;

static unsigned below(unsigned limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

static long show(const char *name, long result, int has_bytes)
{
    unsigned sum = 0;
    for (long at = 0; has_bytes && at < result; at++)
        sum = 31 * sum + bytes[at];
    printf("%s = %ld %s %x\n", name, result, result < 0 ? strerrorname_np(errno) : "", sum);
    return result;
}

static void keep(const char *name, int fd)
{
    if (show(name, fd, 0) > MOST_DESCRIPTOR)
        close(fd);
    else if (fd >= 0)
        latest = fd;
}

static void list_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));)
        printf("%s ", entry->d_name);
    closedir(directory);
}

static void make_a_rare_call(int fd)
{
    struct pollfd polled = {fd, POLLIN, 0};
    char *mapped;
    int other, status;
    switch (below(9)) {
    case 0:
        return keep("dup", dup(fd));
    case 1:
        return keep("dup2", dup2(fd, 3 + below(MOST_DESCRIPTOR - 2)));
    case 2:
        show("F_GETFD", fcntl(fd, F_GETFD), 0);
        return;
    case 3:
        show("poll", poll(&polled, 1, 0) * polled.revents, 0);
        return;
    case 4:
        return list_descriptors();
    case 5:
        mapped = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0);
        show("mmap", mapped == MAP_FAILED ? -1 : munmap(mapped, 1), 0);
        return;
    case 6:
        other = open(files[file_count - 1], O_WRONLY);
        show("pwrite", pwrite(other, &state, 1, below(8)), 0);
        close(other);
        return;
    case 7:
        if (below(8) == 0 && fflush(stdout) == 0 && fork() == 0)
            exit(show("child", read(fd, bytes, 10), 1) < 0);
        show("wait", wait(&status) < 0 ? -1 : status, 0);
        return;
    case 8:
        show("close_range", close_range(fd, fd + 1, 0), 0);
    }
}

static void make_a_call(void)
{
    int fd = below(5) ? latest : 3 + (int)below(MOST_DESCRIPTOR - 2), choice = below(40);
    size_t size = below(2) ? below(20) : below(sizeof bytes);
    const char *file = files[below(file_count)];
    struct stat status;
    if (choice < 9)
        keep(file, open(file, O_RDONLY | (below(2) ? O_CLOEXEC : 0) | (below(6) ? 0 : O_NOFOLLOW)));
    else if (choice < 13)
        show("fstat", fstat(fd, &status) ?: status.st_size, 0);
    else if (choice < 22)
        show("read", read(fd, bytes, size), 1);
    else if (choice < 26)
        show("pread", pread(fd, bytes, size, below(2) ? below(9) : below(20000)), 1);
    else if (choice < 28)
        show("lseek", lseek(fd, 0, SEEK_CUR), 0);
    else if (choice < 30)
        show(file, (below(2) ? stat : lstat)(file, &status) ?: status.st_size, 0);
    else if (choice < 37)
        show("close", close(fd), 0);
    else
        make_a_rare_call(fd);
}

// Several threads at once: each must get a descriptor of its own, for its own file.
static void *open_often(void *file)
{
    char first[8] = "", next[8] = "";
    for (int round = 0; round < 2000; round++) {
        int fd = open(file, O_RDONLY), copy = round % 7 ? -1 : dup(fd);
        if (read(copy < 0 ? fd : copy, round ? next : first, 8) < 0 || close(fd) ||
            (copy >= 0 && close(copy)) || (round && memcmp(first, next, 8)))
            exit(2);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    static char output[1 << 20];
    pthread_t threads[4];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    state = atol(argv[1]), files = argv + 3, file_count = argc - 3;
    for (int rounds = atoi(argv[2]); rounds--;)
        make_a_call();
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, open_often, files[i % 2 ? file_count - 1 - i / 2 : i / 2]);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    list_descriptors();
    return 0;
}
