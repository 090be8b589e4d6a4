//! Breakpoints and watchpoints. The translator puts checks for them into the code that it makes, so
//! the program's own bytes never change.

use super::{Step, is_traced, note, registers};
use crate::signals::translator;
use crate::{Task, ThreadState, code_changes, remote_memory};
use alloc::vec::Vec;
use ratel_abi::debugger::{Points, Reason, Watchpoint};
use ratel_abi::gate::NO_BREAKPOINT;
use ratel_mm::map::{Prot, intersect, page_floor};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_x86::{accesses, context::Registers};

const LONGEST_INSTRUCTION: u64 = 15;

fn with_points<T>(task: Task, action: impl FnOnce(&mut Points) -> T) -> T {
    action(&mut task.kernel.process.image.lock(task.host).points)
}

/// The code that they concern is translated again.
pub(super) fn set(task: Task, new: Points) {
    let old = with_points(task, |points| core::mem::replace(points, new.clone()));
    let memory = task.kernel.space.lock();
    let stale = if old.watchpoints == new.watchpoints {
        let changed = old.breakpoints.symmetric_difference(&new.breakpoints);
        let changed = changed.filter(|it| **it < task.host.config.program.end).copied();
        Vec::from_iter(changed.map(page_floor).map(|page| page..page + PAGE_SIZE))
    } else {
        let code = memory.program_regions().filter(|(_, it)| it.prot.contains(Prot::EXEC));
        code.map(|(range, _)| range).collect()
    };
    drop(memory);
    stale.into_iter().for_each(|range| code_changes::note_for_all(task, range));
}

/// [`ratel_abi::gate::NEXT_BREAKPOINT`]
pub fn next_breakpoint(task: Task, pc: u64) -> u64 {
    let next = with_points(task, |points| points.breakpoints.range(pc..).next().copied());
    next.map_or(NO_BREAKPOINT, |it| it.min(NO_BREAKPOINT))
}

pub fn watchpoint(task: Task, index: u64) -> Option<Watchpoint> {
    with_points(task, |points| points.watchpoints.get(index as usize).copied())
}

/// The first that the instruction touches. A repeated one goes on until RCX is `last_rcx`.
pub(super) fn touched(
    task: Task,
    local: &ThreadState,
    now: &Registers,
    last_rcx: u64,
) -> Option<Watchpoint> {
    let all = with_points(task, |points| points.watchpoints.clone());
    all.first()?;
    let code = remote_memory::read(task, task.pid(), now.rip, LONGEST_INSTRUCTION).ok()?;
    let accesses =
        accesses::of(&code, now, registers::bases(task, local), last_rcx, task.host.xfrm());
    all.into_iter().find(|it| {
        let watched = it.address..it.address.saturating_add(it.length.into());
        accesses.iter().any(|(range, [reads, writes])| {
            let kinds =
                u32::from(*reads) * Watchpoint::READS + u32::from(*writes) * Watchpoint::WRITES;
            kinds & it.accesses != 0 && !intersect(range, &watched).is_empty()
        })
    })
}

/// [`ratel_abi::gate::CHECK_POINTS`]
pub fn check(task: Task, local: &mut ThreadState, now: &Registers) -> bool {
    if local.tracee.step.is_some() || !is_traced(task) {
        return false;
    }
    if next_breakpoint(task, now.rip) == now.rip {
        note(task, local, Reason::Breakpoint);
        return true;
    }
    // A watchpoint is reported once the instruction has run.
    if touched(task, local, now, 0).is_none() {
        return false;
    }
    local.tracee.step = Some(Step { from: now.rip, hit: Some(*now) });
    translator::set_asking(task, local, true);
    true
}
