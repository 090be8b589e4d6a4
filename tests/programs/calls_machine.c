// The calls that administer a machine. Those that can succeed do so only in namespaces of this
// process's own; the rest are made without any capability, and with arguments that must fail.
#include "report.h"
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/swap.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

enum { STATMOUNT = 457, LISTMOUNT };

static void describe_a_mount(void)
{
    enum { UNIQUE_ID = 0x4000, POINT_AND_TYPE = 0x30, TYPE_WORD = 9, POINT_WORD = 27 };
    static uint32_t reply[1024];
    struct statx root = {0};
    uint64_t ids[2] = {0}, request[3] = {24, -1};
    CHECK(syscall(LISTMOUNT, request, ids, 2L, 0) > 0 && ids[0] != 0);
    statx(AT_FDCWD, "/proc", 0, UNIQUE_ID, &root);
    request[1] = root.stx_mnt_id;
    request[2] = POINT_AND_TYPE;
    SHOW(syscall(STATMOUNT, request, reply, 513L, 0));
    SHOW(syscall(STATMOUNT, request, reply, sizeof reply, 0));
    const char *strings = (char *)reply + 512;
    printf("%u: %s on %s\n", reply[0], strings + reply[TYPE_WORD], strings + reply[POINT_WORD]);
}

static void map_id(const char *path, const char *format, int id)
{
    int fd = open(path, O_WRONLY);
    CHECK(dprintf(fd, format, id) > 0);
    close(fd);
}

static int enter_namespaces(void)
{
    int uid = geteuid(), gid = getegid();
    if (SHOW(unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWUTS)) != 0)
        return 0;
    map_id("/proc/self/setgroups", "deny", 0);
    map_id("/proc/self/uid_map", "0 %d 1", uid);
    map_id("/proc/self/gid_map", "0 %d 1", gid);
    return 1;
}

static void in_own_namespaces(void)
{
    struct utsname names;
    int first = open("/proc/self/ns/uts", O_RDONLY);
    SHOW(sethostname("first", 5));
    SHOW(setdomainname("domain", 6));
    SHOW(unshare(CLONE_NEWUTS));
    SHOW(sethostname("second", 6));
    SHOW(setns(first, CLONE_NEWUTS));
    SHOW(uname(&names));
    printf("%s.%s\n", names.nodename, names.domainname);

    SHOW(mkdir("root", 0700));
    if (SHOW(mount("none", "root", "tmpfs", MS_NOEXEC, "size=64k,mode=0711")) != 0)
        return;
    SHOW(mkdir("root/old", 0700) + mkdir("root/inner", 0700));
    SHOW(mount("none", "root/inner", "tmpfs", 0, NULL));
    SHOW(umount2("root/inner", 0));
    SHOW(syscall(SYS_pivot_root, "root", "root/old"));
    SHOW(access("/old/proc", F_OK));
    SHOW(chroot("/old"));
    SHOW(access("/proc", F_OK));
}

static void without_privilege(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct nothing[2] = {0};
    if (syscall(SYS_capset, &header, nothing) != 0)
        exit(1);
    SHOW(syscall(SYS_settimeofday, (long[]){0, -1}, NULL));
    SHOW(syscall(SYS_clock_settime, CLOCK_MONOTONIC, (long[]){0, 0}));
    SHOW(syscall(SYS_sethostname, "", -1));
    SHOW(syscall(SYS_setdomainname, "", -1));
    SHOW(setns(0, CLONE_NEWUTS));
    SHOW(mount("none", "missing", "tmpfs", 0, NULL));
    SHOW(umount2("missing", 0));
    SHOW(syscall(SYS_pivot_root, "missing", "missing"));
    SHOW(chroot("missing"));
    SHOW(swapon("missing", 0));
    SHOW(swapoff("missing"));
    SHOW(acct("missing"));
    SHOW(vhangup());
}

int main(void)
{
    enum { SIZE_OF_LOG = 10 };
    long clock_state[26] = {0};
    CHECK(syscall(SYS_adjtimex, clock_state) >= 0);
    SHOW(klogctl(SIZE_OF_LOG, NULL, 0));
    describe_a_mount();
    if (enter_namespaces())
        in_own_namespaces();
    without_privilege();
    return 0;
}
