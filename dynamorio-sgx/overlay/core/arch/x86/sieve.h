#ifndef _SIEVE_H_
#define _SIEVE_H_ 1

/* The fragments whose prefix checks the target, and the exits that look it up. */
#define SIEVE_TAKES(flags) (DYNAMO_OPTION(inline_ibl) && TEST(FRAG_SHARED, flags))
#define SIEVE_SERVES(exit_flags) \
    (DYNAMO_OPTION(inline_ibl) && LINKSTUB_INDIRECT(exit_flags) && !TEST(LINK_FAR, exit_flags))
#define SIEVE_PREFIX_SIZE 40

/* Where an unlinked lookup goes. */
extern cache_pc sieve_leave;

byte *
sieve_emit_routines(byte *pc, cache_pc linked_ibl, cache_pc unlinked_ibl);
void
sieve_insert_prefix(fragment_t *f);
void
sieve_insert_lookup(dcontext_t *dcontext, instrlist_t *ilist, instr_t *exit);
bool
sieve_insert_push(dcontext_t *dcontext, instrlist_t *ilist, instr_t *where, ptr_int_t value);
bool
sieve_mangle_return(dcontext_t *dcontext, instrlist_t *ilist, instr_t *ret);
void
sieve_link_lookup(fragment_t *f, linkstub_t *l, bool linked);
void
sieve_add(fragment_t *f);
void
sieve_remove(fragment_t *f);
void
sieve_clear(void);
void
sieve_exit(void);
cache_pc
sieve_back_out(dcontext_t *dcontext, cache_pc pc, bool is_in_fragment);
uint
sieve_branch_kind(dcontext_t *dcontext, uint exit_flags);

#endif
