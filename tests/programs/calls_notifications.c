// The first forms of the calls that make descriptors to wait on, and the newest way to wait.
#include "report.h"
#include "signals.h"
#include <fcntl.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    struct epoll_event events[4];
    struct signalfd_siginfo signal;
    sigset_t set = set_of(SIGUSR1);
    int ends[2], epoll = SHOW(syscall(SYS_epoll_create, 1));
    SHOW(syscall(SYS_pipe, ends));
    int counter = SHOW(syscall(SYS_eventfd, 0)), files = SHOW(syscall(SYS_inotify_init));
    int signals = SHOW(syscall(SYS_signalfd, -1, &set, 8L));
    int all[] = {ends[0], counter, files, signals};
    for (int i = 0; i < 4; i++) {
        events[i] = (struct epoll_event){EPOLLIN, {.u64 = 1 << i}};
        SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, all[i], events + i));
    }
    SHOW(inotify_add_watch(files, ".", IN_CREATE));
    SHOW(epoll_pwait2(epoll, events, 4, &(struct timespec){0, 1000}, NULL));

    change_mask(SIG_BLOCK, SIGUSR1);
    SHOW(syscall(SYS_tkill, gettid(), SIGUSR1));
    SHOW(write(ends[1], "x", 1));
    SHOW(write(counter, &(uint64_t){1}, 8));
    SHOW(creat("new", 0600));
    long count = SHOW(epoll_pwait2(epoll, events, 4, NULL, NULL)), ready = 0;
    while (count-- > 0)
        ready |= events[count].data.u64;
    SHOW(ready);
    SHOW(read(signals, &signal, sizeof signal));
    printf("signal %d, code %d\n", signal.ssi_signo, signal.ssi_code);
    return 0;
}
