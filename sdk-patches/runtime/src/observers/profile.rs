//! What a debug enclave adds to the host's profile: why it makes each OCALL, and what it was
//! running.

use super::stack;
use crate::translator;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Note, area};
use ratel_abi::profile::note;
use ratel_platform::SysResult;
use ratel_syscalls::Call;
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
        if never_exits {
            return;
        }
        let mut place = 0;
        for (_, frame) in stack::walk(task, &Registers { rip: pc, ..*registers }) {
            place = frame.place;
            if frame.is_in_libc == 0 {
                break;
            }
        }
        let cause = u64::from(place) << 32 | (u64::from(call.number as u16) + 1);
        task.thread.host.cause.store(cause, Relaxed);
    }

    fn after_serving(&self, task: Task, call: &Call, outcome: &SysResult) {
        task.thread.host.cause.store(0, Relaxed);
        if let (__NR_mmap, Ok(start)) = (call.number as u32, outcome)
            && call.args[2] & u64::from(PROT_EXEC) != 0
        {
            stack::forget(task, *start..start.saturating_add(call.args[1]));
        }
    }

    fn on_stop(&self, task: Task, local: &mut ThreadState) {
        if core::mem::take(&mut local.wants_sample) {
            let frames = stack::walk(task, &local.context.registers);
            let places = Vec::from_iter(frames.map(|(_, frame)| frame.place));
            task.host.put(places.as_bytes());
            tell(task, note::PROGRAM_SAMPLE, places.len() as u64);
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
        return tell(task, note::TRANSLATOR_SAMPLE, 0);
    }
    // Only the translator knows which of the program's instructions this is.
    local.wants_sample = true;
    request_stop(task, local);
}
