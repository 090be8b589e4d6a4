/* Runs: blocks that go on past conditional branches.
 *
 * They keep the program's own layout, as a trace would, but need no profile and no second
 * translation. The monitors skim each instruction. A run holds only those in which they
 * have no interest, so it raises no block event and most of it is copied undecoded. To a
 * client with a trace event, it is a trace.
 */

#include "../globals.h"
#include "../link.h"
#include "arch.h"
#include "instr.h"
#include "decode.h"
#include "instr_create_shared.h"
#include "instrument.h"
#include "run.h"

/* As the monitors define them. */
enum { SPECIAL, PLAIN, RIP_RELATIVE, BRANCH, JUMP, DECODE };
typedef struct {
    byte kind, length;
    byte field; /* Where the displacement starts. */
} skimmed_t;

static skimmed_t (*skim)(app_pc pc, size_t available);

DR_API void
dr_register_skimmer(void *function)
{
    skim = function;
}

static instr_t *
append_raw(dcontext_t *dcontext, instrlist_t *ilist, app_pc pc, uint length)
{
    instr_t *instr = instr_create(dcontext);
    instr_set_raw_bits(instr, pc, length);
    instrlist_append(ilist, INSTR_XL8(instr, pc));
    return instr;
}

static instr_t *
append_decoded(dcontext_t *dcontext, instrlist_t *ilist, app_pc pc)
{
    instr_t *instr = instr_create(dcontext);
    if (decode(dcontext, pc, instr) == NULL || !instr_valid(instr)) {
        instr_destroy(dcontext, instr);
        return NULL;
    }
    instrlist_append(ilist, INSTR_XL8(instr, pc));
    return instr;
}

static bool
append_rip_relative(dcontext_t *dcontext, instrlist_t *ilist, app_pc pc, skimmed_t it)
{
    app_pc target = pc + it.length + *(int *)(pc + it.field);
    if (rel32_reachable_from_vmcode(target)) {
        instr_set_rip_rel_pos(append_raw(dcontext, ilist, pc, it.length), it.field);
        return true;
    }
    if ((ptr_uint_t)target > INT_MAX || it.length == MAX_INSTR_LENGTH)
        return false;
    /* The same instruction with a SIB byte that names no register. */
    instr_t *instr = instr_build_bits(dcontext, OP_UNDECODED, it.length + 1);
    byte *field = instr->bytes + it.field;
    memcpy(instr->bytes, pc, it.field);
    field[-1] = (field[-1] & 0x38) | 4;
    field[0] = 0x25;
    memcpy(field + 1, pc + it.field, it.length - it.field);
    *(int *)(field + 1) = (int)(ptr_int_t)target;
    instrlist_append(ilist, INSTR_XL8(instr, pc));
    return true;
}

static void
append_branch(dcontext_t *dcontext, instrlist_t *ilist, app_pc pc, skimmed_t it)
{
    byte *field = pc + it.field;
    int distance = it.length - it.field == 1 ? *(sbyte *)field : *(int *)field;
    opnd_t target = opnd_create_pc(pc + it.length + distance);
    instr_t *branch = it.kind == JUMP
        ? INSTR_CREATE_jmp(dcontext, target)
        : INSTR_CREATE_jcc(dcontext, OP_jo + (field[-1] & 0xf), target);
    instrlist_append(ilist, INSTR_XL8(branch, pc));
}

static instr_t *
create_exit(dcontext_t *dcontext, app_pc target, app_pc translation, uint type)
{
    instr_t *exit = XINST_CREATE_jump(dcontext, opnd_create_pc(target));
    instr_set_our_mangling(exit, true);
    instr_exit_branch_set_type(exit, type);
    return INSTR_XL8(exit, translation);
}

static void
add_exits(dcontext_t *dcontext, instrlist_t *ilist)
{
    for (instr_t *instr = instrlist_first(ilist); instr != NULL;
         instr = instr_get_next(instr)) {
        if (!instr_opcode_valid(instr) || instr_is_meta(instr) || !instr_is_cti(instr))
            continue;
        uint type = instr_branch_type(instr);
        if (instr_is_exit_cti(instr)) {
            instr_exit_branch_set_type(instr, type);
            continue;
        }
        app_pc target = !instr_is_mbr(instr)
            ? instr_get_branch_target_pc(instr)
            : get_ibl_routine(dcontext, IBL_LINKED, IBL_BB_SHARED,
                              extract_branchtype((ushort)type));
        instr_t *exit = create_exit(dcontext, target, instr_get_translation(instr), type);
        instrlist_postinsert(ilist, instr, exit);
        instr = exit;
    }
}

app_pc
run_decode(dcontext_t *dcontext, instrlist_t *ilist, app_pc start, app_pc limit,
           bool one_by_one, bool translating)
{
    bool is_shown = dr_trace_hook_exists(), goes_on = skim != NULL;
    uint instructions = 0, exits = 0;
    instr_t *copied = NULL, *last_exit = NULL;
    app_pc pc = start, block = start;
    while (goes_on && exits < DYNAMO_OPTION(max_run_exits) &&
           instructions++ < DYNAMO_OPTION(max_bb_instrs)) {
        skimmed_t it = skim(pc, limit - pc);
        if (it.kind == SPECIAL) {
            /* The monitors get to see the whole block. */
            for (instr_t *last; (last = instrlist_last(ilist)) != last_exit;) {
                instrlist_remove(ilist, last);
                instr_destroy(dcontext, last);
            }
            pc = block;
            break;
        }
        if (it.kind == PLAIN && !is_shown) {
            if (copied == NULL || one_by_one)
                copied = append_raw(dcontext, ilist, pc, it.length);
            else
                copied->length += it.length;
            pc += it.length;
            continue;
        }
        copied = NULL;

        bool may_leave = false;
        if ((it.kind == BRANCH || it.kind == JUMP) && !is_shown) {
            append_branch(dcontext, ilist, pc, it);
            may_leave = true;
            goes_on = it.kind == BRANCH;
        } else if (it.kind != RIP_RELATIVE || is_shown ||
                   !append_rip_relative(dcontext, ilist, pc, it)) {
            instr_t *instr = append_decoded(dcontext, ilist, pc);
            if (instr == NULL)
                break;
            it.length = instr->length;
            may_leave = instr_is_cti(instr);
            goes_on = !may_leave || instr_is_cbr(instr);
        }
        pc += it.length;
        if (may_leave) {
            exits++;
            last_exit = instrlist_last(ilist);
            block = pc;
            /* What follows may never run, so its page need not be there. */
            limit = MIN(limit, (app_pc)ALIGN_FORWARD(pc, PAGE_SIZE));
        }
    }
    if (pc == start)
        return start;

    if (is_shown)
        instrument_trace(dcontext, start, ilist, translating);
    add_exits(dcontext, ilist);
    if (goes_on)
        instrlist_append(ilist, create_exit(dcontext, pc, pc, 0));
    move_detours_to_end(dcontext, ilist);
    return pc;
}
