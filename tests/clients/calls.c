/* Meddles with system calls in each way that DynamoRIO offers. Its filter wants none of them. */
#include "ratel.h"

#include "drmgr.h"
#include <errno.h>
#include <sys/syscall.h>

static int unanswered;

static bool filter(void *context, int number) {
    (void)context, (void)number;
    return false;
}

static bool before(void *context, int number) {
    if (number == SYS_getppid || number > 1000 ||
        (number == SYS_exit_group && dr_syscall_get_param(context, 0) == 99)) {
        dr_syscall_set_result(context, -EPERM);
        return false;
    }
    if (number == SYS_getuid) {
        /* The runtime must check the call that is made, which would unmap this client. */
        dr_syscall_set_sysnum(context, SYS_munmap);
        dr_syscall_set_param(context, 0, (reg_t)before & ~0xfffUL);
        dr_syscall_set_param(context, 1, 4096);
    }
    unanswered++;
    return true;
}

static void after(void *context, int number) {
    unanswered--;
    if (number == SYS_getgid)
        dr_syscall_set_result(context, 77);
}

static void on_exit_event(void) {
    dr_printf("calls without a post event: %d\n", unanswered);
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id, (void)argc, (void)argv;
    drmgr_init();
    dr_register_filter_syscall_event(filter);
    drmgr_register_pre_syscall_event(before);
    drmgr_register_post_syscall_event(after);
    dr_register_exit_event(on_exit_event);
}
