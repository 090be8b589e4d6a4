/* Indirect branches that stay in the code cache, and never touch the flags.
 *
 * Each jumps through a table, indexed by the low 16 bits of its target, to a chain of
 * fragment prefixes. A prefix compares the target with its own tag. On the way R11 holds
 * the target, and RCX is scratch. The end of a chain goes on to the usual lookup, which
 * knows only private fragments.
 *
 * The code is put together from bytes, because the encoder is slow.
 */

#include "../globals.h"
#include "../fragment.h"
#include "../link.h"
#include "../unix/tls.h"
#include "arch.h"
#include "instr.h"

/* Each of these takes the offset of a slot of the thread's. */
#define SAVE_RAX "\x65\x48\x89\x04\x25"
#define LOAD_RAX "\x65\x48\x8b\x04\x25"
#define SAVE_RCX "\x65\x48\x89\x0c\x25"
#define LOAD_RCX "\x65\x48\x8b\x0c\x25"
#define SAVE_R11 "\x65\x4c\x89\x1c\x25"
#define LOAD_R11 "\x65\x4c\x8b\x1c\x25"
#define RAX_SLOT os_tls_offset(TLS_XAX_SLOT)
#define RCX_SLOT os_tls_offset(MANGLE_XCX_SPILL_SLOT)
#define R11_SLOT os_tls_offset(TLS_XDX_SLOT)
#define CALLED_SLOT (4096 - 8) /* The last of the page. */
_Static_assert(sizeof(os_local_state_t) <= CALLED_SLOT, "the slot is taken");

#define SET_RCX "\x48\xb9"
#define JUMP "\xe9"
/* jmp [rcx * 8 + TABLE_OFFSET]. With the first byte changed it is a MOV to ECX and 3 NOPs. */
#define TABLE_JUMP "\x3e\xff\x24\xcd\x00\x90\x90\x90"
#define TABLE_OFFSET ((int)0x90909000)
#define TABLE_JUMP_OFF 0xb9

#define BUCKETS 0x10000
#define TABLE_SIZE (BUCKETS * sizeof(cache_pc))

/* LOOP falls through on a match, but is slow on Intel. The debug build tests that side. */
#define USES_LOOP IF_DEBUG_ELSE(false, proc_get_vendor() == VENDOR_AMD)

static byte *room; /* Enough to align the table in. */
static cache_pc *buckets;
static cache_pc chain_end;
cache_pc sieve_leave;

typedef struct {
    uint length;
    byte bytes[60];
} code_t;

static inline void
put(code_t *code, const void *bytes, size_t length)
{
    ASSERT(code->length + length <= sizeof(code->bytes));
    __builtin_memcpy(code->bytes + code->length, bytes, length);
    code->length += length;
}

#define PUT(code, text) put(code, text, sizeof(text) - 1)
#define PUT32(code, text, value) (PUT(code, text), put(code, &(int) { value }, 4))
#define PUT64(code, text, value) (PUT(code, text), put(code, &(int64) { value }, 8))

static void
put_jump(code_t *code, cache_pc start, cache_pc target)
{
    cache_pc end = start + code->length + JMP_LONG_LENGTH;
    PUT32(code, JUMP, (int)(target - end));
}

/* Empties the code. With OP_UNDECODED it may be several instructions, but none may fault. */
static void
insert(dcontext_t *dcontext, instrlist_t *ilist, instr_t *where, int opcode, code_t *code)
{
    instr_t *instr = instr_build_bits(dcontext, opcode, code->length);
    memcpy(instr->bytes, code->bytes, code->length);
    instrlist_meta_preinsert(ilist, where, instr);
    code->length = 0;
}

byte *
sieve_emit_routines(byte *pc, cache_pc linked_ibl, cache_pc unlinked_ibl)
{
    room = heap_mmap(2 * TABLE_SIZE, MEMPROT_READ | MEMPROT_WRITE, VMM_SPECIAL_MMAP);
    buckets = (cache_pc *)(ALIGN_FORWARD(room - TABLE_OFFSET, TABLE_SIZE) + TABLE_OFFSET);

    code_t code = { 0 };
    chain_end = pc;
    for (uint copy = 0; copy < 2; copy++) {
        sieve_leave = pc + code.length;
        PUT(&code, "\x4c\x89\xd9"); /* mov rcx, r11 */
        PUT32(&code, LOAD_R11, R11_SLOT);
        put_jump(&code, pc, copy == 0 ? linked_ibl : unlinked_ibl);
    }
    memcpy(pc, code.bytes, code.length);
    sieve_clear();
    return pc + code.length;
}

void
sieve_exit(void)
{
    if (room != NULL)
        heap_munmap(room, 2 * TABLE_SIZE, VMM_SPECIAL_MMAP);
}

void
sieve_clear(void)
{
    for (uint i = 0; buckets != NULL && i < BUCKETS; i++)
        buckets[i] = chain_end;
}

/* A prefix is NOPs, the comparison with its link, and two loads that end it. */
#define LOADS_SIZE 18
#define COMPARISON_SIZE(tag) ((ptr_uint_t)(tag) <= INT_MAX ? 7 : 14)

static cache_pc
comparison_of(fragment_t *f)
{
    return f->start_pc + SIEVE_PREFIX_SIZE - LOADS_SIZE - COMPARISON_SIZE(f->tag) -
        (USES_LOOP ? 2 : 7);
}

/* The displacement of the jump to the next in the chain. Slots are aligned, so it can be
 * patched while it runs.
 */
static cache_pc
link_of(cache_pc comparison)
{
    return USES_LOOP ? comparison - 4 : comparison + (*comparison == *SET_RCX ? 14 : 7) + 3;
}

void
sieve_insert_prefix(fragment_t *f)
{
    code_t code = { 0, { [0 ... 15] = 0x90 } };
    ptr_int_t addend = (USES_LOOP ? 1 : 0) - (ptr_int_t)f->tag;
    code.length = comparison_of(f) - f->start_pc;
    if (USES_LOOP) {
        code.length -= JMP_LONG_LENGTH;
        put_jump(&code, f->start_pc, chain_end);
    }
    if ((ptr_uint_t)f->tag <= INT_MAX)
        PUT32(&code, "\x49\x8d\x8b", (int)addend); /* lea rcx, [r11 + addend] */
    else {
        PUT64(&code, SET_RCX, addend);
        PUT(&code, "\x4a\x8d\x0c\x19"); /* lea rcx, [rcx + r11] */
    }
    if (USES_LOOP)
        put(&code, (byte[]) { 0xe2, -(JMP_LONG_LENGTH + COMPARISON_SIZE(f->tag) + 2) }, 2);
    else {
        PUT(&code, "\xe3\x05"); /* jrcxz over the jump */
        put_jump(&code, f->start_pc, chain_end);
    }
    PUT32(&code, LOAD_R11, R11_SLOT);
    PUT32(&code, LOAD_RCX, RCX_SLOT);
    ASSERT(code.length == SIEVE_PREFIX_SIZE);
    __builtin_memcpy(f->start_pc, code.bytes, SIEVE_PREFIX_SIZE);
    f->prefix_size = SIEVE_PREFIX_SIZE;
}

/* The target is in RCX. Until the exit is linked, the code falls through to it. */
void
sieve_insert_lookup(dcontext_t *dcontext, instrlist_t *ilist, instr_t *exit)
{
    uint type = instr_exit_branch_type(exit);
    if (!SIEVE_SERVES(type))
        return;
    code_t code = { 0 };
    PUT32(&code, SAVE_R11, R11_SLOT);
    PUT(&code, "\x49\x89\xcb"); /* mov r11, rcx */
    if (EXIT_IS_CALL(type))
        PUT32(&code, SAVE_R11, CALLED_SLOT);
    PUT64(&code, SET_RCX, ((ptr_int_t)buckets - TABLE_OFFSET) / 8);
    PUT(&code, "\x66\x44\x89\xd9" TABLE_JUMP); /* mov cx, r11w */
    code.bytes[code.length - 8] = TABLE_JUMP_OFF;
    insert(dcontext, ilist, exit, OP_UNDECODED, &code);
}

void
sieve_link_lookup(fragment_t *f, linkstub_t *l, bool linked)
{
    *(volatile byte *)(EXIT_CTI_PC(f, l) - 8) = linked ? *TABLE_JUMP : TABLE_JUMP_OFF;
}

/* In one store, or else the return's load would have to wait for both halves. */
bool
sieve_insert_push(dcontext_t *dcontext, instrlist_t *ilist, instr_t *where, ptr_int_t value)
{
    if (!DYNAMO_OPTION(inline_ibl))
        return false;
    code_t code = { 0 };
    if (value == (int)value) {
        PUT32(&code, "\x68", (int)value);
        insert(dcontext, ilist, where, OP_push_imm, &code);
        return true;
    }
    PUT32(&code, SAVE_RAX, RAX_SLOT);
    insert(dcontext, ilist, where, OP_mov_st, &code);
    PUT64(&code, "\x48\xb8", value); /* mov rax, value */
    insert(dcontext, ilist, where, OP_mov_imm, &code);
    PUT(&code, "\x50"); /* push rax */
    insert(dcontext, ilist, where, OP_push, &code);
    PUT32(&code, LOAD_RAX, RAX_SLOT);
    insert(dcontext, ilist, where, OP_mov_ld, &code);
    return true;
}

/* What mangle_return() does for a plain RET. */
bool
sieve_mangle_return(dcontext_t *dcontext, instrlist_t *ilist, instr_t *ret)
{
    if (!DYNAMO_OPTION(inline_ibl) || !instr_raw_bits_valid(ret) || ret->length != 1 ||
        instr_get_opcode(ret) != OP_ret)
        return false;
    code_t code = { 0 };
    PUT32(&code, SAVE_RCX, RCX_SLOT);
    insert(dcontext, ilist, ret, OP_mov_st, &code);
    PUT(&code, "\x59"); /* pop rcx */
    insert(dcontext, ilist, ret, OP_pop, &code);
    instrlist_remove(ilist, ret);
    instr_destroy(dcontext, ret);
    return true;
}

/* Returns the link that leads to the comparison in its chain, if any but the bucket does. */
static cache_pc
link_to(cache_pc first, cache_pc comparison)
{
    for (cache_pc at = first, next; at != chain_end; at = next) {
        next = (cache_pc)PC_RELATIVE_TARGET(link_of(at));
        if (next == comparison)
            return link_of(at);
    }
    return NULL;
}

void
sieve_add(fragment_t *f)
{
    if (!SIEVE_TAKES(f->flags) || TESTANY(FRAG_HAS_MOV_SEG | FRAG_WAS_DELETED, f->flags))
        return;
    cache_pc volatile *bucket = &buckets[(ptr_uint_t)f->tag % BUCKETS];
    cache_pc comparison = comparison_of(f);
    acquire_recursive_lock(&change_linking_lock);
    if (*bucket != comparison && link_to(*bucket, comparison) == NULL) {
        if (*bucket != chain_end)
            insert_relative_target(link_of(comparison), *bucket, HOT_PATCHABLE);
        *bucket = comparison;
    }
    release_recursive_lock(&change_linking_lock);
}

/* No other thread adds or removes meanwhile: this is part of a flush. */
void
sieve_remove(fragment_t *f)
{
    if (!SIEVE_TAKES(f->flags))
        return;
    cache_pc volatile *bucket = &buckets[(ptr_uint_t)f->tag % BUCKETS];
    cache_pc comparison = comparison_of(f), link = link_to(*bucket, comparison);
    cache_pc next = (cache_pc)PC_RELATIVE_TARGET(link_of(comparison));
    if (*bucket == comparison)
        *bucket = next;
    else if (link != NULL)
        insert_relative_target(link, next, HOT_PATCHABLE);
}

/* Unlinking cannot stop a thread that is on its way to another fragment. This gives the pc
 * that takes it to dispatch instead.
 */
cache_pc
sieve_back_out(dcontext_t *dcontext, cache_pc pc, bool is_in_fragment)
{
    if (pc >= chain_end && pc < sieve_leave)
        return sieve_leave + (pc - chain_end);
    fragment_t wrapper, *f = NULL;
    if (DYNAMO_OPTION(inline_ibl) && is_in_fragment)
        f = fragment_pclookup(dcontext, pc, &wrapper);
    bool is_comparing =
        f != NULL && SIEVE_TAKES(f->flags) && pc < FCACHE_ENTRY_PC(f) - LOADS_SIZE;
    return is_comparing ? sieve_leave : pc;
}

/* A chain forgets the kind of branch, which a monitor's report names. */
uint
sieve_branch_kind(dcontext_t *dcontext, uint exit_flags)
{
    if (!SIEVE_SERVES(exit_flags) || !EXIT_IS_JMP(exit_flags))
        return exit_flags;
    app_pc *slot = (app_pc *)((byte *)dcontext->local_state - os_tls_offset(0) + CALLED_SLOT);
    app_pc called = *slot, popped = NULL;
    *slot = NULL;
    if (called == dcontext->next_tag)
        return LINK_INDIRECT | LINK_CALL;
    d_r_safe_read((app_pc *)get_mcontext(dcontext)->xsp - 1, sizeof(popped), &popped);
    return LINK_INDIRECT | (popped == dcontext->next_tag ? LINK_RETURN : LINK_JMP);
}
