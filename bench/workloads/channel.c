// Sends records of the given size to a child, through the Unix socket `talk`.
#include "timing.h"
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static char *record;
static long size, sent;
static int connection;

static void receive_all(void)
{
    long total = 0;
    for (long count; (count = read(connection, record, size)) > 0;)
        total += count;
    CHECK(write(connection, &total, sizeof total) == sizeof total);
    exit(0);
}

static void join(void)
{
    struct sockaddr_un address = {AF_UNIX, "talk"};
    int server = socket(AF_UNIX, SOCK_STREAM, 0);
    unlink(address.sun_path);
    CHECK((record = calloc(1, size)) && bind(server, (void *)&address, sizeof address) == 0);
    CHECK(listen(server, 1) == 0);
    if (fork() == 0) {
        CHECK((connection = accept(server, NULL, NULL)) >= 0);
        receive_all();
    }
    connection = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(connection, (void *)&address, sizeof address) == 0);
}

static void send_one(void)
{
    CHECK(write(connection, record, size) == size);
    sent += size;
}

int main(int argc, char **argv)
{
    static const struct operation operations[] = {{"send", send_one, join}};
    long received;
    size = number(argc, argv, 0);
    repeat(argc, argv, operations, COUNT(operations), 1);
    CHECK(shutdown(connection, SHUT_WR) == 0);
    CHECK(read(connection, &received, sizeof received) == sizeof received && received == sent);
    return wait(NULL) < 0;
}
