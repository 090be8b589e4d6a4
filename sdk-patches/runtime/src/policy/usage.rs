//! What this process has used, for its receipts and for the limit on memory.

use crate::arch::heap;
use crate::files::hidden;
use crate::host;
use crate::process::vfork;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use linux_raw_sys::general::*;
use ratel_abi::ocall::Op;
use ratel_policy::{Matcher, calls::NUMBERS};
use ratel_secrets::evidence::{BYTES, Receipt};
use ratel_syscalls::{Call, rows};

/// The host hears of a change in memory of this much.
const MEMORY_STEP: u64 = 1 << 20;

// Places in a receipt's bytes. What is written follows what is read.
const FILE: usize = 0;
const MAPPED: usize = 2;
const NETWORK: usize = 3;

// What a descriptor is known to be.
const UNKNOWN: u8 = 0;
const NO_SOCKET: u8 = 1;
const SOCKET: u8 = 2;

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static COUNTS_INSTRUCTIONS: AtomicBool = AtomicBool::new(false);
static REPORTS_MEMORY: AtomicBool = AtomicBool::new(false);

static CALLS: [AtomicU64; NUMBERS] = [const { AtomicU64::new(0) }; NUMBERS];
static MOVED: [AtomicU64; BYTES.len()] = [const { AtomicU64::new(0) }; BYTES.len()];
static PEAK_MEMORY: AtomicU64 = AtomicU64::new(0);
static REPORTED_MEMORY: AtomicU64 = AtomicU64::new(0);
/// For the lowest numbers. The host is asked about the others each time.
static KINDS: [AtomicU8; 4096] = [const { AtomicU8::new(UNKNOWN) }; 4096];

pub(super) fn begin(judge: &Matcher) {
    let receipts = || judge.policies().filter_map(|policy| policy.receipts);
    IS_COUNTING.store(receipts().next().is_some(), Relaxed);
    COUNTS_INSTRUCTIONS.store(receipts().any(|it| it.counts_instructions), Relaxed);
    REPORTS_MEMORY.store(judge.limits().memory.is_some(), Relaxed);
}

pub fn is_counting() -> bool {
    IS_COUNTING.load(Relaxed)
}

pub fn counts_instructions() -> bool {
    COUNTS_INSTRUCTIONS.load(Relaxed)
}

pub fn count_call(number: u64) {
    CALLS.get(number as usize).filter(|_| is_counting()).map(|count| count.fetch_add(1, Relaxed));
}

fn add(place: usize, bytes: u64) {
    MOVED[place].fetch_add(bytes, Relaxed);
}

pub fn count_message(was_sent: bool, bytes: u64) {
    add(NETWORK + usize::from(was_sent), bytes);
}

pub fn count_mapping(bytes: u64) {
    add(MAPPED, bytes);
}

/// The number now stands for something else.
pub fn forget_descriptor(fd: i32) {
    KINDS.get(fd as usize).inspect(|kind| kind.store(UNKNOWN, Relaxed));
}

/// A `vfork` child has other descriptors than this process.
fn kind_of(fd: u64) -> Option<&'static AtomicU8> {
    KINDS.get(fd as u32 as usize).filter(|_| !vfork::is_child())
}

fn count_bytes(fd: u64, writes: bool, bytes: u64) {
    let known = kind_of(fd).map(|kind| kind.load(Relaxed)).filter(|kind| *kind != UNKNOWN);
    let kind = known.unwrap_or_else(|| {
        let is_socket = hidden::status(fd as i32).is_ok_and(|status| status.kind() == S_IFSOCK);
        let kind = if is_socket { SOCKET } else { NO_SOCKET };
        kind_of(fd).inspect(|known| known.store(kind, Relaxed));
        kind
    });
    add(if kind == SOCKET { NETWORK } else { FILE } + usize::from(writes), bytes);
}

/// For a call that has succeeded.
pub fn note(call: &Call, result: u64) {
    let [first, second, third, ..] = call.args;
    let opened = |kind| _ = kind_of(result).inspect(|known| known.store(kind, Relaxed));
    let copied =
        |from, to| [(from, false), (to, true)].map(|(fd, writes)| count_bytes(fd, writes, result));
    match call.number as u32 {
        _ if !is_counting() => {}
        __NR_read | __NR_readv | __NR_pread64 | __NR_preadv | __NR_preadv2 => {
            count_bytes(first, false, result)
        }
        __NR_write | __NR_writev | __NR_pwrite64 | __NR_pwritev | __NR_pwritev2 | __NR_vmsplice => {
            count_bytes(first, true, result)
        }
        __NR_recvfrom | __NR_recvmsg => count_message(false, result),
        __NR_sendto | __NR_sendmsg => count_message(true, result),
        __NR_sendfile => _ = copied(second, first),
        __NR_splice | __NR_copy_file_range => _ = copied(first, third),
        __NR_tee => _ = copied(first, second),
        __NR_open | __NR_openat | __NR_creat => opened(NO_SOCKET),
        __NR_socket | __NR_accept | __NR_accept4 => opened(SOCKET),
        _ => {}
    }
}

/// The memory is locked.
pub fn note_memory(resident: u64) {
    PEAK_MEMORY.fetch_max(resident, Relaxed);
    if REPORTS_MEMORY.load(Relaxed)
        && REPORTED_MEMORY.load(Relaxed).abs_diff(resident) >= MEMORY_STEP
    {
        REPORTED_MEMORY.store(resident, Relaxed);
        host::request(Op::Memory, &[resident]);
    }
}

pub(super) fn so_far() -> Receipt {
    let made = rows().iter().map(|row| (row.name, CALLS[row.number as usize].load(Relaxed)));
    Receipt {
        bytes: MOVED.each_ref().map(|bytes| bytes.load(Relaxed)),
        peak_memory: PEAK_MEMORY.load(Relaxed),
        instructions: counts_instructions().then(heap::instructions_run),
        calls: made
            .filter(|(_, count)| *count > 0)
            .map(|(name, count)| (name.into(), count))
            .collect(),
        ..Receipt::default()
    }
}
