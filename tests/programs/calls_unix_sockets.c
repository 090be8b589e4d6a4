// Unix sockets: addresses, messages, credentials and descriptors in transit.
#include "report.h"
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static char text[16];

static void addresses(void)
{
    struct sockaddr_un address = {AF_UNIX, "socket"}, seen = {0};
    struct ucred peer;
    int server = SHOW(socket(AF_UNIX, SOCK_STREAM, 0)), client = socket(AF_UNIX, SOCK_STREAM, 0);
    SHOW(connect(client, &address, sizeof address));
    SHOW(bind(server, &address, 200));
    SHOW(bind(server, &address, sizeof address));
    SHOW(listen(server, 1));
    SHOW(connect(client, &address, sizeof address));
    int accepted = SHOW(accept4(server, NULL, NULL, SOCK_CLOEXEC));
    socklen_t len = 5;
    SHOW(getpeername(client, &seen, &len));
    printf("%u %s\n", len, seen.sun_path);
    len = sizeof peer;
    SHOW(getsockopt(accepted, SOL_SOCKET, SO_PEERCRED, &peer, &len));
    CHECK(peer.pid == getpid() && peer.uid == geteuid());
    SHOW(shutdown(client, SHUT_WR));
    SHOW(recv(accepted, text, sizeof text, 0));
    SHOW(send(client, "x", 1, MSG_NOSIGNAL));
    SHOW(unlink("socket"));
}

// Sends two descriptors, and receives them with `room` bytes for control data.
static void pass(const int pair[2], const int fds[2], size_t room)
{
    union {
        struct cmsghdr header;
        char bytes[64];
    } control = {.header = {CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec piece = {text, 1};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1, .msg_control = &control};
    message.msg_controllen = CMSG_SPACE(2 * sizeof(int));
    memcpy(CMSG_DATA(&control.header), fds, 2 * sizeof(int));
    if (SHOW(sendmsg(pair[0], &message, 0)) < 0)
        return;
    memset(&control, 0, sizeof control);
    message.msg_controllen = room;
    SHOW(recvmsg(pair[1], &message, MSG_CMSG_CLOEXEC));
    printf("flags %x, control %zu\n", message.msg_flags, message.msg_controllen);
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it)) {
        printf("type %d, length %zu\n", it->cmsg_type, it->cmsg_len);
        for (size_t at = 0; it->cmsg_type == SCM_RIGHTS && CMSG_LEN(at) < it->cmsg_len; at += 4) {
            int fd;
            memcpy(&fd, CMSG_DATA(it) + at, sizeof fd);
            printf("fd %d, flags %d, mode %d\n", fd, fcntl(fd, F_GETFD), fcntl(fd, F_GETFL));
        }
    }
}

static void batches(const int pair[2])
{
    struct iovec out[] = {{"one", 3}, {"seventeen", 9}}, in[] = {{text, 4}, {text + 4, 4}};
    struct mmsghdr messages[3] = {0};
    for (int i = 0; i < 2; i++)
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &out[i], .msg_iovlen = 1};
    messages[2].msg_hdr.msg_iovlen = 2000;
    SHOW(sendmmsg(pair[0], messages, 3, 0));
    printf("%u %u\n", messages[0].msg_len, messages[1].msg_len);
    SHOW(sendmmsg(pair[0], messages + 2, 1, 0));
    SHOW(recv(pair[1], NULL, 0, MSG_PEEK | MSG_TRUNC));
    for (int i = 0; i < 3; i++)
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &in[i % 2], .msg_iovlen = 1};
    SHOW(recvmmsg(pair[1], messages, 3, MSG_DONTWAIT, NULL));
    printf("%s %s %u %x\n", text, text + 4, messages[1].msg_len, messages[1].msg_hdr.msg_flags);
}

int main(void)
{
    int pair[2], ends[2];
    addresses();
    SHOW(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    SHOW(pipe(ends));
    batches(pair);
    pass(pair, ends, 64);
    pass(pair, ends, CMSG_LEN(sizeof(int)));
    pass(pair, ends, 0);
    pass(pair, (int[]){ends[0], 900}, 64);
    SHOW(setsockopt(pair[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)));
    pass(pair, ends, 64);
    return 0;
}
