//! Records what one of the enclave's threads asks of the host.

use crate::enclave::profile::track::Track;
use crate::enclave::profile::{Call, Event, SAMPLE_INTERVAL, State};
use crate::enclave::threads::HostThread;
use crate::os::sampler::Sampler;
use crate::os::{ocall_buffer::OcallBuffer, relay};
use crate::services::Host;
use ratel_abi::ocall::{
    Evidence, Log, Ocall, Op, ReceiveReply, Remove, Restrict, Send, Syscall, WriteView, area,
    status,
};
use ratel_sgx_arch::PAGE_SIZE;
use std::sync::atomic::Ordering::Relaxed;

/// On the host thread that enters the enclave.
pub struct Recorder<'a> {
    host: &'a Host,
    track: &'a Track,
    sampler: Option<Sampler>,
    call: Option<Call>,
}

impl<'a> Recorder<'a> {
    /// `None` unless the run is profiled. `ids` are the process's and the thread's, as the program
    /// has them.
    pub fn start(host: &'a Host, thread: &'a HostThread, [pid, tid]: [i32; 2]) -> Option<Self> {
        let (rings, track) = (host.recording.rings?, &thread.track);
        if track.begin(rings) {
            // Building its enclave is a part of a process's life.
            let time = if pid == tid { host.start_time } else { host.recording.now() };
            let [pid, tid, mapper] = [pid as u32, tid as u32, std::process::id()];
            track.add(host.recording, |thread| Event::ThreadBegan {
                thread,
                pid,
                tid,
                mapper,
                time,
            });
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
        let first = 1 + fastrand::Rng::with_seed(self.host.recording.now()).u64(..SAMPLE_INTERVAL);
        self.sampler = Sampler::start(first as i64, SAMPLE_INTERVAL as i64).ok();
    }

    /// The thread has left a request in `buffer`, which may be its `vfork` child's.
    pub fn begin(&mut self, own: &OcallBuffer, buffer: &OcallBuffer) {
        relay::set_inside(false);
        self.track.wait_for_helper();
        match Op::from_number(buffer.get(area::OP)) {
            // A helper may be writing to the ring.
            Some(Op::OfferedSyscall) | None => {}
            Some(Op::Note | Op::DescribeFrame | Op::DescribeTarget) => {
                _ = self.host.counters.ocalls.fetch_sub(1, Relaxed)
            }
            Some(op) => self.begin_call(own, buffer, op),
        }
    }

    pub fn begin_call(&mut self, own: &OcallBuffer, buffer: &OcallBuffer, op: Op) {
        let (host, (_, words)) = (self.host, buffer.request());
        let mut call = self.track.begin_call(
            buffer,
            op,
            match op {
                Op::Syscall | Op::WholeSyscall => Syscall::from_words(words).number,
                Op::ReceiveReply => ReceiveReply::from_words(words).is_service.into(),
                _ => 0,
            },
            host.recording.now(),
        );
        if let ticks @ 1.. = own.get(area::TICKS) {
            own.set(area::TICKS, 0);
            let sample = |thread| Event::Sample {
                thread,
                time: call.start,
                state: State::Runtime,
                places: Vec::new(),
                cause: call.cause().to_word(),
            };
            (0..ticks.min(1 << 20)).for_each(|_| self.track.add(host.recording, sample));
        }
        let pages = |size| (size / PAGE_SIZE) as u32;
        match op {
            Op::Wake => self.track.note_waking(call.start),
            Op::Remove => call.pages_given_up = pages(Remove::from_words(words).size),
            Op::Restrict => call.pages_given_up = pages(Restrict::from_words(words).size),
            _ => {}
        }
        buffer.set(area::COPIED, 0);
        self.track.open_call(call);
        self.call = Some(call);
    }

    /// Before the thread goes back in.
    pub fn end(&mut self, buffer: &OcallBuffer) {
        if let Some(mut call) = self.call.take() {
            let (op, words) = buffer.request();
            call.result = buffer.get(area::RESULT) as i64;
            call.bytes = match op {
                Some(Op::ReadView | Op::Receive | Op::Stream) => call.result.max(0) as u64,
                Some(Op::Send) => Send::from_words(words).length as u64,
                Some(Op::Log) => Log::from_words(words).length as u64,
                Some(Op::Evidence) => Evidence::from_words(words).length as u64,
                Some(Op::WriteView) => WriteView::from_words(words).size,
                _ => buffer.get(area::COPIED),
            };
            if buffer.get(area::STATUS) == status::NOT_BEGUN {
                (call.op, call.bytes) = (Call::NOT_BEGUN, 0);
            } else if op == Some(Op::Sleep) {
                (call.woken_by, call.woken_at) = self.track.take_waker();
            }
            self.track
                .add_call(self.host.recording, Call { end: self.host.recording.now(), ..call });
            if op == Some(Op::ForgetProgram) {
                self.restart_sampler();
            }
        }
        relay::set_inside(true);
    }

    /// The thread has ended, or moves to another host thread.
    pub fn stop(mut self, buffer: &OcallBuffer) {
        self.track.wait_for_helper();
        self.end(buffer);
        relay::set_inside(false);
        if let Some(sampler) = self.sampler {
            sampler.stop();
        }
    }
}
