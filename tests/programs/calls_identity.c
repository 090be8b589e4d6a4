// Users, groups, capabilities, scheduling and the process's own settings.
#include "report.h"
#include <grp.h>
#include <linux/capability.h>
#include <linux/ioprio.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <signal.h>
#include <sys/fsuid.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

static void credentials(void)
{
    static gid_t groups[65536];
    uid_t real, effective, saved;
    SHOW(getresuid(&real, &effective, &saved));
    CHECK(real == getuid() && effective == geteuid());
    SHOW(setresuid(-1, effective, -1));
    SHOW(setuid(-1));
    CHECK((uid_t)setfsuid(-1) == effective);
    SHOW(getresgid(&real, &effective, &saved));
    CHECK(real == getgid() && effective == getegid());
    SHOW(setregid(-1, effective));
    SHOW(setresgid(-1, effective, -1));
    SHOW(setgid(effective));
    CHECK((gid_t)setfsgid(-1) == effective);
    SHOW(setreuid(-1, geteuid()));
    SHOW(setgroups(2, (gid_t[]){getegid(), 4242}));
    CHECK(getgroups(2, groups) == 2 && groups[0] + groups[1] == getegid() + 4242);
    CHECK(getgroups(0, NULL) == getgroups(65536, groups));
    SHOW(syscall(SYS_getgroups, -1, groups));

    struct __user_cap_header_struct header = {0};
    struct __user_cap_data_struct sets[2];
    SHOW(syscall(SYS_capget, &header, sets));
    CHECK(header.version == _LINUX_CAPABILITY_VERSION_3);
    SHOW(syscall(SYS_capget, &header, sets));
    printf("%x %x\n", sets[0].effective, sets[1].effective);
    SHOW(syscall(SYS_capset, &header, sets));
}

static void process(void)
{
    char name[16];
    int number;
    siginfo_t child;
    struct rusage usage;
    CHECK(getpid() == gettid() && getppid() != getpid());
    CHECK(getpgid(0) == getpgrp() && getsid(0) == getsid(getpid()));
    CHECK(setsid() == getpid() && getsid(0) == getpid());
    SHOW(setsid());
    SHOW(kill(getpid(), 0));
    int self = SHOW(syscall(SYS_pidfd_open, getpid(), 0));
    SHOW(syscall(SYS_pidfd_send_signal, self, 0, NULL, 0));
    SHOW(waitid(P_PIDFD, self, &child, WEXITED));
    SHOW(wait4(-1, &number, WNOHANG, &usage));
    SHOW(getrusage(RUSAGE_SELF, &usage));
    CHECK(usage.ru_maxrss > 0);

    SHOW(prctl(PR_SET_NAME, "a name of more than fifteen letters"));
    SHOW(prctl(PR_GET_NAME, name));
    puts(name);
    SHOW(prctl(PR_SET_PDEATHSIG, SIGTERM));
    SHOW(prctl(PR_GET_PDEATHSIG, &number));
    SHOW(number);
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1L, 1L, 0L, 0L));
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
    SHOW(prctl(PR_GET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L));
    SHOW(prctl(PR_CAPBSET_READ, 1000L));
    SHOW(prctl(PR_SET_PTRACER, 0L, 0L, 0L, 0L));
    SHOW(prctl(PR_SET_TIMING, PR_TIMING_STATISTICAL, 0L, 0L, 0L));
    SHOW(prctl(PR_GET_IO_FLUSHER, 0L, 0L, 0L, 0L));

    struct utsname system;
    SHOW(personality(PER_LINUX32));
    SHOW(uname(&system));
    puts(system.machine);
    SHOW(personality(PER_LINUX));

    void **head = NULL;
    size_t size = 0;
    SHOW(syscall(SYS_get_robust_list, 0, &head, &size));
    CHECK(size == 24 && *head == head);
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED + 1, 0, 0));
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0));
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0));
}

static void scheduling(void)
{
    cpu_set_t allowed;
    struct sched_param parameters;
    struct timespec slice = {9, 0};
    unsigned cpu, attributes[14];
    SHOW(sched_getaffinity(0, sizeof allowed, &allowed));
    SHOW(CPU_COUNT(&allowed));
    SHOW(sched_setaffinity(0, sizeof allowed, &allowed));
    SHOW(syscall(SYS_getcpu, &cpu, NULL, NULL));
    CHECK(CPU_ISSET(cpu, &allowed));
    SHOW(sched_yield());
    SHOW(sched_getscheduler(0));
    SHOW(sched_getparam(0, &parameters));
    SHOW(sched_setparam(0, &parameters));
    SHOW(sched_get_priority_max(SCHED_FIFO));
    SHOW(sched_get_priority_min(SCHED_FIFO));
    SHOW(sched_rr_get_interval(0, &slice));
    CHECK(slice.tv_sec == 0);
    SHOW(sched_setscheduler(0, SCHED_BATCH, &parameters));
    SHOW(sched_getscheduler(0));
    SHOW(syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_PRIO_VALUE(IOPRIO_CLASS_BE, 6)));
    SHOW(syscall(SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0));
    SHOW(setpriority(PRIO_PROCESS, 0, 19));
    SHOW(getpriority(PRIO_PROCESS, 0));
    SHOW(syscall(SYS_sched_getattr, 0, attributes, sizeof attributes, 0));
    printf("size %u, nice %u\n", attributes[0], attributes[4]);
    SHOW(syscall(SYS_sched_setattr, 0, attributes, 0));
}

int main(void)
{
    struct utsname system;
    struct sysinfo machine;
    SHOW(uname(&system));
    printf("%s %s\n", system.sysname, system.machine);
    SHOW(sysinfo(&machine));
    CHECK(machine.totalram >= machine.freeram && machine.procs > 0);
    credentials();
    process();
    scheduling();
    return 0;
}
