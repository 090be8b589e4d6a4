//! One thread's part of a profile.

use super::rings::{Field, Ring, Rings, Total};
use super::{Call, Event};
use crate::os::{cpu_time, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Op, area};
use ratel_driver::SgxVersion;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// Where a run's records go.
#[derive(Clone, Copy)]
pub struct Recording {
    /// `None` unless the run is profiled.
    pub rings: Option<Rings>,
    pub version: SgxVersion,
}

impl Recording {
    /// As [`super::now`].
    pub fn now(self) -> u64 {
        if self.version == SgxVersion::Two {
            return super::now();
        }
        // Not through the vDSO, whose RDTSC the simulator would have to emulate.
        let [seconds, nanoseconds] = cpu_time::read_clock(libc::CLOCK_MONOTONIC);
        (seconds * 1_000_000_000 + nanoseconds) as u64
    }
}

/// The thread's helper writes here too, but never at the same time.
#[derive(Default)]
pub struct Track {
    ring: OnceLock<Option<Ring>>,
    number: AtomicU32,
    woken_by: AtomicU32,
    woken_at: AtomicU64,
    began_waking: AtomicU64,
    helper_holds_a_call: AtomicBool,
}

impl Track {
    /// `None` also if there are more threads than rings, and then a record counts as lost.
    fn ring(&self, rings: Rings) -> Option<Ring> {
        self.ring.get_or_init(|| rings.claim()).or_else(|| {
            rings.count(Total::Lost, 1);
            None
        })
    }

    fn number(&self) -> u32 {
        self.number.load(Relaxed)
    }

    /// Gives the thread its number and its ring, and says whether it had none yet.
    pub fn begin(&self, rings: Rings) -> bool {
        let is_new = self.number() == 0;
        if is_new {
            let number = rings.count(Total::Threads, 1);
            self.number.store(number as u32, Relaxed);
            self.ring(rings).inspect(|ring| ring.word(Field::Thread).store(number, Release));
        }
        is_new
    }

    pub fn add(&self, recording: Recording, event: impl FnOnce(u32) -> Event) {
        recording
            .rings
            .and_then(|rings| self.ring(rings))
            .inspect(|ring| ring.add(&event(self.number())));
    }

    fn count(&self, field: Field) {
        self.ring.get().copied().flatten().map(|ring| ring.word(field).fetch_add(1, Relaxed));
    }

    pub fn count_aex(&self) {
        self.count(Field::Aex);
    }

    pub fn count_late_answer(&self) {
        self.count(Field::Late);
    }

    pub fn note_waking(&self, time: u64) {
        self.began_waking.store(time, Relaxed);
    }

    /// Which thread has ended this one's sleep, and when.
    pub fn take_waker(&self) -> (u32, u64) {
        (self.woken_by.swap(0, Relaxed), self.woken_at.load(Relaxed))
    }

    pub fn note_wake_by(&self, recording: Recording, waker: &Track) {
        if recording.rings.is_some() {
            self.woken_at.store(waker.began_waking.load(Relaxed), Relaxed);
            self.woken_by.store(waker.number(), Release);
        }
    }

    /// `fd` is the program's file.
    pub fn note_program(&self, recording: Recording, fd: i32) {
        let path = || std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
        self.add(recording, |_| Event::Program {
            pid: std::process::id(),
            time: recording.now(),
            path: path().into_os_string().into_vec(),
        });
    }

    /// The thread is over.
    pub fn release(&self, recording: Recording) {
        self.ring
            .get()
            .copied()
            .flatten()
            .inspect(|ring| ring.word(Field::Released).store(recording.now(), Release));
    }

    /// What is known of a call as it begins.
    pub fn begin_call(&self, buffer: &OcallBuffer, op: Op, number: u64, start: u64) -> Call {
        let (cause, ring) = (buffer.get(area::CAUSE), self.ring.get().copied().flatten());
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Relaxed) };
        Call {
            thread: self.number(),
            op: op as u16,
            number: number as u16,
            place: (cause >> 32) as u32,
            cause: cause as u32,
            pages_accepted: buffer.get(area::PAGES_ACCEPTED),
            aex: ring.map_or(0, |ring| take(ring.word(Field::Aex)) as u32),
            start,
            ..Call::default()
        }
    }

    /// So that the collector knows of the call even if it never returns.
    pub fn open_call(&self, call: Call) {
        self.ring.get().copied().flatten().inspect(|ring| ring.open_call(call));
    }

    pub fn add_call(&self, recording: Recording, call: Call) {
        recording.rings.and_then(|rings| self.ring(rings)).inspect(|ring| ring.add_call(call));
    }

    /// For a helper, which ends the call here, answers the enclave, and only then writes the record.
    pub fn hold_back(&self, recording: Recording, call: Call) -> Call {
        self.helper_holds_a_call.store(true, Relaxed);
        Call { end: recording.now(), ..call }
    }

    pub fn add_held_back(&self, recording: Recording, call: Call) {
        self.add_call(recording, call);
        self.helper_holds_a_call.store(false, Release);
    }

    pub fn wait_for_helper(&self) {
        while self.helper_holds_a_call.load(Acquire) {
            std::thread::yield_now();
        }
    }
}
