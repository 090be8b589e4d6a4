//! Puts checks for a debugger's breakpoints and watchpoints before the program's instructions. They
//! need only find each one that may count, since the runtime has the last word.
#![forbid(unsafe_code)]

use crate::dr::{Block, Edit, Instruction, Operand, Register, Slot, Thread, api};
use crate::gate;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ratel_abi::watchpoint::Watchpoint;

const BORROWED: [(Slot, Register); 2] = [(Slot::Rax, Register::RAX), (Slot::Rcx, Register::RCX)];

static IS_PRESENT: AtomicBool = AtomicBool::new(false);

pub fn begin() {
    IS_PRESENT.store(gate::is_debugged(), Relaxed);
}

pub fn is_present() -> bool {
    IS_PRESENT.load(Relaxed)
}

pub fn block(block: Block) {
    if !is_present() {
        return;
    }
    let mut watchpoints = [None; Watchpoint::MOST];
    let found = (0..).map_while(gate::watchpoint);
    watchpoints.iter_mut().zip(found).for_each(|(place, found)| *place = Some(found));
    let mut breakpoint = 0;
    for instruction in block.instructions().filter(|it| it.is_programs()) {
        let (pc, out) = (instruction.pc(), block.before(instruction));
        breakpoint = if breakpoint < pc { gate::next_breakpoint(pc) } else { breakpoint };
        if breakpoint == pc {
            out.call_with_pc(check);
        } else if watchpoints[0].is_some() {
            watch(instruction, &out, &watchpoints);
        }
    }
}

extern "C" fn check(pc: u64) {
    Thread::current().leave_cache_if(pc, gate::must_leave_cache);
}

fn watch(instruction: Instruction, out: &Edit, all: &[Option<Watchpoint>]) {
    for (kind, is_written) in [(Watchpoint::READS, false), (Watchpoint::WRITES, true)] {
        let concerned = all.iter().flatten().filter(|it| it.accesses & kind != 0);
        for operand in instruction.memory(is_written).filter(|_| concerned.clone().next().is_some())
        {
            match operand.plain_size().filter(|_| !instruction.may_reach_further()) {
                Some(size) => compare(out, operand, size, concerned.clone()),
                None => return out.call_with_pc(check),
            }
        }
    }
}

/// Only the low halves of the addresses are compared, which takes no further register.
fn compare<'a>(
    out: &Edit,
    operand: Operand,
    size: u32,
    with: impl Iterator<Item = &'a Watchpoint>,
) {
    let (rax, rcx, ecx) = (Register::RAX, Register::RCX, Register::RCX.resized(4).into());
    let (hit, done) = (out.label(), out.label());
    let restore = || {
        out.restore_flags_from_rax();
        BORROWED.iter().for_each(|&(slot, it)| out.meta(api::OP_mov_ld, it.into(), slot.into()));
    };
    BORROWED.iter().for_each(|&(slot, it)| out.meta(api::OP_mov_st, slot.into(), it.into()));
    match operand.fixed_address() {
        Some(address) => out.meta(api::OP_mov_imm, rcx.into(), Operand::wide_immediate(address)),
        None => out.meta(api::OP_lea, rcx.into(), operand.resized(0)),
    }
    if let Some(segment) = operand.segment() {
        out.meta_load_base(rax, segment);
        out.meta(api::OP_lea, rcx.into(), Operand::indexed(Register::NONE, rcx, (rax, 1), 0));
    }
    out.save_flags_in_rax();
    let mut subtracted = 0;
    for watchpoint in with {
        let lowest = (watchpoint.address as u32).wrapping_sub(size - 1);
        out.meta_binary(
            api::OP_sub,
            ecx,
            Operand::immediate(lowest.wrapping_sub(subtracted), 4),
            ecx,
        );
        out.meta_compare(
            api::OP_cmp,
            ecx,
            Operand::immediate(watchpoint.length.saturating_add(size - 1), 4),
        );
        out.jump(api::OP_jb, hit);
        subtracted = lowest;
    }
    restore();
    out.jump(api::OP_jmp, done);
    out.add_meta(hit);
    restore();
    out.call_with_pc(check);
    out.add_meta(done);
}
