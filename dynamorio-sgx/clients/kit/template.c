/* A monitor that counts the program's calls to malloc, and stops one that asks for too much.
 *
 *     make
 *     ratel run --client template.so --client-args 1000000 ls
 *
 * There is no libc here, and no thread-local variable. include/ has what there is instead.
 */
#include "ratel.h" /* First: the extensions' headers need it. */

#include "drmgr.h"
#include "drwrap.h"
#include <stdint.h>

static uint64 limit = UINT64_MAX;
static int64 calls;

static void before_malloc(void *call, void **user_data) {
    (void)user_data;
    dr_atomic_add64_return_sum(&calls, 1);
    if ((uint64)drwrap_get_arg(call, 0) > limit)
        ratel_stop("template", "a large malloc", drwrap_get_retaddr(call));
}

static void on_module(void *context, const module_data_t *module, bool loaded) {
    (void)context, (void)loaded;
    app_pc function = (app_pc)dr_get_proc_address(module->handle, "malloc");
    if (function != NULL)
        drwrap_wrap(function, before_malloc, NULL);
}

static void on_exit_event(void) {
    dr_printf("%s called malloc %lld times\n", dr_get_application_name(), calls);
    drwrap_exit();
    drmgr_exit();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    if (argc > 1 && dr_sscanf(argv[1], "%llu", &limit) != 1) {
        dr_printf("the argument is a number of bytes\n");
        dr_abort_with_code(125);
    }
    drmgr_init();
    drwrap_init();
    drmgr_register_module_load_event(on_module);
    dr_register_exit_event(on_exit_event);
}
