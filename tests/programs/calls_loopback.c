// TCP and UDP on the loopback interface, their options, and the list of interfaces.
#include "report.h"
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/filter.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

static char text[16];

static int bound(int type, struct sockaddr_in *address)
{
    socklen_t len = sizeof *address;
    int fd = SHOW(socket(AF_INET, type, 0));
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    SHOW(bind(fd, address, len));
    SHOW(getsockname(fd, address, &len));
    return fd;
}

static void tcp(void)
{
    struct sockaddr_in address;
    struct sockaddr_storage peer;
    struct tcp_info info;
    struct timeval timeout = {0, 20000};
    socklen_t len = sizeof peer;
    int server = bound(SOCK_STREAM, &address), client = socket(AF_INET, SOCK_STREAM, 0);
    SHOW(connect(client, &address, sizeof address));
    SHOW(listen(server, 1));
    SHOW(connect(client, &address, sizeof address));
    int accepted = SHOW(accept(server, (struct sockaddr *)&peer, &len));
    printf("%u %d\n", len, peer.ss_family);
    SHOW(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    SHOW(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, text, 1));
    SHOW(send(client, "stream", 6, 0));
    SHOW(recv(accepted, text, 6, MSG_WAITALL));
    puts(text);
    SHOW(setsockopt(accepted, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout));
    SHOW(recv(accepted, text, 1, 0));
    len = 8;
    SHOW(getsockopt(client, IPPROTO_TCP, TCP_INFO, &info, &len));
    printf("%u %d\n", len, info.tcpi_state);
    len = -1;
    SHOW(getsockopt(client, SOL_SOCKET, SO_ERROR, text, &len));
}

static void udp(void)
{
    struct sockaddr_in here, there, from;
    int near = bound(SOCK_DGRAM, &here), far = bound(SOCK_DGRAM, &there);
    struct sock_filter keep_12_bytes = BPF_STMT(BPF_RET | BPF_K, 12);
    struct sock_fprog filter = {1, &keep_12_bytes};
    socklen_t len = sizeof from;
    SHOW(setsockopt(far, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter));
    SHOW(setsockopt(far, IPPROTO_IP, IP_PKTINFO, &(int){1}, sizeof(int)));
    SHOW(sendto(near, "datagram", 8, 0, &there, sizeof there));
    SHOW(recvfrom(far, text, sizeof text, MSG_PEEK, &from, &len));
    CHECK(len == sizeof from && !memcmp(&from, &here, len));

    struct cmsghdr control[4];
    struct iovec piece = {text, 2};
    struct msghdr message = {&from, 4, &piece, 1, control, sizeof control, 0};
    SHOW(recvmsg(far, &message, MSG_TRUNC));
    printf("%u %zu %x\n", message.msg_namelen, message.msg_controllen, message.msg_flags);
    printf("%d %d %s\n", control->cmsg_level, control->cmsg_type, text);
}

static void interfaces(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq first, request = {.ifr_name = "lo"};
    struct ifconf list = {0};
    struct ifaddrs *all;
    SHOW(ioctl(fd, SIOCGIFCONF, &list));
    CHECK(list.ifc_len >= (int)sizeof first);
    list = (struct ifconf){sizeof first + 1, {.ifcu_req = &first}};
    SHOW(ioctl(fd, SIOCGIFCONF, &list));
    printf("%d %s\n", list.ifc_len, first.ifr_name);
    SHOW(ioctl(fd, SIOCGIFFLAGS, &request));
    CHECK(request.ifr_flags & IFF_LOOPBACK);
    puts(if_indextoname(SHOW(if_nametoindex("lo")), text));
    SHOW(getifaddrs(&all));
    puts(all->ifa_name);
}

int main(void)
{
    tcp();
    udp();
    interfaces();
    return 0;
}
