//! The clients that the translator loads: the monitors, and the user's with their extensions.

use crate::arch::{image, lock::Mutex};
use crate::threads::{Local, current};
use crate::{memory, signals};
use alloc::{boxed::Box, string::String, vec::Vec};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::config::MONITORS_PATH;
use ratel_abi::messages;
use ratel_core::memory::{Area, Backing};

/// `Config::clients` starts with this version and a list of each file's path, offset and size.
const FORMAT_VERSION: u32 = 1;

/// DynamoRIO's MAX_CLIENT_LIBS.
const MOST: usize = 16;

/// The start and end of each one's code, which the translator loads where it likes.
static CODE: [[AtomicU64; 2]; MOST] = [const { [const { AtomicU64::new(0) }; 2] }; MOST];
pub type Code = [[u64; 2]; MOST];

type LastAct = Box<dyn FnOnce(&mut Local) + Send>;

/// The threads that wait to end the program, and what the first of them came to do.
static ENDING: Mutex<(Vec<i32>, Option<LastAct>)> = Mutex::new((Vec::new(), None));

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

/// The translator has made memory at this address executable.
pub fn note_code(address: u64) {
    let memory = memory::lock();
    if let Some((range, region)) = memory.region(address)
        && let Backing::PrivateCopy(source) = &region.backing
        && memory.area_of(range) == Some(Area::Translator)
        && let Some(at) =
            files().position(|(path, _)| source.file.identity().path == path.as_bytes())
    {
        let [start, end] = &CODE[at];
        if end.fetch_max(range.end, Relaxed) == 0 || range.start < start.load(Relaxed) {
            start.store(range.start, Relaxed);
        }
    }
}

pub fn hold_code_at(address: u64) -> bool {
    let ranges = CODE.iter().map(|[start, end]| start.load(Relaxed)..end.load(Relaxed));
    ranges.take_while(|range| range.end != 0).any(|range| range.contains(&address))
}

pub fn code() -> Code {
    CODE.each_ref().map(|edges| edges.each_ref().map(|edge| edge.load(Relaxed)))
}

/// For a new image, or a forked child.
pub fn begin_with(code: Code) {
    let edges = CODE.as_flattened().iter().zip(code.as_flattened());
    edges.for_each(|(edge, at)| edge.store(*at, Relaxed));
    *ENDING.lock() = (Vec::new(), None);
}

/// Puts off an act that ends the program until the clients' exit events have run. The caller is in
/// one of the program's calls. When that returns, the translator sees [`is_ending`] and exits.
pub fn after_exit_events(act: impl FnOnce(&mut Local) + Send + 'static) {
    // No handler is to take a signal that the next program should get.
    let (tid, mask) = (current().tid(), current().mask());
    signals::set_mask(u64::MAX);
    let (threads, first) = &mut *ENDING.lock();
    threads.push(tid);
    first.get_or_insert(Box::new(move |local| {
        signals::set_mask(mask);
        act(local)
    }));
}

pub fn is_ending() -> bool {
    ENDING.lock().0.contains(&current().tid())
}

pub fn take_last_act() -> Option<LastAct> {
    ENDING.lock().1.take()
}
