//! The report that a process gives the host as it ends: its calls, its refusals and its memory.

use crate::arch::{enclu, heap};
use crate::instructions;
use alloc::{collections::BTreeMap, string::String};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::messages::{Report, Unsupported};
use ratel_platform::Mutex;
use ratel_syscalls::{Action, Call, is_routine, row, rows};
use ratel_task::{Observer, Task};

/// A program that tries ever new things must not fill the runtime's heap with their names.
const MAX_UNSUPPORTED_NAMES: usize = 256;

/// A program that has made this many calls since a refusal has done without.
const RECENT_CALLS: u64 = 400;

#[derive(Default)]
struct Refusals {
    count: u64,
    reason: Option<&'static str>,
    /// How many calls there had been at the latest.
    when: u64,
}

pub struct Statistics {
    calls: [AtomicU64; 512],
    unsupported: Mutex<BTreeMap<String, Refusals>>,
}

impl Statistics {
    pub fn new() -> Self {
        Self { calls: [const { AtomicU64::new(0) }; 512], unsupported: Mutex::default() }
    }

    fn calls_so_far(&self) -> u64 {
        self.calls.iter().map(|count| count.load(Relaxed)).sum()
    }
}

impl Observer for Statistics {
    fn on_call(&self, task: Task, call: &Call, _: bool) {
        if !task.is_vfork_child() {
            self.calls.get(call.number as usize).map(|count| count.fetch_add(1, Relaxed));
        }
    }

    fn on_unsupported(&self, task: Task, what: &str, call: Option<&Call>) {
        let reason = match call.and_then(|call| row(call.number)).map(|row| (row.action, row.note))
        {
            _ if call.is_some_and(is_routine) => None,
            _ if what == ratel_mm::NO_ROOM => Some("raise --size, or `size` in the manifest"),
            Some((Action::Refuse { .. }, note)) => Some(note),
            _ => Some("Ratel does not support it"),
        };
        let mut unsupported = self.unsupported.lock(task.host);
        let has_room = unsupported.len() < MAX_UNSUPPORTED_NAMES || unsupported.contains_key(what);
        let known = unsupported.entry(if has_room { what } else { "others" }.into()).or_default();
        *known = Refusals { count: known.count + 1, reason, when: self.calls_so_far() };
    }

    fn on_exit(&self, task: Task, _: u64, report: &mut Report) {
        let (config, now) = (task.host.config, self.calls_so_far());
        // On SGX1 the static pool includes the runtime's heap.
        let heap =
            if task.host.is_sgx2() { heap::committed_bytes() } else { config.runtime_heap.size() };
        let measured = config.tcs_slots.end - config.translator_file.start;
        let made =
            rows().iter().map(|row| (row.name, self.calls[row.number as usize].load(Relaxed)));
        let refused = |(name, it): (&String, &Refusals)| Unsupported {
            name: name.clone(),
            count: it.count,
            reason: it.reason.filter(|_| now <= it.when + RECENT_CALLS).map(String::from),
        };
        let committed_bytes = task.kernel.space.lock().committed_bytes() + heap + measured;
        *report = Report {
            committed_bytes,
            pages_accepted: enclu::pages_accepted(),
            stray_illegal_instructions: instructions::emulated_so_far(),
            syscalls: made
                .filter(|(_, count)| *count > 0)
                .map(|(name, count)| (name.into(), count))
                .collect(),
            unsupported: self.unsupported.lock(task.host).iter().map(refused).collect(),
        };
    }
}
