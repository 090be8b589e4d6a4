//! What this process has used, for its receipts and for the limit on memory.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_abi::ocall;
use ratel_platform::Host;
use ratel_policy::{Matcher, calls::NUMBERS};
use ratel_secrets::evidence::{BYTES, Receipt};
use ratel_syscalls::{Call, rows};
use ratel_task::Cpu;
use ratel_vfs::Caller;

/// The host hears of a change in memory of this much.
const MEMORY_STEP: u64 = 1 << 20;

// Places in a receipt's bytes. What is written follows what is read.
const FILE: usize = 0;
const MAPPED: usize = 2;
const NETWORK: usize = 3;

pub struct Usage {
    pub(super) is_counting: bool,
    pub counts_instructions: bool,
    reports_memory: bool,
    calls: [AtomicU64; NUMBERS],
    moved: [AtomicU64; BYTES.len()],
    peak_memory: AtomicU64,
    reported_memory: AtomicU64,
}

impl Usage {
    pub(super) fn new(matcher: Option<&Matcher>) -> Self {
        let receipts = || matcher.iter().flat_map(|it| it.policies()).filter_map(|it| it.receipts);
        Self {
            is_counting: receipts().next().is_some(),
            counts_instructions: receipts().any(|it| it.counts_instructions),
            reports_memory: matcher.is_some_and(|it| it.limits().memory.is_some()),
            calls: [const { AtomicU64::new(0) }; NUMBERS],
            moved: Default::default(),
            peak_memory: AtomicU64::new(0),
            reported_memory: AtomicU64::new(0),
        }
    }

    pub(super) fn count_call(&self, number: u64) {
        self.calls.get(number as usize).map(|count| count.fetch_add(1, Relaxed));
    }

    fn add(&self, place: usize, bytes: u64) {
        self.moved[place].fetch_add(bytes, Relaxed);
    }

    pub(super) fn count_message(&self, was_sent: bool, bytes: u64) {
        self.add(NETWORK + usize::from(was_sent), bytes);
    }

    pub(crate) fn count_mapping(&self, bytes: u64) {
        self.add(MAPPED, bytes);
    }

    /// For a call that has succeeded.
    #[inline]
    pub(crate) fn note(&self, cx: &Caller, call: &Call, result: u64) {
        let [first, second, third, ..] = call.args;
        let moved = |fd: u64, writes: bool| {
            let place = if cx.is_socket(fd as i32) { NETWORK } else { FILE };
            self.add(place + usize::from(writes), result);
        };
        let copied = |from, to| {
            moved(from, false);
            moved(to, true);
        };
        match call.number as u32 {
            _ if !self.is_counting => {}
            __NR_read | __NR_readv | __NR_pread64 | __NR_preadv | __NR_preadv2 => {
                moved(first, false)
            }
            __NR_write | __NR_writev | __NR_pwrite64 | __NR_pwritev | __NR_pwritev2
            | __NR_vmsplice => moved(first, true),
            __NR_recvfrom | __NR_recvmsg => self.count_message(false, result),
            __NR_sendto | __NR_sendmsg => self.count_message(true, result),
            __NR_sendfile => copied(second, first),
            __NR_splice | __NR_copy_file_range => copied(first, third),
            __NR_tee => copied(first, second),
            _ => {}
        }
    }

    /// The memory is locked.
    pub fn note_memory(&self, host: &Host, bytes: u64) {
        self.peak_memory.fetch_max(bytes, Relaxed);
        if self.reports_memory && self.reported_memory.load(Relaxed).abs_diff(bytes) >= MEMORY_STEP
        {
            self.reported_memory.store(bytes, Relaxed);
            host.call_unchecked(ocall::Memory { bytes });
        }
    }

    pub(super) fn so_far(&self, cpu: &dyn Cpu) -> Receipt {
        let made =
            rows().iter().map(|row| (row.name, self.calls[row.number as usize].load(Relaxed)));
        Receipt {
            bytes: self.moved.each_ref().map(|bytes| bytes.load(Relaxed)),
            peak_memory: self.peak_memory.load(Relaxed),
            instructions: self.counts_instructions.then(|| cpu.instructions_run()),
            calls: made
                .filter(|(_, count)| *count > 0)
                .map(|(name, count)| (name.into(), count))
                .collect(),
            ..Receipt::default()
        }
    }
}
