/* VEX and EVEX instructions that the tables lack. The first source of an OP_opaque holds
 * its bytes without those of the address. The others, and its destinations, are what it
 * reads and writes. Only a change to the memory operand has any effect on its encoding.
 */

#include "../globals.h"
#include "arch.h"
#include "instr.h"
#include "decode.h"
#include "decode_private.h"

/* These four are those of ratel_abi::opaque. */
enum { READS = 1, WRITES = 2 };
enum { MODRM_AT = 5, IMMEDIATE_AT = 6, HAS_IMMEDIATE_AT = 7 };

typedef struct {
    byte size, number, access;
} opaque_register_t;

typedef struct {
    int64 bytes, displacement;
    byte length, relative_at, flags_access, memory_access, memory_size, segment, scale;
    opaque_register_t base, index, registers[5];
    byte unused[4];
} opaque_t;

const instr_info_t opaque_instr = { .type = OP_opaque, .name = "opaque" };

static reg_id_t
register_of(opaque_register_t named)
{
    switch (named.size) {
    case 1: return DR_REG_K0 + named.number;
    case 4: return DR_REG_EAX + named.number;
    case 8: return DR_REG_RAX + named.number;
    case 16: return DR_REG_XMM0 + named.number;
    case 32: return DR_REG_YMM0 + named.number;
    case 64: return DR_REG_ZMM0 + named.number;
    default: return DR_REG_NULL;
    }
}

static opnd_t
memory_of(const opaque_t *it)
{
    reg_id_t segment = it->segment == FS_SEG_OPCODE ? SEG_FS
        : it->segment == GS_SEG_OPCODE              ? SEG_GS
                                                    : DR_REG_NULL;
    opnd_size_t size = opnd_size_from_bytes(it->memory_size);
    if (it->relative_at != 0)
        return opnd_create_far_rel_addr(segment, (void *)it->displacement, size);
    return opnd_create_far_base_disp(segment, register_of(it->base), register_of(it->index),
                                     it->scale, (int)it->displacement, size);
}

byte *
decode_opaque(dcontext_t *dcontext, byte *pc, byte *orig_pc, instr_t *instr)
{
    opaque_t it;
    if (dynamorio_syscall(RATEL_GATE_DESCRIBE_OPAQUE, 3, pc, orig_pc, &it) != 1)
        return NULL;
    opnd_t srcs[7] = { opnd_create_immed_int(it.bytes, OPSZ_8) }, dsts[6];
    int src_count = 1, dst_count = 0;
    if (TEST(READS, it.memory_access))
        srcs[src_count++] = memory_of(&it);
    if (TEST(WRITES, it.memory_access))
        dsts[dst_count++] = memory_of(&it);
    for (size_t i = 0; i < BUFFER_SIZE_ELEMENTS(it.registers); i++) {
        if (TEST(READS, it.registers[i].access))
            srcs[src_count++] = opnd_create_reg(register_of(it.registers[i]));
        if (TEST(WRITES, it.registers[i].access))
            dsts[dst_count++] = opnd_create_reg(register_of(it.registers[i]));
    }

    instr_set_opcode(instr, OP_opaque);
    instr_set_num_opnds(dcontext, instr, dst_count, src_count);
    for (int i = 0; i < src_count; i++)
        instr_set_src(instr, i, srcs[i]);
    for (int i = 0; i < dst_count; i++)
        instr_set_dst(instr, i, dsts[i]);
    if (it.segment != 0)
        instr->prefixes |= it.segment == FS_SEG_OPCODE ? PREFIX_SEG_FS : PREFIX_SEG_GS;
    instr->eflags = (TEST(READS, it.flags_access) ? EFLAGS_READ_6 : 0) |
        (TEST(WRITES, it.flags_access) ? EFLAGS_WRITE_6 : 0);
    instr_set_eflags_valid(instr, true);
    if (orig_pc != pc)
        instr_set_translation(instr, orig_pc);
    instr_set_raw_bits(instr, pc, it.length);
    instr_set_rip_rel_pos(instr, it.relative_at);
    return pc + it.length;
}

static opnd_t
find_memory(instr_t *instr)
{
    if (instr_num_srcs(instr) > 1 && opnd_is_memory_reference(instr_get_src(instr, 1)))
        return instr_get_src(instr, 1);
    if (instr_num_dsts(instr) > 0 && opnd_is_memory_reference(instr_get_dst(instr, 0)))
        return instr_get_dst(instr, 0);
    return opnd_create_null();
}

static uint
number_of(reg_id_t reg, uint otherwise)
{
    return reg == DR_REG_NULL ? otherwise : reg_to_pointer_sized(reg) - DR_REG_RAX;
}

/* A displacement always gets four bytes, since EVEX would scale a single one. */
byte *
encode_opaque(instr_t *instr, byte *copy_pc, byte *final_pc, bool check_reachable)
{
    int64 word = opnd_get_immed_int(instr_get_src(instr, 0));
    const byte *bytes = (byte *)&word;
    opnd_t memory = find_memory(instr);
    bool has_registers = opnd_is_base_disp(memory);
    reg_id_t base = has_registers ? opnd_get_base(memory) : DR_REG_NULL;
    reg_id_t index = has_registers ? opnd_get_index(memory) : DR_REG_NULL;
    byte *at = copy_pc;

    if (opnd_is_far_memory_reference(memory))
        *at++ = opnd_get_segment(memory) == SEG_FS ? FS_SEG_OPCODE : GS_SEG_OPCODE;
    if (reg_is_32bit(base) || reg_is_32bit(index))
        *at++ = ADDR_PREFIX_OPCODE;
    byte *extensions = at + 1;
    size_t start_size = bytes[0] == EVEX_PREFIX_OPCODE ? 5 : 4;
    memcpy(at, bytes, start_size);
    at += start_size;
    byte *modrm = at++;
    *modrm = bytes[MODRM_AT];

    if (!opnd_is_null(memory)) {
        uint base_number = number_of(base, 5), index_number = number_of(index, 4);
        ptr_int_t displacement;
        /* X and B are inverted. */
        *extensions = (*extensions | 0x60) ^ (index_number >> 3 << 6 | base_number >> 3 << 5);
        *modrm &= 0x38;
        if (has_registers) {
            int scale = opnd_get_scale(memory);
            *modrm |= base == DR_REG_NULL ? 0x04 : 0x84;
            *at++ = __builtin_ctz(scale == 0 ? 1 : scale) << 6 | (index_number & 7) << 3 |
                (base_number & 7);
            displacement = opnd_get_disp(memory);
        } else {
            byte *next_pc = final_pc + (at - copy_pc) + 4 + bytes[HAS_IMMEDIATE_AT];
            *modrm |= 0x05;
            displacement = (byte *)opnd_get_addr(memory) - next_pc;
            if (check_reachable && !REL32_REACHABLE_OFFS(displacement))
                return NULL;
        }
        memcpy(at, &displacement, 4);
        at += 4;
    }
    if (bytes[HAS_IMMEDIATE_AT])
        *at++ = bytes[IMMEDIATE_AT];
    return at;
}
