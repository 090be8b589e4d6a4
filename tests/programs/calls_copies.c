// sendfile, splice, tee and copy_file_range, from each kind of file to each other.
#include "report.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static const char TEXT[] = "twelve bytes";
enum { LENGTH = sizeof TEXT - 1 };

// What is written to `in` can be read from `out`.
struct ends {
    int out, in;
};

static struct ends a_file(void)
{
    struct ends ends;
    ends.in = open("file", O_WRONLY | O_CREAT | O_EXCL, 0600);
    ends.out = open("file", O_RDONLY);
    unlink("file");
    return ends;
}

static struct ends a_pipe(void)
{
    int fds[2] = {-1, -1};
    return pipe2(fds, O_NONBLOCK) ? (struct ends){-1, -1} : (struct ends){fds[0], fds[1]};
}

static struct ends a_socket(void)
{
    int fds[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds);
    return (struct ends){fds[0], fds[1]};
}

// In a signed image this is the host's, while the others are encrypted.
static struct ends a_fifo(void)
{
    char path[64];
    struct ends ends;
    sprintf(path, "/dev/shm/copies-%d", getpid());
    mkfifo(path, 0600);
    ends.out = open(path, O_RDONLY | O_NONBLOCK);
    ends.in = open(path, O_WRONLY | O_NONBLOCK);
    unlink(path);
    return ends;
}

static long by_sendfile(int from, int to)
{
    return sendfile(to, from, NULL, 6);
}

static long by_splice(int from, int to)
{
    return splice(from, NULL, to, NULL, 6, 0);
}

static long by_tee(int from, int to)
{
    return tee(from, to, 6, 0);
}

static long by_range(int from, int to)
{
    return copy_file_range(from, NULL, to, NULL, 6, 0);
}

static void show_rest(const char *name, int fd)
{
    char text[LENGTH + 1] = "";
    printf(", %s \"%s\"", name, read(fd, text, LENGTH) > 0 ? text : "");
}

static void with_offsets(void)
{
    struct ends from = a_file(), to = a_file(), through = a_pipe();
    off_t start = 7, target = 2;
    SHOW(write(from.in, TEXT, LENGTH));
    SHOW(copy_file_range(from.out, &start, to.in, &target, 100, 0));
    SHOW(start * 100 + target);
    start = 0;
    SHOW(splice(from.out, &start, through.in, NULL, 2, 0));
    SHOW(splice(through.out, &start, to.in, NULL, 2, 0));
    SHOW(splice(through.out, NULL, to.in, NULL, 100, 0));
    SHOW(splice(through.out, NULL, to.in, NULL, 100, SPLICE_F_NONBLOCK));
    SHOW(splice(a_socket().out, &start, through.in, NULL, 2, 0));
    SHOW(splice(from.out, NULL, to.in, NULL, 0, 0));
    SHOW(lseek(from.out, 0, SEEK_CUR));
    SHOW(sendfile(open("/dev/null", O_WRONLY), from.out, NULL, 100));
    SHOW(sendfile(from.out, to.out, NULL, 1));
    show_rest("copied", to.out);
    puts("");
}

enum { RECORDS = 2000 };
static struct ends shared;

static void *drain(void *file)
{
    while (splice(shared.out, NULL, *(int *)file, NULL, sizeof(int), 0) > 0)
        continue;
    return NULL;
}

// Each record must end up in just one of the files.
static void with_two_readers(struct ends source)
{
    struct ends files[] = {a_file(), a_file()};
    pthread_t threads[2];
    long sum = 0;
    shared = source;
    SHOW(fcntl(shared.out, F_SETFL, 0) + fcntl(shared.in, F_SETFL, 0));
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, drain, &files[i].in);
    for (int record = 1; record <= RECORDS; record++)
        sum += write(shared.in, &record, sizeof record) > 0 ? (long)record * record : 0;
    close(shared.in);
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        for (int record; read(files[i].out, &record, sizeof record) > 0;)
            sum -= (long)record * record;
    }
    SHOW(sum);
}

// What cannot be written must stay in the pipe.
static void with_failing_targets(struct ends (*make_source)(void))
{
    enum { LIMIT = 1 << 30 };
    struct ends from = make_source(), file = a_file(), pipe = a_pipe(), socket = a_socket();
    struct ends closed = a_socket();
    off_t beyond = LIMIT;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    SHOW(setrlimit(RLIMIT_FSIZE, &(struct rlimit){LIMIT, LIMIT}));
    SHOW(write(from.in, TEXT, LENGTH));
    SHOW(splice(from.out, NULL, file.in, &beyond, 2, 0));
    SHOW(close(pipe.out) + splice(from.out, NULL, pipe.in, NULL, 2, 0));
    SHOW(close(closed.out) + splice(from.out, NULL, closed.in, NULL, 2, 0));
    SHOW(shutdown(socket.out, SHUT_RD) + splice(from.out, NULL, socket.in, NULL, 2, 0));
    SHOW(splice(from.out, NULL, file.in, NULL, 2, 0));
    show_rest("left", from.out);
    show_rest("copied", file.out);
    puts("");
}

int main(void)
{
    struct ends (*const make[])(void) = {a_file, a_pipe, a_socket};
    long (*const copy[])(int, int) = {by_sendfile, by_splice, by_tee, by_range};
    const char *const kinds[] = {"file", "pipe", "socket"};
    const char *const calls[] = {"sendfile", "splice", "tee", "copy_file_range"};
    for (int each = 0; each < 4 * 3 * 3; each++) {
        int call = each / 9, source = each / 3 % 3, target = each % 3;
        struct ends from = make[source](), to = make[target]();
        if (write(from.in, TEXT, LENGTH) != LENGTH)
            return 1;
        long count = copy[call](from.out, to.in);
        printf("%s from a %s to a %s: %s", calls[call], kinds[source], kinds[target],
               count < 0 ? strerrorname_np(errno) : "done");
        show_rest("left", from.out);
        show_rest("copied", to.out);
        puts("");
        close_range(3, ~0u, 0);
    }
    with_offsets();
    with_two_readers(a_pipe());
    with_two_readers(a_fifo());
    with_failing_targets(a_pipe);
    with_failing_targets(a_fifo);
}
