#ifndef _RUN_H_
#define _RUN_H_ 1

/* Fills the empty list with a run and its exits, unmangled, and returns where it ends. That
 * is start if there is no run here. Plain instructions share an instr_t unless one_by_one.
 */
app_pc
run_decode(dcontext_t *dcontext, instrlist_t *ilist, app_pc start, app_pc limit,
           bool one_by_one, bool translating);
void
move_detours_to_end(dcontext_t *dcontext, instrlist_t *ilist);

#endif
