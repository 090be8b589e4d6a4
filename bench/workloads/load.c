// `load PORT SCRIPT WARM_MILLISECONDS MILLISECONDS` keeps a server on loopback busy, and checks each
// reply. The script holds exchanges of three strings, each ended by a NUL: a request, and how its
// reply begins and ends. Prints the seconds and requests of the timed part, and all requests.
#include "timing.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#define CONNECTIONS 16
#define MOST_EXCHANGES 4096
#define TIMEOUT_MILLISECONDS 10000

static struct exchange {
    char *request, *beginning, *end;
} exchanges[MOST_EXCHANGES];

static struct connection {
    int socket;
    const struct exchange *exchange;
    size_t filled;
    char reply[4096];
} connections[CONNECTIONS];

static long exchange_count, asked, answered;
static int events;

static char *next_string(FILE *script)
{
    char *text = NULL;
    size_t capacity = 0;
    return getdelim(&text, &capacity, 0, script) > 0 ? text : NULL;
}

static void read_script(const char *path)
{
    FILE *script = fopen(path, "r");
    CHECK(script);
    for (char *request; (request = next_string(script));) {
        CHECK(exchange_count < MOST_EXCHANGES);
        char *beginning = next_string(script), *end = next_string(script);
        CHECK(beginning && end);
        exchanges[exchange_count++] = (struct exchange){request, beginning, end};
    }
    CHECK(exchange_count > 0);
}

static void open_connection(struct connection *connection, int port)
{
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    int on = 1, link = connection->socket = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(link, (struct sockaddr *)&server, sizeof server) == 0);
    CHECK(setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    CHECK(epoll_ctl(events, EPOLL_CTL_ADD, link, &event) == 0);
}

static void ask(struct connection *connection)
{
    connection->exchange = &exchanges[asked++ % exchange_count];
    connection->filled = 0;
    ssize_t length = strlen(connection->exchange->request);
    CHECK(send(connection->socket, connection->exchange->request, length, MSG_NOSIGNAL) == length);
}

// Returns whether the reply is whole. One with a wrong end never is.
static int receive(struct connection *connection)
{
    const struct exchange *exchange = connection->exchange;
    char *reply = connection->reply;
    ssize_t received = read(connection->socket, reply + connection->filled,
                            sizeof connection->reply - connection->filled);
    CHECK(received > 0);
    size_t filled = connection->filled += received, beginning = strlen(exchange->beginning),
           end = strlen(exchange->end);
    CHECK(memcmp(reply, exchange->beginning, filled < beginning ? filled : beginning) == 0);
    return filled >= beginning + end && memcmp(reply + filled - end, exchange->end, end) == 0;
}

static void take_replies(void)
{
    struct epoll_event ready[CONNECTIONS];
    int right_replies_arrive = epoll_wait(events, ready, CONNECTIONS, TIMEOUT_MILLISECONDS);
    CHECK(right_replies_arrive > 0);
    for (int i = 0; i < right_replies_arrive; i++)
        if (receive(ready[i].data.ptr)) {
            answered++;
            ask(ready[i].data.ptr);
        }
}

static double keep_busy(double milliseconds)
{
    double start = now(), elapsed;
    while ((elapsed = now() - start) < milliseconds / 1e3)
        take_replies();
    return elapsed;
}

int main(int argc, char **argv)
{
    CHECK(argc == 5);
    read_script(argv[2]);
    events = epoll_create1(0);
    for (int i = 0; i < CONNECTIONS; i++)
        open_connection(&connections[i], atoi(argv[1]));

    // Once in order, so that each key is stored before it is asked for.
    ask(&connections[0]);
    while (answered < exchange_count)
        take_replies();
    for (int i = 1; i < CONNECTIONS; i++)
        ask(&connections[i]);

    keep_busy(atof(argv[3]));
    long before = answered;
    double seconds = keep_busy(atof(argv[4]));
    printf("%.9f %ld %ld\n", seconds, answered - before, answered);
    // A connection whose reply ended wrongly would otherwise only fall silent.
    for (int i = 0; i < CONNECTIONS; i++) {
        struct timeval timeout = {TIMEOUT_MILLISECONDS / 1000, 0};
        setsockopt(connections[i].socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
        while (!receive(&connections[i]))
            continue;
    }
    return 0;
}
