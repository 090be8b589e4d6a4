/* Loading whole vector registers marks their upper parts as in use, even if those hold
 * zeros. Legacy SSE code is then several times slower on many CPUs.
 */

#include "../globals.h"
#include "arch.h"
#include "instr.h"
#include "instr_create_shared.h"
#include "instrument.h"

#define PRE instrlist_meta_preinsert

/* Goes just after the registers are loaded from `saved`, where the flags are still to be
 * loaded. VZEROUPPER changes nothing else if all that it clears is 0 already.
 */
void
insert_clean_upper_state(dcontext_t *dcontext, instrlist_t *ilist, instr_t *where, opnd_t saved)
{
    if (!YMM_ENABLED())
        return;
    opnd_t all = opnd_create_reg(DR_REG_YMM0), whole = saved;
    instr_t *in_use = INSTR_CREATE_label(dcontext);
    opnd_set_size(&whole, OPSZ_32);
    opnd_t low = opnd_create_reg(DR_REG_XMM0);
    PRE(ilist, where, INSTR_CREATE_vxorps(dcontext, low, low, low));
    for (int i = 0; i < 16; i++) {
        /* Bytes 16 to 47, and 32 to 63; or without AVX-512, bytes 16 to 31. */
        for (int at = 16; at <= (ZMM_ENABLED() ? 32 : 16); at += 16) {
            opnd_t part = saved, sum = ZMM_ENABLED() ? all : low;
            opnd_set_disp(&part, opnd_get_disp(saved) + i * MCXT_SIMD_SLOT_SIZE + at);
            opnd_set_size(&part, ZMM_ENABLED() ? OPSZ_32 : OPSZ_16);
            PRE(ilist, where, INSTR_CREATE_vorps(dcontext, sum, sum, part));
        }
    }
    PRE(ilist, where, INSTR_CREATE_vptest(dcontext, all, all));
    if (ZMM_ENABLED()) {
        opnd_set_size(&whole, OPSZ_64);
        PRE(ilist, where,
            INSTR_CREATE_vmovdqu32_mask(dcontext, opnd_create_reg(DR_REG_ZMM0),
                                        opnd_create_reg(DR_REG_K0), whole));
    } else
        PRE(ilist, where, INSTR_CREATE_vmovdqu(dcontext, all, whole));
    PRE(ilist, where, INSTR_CREATE_jcc(dcontext, OP_jnz, opnd_create_instr(in_use)));
    PRE(ilist, where, INSTR_CREATE_vzeroupper(dcontext));
    PRE(ilist, where, in_use);
}
