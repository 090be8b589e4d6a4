// Descriptors that pass between processes, and descriptors that stand for a process.
#include "children.h"
#include <fcntl.h>
#include <linux/kcmp.h>
#include <signal.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

// Sends `fd`, or receives a descriptor if that is -1.
static int exchange(int socket, int fd)
{
    struct cmsghdr control[2] = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec piece = {(char[]){'x'}, 1};
    struct msghdr message = {NULL, 0, &piece, 1, control, CMSG_SPACE(sizeof fd), 0};
    memcpy(control + 1, &fd, sizeof fd);
    if ((fd < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) != 1)
        abort();
    memcpy(&fd, control + 1, sizeof fd);
    return fd;
}

static void answer(int socket)
{
    int given = exchange(socket, -1), made = memfd_create("reply", 0);
    dprintf(given, "to descriptor %d", given);
    dprintf(made, "made by the child");
    exchange(socket, made);
    pause();
}

static void newer_requests(int socket, int pidfd, pid_t child)
{
    enum { PEER_PIDFD = 77, GET_UTS_NAMESPACE = 0xff0a };
    uint32_t info[16] = {1};
    struct stat theirs = {0}, ours;
    int peer = -1;
    SHOW(getsockopt(socket, SOL_SOCKET, PEER_PIDFD, &peer, &(socklen_t){sizeof peer}));
    SHOW(fcntl(peer, F_GETFD));
    SHOW(ioctl(pidfd, _IOWR(0xff, 11, info), info));
    CHECK(info[4] == (uint32_t)child && info[6] == (uint32_t)getpid());
    fstat(SHOW(ioctl(pidfd, GET_UTS_NAMESPACE, 0L)), &theirs);
    CHECK(stat("/proc/self/ns/uts", &ours) == 0 && ours.st_ino == theirs.st_ino);
}

int main(void)
{
    char text[32] = "";
    int pair[2];
    SHOW(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    pid_t child = START_CHILD(fork, answer(pair[1]));
    int file = exchange(pair[0], open("file", O_RDWR | O_CREAT, 0600));
    int reply = SHOW(exchange(pair[0], -1));
    SHOW(lseek(file, 0, SEEK_CUR));
    SHOW(pread(reply, text, sizeof text, 0));
    puts(text);

    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, file, file));
    CHECK(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, file, pair[0]) > 0);
    CHECK(syscall(SYS_kcmp, getpid(), child, KCMP_FILES, 0, 0) > 0);
    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, file, 90));

    int pidfd = SHOW(syscall(SYS_pidfd_open, child, 0));
    newer_requests(pair[0], pidfd, child);
    SHOW(syscall(SYS_process_mrelease, pidfd, 0));
    SHOW(syscall(SYS_pidfd_send_signal, pidfd, SIGKILL, NULL, 0));
    // The child's memory may be gone already.
    CHECK(syscall(SYS_process_mrelease, pidfd, 0) == 0 || errno == ESRCH);
    SHOW(ending_of(child));
    return 0;
}
