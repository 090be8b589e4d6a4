/* `--tool icount`: how many instructions ran in each module. With the argument `file` it writes
 * JSON, and otherwise prints a table.
 *
 * Each block starts by adding its length to a counter. A fault takes back what did not run. */
#include "common.h"
#include "drmgr.h"

/* Counter 0 is for code outside any module, and the last for all modules beyond the others. */
#define COUNTERS 4096
/* Each thread has its own copy of the first counters. The rest take a locked addition. */
#define OWN_COUNTERS 63
/* Each of those is in several parts, so that one block's addition need not wait for the last's. */
#define PARTS 4
/* One more slot holds RAX while that holds the flags. */
#define SPARE_SLOT (OWN_COUNTERS * PARTS)
#define SLOTS (SPARE_SLOT + 1)

static int64 totals[COUNTERS];
static reg_id_t segment;
static uint own_offset;
/* Leads to a thread's counters from another thread, which runs its exit event. */
static int own_field;
/* The ends of the blocks that stop short of a branch. */
static hashtable_t early_ends;
static bool writes_file;

static uint counter_for(app_pc pc) {
    size_t offset;
    module_t *module = module_at(pc, &offset);
    return module == NULL ? 0 : module->id + 1 < COUNTERS ? module->id + 1 : COUNTERS - 1;
}

static bool ends_block(instr_t *instruction) {
    return instr_is_cti(instruction) || instr_is_syscall(instruction) ||
           instr_is_interrupt(instruction);
}

/* Whether the block sets all arithmetic flags before it reads any. */
static bool flags_are_dead(instrlist_t *list) {
    for (instr_t *next = instrlist_first_app(list); next != NULL; next = instr_get_next_app(next)) {
        int opcode = instr_get_opcode(next);
        if (opcode == OP_cmp || opcode == OP_test || opcode == OP_add || opcode == OP_sub ||
            opcode == OP_and || opcode == OP_or || opcode == OP_xor)
            return true;
        if (instr_get_arith_flags(next, DR_QUERY_INCLUDE_ALL) & EFLAGS_READ_ARITH)
            return false;
    }
    return false;
}

static opnd_t slot(void *context, uint index) {
    return dr_raw_tls_opnd(context, segment, own_offset + index * sizeof(int64));
}

/* Not by drreg, which would borrow a dead register: a handler of the program's could see that. */
static void insert_keeping_flags(void *context, instrlist_t *list, instr_t *where, instr_t *new) {
    opnd_t rax = opnd_create_reg(DR_REG_RAX), spare = slot(context, SPARE_SLOT);
    instrlist_meta_preinsert(list, where, INSTR_CREATE_mov_st(context, spare, rax));
    dr_save_arith_flags_to_xax(context, list, where);
    instrlist_meta_preinsert(list, where, new);
    dr_restore_arith_flags_from_xax(context, list, where);
    instrlist_meta_preinsert(list, where, INSTR_CREATE_mov_ld(context, rax, spare));
}

static dr_emit_flags_t on_instruction(void *context, void *tag, instrlist_t *list, instr_t *where,
                                      bool for_trace, bool translating, void *user_data) {
    (void)for_trace, (void)translating, (void)user_data;
    if (!drmgr_is_first_instr(context, where) || instrlist_first_app(list) == NULL)
        return DR_EMIT_DEFAULT;
    int length = 0;
    for (instr_t *next = instrlist_first_app(list); next != NULL; next = instr_get_next_app(next))
        length++;
    instr_t *last = instrlist_last_app(list);
    if (!ends_block(last))
        hashtable_add(&early_ends, decode_next_pc(context, instr_get_app_pc(last)), &early_ends);

    uint counter = counter_for(dr_fragment_app_pc(tag));
    uint part = ((ptr_uint_t)tag * 0x9e3779b97f4a7c15 >> 40) % PARTS;
    opnd_t place = counter < OWN_COUNTERS ? slot(context, counter * PARTS + part)
                                          : OPND_CREATE_ABSMEM(&totals[counter], OPSZ_8);
    instr_t *add = INSTR_CREATE_add(context, place, OPND_CREATE_INT_32OR8(length));
    if (counter >= OWN_COUNTERS)
        add = LOCK(add);
    if (flags_are_dead(list))
        instrlist_meta_preinsert(list, where, add);
    else
        insert_keeping_flags(context, list, where, add);
    return DR_EMIT_DEFAULT;
}

/* The thread leaves its block before the instruction at the context's pc. */
static bool on_leaving_block(void *context, bool leaves, dr_restore_state_info_t *state) {
    if (!leaves || state->fragment_info.tag == NULL)
        return true;
    app_pc pc = state->mcontext->pc;
    int64 *total = &totals[counter_for(pc)];
    instr_t instruction;
    instr_init(context, &instruction);
    do {
        instr_reset(context, &instruction);
        pc = decode(context, pc, &instruction);
        dr_atomic_add64_return_sum(total, -1);
    } while (pc != NULL && !ends_block(&instruction) && hashtable_lookup(&early_ends, pc) == NULL);
    instr_free(context, &instruction);
    return true;
}

static void on_thread_start(void *context) {
    drmgr_set_tls_field(context, own_field, (byte *)dr_get_dr_segment_base(segment) + own_offset);
}

static void on_thread_exit(void *context) {
    int64 *own = drmgr_get_tls_field(context, own_field);
    for (int part = 0; part < OWN_COUNTERS * PARTS; part++)
        dr_atomic_add64_return_sum(&totals[part / PARTS], own[part]);
}

static void on_fork(void *context) {
    memset(totals, 0, sizeof totals);
    memset(drmgr_get_tls_field(context, own_field), 0, SLOTS * sizeof(int64));
}

static const char *name_of(uint counter) {
    return counter == 0              ? "[generated code]"
           : counter == COUNTERS - 1 ? "[other modules]"
                                     : path_of(((module_t *)modules.array[counter - 1])->data);
}

/* Gives each counter that is not zero once, the largest first, and then false. */
static bool take_largest(const char **name, int64 *count) {
    uint largest = 0;
    for (uint counter = 1; counter < COUNTERS && counter <= modules.entries; counter++)
        largest = totals[counter] > totals[largest] ? counter : largest;
    *name = name_of(largest);
    *count = totals[largest];
    totals[largest] = 0;
    return *count > 0;
}

static void print_table(int64 sum) {
    char text[MAXIMUM_PATH];
    dr_printf("icount: %14lld in %s, process %d\n", sum, printable(dr_get_application_name(), text),
              dr_get_process_id());
    const char *name;
    for (int64 count; take_largest(&name, &count);)
        dr_printf("icount: %14lld %s\n", count, printable(name, text));
}

/* The length of the UTF-8 sequence at `text`, or 0 if there is none. */
static int character_length(const byte *text) {
    int length = *text < 0x80 ? 1 : *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    for (int at = 1; at < length; at++)
        length = (text[at] & 0xc0) == 0x80 ? length : 0;
    return *text < 0xf5 ? length : 0;
}

static void put_string(output_t *out, const char *string) {
    char text[6 * MAXIMUM_PATH], *end = text;
    for (const byte *next = (const byte *)string; *next != '\0' && end < text + sizeof text - 8;) {
        int length = character_length(next);
        if (length == 0 || *next < ' ' || *next == '"' || *next == '\\') {
            end += dr_snprintf(end, 8, "\\u%04x", *next++);
        } else {
            memcpy(end, next, length);
            end += length, next += length;
        }
    }
    put(out, "\"");
    put_bytes(out, text, end - text);
    put(out, "\"");
}

static void write_json(int64 sum) {
    output_t out = create_output("icount", "icount", "json");
    put(&out, "{\n  \"version\": 1,\n  \"program\": ");
    put_string(&out, dr_get_application_name());
    put(&out, ",\n  \"pid\": %d,\n  \"total\": %lld,\n  \"modules\": {", dr_get_process_id(), sum);
    const char *name, *separator = "";
    for (int64 count; take_largest(&name, &count); separator = ",") {
        put(&out, "%s\n    ", separator);
        put_string(&out, name);
        put(&out, ": %lld", count);
    }
    put(&out, "\n  }\n}\n");
    finish_output(&out);
}

static void on_exit_event(void) {
    int64 sum = 0;
    for (uint counter = 0; counter < COUNTERS; counter++)
        sum += totals[counter];
    (writes_file ? write_json : print_table)(sum);

    hashtable_delete(&early_ends);
    free_modules();
    dr_raw_tls_cfree(own_offset, SLOTS);
    drmgr_exit();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    writes_file = argc > 1 && strcmp(argv[1], "file") == 0;
    if (!drmgr_init() || !dr_raw_tls_calloc(&segment, &own_offset, SLOTS, 0)) {
        dr_printf("icount: other clients have taken the threads' slots\nhelp: give fewer\n");
        dr_abort_with_code(125);
    }
    own_field = drmgr_register_tls_field();
    init_modules();
    hashtable_init(&early_ends, 8, HASH_INTPTR, false);
    drmgr_register_bb_instrumentation_event(NULL, on_instruction, NULL);
    drmgr_register_restore_state_ex_event(on_leaving_block);
    drmgr_register_thread_init_event(on_thread_start);
    drmgr_register_thread_exit_event(on_thread_exit);
    dr_register_fork_init_event(on_fork);
    dr_register_exit_event(on_exit_event);
}
