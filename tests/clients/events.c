/* Prints its arguments in hexadecimal, and at each exit how many threads and forks it has seen. */
#include "ratel.h"

static int started, ended, forks;

static void on_thread_start(void *context) {
    (void)context;
    dr_atomic_add32_return_sum(&started, 1);
}

static void on_thread_exit(void *context) {
    (void)context;
    dr_atomic_add32_return_sum(&ended, 1);
}

static void on_fork(void *context) {
    (void)context;
    started = 1, ended = 0, forks++;
}

static void on_exit_event(void) {
    dr_printf("exit %s: started %d, ended %d, forks %d\n", dr_get_application_name(), started,
              ended, forks);
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    for (int i = 1; i < argc; i++) {
        char text[4096] = "argument <", *end = text + 10;
        for (const char *next = argv[i]; *next != '\0'; next++)
            end += dr_snprintf(end, 3, "%02x", (byte)*next);
        /* `dr_printf` takes at most 2,047 bytes. */
        dr_write_file(STDERR, text, end - text + dr_snprintf(end, 3, ">\n"));
    }
    dr_register_thread_init_event(on_thread_start);
    dr_register_thread_exit_event(on_thread_exit);
    dr_register_fork_init_event(on_fork);
    dr_register_exit_event(on_exit_event);
}
