//! The collector. One thread empties the rings into a spool, which is quick. Another turns that into
//! rows: a few at a time while the program runs, so as not to slow it, and the rest afterwards.

mod earlier;
mod entries;
mod interface;
mod memory;
mod perf_maps;
mod places;
mod spool;
mod writer;

pub use entries::{Entries, Entry};
pub use interface::Interface;
pub use memory::epc_bytes;

use crate::Result;
use earlier::Earlier;
use ratel_host::profile::{self, Rings};
use spool::Spool;
use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};
use writer::Writer;

const DRAIN_INTERVAL: Duration = Duration::from_millis(20);
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// About 2% of a core.
const RECORDS_AT_A_TIME: u64 = 2000;
const RECORDS_FOR_A_LAST_COMMIT: u64 = 500_000;
/// The exit statuses of a run that cannot start its program.
const NOT_STARTED: RangeInclusive<i32> = 125..=127;
/// A release image does not tell when its program starts, so after this time it is taken to have.
const LONGEST_START: Duration = Duration::from_secs(5);

/// What is known before the run.
pub struct RunInfo {
    pub command: String,
    pub is_on_hardware: bool,
    pub sgx: u32,
    pub is_debug: bool,
    pub allows_exitless: bool,
    pub enclave_size: u64,
    pub measures_working_set: bool,
    /// Where a manifest's relative paths start.
    pub base_directory: PathBuf,
    pub interface: Interface,
    pub totals: ratel_host::Totals,
    /// On the clock of the records.
    pub start: u64,
}

/// `supervise` returns once the run is over, with the first process's wait status. It is called even if
/// nothing can be written. Gives how many events were lost, or `None` if the program never started, and
/// `path` is as it was.
pub fn collect(
    path: &Path,
    rings: Rings,
    facts: RunInfo,
    supervise: impl FnOnce() -> i32,
) -> (i32, Result<Option<u64>>) {
    let (spool, ending) = (Spool::beside(path), OnceLock::new());
    let spool = match spool {
        Ok(spool) => spool,
        Err(error) => return (supervise(), Err(error.into())),
    };
    let drained = OnceLock::new();
    thread::scope(|scope: &Scope| {
        let drainer = scope.spawn(|| drain(rings, &spool, &ending));
        let writer = scope.spawn(|| write(path, rings, facts, &spool, &drained));
        let status = supervise();
        let last = *ending.get_or_init(|| (status, profile::now()));
        wake_and_join(drainer);
        drained.get_or_init(|| last);
        (status, wake_and_join(writer))
    })
}

fn wake_and_join<T>(handle: ScopedJoinHandle<T>) -> T {
    handle.thread().unpark();
    handle.join().expect("a panic ends the process")
}

type Ending = OnceLock<(i32, u64)>;

fn drain(rings: Rings, spool: &Spool, ending: &Ending) {
    let mut words = Vec::new();
    loop {
        let is_last = ending.get().is_some();
        words.clear();
        let records = rings.drain(&mut words, is_last);
        spool.append(&words, records);
        if is_last {
            return;
        }
        thread::park_timeout(DRAIN_INTERVAL);
    }
}

fn write(
    path: &Path,
    rings: Rings,
    facts: RunInfo,
    spool: &Spool,
    drained: &Ending,
) -> Result<Option<u64>> {
    let (mut earlier, is_debug, began) =
        (Earlier::set_aside(path)?, facts.is_debug, Instant::now());
    let has_started =
        |writer: &Writer| writer.has_seen_program || !is_debug && began.elapsed() > LONGEST_START;
    let (mut writer, mut reader) = (Writer::create(path, facts)?, spool.reader());
    let lost = |reader: &spool::Reader| rings.lost() + reader.unread();
    let (status, end) = loop {
        writer.commit("recording", profile::now(), lost(&reader), None)?;
        thread::park_timeout(WRITE_INTERVAL);
        if let Some(ending) = drained.get() {
            break *ending;
        }
        reader.read(RECORDS_AT_A_TIME, |record| writer.add(record))?;
        writer.look_at_memory()?;
        if has_started(&writer) {
            earlier.give_up();
        }
    };
    loop {
        writer.commit("finishing", end, lost(&reader), Some(status))?;
        if reader.read(RECORDS_FOR_A_LAST_COMMIT, |record| writer.add(record))? == 0 {
            let code = ExitStatus::from_raw(status).code();
            if !has_started(&writer) && code.is_some_and(|it| NOT_STARTED.contains(&it)) {
                return Ok(None);
            }
            earlier.give_up();
            writer.name_generated_code()?;
            writer.add_interface(lost(&reader))?;
            writer.add_costs()?;
            return writer.commit("finished", end, lost(&reader), Some(status)).map(Some);
        }
    }
}
