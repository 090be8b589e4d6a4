/* Logs each instruction of the main program whose name is an argument, as it is about to run, or
 * stops the program if the name follows "stop". */
#include "ratel.h"

#include <string.h>

static int count;
static const char **names;
static module_data_t *program;

static void report(const char *name, app_pc pc, int stops) {
    if (stops)
        ratel_stop("opcodes", name, pc);
    ratel_log("opcodes", name, pc);
}

static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *list, bool for_trace,
                                bool translating) {
    (void)for_trace, (void)translating;
    if (!dr_module_contains_addr(program, tag))
        return DR_EMIT_DEFAULT;
    for (instr_t *next = instrlist_first_app(list); next; next = instr_get_next_app(next)) {
        for (int i = 1; i < count; i++) {
            if (strcmp(decode_opcode_name(instr_get_opcode(next)), names[i]) == 0)
                dr_insert_clean_call(context, list, next, report, false, 3,
                                     OPND_CREATE_INTPTR(names[i]),
                                     OPND_CREATE_INTPTR(instr_get_app_pc(next)),
                                     OPND_CREATE_INT32(strcmp(names[i - 1], "stop") == 0));
        }
    }
    return DR_EMIT_DEFAULT;
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    count = argc, names = argv, program = dr_get_main_module();
    dr_register_bb_event(on_block);
}
