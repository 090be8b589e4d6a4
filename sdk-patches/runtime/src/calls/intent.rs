//! What the program itself has shown of its pipes and semaphore sets. On Linux the object decides
//! whether a call reads or writes the caller's memory, and how much; here that would let the host.

use crate::memory::GuestMemory;
use crate::process;
use alloc::collections::BTreeMap;
use linux_raw_sys::general::{__NR_pipe, __NR_pipe2, __NR_semget};
use ratel_syscalls::{Call, ProgramMemory};
use serde::{Deserialize, Serialize};

/// Linux's default limit. Other processes can remove sets, unseen.
const MOST_SETS: usize = 32000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum End {
    Reading,
    Writing,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Intent {
    pipe_ends: BTreeMap<i32, End>,
    set_sizes: BTreeMap<i32, u64>,
}

impl Intent {
    pub const NOTHING: Self = Self { pipe_ends: BTreeMap::new(), set_sizes: BTreeMap::new() };
}

/// Learns from a forwarded call that has succeeded.
pub fn note(call: &Call, result: u64) {
    let intent = &process::current().intent;
    match call.number as u32 {
        __NR_pipe | __NR_pipe2 => {
            if let Ok(ends) = GuestMemory::Program.read_value::<[i32; 2]>(call.args[0]) {
                intent.lock().pipe_ends.extend(ends.into_iter().zip([End::Reading, End::Writing]));
            }
        }
        __NR_semget if call.args[1] as u32 != 0 => {
            let (sizes, asked) = (&mut intent.lock().set_sizes, u64::from(call.args[1] as u32));
            // The host could give one id to a large set and a small one.
            let size = sizes.entry(result as i32).or_insert(asked);
            *size = asked.min(*size);
            if sizes.len() > MOST_SETS {
                sizes.pop_first();
            }
        }
        _ => {}
    }
}

/// The number now stands for something else.
pub fn note_descriptor(fd: i32, copy_of: Option<i32>) {
    crate::policy::usage::forget_descriptor(fd);
    let ends = &mut process::current().intent.lock().pipe_ends;
    match copy_of.and_then(|original| ends.get(&original).copied()) {
        Some(end) => ends.insert(fd, end),
        None => ends.remove(&fd),
    };
}

pub fn pipe_end(fd: i32) -> Option<End> {
    let by_convention = [End::Reading, End::Writing, End::Writing].get(fd as usize).copied();
    process::current().intent.lock().pipe_ends.get(&fd).copied().or(by_convention)
}

pub fn set_size(id: i32) -> Option<u64> {
    process::current().intent.lock().set_sizes.get(&id).copied()
}
