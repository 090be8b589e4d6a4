// A netlink conversation with the kernel about the loopback interface.
#include "report.h"
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/socket.h>

static int fd;

static void ask_for_link(int index)
{
    static struct nlmsghdr reply[1024];
    struct sockaddr_nl kernel = {.nl_family = AF_NETLINK}, from = {.nl_pid = 1};
    socklen_t len = sizeof from;
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
    } request = {{sizeof request, RTM_GETLINK, NLM_F_REQUEST, index, 0}, {.ifi_index = index}};
    SHOW(sendto(fd, &request, sizeof request, 0, (void *)&kernel, sizeof kernel));
    long size = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC);
    CHECK(recvfrom(fd, reply, sizeof reply, 0, (void *)&from, &len) == size);
    printf("from %u (%u): type %d, number %u\n", from.nl_pid, len, reply->nlmsg_type,
           reply->nlmsg_seq);
    if (reply->nlmsg_type == NLMSG_ERROR) {
        SHOW(((struct nlmsgerr *)NLMSG_DATA(reply))->error);
        return;
    }
    int left = IFLA_PAYLOAD(reply);
    for (struct rtattr *it = IFLA_RTA(NLMSG_DATA(reply)); RTA_OK(it, left); it = RTA_NEXT(it, left))
        if (it->rta_type == IFLA_IFNAME)
            puts(RTA_DATA(it));
}

int main(void)
{
    struct sockaddr_nl own = {.nl_family = AF_NETLINK};
    socklen_t len = sizeof own;
    unsigned groups[4] = {0};
    fd = SHOW(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
    SHOW(bind(fd, (void *)&own, sizeof own));
    SHOW(getsockname(fd, (void *)&own, &len));
    CHECK(own.nl_pid != 0);
    SHOW(setsockopt(fd, SOL_NETLINK, NETLINK_EXT_ACK, &(int){1}, sizeof(int)));
    ask_for_link(if_nametoindex("lo"));
    ask_for_link(1 << 30);
    SHOW(setsockopt(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, &(int){RTNLGRP_LINK}, sizeof(int)));
    len = sizeof groups;
    SHOW(getsockopt(fd, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, groups, &len));
    printf("%u bytes, groups %x\n", len, groups[0]);
    return 0;
}
