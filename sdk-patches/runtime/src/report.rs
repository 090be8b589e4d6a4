//! Statistics and the trace of calls. The host gets them only if the configuration allows.

use crate::arch::enclu;
use crate::arch::heap;
use crate::arch::lock::Mutex;
use crate::memory::{self, GuestMemory};
use crate::threads::Local;
use crate::{enclave, host, process};
use alloc::collections::BTreeMap;
use alloc::{format, string::String, vec::Vec};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::messages::{self, Report, Unsupported};
use ratel_core::signal::SigInfo;
use ratel_syscalls::{Action, Call, is_routine, row, rows, trace};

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

static CALLS: [AtomicU64; 512] = [const { AtomicU64::new(0) }; 512];
static UNSUPPORTED: Mutex<BTreeMap<String, Refusals>> = Mutex::new(BTreeMap::new());
static STRAYS: AtomicU64 = AtomicU64::new(0);

pub fn count_call(number: u64) {
    if !process::vfork::is_child() {
        CALLS.get(number as usize).map(|count| count.fetch_add(1, Relaxed));
    }
}

fn calls_so_far() -> u64 {
    CALLS.iter().map(|count| count.load(Relaxed)).sum()
}

pub fn count_stray_instruction() {
    STRAYS.fetch_add(1, Relaxed);
}

pub fn count_unsupported(what: String, call: Option<&Call>) {
    let reason = match call.and_then(|call| row(call.number)).map(|row| (row.action, row.note)) {
        _ if call.is_some_and(is_routine) => None,
        Some((Action::Refuse { .. }, note)) => Some(note),
        _ => Some("Ratel does not support it"),
    };
    let mut unsupported = UNSUPPORTED.lock();
    let has_room = unsupported.len() < MAX_UNSUPPORTED_NAMES || unsupported.contains_key(&what);
    let known = unsupported.entry(if has_room { what } else { "others".into() }).or_default();
    *known = Refusals { count: known.count + 1, reason, when: calls_so_far() };
}

pub fn is_tracing() -> bool {
    process::settings().trace_calls
}

/// Traces the call last announced, once. It has no result if it does not return or was cut short.
pub fn trace_call(local: &mut Local, result: Option<i64>) {
    if let Some(call) = local.announced.take().filter(|_| is_tracing()) {
        trace_line(&trace::call(&GuestMemory::Program, &call, result));
    }
}

pub fn trace_signal(info: &SigInfo) {
    if is_tracing() {
        trace_line(&format!("--- signal {}, code {} ---", info.number, info.code));
    }
}

fn trace_line(line: &str) {
    let tid = process::tid();
    let line = if process::is_first() && tid == process::pid() {
        format!("{line}\n")
    } else {
        format!("[{tid}] {line}\n")
    };
    host::log(line.as_bytes());
}

pub fn finish() -> Vec<u8> {
    if !enclave::allows_diagnostics() {
        return messages::encode(&Report::default());
    }
    let config = enclave::config();
    // On SGX1 the static pool includes the runtime's heap.
    let heap =
        if enclave::is_sgx2() { heap::committed_bytes() } else { config.runtime_heap.size() };
    let measured = config.tcs_slots.end - config.translator_file.start;
    let made = rows().iter().map(|row| (row.name, CALLS[row.number as usize].load(Relaxed)));
    let now = calls_so_far();
    let refused = |(name, it): (&String, &Refusals)| Unsupported {
        name: name.clone(),
        count: it.count,
        reason: it.reason.filter(|_| now <= it.when + RECENT_CALLS).map(String::from),
    };
    let committed_bytes = memory::lock().committed_bytes() + heap + measured;
    messages::encode(&Report {
        committed_bytes,
        pages_accepted: enclu::pages_accepted(),
        stray_illegal_instructions: STRAYS.load(Relaxed),
        syscalls: made
            .filter(|(_, count)| *count > 0)
            .map(|(name, count)| (name.into(), count))
            .collect(),
        unsupported: UNSUPPORTED.lock().iter().map(refused).collect(),
    })
}
