//! The clients that the translator loads: the monitors, and the user's with their extensions.

use crate::arch::image;
use alloc::{string::String, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::config::MONITORS_PATH;
use ratel_abi::messages;
use ratel_mm::map::{Backing, Zone};
use ratel_task::Task;

/// `Config::clients` starts with this version and a list of each file's path, offset and size.
const FORMAT_VERSION: u32 = 1;

/// DynamoRIO's MAX_CLIENT_LIBS.
const MOST: usize = 16;

/// The start and end of each one's code, which the translator loads where it likes.
pub struct Code([[AtomicU64; 2]; MOST]);

/// Whether the user has given any.
pub fn are_present() -> bool {
    !image::clients().is_empty()
}

/// Each one's path and bytes.
pub fn files() -> impl Iterator<Item = (String, &'static [u8])> {
    let all = image::clients();
    let (version, list): (u32, Vec<(String, usize, usize)>) = match all {
        [] => (FORMAT_VERSION, Vec::new()),
        _ => messages::decode(all).expect("the loader wrote the list"),
    };
    assert_eq!(version, FORMAT_VERSION);
    let users = list.into_iter().map(move |(path, offset, size)| (path, &all[offset..][..size]));
    [(MONITORS_PATH.into(), image::monitors_file())].into_iter().chain(users)
}

impl Code {
    pub const fn new() -> Self {
        Self([const { [const { AtomicU64::new(0) }; 2] }; MOST])
    }

    /// The translator has made memory at this address executable.
    pub fn note(&self, task: Task, address: u64) {
        let memory = task.kernel.space.lock();
        if let Some((range, region)) = memory.region(address)
            && let Backing::PrivateCopy(source) = &region.backing
            && memory.zone_of(range) == Some(Zone::Translator)
            && let Some(at) =
                files().position(|(path, _)| source.file.identity().path == path.as_bytes())
        {
            let [start, end] = &self.0[at];
            if end.fetch_max(range.end, Relaxed) == 0 || range.start < start.load(Relaxed) {
                start.store(range.start, Relaxed);
            }
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        let ranges = self.0.iter().map(|[start, end]| start.load(Relaxed)..end.load(Relaxed));
        ranges.take_while(|range| range.end != 0).any(|range| range.contains(&address))
    }

    pub fn ranges(&self) -> [[u64; 2]; MOST] {
        self.0.each_ref().map(|edges| edges.each_ref().map(|edge| edge.load(Relaxed)))
    }

    /// For a new image, or a forked child.
    pub fn set_ranges(&self, ranges: [[u64; 2]; MOST]) {
        let edges = self.0.as_flattened().iter().zip(ranges.as_flattened());
        edges.for_each(|(edge, at)| edge.store(*at, Relaxed));
    }
}
