//! What a debug enclave adds to the host's profile: why it makes each OCALL, and what it was
//! running.

pub mod faults;
mod tallies;
mod targets;

use super::stack;
use crate::translator;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_abi::messages::Report;
use ratel_abi::ocall::{Note, area};
use ratel_abi::profile::{Cause, Tally, note};
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Failure, row};
use ratel_task::signals::translator::{is_ready, request_stop};
use ratel_task::{Observer, Task, ThreadState};
use ratel_x86::context::Registers;
use zerocopy::IntoBytes;

pub struct Profiler {
    /// By number: the calls that the program has made.
    used: [AtomicBool; 512],
}

impl Profiler {
    pub fn new() -> Self {
        Self { used: [const { AtomicBool::new(false) }; 512] }
    }
}

fn tell(task: Task, note: u64, argument: u64) {
    task.host.call_unchecked(Note { note, argument });
}

impl Observer for Profiler {
    fn on_phase(&self, task: Task, is_working: bool) {
        tell(task, note::PHASE, is_working.into());
    }

    fn on_exec(&self, task: Task) {
        stack::forget(task, 0..u64::MAX);
        targets::forget(task);
        self.on_phase(task, false);
    }

    fn on_call(&self, task: Task, call: &Call, _: bool) {
        let used = self.used.get(call.number as usize);
        if used.is_some_and(|it| !it.load(Relaxed) && !it.swap(true, Relaxed)) {
            tell(task, note::FIRST_USE, call.number);
        }
    }

    fn before_serving(&self, task: Task, registers: &Registers, pc: u64, call: &Call) {
        let never_exits = matches!(call.number as u32, __NR_getpid | __NR_gettid | __NR_getrandom);
        if never_exits || row(call.number).is_none() {
            return;
        }
        let start = tallies::ticks(task);
        let place = stack::caller(task, &Registers { rip: pc, ..*registers });
        let target = targets::of_call(task, call).number;
        let cause = Cause { reason: call.number as u32 + 1, target, place };
        tallies::add_overhead(start, tallies::begin(task, cause));
    }

    fn after_serving(&self, task: Task, call: &Call, outcome: &SysResult) {
        let (result, [_, length, third, ..]) = (*outcome.as_ref().unwrap_or(&0), call.args);
        let (detail, bytes) = match call.number as u32 {
            __NR_clone | __NR_clone3 | __NR_fork | __NR_vfork if result == 0 => {
                (task.pid() as u64, 0)
            }
            __NR_clone | __NR_clone3 | __NR_fork | __NR_vfork | __NR_wait4 => (result, 0),
            __NR_mmap | __NR_munmap => (0, length),
            __NR_madvise if matches!(third as u32, MADV_DONTNEED | MADV_FREE) => (0, length),
            __NR_read | __NR_write | __NR_pread64..=__NR_writev => (0, result),
            __NR_preadv | __NR_pwritev | __NR_preadv2 | __NR_pwritev2 => (0, result),
            __NR_sendto..=__NR_recvmsg => (0, result),
            __NR_sendfile | __NR_splice | __NR_copy_file_range => (0, result),
            _ => (0, 0),
        };
        let has_ended = !matches!(outcome, Err(Failure::Interrupted(_)));
        tallies::end(task, Tally { detail, count: has_ended.into(), bytes, ..Tally::default() });
        targets::follow(task, call, outcome);
        if call.number == __NR_mmap.into() && outcome.is_ok() && third as u32 & PROT_EXEC != 0 {
            stack::forget(task, result..result.saturating_add(length));
        }
    }

    fn on_exit(&self, task: Task, _: u64, _: &mut Report) {
        tallies::send(task);
    }

    fn on_stop(&self, task: Task, local: &mut ThreadState) {
        faults::note_place(task, &local.context.registers);
        if core::mem::take(&mut local.wants_sample) {
            let start = tallies::ticks(task);
            let frames = stack::walk(task, &local.context.registers);
            let places = Vec::from_iter(frames.map(|(_, frame)| frame.place));
            task.host.put(places.as_bytes());
            tell(task, note::PROGRAM_SAMPLE, places.len() as u64);
            tallies::add_overhead(start, tallies::ticks(task));
        }
    }
}

/// After an interruption of the translator, or of translated code.
pub fn take_tick(task: Task, local: &mut ThreadState) {
    let area = task.host.area();
    let ticks = if task.kernel.run.settings.is_profiled { area.word(area::TICKS) } else { 0 };
    if ticks == 0 {
        return;
    }
    area.set_word(area::TICKS, ticks - 1);
    if translator::holds_code_at(local.context.registers.rip) || !is_ready(local) {
        return tell(task, note::TRANSLATOR_SAMPLE, faults::cause_of_translating(task));
    }
    // Only the translator knows which of the program's instructions this is.
    local.wants_sample = true;
    request_stop(task, local);
}
