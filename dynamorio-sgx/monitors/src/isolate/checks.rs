//! The code of each kind of check. Every register is the program's again at a trap, and at the
//! instruction that follows. PEXT and JRCXZ test an address without touching the flags.

use crate::dr::{Edit, Instruction, Operand, Register, Slot, api};
use ratel_abi::isolation::{
    Action, Check, Condition, LOWEST_BASE, Method, NO_REGISTER, Plan, Shortcut, Step, Term, trap,
};

const RAX: Register = Register::RAX;
const RCX: Register = Register::RCX;
const RDX: Register = Register::RDX;

/// Traps that can be out of line go before `traps_end`.
pub fn add(out: &Edit, plan: &Plan, traps_end: Option<Instruction>) {
    for check in &plan.checks {
        match check.method {
            Method::None => {}
            Method::Base | Method::HighBase | Method::Sum => with_flags(out, check, traps_end),
            Method::BaseKeepingFlags | Method::SumKeepingFlags => keeping_flags(out, check),
            Method::General => general(out, check),
        }
    }
}

/// A string instruction runs round by round until what is left of it could not cross the guard.
pub fn add_loop(before: &Edit, after: &Edit, step: &Step, plan: &Plan) {
    let (again, whole, done) = (before.label(), before.label(), before.label());
    let count = RCX.resized(plan.checks[0].address_bytes);
    before.add_meta(again);
    add(before, plan, None);
    save(before, RCX);
    set(before, RCX, plan.count_bits.into());
    let saved_count = Operand::from(Slot::Rcx).resized(plan.checks[0].address_bytes);
    before.meta_binary(api::OP_shrx, count.into(), saved_count, count.into());
    before.jump(api::OP_jecxz, whole);
    restore(before, RCX);
    before.meta_round(step);
    before.meta(api::OP_lea, count.into(), Operand::memory(RCX, -1, 0));
    match plan.action {
        Action::RepeatWhileEqual => before.jump(api::OP_jnz, done),
        Action::RepeatWhileUnequal => before.jump(api::OP_jz, done),
        _ => {}
    }
    before.jump(api::OP_jmp, again);
    before.add_meta(whole);
    restore(before, RCX);
    after.add_meta(done);
}

/// Tests the base and the index apart, which takes no register. Only if either fails is the sum
/// worked out.
fn by_parts(out: &Edit, check: &Check, traps_end: Instruction) {
    let (in_doubt, passed) = (out.label(), out.label());
    if check.shortcut.tests_base {
        out.meta_compare(api::OP_test, Slot::Mask.into(), Register::general(check.base).into());
        out.jump(api::OP_jnz, in_doubt);
    }
    if check.shortcut.index_bits != 0 {
        let limit = Operand::immediate(1 << check.shortcut.index_bits, 4);
        out.meta_compare(api::OP_cmp, Register::general(check.index).into(), limit);
        out.jump(api::OP_jnb, in_doubt);
    }
    out.add_meta(passed);

    let aside = out.moved_before(traps_end);
    aside.add_meta(in_doubt);
    test_sum(&aside, check);
    aside.jump(api::OP_jz, passed);
    fail(&aside, check, 0, sum(check));
}

fn test_sum(out: &Edit, check: &Check) {
    let scratch = Register::general(check.scratch);
    borrow(out, check);
    out.meta(api::OP_lea, scratch.into(), sum(check));
    out.meta_compare(api::OP_test, Slot::Mask.into(), scratch.into());
    out.meta(api::OP_mov_ld, scratch.into(), scratch_slot(scratch));
}

fn with_flags(out: &Edit, check: &Check, traps_end: Option<Instruction>) {
    if let Some(traps_end) = traps_end.filter(|_| check.shortcut != Shortcut::default()) {
        return by_parts(out, check, traps_end);
    }
    let (base, failed) = (Register::general(check.base), out.label());
    if check.method == Method::Sum {
        test_sum(out, check);
    } else {
        if check.method == Method::HighBase {
            out.meta_compare(api::OP_cmp, base.into(), Operand::immediate(LOWEST_BASE, 4));
            out.jump(api::OP_jb, failed);
        }
        out.meta_compare(api::OP_test, Slot::Mask.into(), base.into());
    }
    let add_trap = |out: &Edit| {
        out.add_meta(failed);
        fail(out, check, 0, sum(check));
    };
    if let Some(traps_end) = traps_end {
        out.jump(api::OP_jnz, failed);
        add_trap(&out.moved_before(traps_end));
    } else {
        let passed = out.label();
        out.jump(api::OP_jz, passed);
        add_trap(out);
        out.add_meta(passed);
    }
}

fn keeping_flags(out: &Edit, check: &Check) {
    let passed = out.label();
    borrow(out, check);
    if check.method == Method::SumKeepingFlags {
        out.meta(api::OP_lea, RCX.into(), sum(check));
        pass_if_allowed(out, RCX, passed);
    } else {
        pass_if_allowed(out, Register::general(check.base), passed);
    }
    restore(out, RCX);
    fail(out, check, 0, sum(check));
    out.add_meta(passed);
    restore(out, RCX);
}

/// The address is worked out in RCX, with its term in RDX. RAX counts the lanes.
fn general(out: &Edit, check: &Check) {
    let has_registers = (check.base, check.index) != (NO_REGISTER, NO_REGISTER);
    let others: &[Register] = match check.term {
        Term::None => &[],
        Term::Segment if !has_registers => &[],
        Term::Lanes => &[RDX, RAX],
        _ => &[RDX],
    };
    let restore_all = || others.iter().chain(&[RCX]).for_each(|register| restore(out, *register));
    let (next_lane, passed) = (out.label(), out.label());
    borrow(out, check);
    others.iter().for_each(|register| save(out, *register));

    if has_registers {
        out.meta(api::OP_lea, RCX.into(), sum(check));
    } else if check.term == Term::Segment {
        out.meta_load_base(RCX, Register::segment(check.term_register));
        out.meta(api::OP_lea, RCX.into(), Operand::memory(RCX, check.displacement as i32, 0));
    } else {
        out.meta(api::OP_mov_imm, RCX.into(), Operand::wide_immediate(check.displacement as u64));
    }
    if check.term == Term::Lanes {
        begin_lanes(out, check);
    }
    out.add_meta(next_lane);
    if !others.is_empty() {
        let scale = load_term(out, check);
        let address = Operand::indexed(Register::NONE, RCX, (RDX, scale), 0);
        out.meta(api::OP_lea, RCX.resized(check.address_bytes).into(), address);
    }
    out.meta(api::OP_mov_st, Slot::Address.into(), RCX.into());
    pass_if_allowed(out, RCX, passed);
    if check.condition != Condition::Always {
        load_condition(out, check);
        out.jump(api::OP_jecxz, passed);
    }
    restore_all();
    fail(out, check, trap::INDIRECT, Slot::Address.into());
    out.add_meta(passed);

    if check.term == Term::Lanes {
        let done = out.label();
        out.meta(api::OP_lea, RAX.into(), Operand::memory(RAX, 1, 0));
        out.meta(api::OP_lea, RCX.into(), Operand::memory(RAX, -i32::from(check.lanes), 0));
        out.jump(api::OP_jecxz, done);
        out.jump(api::OP_jmp, next_lane);
        out.add_meta(done);
    }
    restore_all();
}

fn begin_lanes(out: &Edit, check: &Check) {
    out.meta(api::OP_mov_st, Slot::FirstAddress.into(), RCX.into());
    let bytes = if check.condition == Condition::Mask { 64 } else { 32 };
    let (slot, vector) =
        (Operand::from(Slot::Vector), Register::vector(check.term_register, bytes));
    if check.condition == Condition::Mask {
        let unmasked = Register::mask(0).into();
        out.meta_binary(api::OP_vmovdqu32, slot.resized(bytes), unmasked, vector.into());
    } else {
        out.meta(api::OP_vmovdqu, slot.resized(bytes), vector.into());
    }
    set(out, RAX, 0);
}

/// Into RDX, with the rest of the address left in RCX. Returns its scale.
fn load_term(out: &Edit, check: &Check) -> u8 {
    let load_signed = |source: Operand| {
        let opcode = match check.term_bytes {
            2 => api::OP_movsx,
            4 => api::OP_movsxd,
            _ => api::OP_mov_ld,
        };
        out.meta(opcode, RDX.into(), source.resized(check.term_bytes));
    };
    match check.term {
        Term::None | Term::Segment => {
            out.meta_load_base(RDX, Register::segment(check.term_register));
            1
        }
        Term::LowByte => {
            out.meta(api::OP_movzx, RDX.into(), RAX.resized(1).into());
            1
        }
        Term::BitOffset => {
            let offset = Register::general(check.term_register);
            load_signed(if offset == RCX { Slot::Rcx.into() } else { offset.into() });
            out.meta(api::OP_mov_st, Slot::FirstAddress.into(), RCX.into());
            set(out, RCX, (8 * check.term_bytes).ilog2());
            out.meta_binary(api::OP_sarx, RDX.into(), RDX.into(), RCX.into());
            out.meta(api::OP_mov_ld, RCX.into(), Slot::FirstAddress.into());
            check.term_bytes
        }
        Term::Lanes => {
            load_signed(Slot::Vector.element(RAX, check.term_bytes));
            out.meta(api::OP_mov_ld, RCX.into(), Slot::FirstAddress.into());
            check.scale
        }
    }
}

/// Leaves 0 in RCX if there is to be no access.
fn load_condition(out: &Edit, check: &Check) {
    let (number, has_lanes) = (check.condition_register, check.term == Term::Lanes);
    match check.condition {
        Condition::Always | Condition::Count => {
            let count = Operand::from(Slot::Rcx).resized(check.address_bytes);
            out.meta(api::OP_mov_ld, RCX.resized(check.address_bytes).into(), count);
        }
        Condition::Mask => out.meta(api::OP_kmovq, RCX.into(), Register::mask(number).into()),
        Condition::Signs => {
            let opcode =
                if check.element_bytes == 4 { api::OP_vmovmskps } else { api::OP_vmovmskpd };
            out.meta(opcode, RCX.into(), Register::vector(number, check.vector_bytes).into());
        }
    }
    if has_lanes {
        out.meta_binary(api::OP_shrx, RDX.into(), RCX.into(), RAX.into());
        set(out, RCX, 1);
        extract(out, RDX, RCX.into());
    }
}

fn pass_if_allowed(out: &Edit, address: Register, passed: Instruction) {
    extract(out, address, Slot::Mask.into());
    out.jump(api::OP_jecxz, passed);
}

/// PEXT into RCX. DynamoRIO takes the mask first.
fn extract(out: &Edit, source: Register, mask: Operand) {
    out.meta_binary(api::OP_pext, RCX.into(), mask, source.into());
}

fn fail(out: &Edit, check: &Check, form: u8, memory: Operand) {
    out.meta_trap(Register::general(form | if check.writes { trap::WRITES } else { 0 }), memory);
}

fn sum(check: &Check) -> Operand {
    let register = |number| Register::general(number).resized(check.address_bytes);
    let scale = if check.index == NO_REGISTER { 0 } else { check.scale };
    let index = (register(check.index), scale);
    Operand::indexed(Register::NONE, register(check.base), index, check.displacement as i32)
}

fn set(out: &Edit, register: Register, value: u32) {
    out.meta(api::OP_mov_imm, register.resized(4).into(), Operand::immediate(value, 4));
}

fn borrow(out: &Edit, check: &Check) {
    let scratch = Register::general(check.scratch);
    if !check.is_saved {
        out.meta(api::OP_mov_st, scratch_slot(scratch), scratch.into());
    }
}

fn scratch_slot(register: Register) -> Operand {
    if register == RCX { Slot::Rcx } else { Slot::OtherRegister }.into()
}

fn own_slot(register: Register) -> Operand {
    match register {
        RAX => Slot::Rax,
        RDX => Slot::Rdx,
        _ => Slot::Rcx,
    }
    .into()
}

fn save(out: &Edit, register: Register) {
    out.meta(api::OP_mov_st, own_slot(register), register.into());
}

fn restore(out: &Edit, register: Register) {
    out.meta(api::OP_mov_ld, register.into(), own_slot(register));
}
