//! The costs that come of no call: faults, and code that changes.

use super::{stack, tallies, targets};
use crate::translator;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use ratel_abi::profile::{Cause, Tally, fault};
use ratel_mm::map::{Access, Zone};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_task::signals::translator::request_stop;
use ratel_task::{Task, ThreadState};
use ratel_x86::context::Registers;

/// Only the translator knows the program's pc, and asking it costs more than a fault.
const FAULTS_FOR_A_PLACE: u32 = 16;
/// In ticks, about 100 µs: for so long after a change, the translator is taken to be busy with it.
const RETRANSLATING: u64 = 300_000;

fn is_profiled(task: Task) -> bool {
    task.kernel.run.settings.is_profiled
}

/// Gives the present.
fn note_change(task: Task) -> u64 {
    let now = tallies::ticks(task);
    task.thread.profiled.changed_code.store(now | 1, Relaxed);
    now
}

/// `resolve` deals with a page fault.
pub fn around_touch<T>(
    task: Task,
    local: &mut ThreadState,
    address: u64,
    access: Access,
    resolve: impl FnOnce(&mut ThreadState) -> T,
) -> T {
    static FAULTS: AtomicU32 = AtomicU32::new(0);
    if !is_profiled(task) || task.memory().zone_at(address) == Zone::Translator {
        return resolve(local);
    }
    let found = (task.kernel.space.lock().region(address))
        .map(|(_, region)| (region.is_watched(), region.backing.file().cloned()));
    let (is_watched, file) = found.unwrap_or_default();
    let target = file.as_ref().map_or(0, |it| targets::of_mapping(task, it).number);
    let (reason, detail, place) = match &file {
        _ if is_watched && access == Access::Write => {
            note_change(task);
            (fault::CODE_WRITE, 0, stack::place_at(task, address))
        }
        Some(file) if file.leased().is_some() => {
            (fault::SHARED_PAGE, file.offset_of(address) / PAGE_SIZE, 0)
        }
        _ => (fault::PAGE, 0, 0),
    };
    let cause = Cause { reason, target, place };
    tallies::begin(task, cause);
    let outcome = resolve(local);
    tallies::end(task, Tally { detail, count: 1, ..Tally::default() });
    if place == 0
        && !translator::holds_code_at(local.context.registers.rip)
        && FAULTS.fetch_add(1, Relaxed) % FAULTS_FOR_A_PLACE == FAULTS_FOR_A_PLACE - 1
    {
        task.thread.profiled.unplaced.store(cause.to_word(), Relaxed);
        request_stop(task, local);
    }
    outcome
}

/// The registers are exactly the program's.
pub fn note_place(task: Task, registers: &Registers) {
    if let word @ 1.. = task.thread.profiled.unplaced.swap(0, Relaxed) {
        let cause = Cause { place: stack::caller(task, registers), ..Cause::from_word(word) };
        tallies::add(
            task,
            Tally { cause: cause.to_word(), ..Tally::default() },
            tallies::ticks(task),
        );
    }
}

/// `watch` may begin or end the watch on a page of code, and says whether it has.
pub fn around_watch(task: Task, watch: impl FnOnce() -> bool) -> bool {
    if !is_profiled(task) || task.thread.profiled.changed_code.load(Relaxed) == 0 {
        return watch();
    }
    tallies::begin(task, Cause { reason: fault::CODE_WRITE, ..Cause::default() });
    let is_programs = watch();
    tallies::end(task, Tally::default());
    is_programs
}

/// [`ratel_abi::gate::CODE_CHANGED`]
pub fn note_code_change(task: Task, pc: u64) -> bool {
    if is_profiled(task) {
        let (start, place) = (tallies::ticks(task), stack::place_at(task, pc));
        let cause = Cause { reason: fault::CODE_CHANGE, target: 0, place }.to_word();
        tallies::add(task, Tally { cause, count: 1, ..Tally::default() }, start);
        tallies::add_overhead(start, note_change(task));
    }
    is_profiled(task)
}

/// For a sample that has found the thread in the translator.
pub fn cause_of_translating(task: Task) -> u64 {
    let changed = task.thread.profiled.changed_code.swap(0, Relaxed);
    let is_recent = changed != 0 && tallies::ticks(task).abs_diff(changed) < RETRANSLATING;
    if is_recent { fault::CODE_CHANGE.into() } else { 0 }
}
