//! Records what one of the enclave's threads asks of the host.

use super::rings::{Field, Ring, Rings, Total};
use super::{Call, Event, SAMPLE_INTERVAL, State};
use crate::os::sampler::Sampler;
use crate::os::{area::Area, relay, twin};
use crate::threads::HostThread;
use crate::{Host, Lineage, errno, unwinding};
use ratel_abi::ocall::{Op, area, status};
use ratel_abi::profile::{DEEPEST_STACK, note};
use ratel_driver::SgxVersion;
use ratel_sgx_arch::PAGE_SIZE;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use zerocopy::IntoBytes;

/// A thread's part of a profile. Its helper writes there too, but never at the same time.
#[derive(Default)]
pub struct Track {
    ring: OnceLock<Option<Ring>>,
    number: AtomicU32,
    woken_by: AtomicU32,
    woken_at: AtomicU64,
    began_waking: AtomicU64,
    helper_holds_a_call: AtomicBool,
}

pub fn now(host: &Lineage) -> u64 {
    if host.platform.version == SgxVersion::Two {
        return super::now();
    }
    // Not through the vDSO, whose RDTSC the simulator would have to emulate.
    let [seconds, nanoseconds] = twin::read_clock(libc::CLOCK_MONOTONIC);
    (seconds * 1_000_000_000 + nanoseconds) as u64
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

    pub fn add(&self, host: &Lineage, event: impl FnOnce(u32) -> Event) {
        host.rings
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

    pub fn note_wake_by(&self, host: &Lineage, waker: &Track) {
        if host.rings.is_some() {
            self.woken_at.store(waker.began_waking.load(Relaxed), Relaxed);
            self.woken_by.store(waker.number(), Release);
        }
    }

    /// `fd` is the program's file.
    pub fn note_program(&self, host: &Lineage, fd: i32) {
        let path = || std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
        self.add(host, |_| Event::Program {
            pid: std::process::id(),
            path: path().into_os_string().into_vec(),
        });
    }

    /// The thread is over.
    pub fn release(&self, host: &Lineage) {
        self.ring
            .get()
            .copied()
            .flatten()
            .inspect(|ring| ring.word(Field::Released).store(now(host), Release));
    }

    /// What is known of a call as it begins.
    pub fn begin_call(&self, area: &Area, op: Op, number: u64, start: u64) -> Call {
        let (cause, ring) = (area.get(area::CAUSE), self.ring.get().copied().flatten());
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Relaxed) };
        Call {
            thread: self.number(),
            op: op as u16,
            number: number as u16,
            place: (cause >> 32) as u32,
            cause: cause as u32,
            pages_accepted: area.get(area::PAGES_ACCEPTED),
            aex: ring.map_or(0, |ring| take(ring.word(Field::Aex)) as u32),
            start,
            ..Call::default()
        }
    }

    fn add_call(&self, host: &Lineage, call: Call) {
        host.rings.and_then(|rings| self.ring(rings)).inspect(|ring| ring.add_call(call));
    }

    /// For a helper, which ends the call here, answers the enclave, and only then writes the record.
    pub fn hold_back(&self, host: &Lineage, call: Call) -> Call {
        self.helper_holds_a_call.store(true, Relaxed);
        Call { end: now(host), ..call }
    }

    pub fn add_held_back(&self, host: &Lineage, call: Call) {
        self.add_call(host, call);
        self.helper_holds_a_call.store(false, Release);
    }

    fn wait_for_helper(&self) {
        while self.helper_holds_a_call.load(Acquire) {
            std::thread::yield_now();
        }
    }
}

/// On the host thread that enters the enclave.
pub struct Recorder<'a> {
    host: &'a Host,
    track: &'a Track,
    sampler: Option<Sampler>,
    call: Option<Call>,
}

impl<'a> Recorder<'a> {
    /// `None` unless the run is profiled. `ids` are the process's and the thread's, as the program has them.
    pub fn start(host: &'a Host, thread: &'a HostThread, [pid, tid]: [i32; 2]) -> Option<Self> {
        let (rings, track) = (host.rings?, &thread.track);
        if track.number() == 0 {
            let number = rings.count(Total::Threads, 1);
            track.number.store(number as u32, Relaxed);
            track.ring(rings).inspect(|ring| ring.word(Field::Thread).store(number, Release));
            // Building its enclave is a part of a process's life.
            let time = if pid == tid { host.born } else { now(host) };
            let [pid, tid, mapper] = [pid as u32, tid as u32, std::process::id()];
            track.add(host, |thread| Event::ThreadBegan { thread, pid, tid, mapper, time });
        }
        let mut recorder = Self { host, track, sampler: None, call: None };
        recorder.restart_sampler();
        relay::set_inside(true);
        Some(recorder)
    }

    /// The first tick comes at random, so that short threads get their share.
    fn restart_sampler(&mut self) {
        if let Some(sampler) = self.sampler.take() {
            sampler.stop();
        }
        let first = 1 + fastrand::Rng::with_seed(now(self.host)).u64(..SAMPLE_INTERVAL);
        self.sampler = Sampler::start(first as i64, SAMPLE_INTERVAL as i64).ok();
    }

    /// The thread has left a request in `area`, which may be a lent one.
    pub fn begin(&mut self, own: &Area, area: &Area) {
        relay::set_inside(false);
        self.track.wait_for_helper();
        match Op::from_number(area.get(area::OP)) {
            // A helper may be writing to the ring.
            Some(Op::OfferedSyscall) | None => {}
            Some(Op::Note | Op::DescribeFrame) => {
                _ = self.host.counters.ocalls.fetch_sub(1, Relaxed)
            }
            Some(op) => self.begin_call(own, area, op),
        }
    }

    pub fn begin_call(&mut self, own: &Area, area: &Area, op: Op) {
        let (host, [first, second]) = (self.host, [0, 8].map(|at| area.get(area::ARGS + at)));
        let mut call = self.track.begin_call(
            area,
            op,
            if matches!(op, Op::Syscall | Op::WholeSyscall) { first } else { 0 },
            now(host),
        );
        if let ticks @ 1.. = own.get(area::TICKS) {
            own.set(area::TICKS, 0);
            let sample = |thread| Event::Sample {
                thread,
                time: call.start,
                state: State::Runtime,
                places: Vec::new(),
            };
            (0..ticks.min(1 << 20)).for_each(|_| self.track.add(host, sample));
        }
        match op {
            Op::Wake => self.track.began_waking.store(call.start, Relaxed),
            Op::Remove | Op::Restrict => call.pages_given_up = (second / PAGE_SIZE) as u32,
            _ => {}
        }
        area.set(area::COPIED, 0);
        self.track.ring.get().copied().flatten().inspect(|ring| ring.open_call(call));
        self.call = Some(call);
    }

    /// Before the thread goes back in.
    pub fn end(&mut self, area: &Area) {
        if let Some(mut call) = self.call.take() {
            let (op, [first, _, third, ..]) = area.request();
            call.result = area.get(area::RESULT) as i64;
            call.bytes = match op {
                Some(Op::ReadView | Op::Receive | Op::Stream) => call.result.max(0) as u64,
                Some(Op::Send | Op::Log | Op::Evidence) => first,
                Some(Op::WriteView) => third,
                _ => area.get(area::COPIED),
            };
            if area.get(area::STATUS) == status::NOT_BEGUN {
                (call.op, call.bytes) = (Call::NOT_BEGUN, 0);
            } else if op == Some(Op::Sleep) {
                call.woken_by = self.track.woken_by.swap(0, Relaxed);
                call.woken_at = self.track.woken_at.load(Relaxed);
            }
            self.track.add_call(self.host, Call { end: now(self.host), ..call });
            if op == Some(Op::ForgetProgram) {
                self.restart_sampler();
            }
        }
        relay::set_inside(true);
    }

    /// The thread has ended, or moves to another host thread.
    pub fn stop(mut self, area: &Area) {
        self.track.wait_for_helper();
        self.end(area);
        relay::set_inside(false);
        if let Some(sampler) = self.sampler {
            sampler.stop();
        }
    }
}

pub fn serve(
    host: &Host,
    thread: &HostThread,
    area: &mut Area,
    op: Op,
    [first, second, ..]: [u64; 7],
) -> io::Result<u64> {
    let track = &thread.track;
    if op == Op::DescribeFrame {
        let path = area.service(first)?.to_vec();
        let (mut frame, function_start) = unwinding::frame_at(host, &path, second);
        frame.place = host.rings.map_or(0, |rings| rings.count(Total::Places, 1) as u32);
        track.add(host, |_| Event::Place {
            place: frame.place,
            path,
            offset: second,
            function_start,
        });
        area.leave(frame.as_bytes());
        return Ok(0);
    }
    let time = now(host);
    let sample =
        |state, places| track.add(host, |thread| Event::Sample { thread, time, state, places });
    match first {
        note::PROGRAM_SAMPLE => {
            let words = area.service(4 * second.min(DEEPEST_STACK as u64))?.as_chunks().0;
            sample(State::Program, words.iter().map(|word| u32::from_ne_bytes(*word)).collect());
        }
        note::TRANSLATOR_SAMPLE => sample(State::Translator, Vec::new()),
        note::PHASE => {
            track.add(host, |thread| Event::Phase { thread, time, is_working: second != 0 })
        }
        note::FIRST_USE => track.add(host, |_| Event::UsedCall(second)),
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}
