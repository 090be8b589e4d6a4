//! Counts and times the program's calls and faults. Many of them make no OCALL, and much of the
//! others' time passes inside, so the host cannot.

use super::tell;
use alloc::{collections::BTreeMap, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::profile::{Cause, MOST_TALLIES, Tally, fault, note};
use ratel_platform::Mutex;
use ratel_task::Task;
use zerocopy::IntoBytes;

/// In ticks, about 10 ms. A process that is killed takes its unsent tallies along.
const LONGEST_DELAY: u64 = 1 << 25;

struct Unsent {
    tallies: BTreeMap<[u64; 2], Tally>,
    additions: usize,
    since: u64,
}

static UNSENT: Mutex<Unsent> =
    Mutex::new(Unsent { tallies: BTreeMap::new(), additions: 0, since: 0 });

/// The ticks of the profiler's own work since the last note.
static OVERHEAD: AtomicU64 = AtomicU64::new(0);

/// So that a report does not blame the program for that time.
pub fn add_overhead(start: u64, end: u64) {
    OVERHEAD.fetch_add(end.saturating_sub(start), Relaxed);
}

pub fn ticks(task: Task) -> u64 {
    if task.host.is_sgx2() { task.host.hardware.timestamp().0 } else { 0 }
}

/// The thread's time and its OCALLs have this cause until [`end`]. Gives the present.
pub fn begin(task: Task, cause: Cause) -> u64 {
    let now = ticks(task);
    task.thread.host.cause.store(cause.to_word(), Relaxed);
    task.thread.profiled.began.store(now, Relaxed);
    now
}

pub fn end(task: Task, tally: Tally) {
    if let cause @ 1.. = task.thread.host.cause.load(Relaxed) {
        let (now, began) = (ticks(task), task.thread.profiled.began.load(Relaxed));
        task.thread.host.cause.store(0, Relaxed);
        add(task, Tally { cause, ticks: now.saturating_sub(began), ..tally }, now);
    }
}

pub fn add(task: Task, Tally { cause, detail, count, bytes, ticks: spent }: Tally, now: u64) {
    let mut unsent = UNSENT.lock(task.host);
    let sum = unsent.tallies.entry([cause, detail]).or_default();
    let (count, bytes) = (sum.count + count, sum.bytes.saturating_add(bytes));
    *sum = Tally { cause, detail, count, bytes, ticks: sum.ticks.saturating_add(spent) };
    unsent.additions += 1;
    if unsent.additions >= MOST_TALLIES || now.abs_diff(unsent.since) > LONGEST_DELAY {
        drop(unsent);
        send(task);
    }
}

pub fn send(task: Task) {
    let fresh = Unsent { tallies: BTreeMap::new(), additions: 0, since: ticks(task) };
    let unsent = core::mem::replace(&mut *UNSENT.lock(task.host), fresh);
    let own = Tally {
        cause: fault::PROFILING.into(),
        ticks: OVERHEAD.swap(0, Relaxed),
        ..Tally::default()
    };
    for part in Vec::from_iter(unsent.tallies.into_values().chain([own])).chunks(MOST_TALLIES) {
        task.host.put(part.as_bytes());
        tell(task, note::TALLIES, part.len() as u64);
    }
}
