// Calls from older systems, and the fields that F_GETLK leaves alone.
#include "report.h"
#include <fcntl.h>
#include <sys/personality.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    char name[64] = "", status[32];
    // A kernel may be built without this call.
    long index = syscall(SYS_sysfs, 1, "proc");
    int is_absent = index < 0 && errno == ENOSYS;
    CHECK(is_absent || (syscall(SYS_sysfs, 2, index, name) == 0 && !strcmp(name, "proc")));
    CHECK(is_absent || syscall(SYS_sysfs, 3) > index);
    CHECK(syscall(SYS_sysfs, 1, "no such kind") < 0 && syscall(SYS_sysfs, 4) < 0);
    SHOW(syscall(SYS_ustat, 0xfff7f, status));
    SHOW(personality(PER_SVR3 | WHOLE_SECONDS));
    SHOW(personality(PER_LINUX));

    struct flock lock = {F_WRLCK, SEEK_CUR, 5, 7, 1234};
    SHOW(fcntl(open("/dev/null", O_RDWR), F_GETLK, &lock));
    printf("%d %d %ld %ld %d\n", lock.l_type, lock.l_whence, lock.l_start, lock.l_len, lock.l_pid);
}
