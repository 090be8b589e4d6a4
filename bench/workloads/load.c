// `load PORT SCRIPT WARM_MILLISECONDS MILLISECONDS CONNECTIONS RATE TLS PID` keeps a server on
// loopback busy, and checks each reply. The script holds exchanges of three strings, each ended by a
// NUL: a request, and how its reply begins and ends. A RATE other than 0 limits the requests in a
// second. Prints the timed part's seconds and requests, all requests, the CPU seconds that PID has
// used in the timed part, and the 99th percentile of the latency in seconds.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "timing.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sched.h>
#include <sys/epoll.h>
#include <unistd.h>

#define MOST_CONNECTIONS 1000
#define MOST_EXCHANGES 4096
#define TIMEOUT_SECONDS 10
#define LONGEST_MICROSECONDS 1000000

static struct exchange {
    char *request, *beginning, *end;
} exchanges[MOST_EXCHANGES];

static struct connection {
    int socket;
    SSL *tls;
    const struct exchange *exchange;
    double asked_at;
    size_t filled;
    char reply[4096];
} connections[MOST_CONNECTIONS], *idle[MOST_CONNECTIONS];

static long exchange_count, asked, answered, latencies[LONGEST_MICROSECONDS + 1];
static int events, idle_count, spins;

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

static void open_connection(struct connection *connection, int port, SSL_CTX *tls)
{
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    int on = 1, link = connection->socket = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(link, (struct sockaddr *)&server, sizeof server) == 0);
    CHECK(setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    CHECK(epoll_ctl(events, EPOLL_CTL_ADD, link, &event) == 0);
    if (tls) {
        CHECK((connection->tls = SSL_new(tls)) && SSL_set_fd(connection->tls, link));
        CHECK(SSL_connect(connection->tls) == 1);
        SSL_set_read_ahead(connection->tls, 1);
    }
    idle[idle_count++] = connection;
}

static void ask(double due)
{
    struct connection *it = idle[--idle_count];
    it->exchange = &exchanges[asked++ % exchange_count];
    it->filled = 0;
    it->asked_at = due;
    ssize_t length = strlen(it->exchange->request);
    CHECK(length == (it->tls ? SSL_write(it->tls, it->exchange->request, length)
                             : send(it->socket, it->exchange->request, length, MSG_NOSIGNAL)));
}

// Returns whether the reply is whole. One with a wrong end never is.
static int receive(struct connection *it)
{
    const struct exchange *exchange = it->exchange;
    char *reply = it->reply, *next = reply + it->filled;
    size_t room = sizeof it->reply - it->filled;
    ssize_t received = it->tls ? SSL_read(it->tls, next, room) : read(it->socket, next, room);
    if (it->tls && SSL_get_error(it->tls, received) == SSL_ERROR_WANT_READ)
        return SSL_has_pending(it->tls) && receive(it);
    CHECK(received > 0 && exchange);
    size_t filled = it->filled += received, beginning = strlen(exchange->beginning),
           end = strlen(exchange->end);
    CHECK(memcmp(reply, exchange->beginning, filled < beginning ? filled : beginning) == 0);
    if (filled >= beginning + end && memcmp(reply + filled - end, exchange->end, end) == 0)
        return 1;
    return it->tls && SSL_has_pending(it->tls) && receive(it);
}

// With `asks`, each connection goes on at once.
static void take_replies(int waits, int asks)
{
    static double last_reply;
    struct epoll_event ready[64];
    int count = epoll_wait(events, ready, COUNT(ready), waits && !spins ? 100 : 0);
    for (int i = 0; i < count; i++) {
        struct connection *it = ready[i].data.ptr;
        if (!receive(it))
            continue;
        long microseconds = ((last_reply = now()) - it->asked_at) * 1e6;
        latencies[microseconds < LONGEST_MICROSECONDS ? microseconds : LONGEST_MICROSECONDS]++;
        answered++;
        idle[idle_count++] = it;
        if (asks)
            ask(last_reply);
    }
    last_reply = last_reply ?: now();
    int right_replies_arrive = now() - last_reply < TIMEOUT_SECONDS;
    CHECK(right_replies_arrive);
}

// At a fixed rate, a request that finds no idle connection is late from the moment it was due.
static double keep_busy(double milliseconds, double rate)
{
    double start = now(), due = start, time;
    while ((time = now()) - start < milliseconds / 1e3) {
        for (; idle_count && due <= time; due += rate ? 1 / rate : 0)
            ask(rate ? due : now());
        take_replies(!rate, !rate);
    }
    return time - start;
}

static double cpu_seconds(int pid)
{
    clockid_t clock;
    struct timespec time;
    CHECK(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double slowest_percent(long count)
{
    long microseconds = 0;
    for (long left = count - count / 100; (left -= latencies[microseconds]) > 0;)
        microseconds++;
    return (microseconds + 1) / 1e6;
}

int main(int argc, char **argv)
{
    CHECK(argc == 9);
    int count = atoi(argv[5]), server = atoi(argv[8]);
    double rate = atof(argv[6]);
    SSL_CTX *tls = atoi(argv[7]) ? SSL_CTX_new(TLS_client_method()) : NULL;
    CHECK(count <= MOST_CONNECTIONS);
    // On a core of its own it never sleeps, so that the server need not wake it.
    cpu_set_t cores;
    spins = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) == 1;
    if (tls)
        SSL_CTX_clear_mode(tls, SSL_MODE_AUTO_RETRY);
    read_script(argv[2]);
    events = epoll_create1(0);
    for (int i = 0; i < count; i++)
        open_connection(&connections[i], atoi(argv[1]), tls);

    // Once in order, so that each key is stored before it is asked for.
    while (answered < exchange_count)
        for (ask(now()); idle_count < count;)
            take_replies(1, 0);

    keep_busy(atof(argv[3]), 0);
    while (rate && idle_count < count)
        take_replies(1, 0);
    memset(latencies, 0, sizeof latencies);
    long before = answered;
    double used = cpu_seconds(server), seconds = keep_busy(atof(argv[4]), rate);
    used = cpu_seconds(server) - used;
    long timed = answered - before;
    printf("%.9f %ld %ld %.9f %.6f\n", seconds, timed, answered, used, slowest_percent(timed));
    // A connection whose reply ended wrongly would otherwise only fall silent.
    while (idle_count < count)
        take_replies(1, 0);
    return 0;
}
