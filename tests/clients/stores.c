/* Uses every extension. It counts the main program's stores to its exported `watched`, and makes
 * its exported `answer` return 42. */
#include "ratel.h"

#include "drmgr.h"
#include "drreg.h"
#include "drutil.h"
#include "drvector.h"
#include "drwrap.h"
#include "drx.h"

static module_data_t *program;
static void *watched;
static int hits;
static uint64 blocks;
static drvector_t answers;

static void on_store(void *address) {
    if (address == watched)
        dr_atomic_add32_return_sum(&hits, 1);
}

static dr_emit_flags_t on_instruction(void *context, void *tag, instrlist_t *list, instr_t *where,
                                      bool for_trace, bool translating, void *data) {
    (void)for_trace, (void)translating, (void)data;
    if (drmgr_is_first_instr(context, where))
        drx_insert_counter_update(context, list, where, SPILL_SLOT_MAX + 1, &blocks, 1,
                                  DRX_COUNTER_64BIT);
    if (!dr_module_contains_addr(program, tag) || instr_get_opcode(where) != OP_mov_st ||
        !instr_is_app(where) || !instr_writes_memory(where))
        return DR_EMIT_DEFAULT;
    reg_id_t address, scratch;
    drreg_reserve_register(context, list, where, NULL, &address);
    drreg_reserve_register(context, list, where, NULL, &scratch);
    drreg_restore_app_values(context, list, where, instr_get_dst(where, 0), NULL);
    drutil_insert_get_mem_addr(context, list, where, instr_get_dst(where, 0), address, scratch);
    dr_insert_clean_call(context, list, where, on_store, false, 1, opnd_create_reg(address));
    drreg_unreserve_register(context, list, where, address);
    drreg_unreserve_register(context, list, where, scratch);
    return DR_EMIT_DEFAULT;
}

static void after_answer(void *call, void *data) {
    (void)data;
    drvector_append(&answers, drwrap_get_retval(call));
    drwrap_set_retval(call, (void *)42);
}

static void on_exit_event(void) {
    dr_printf("%d stores, %u answers, %s blocks\n", hits, answers.entries, blocks ? "some" : "no");
    drvector_delete(&answers);
    dr_free_module_data(program);
    drx_exit(), drwrap_exit(), drutil_exit(), drreg_exit(), drmgr_exit();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id, (void)argc, (void)argv;
    drreg_options_t registers = {.struct_size = sizeof registers, .num_spill_slots = 3};
    DR_ASSERT(drmgr_init() && drreg_init(&registers) == DRREG_SUCCESS && drutil_init() &&
              drwrap_init() && drx_init() && drvector_init(&answers, 4, true, NULL));
    program = dr_get_main_module();
    watched = dr_get_proc_address(program->handle, "watched");
    app_pc answer = (app_pc)dr_get_proc_address(program->handle, "answer");
    if (answer != NULL)
        drwrap_wrap(answer, NULL, after_answer);
    drmgr_register_bb_instrumentation_event(NULL, on_instruction, NULL);
    dr_register_exit_event(on_exit_event);
}
