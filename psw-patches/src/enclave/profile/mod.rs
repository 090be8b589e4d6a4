//! Recording for `ratel profile`. Each thread writes to a ring in memory that the whole run shares with
//! the collector, so nothing that it has recorded is lost when it is killed.

mod events;
mod rings;
pub(crate) mod track;
mod uses;

pub use crate::os::sampler::count_calls;
pub use events::{Call, Event, Record, State, Target};
pub use rings::{LONGEST_RECORD, Rings};
pub use uses::Use;

use crate::os::process;
use rustix::process::{
    Pid, Signal, getpid, getppid, set_child_subreaper, set_parent_process_death_signal,
};
use rustix::time::{ClockId, clock_gettime};
use std::io;

/// Of a thread's CPU time, in nanoseconds.
pub const SAMPLE_INTERVAL: u64 = 4_000_000;

/// The clock of all records, in nanoseconds.
pub fn now() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec) as u64
}

/// The time-stamp counter, by which an enclave times the program's calls.
pub fn ticks() -> u64 {
    crate::os::call::timestamp()[0]
}

/// Makes this process, which has one thread, the collector of a new one. That gets no id, and runs the
/// program. The collector also adopts the run's orphans.
pub fn split() -> io::Result<(Rings, Option<Pid>)> {
    let (rings, collector) = (Rings::new()?, getpid());
    set_child_subreaper(Some(collector))?;
    let child = process::fork()?;
    if child.is_none() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(collector) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
    }
    Ok((rings, child))
}
