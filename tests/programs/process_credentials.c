// execve settles the saved ids and the capabilities. Only root has anything to change.
#include <sched.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "children.h"

static void describe(void)
{
    unsigned header[2] = {0x20080522, 0}, capabilities[6];
    uid_t real, effective, saved;
    getresuid(&real, &effective, &saved);
    syscall(SYS_capget, header, capabilities);
    printf("%d %d %d, capabilities %x %x %x\n", real, effective, saved, capabilities[0],
           capabilities[1], capabilities[2]);
    SHOW(prctl(PR_GET_KEEPCAPS) + 10 * getauxval(AT_SECURE));
}

static void pass_on_one_capability(void)
{
    unsigned header[2] = {0x20080522, 0}, capabilities[6] = {3, 3, 1};
    SHOW(syscall(SYS_capset, header, capabilities));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, 0, 0, 0));
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return describe(), 0;
#define AFTER(...) IN_FORK(__VA_ARGS__, execl("/proc/self/exe", argv[0], "again", NULL))
    AFTER(SHOW(setresuid(4000, 4000, 0)));
    AFTER(SHOW(seteuid(4000)));
    AFTER(prctl(PR_SET_KEEPCAPS, 1), SHOW(setuid(4000)));
    AFTER(prctl(PR_SET_KEEPCAPS, 1), SHOW(setuid(4000)), pass_on_one_capability());
    AFTER(SHOW(prctl(PR_CAPBSET_DROP, 1)));
    AFTER(SHOW(unshare(CLONE_NEWUSER)));
    return 0;
}
