//! A helper's life: it spins on its caller's buffer for as long as that pays.

use super::descriptors::{Kind, Kinds, is_nonblocking};
use super::is_eager;
use crate::enclave::profile::{self, track::Track};
use crate::launch::process::Process;
use crate::os::call::{self, Outcome};
use crate::os::{lock, ocall_buffer::OcallBuffer, relay};
use crate::services::{Host, files};
use ratel_abi::ocall::{FileSteps, Op, area, status, step, turn};
use ratel_syscalls::host::{Descriptor, Resolved, resolve};
use ratel_syscalls::{Call, RunsOn, may_run_anywhere, row};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// A helper may wait only as long as its calls have earned, and saves up no more than this.
const EARNED_BY_A_CALL: Duration = Duration::from_micros(16);
const MOST_CREDIT: Duration = Duration::from_micros(200);
const EAGER_CREDIT: Duration = Duration::from_millis(20);

/// It offers its core this often. If another thread takes it, the credit is soon gone.
const YIELD_INTERVAL: Duration = Duration::from_micros(100);
const SPINS_BETWEEN_CLOCK_READINGS: u32 = 32;

/// A slow call wastes its caller's spinning, which takes this many quick ones to make up for.
const CALLS_FOR_A_SLOW_ONE: u64 = 32;

#[derive(Default)]
pub struct Helper {
    /// Whoever holds this decides what becomes of the offer.
    deciding: Mutex<()>,
    must_end: AtomicBool,
    is_over: AtomicBool,
    calls_made: AtomicU64,
    /// Those of them for which the caller has had to exit.
    slow_calls: AtomicU64,
}

impl Helper {
    pub fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    pub fn calls_made(&self) -> u64 {
        self.calls_made.load(Relaxed)
    }

    pub fn dismiss(&self) {
        self.must_end.store(true, SeqCst);
    }

    pub fn wait_until_listening(&self, buffer: &OcallBuffer) {
        while buffer.get(area::LISTENING) == 0 && !self.is_over() {
            thread::yield_now();
        }
    }

    /// For the caller's own host thread, once the enclave has given up on an offer. Says whether
    /// the call has been made; if not, it never will be by the helper.
    pub fn resolve_offer(&self, host: &Host, buffer: &OcallBuffer) -> bool {
        while is_eager() && !stalls() && buffer.get(area::TURN) == turn::OFFERED && !self.is_over()
        {
            thread::yield_now();
        }
        let _deciding = lock(&self.deciding);
        match buffer.get(area::TURN) {
            turn::DECLINED => false,
            turn::OFFERED => {
                // The helper has lost its core.
                buffer.set(area::TURN, turn::DECLINED);
                buffer.set(area::LISTENING, 0);
                self.dismiss();
                false
            }
            _ => {
                let slow_calls = self.slow_calls.fetch_add(1, Relaxed);
                if slow_calls > self.calls_made() / CALLS_FOR_A_SLOW_ONE && !is_eager() {
                    self.dismiss();
                }
                host.counters.exitless.fetch_sub(1, Relaxed);
                Outcome { result: buffer.get(area::OFFER) as i64, status: status::DONE }
                    .leave_in(buffer);
                true
            }
        }
    }

    pub fn run(&self, process: &Process, track: &Track, mut buffer: OcallBuffer) {
        relay::shut_out_signals();
        let most_credit = if is_eager() { EAGER_CREDIT } else { MOST_CREDIT };
        let (mut kinds, mut credit, mut yielded) = (Kinds::new(), most_credit, Instant::now());
        buffer.set(area::LISTENING, 1);
        loop {
            let idle_since = Instant::now();
            if idle_since - yielded > YIELD_INTERVAL {
                thread::yield_now();
                yielded = Instant::now();
                credit = credit.saturating_sub(yielded - idle_since);
            }
            let Some(left) = self.wait_for_offer(&buffer, idle_since.max(yielded), credit) else {
                break;
            };
            credit = left;
            if self.decide(process, track, &mut buffer, &mut kinds) {
                credit = most_credit.min(credit + EARNED_BY_A_CALL);
            }
        }
        buffer.set(area::LISTENING, 0);
        // An offer that has just come need not wait for its time to run out.
        let deciding = lock(&self.deciding);
        if buffer.get(area::TURN) == turn::OFFERED {
            buffer.set(area::TURN, turn::DECLINED);
        }
        drop((deciding, buffer));
        self.is_over.store(true, SeqCst);
    }

    /// Gives the credit that is left, or `None` if the helper is to end.
    fn wait_for_offer(
        &self,
        buffer: &OcallBuffer,
        since: Instant,
        credit: Duration,
    ) -> Option<Duration> {
        let mut left = credit;
        while !left.is_zero() && !self.must_end.load(Relaxed) {
            for _ in 0..SPINS_BETWEEN_CLOCK_READINGS {
                if buffer.get(area::TURN) == turn::OFFERED && !stalls() {
                    return Some(left);
                }
                hint::spin_loop();
            }
            if is_eager() {
                thread::yield_now();
            }
            left = credit.saturating_sub(since.elapsed());
        }
        None
    }

    /// Says whether it has made the call.
    fn decide(
        &self,
        process: &Process,
        track: &Track,
        buffer: &mut OcallBuffer,
        kinds: &mut Kinds,
    ) -> bool {
        let _deciding = lock(&self.deciding);
        if buffer.get(area::TURN) != turn::OFFERED {
            return false;
        }
        let (host, request) = (process.host(), buffer.offer());
        if process.batches.need_an_exit() {
            buffer.set(area::TURN, turn::DECLINED);
            return false;
        } else if request.number == step::OFFER {
            return self.make_steps(process, &request, buffer);
        }
        let start = host.recording.rings.map(|_| host.recording.now());
        let Some((result, resolved)) = self.make(process, &request, buffer, kinds) else {
            buffer.set(area::TURN, turn::DECLINED);
            return false;
        };
        let record = start.map(|start| {
            let call = track.begin_call(buffer, Op::Syscall, request.number, start);
            let bytes = resolved.bytes_copied(&request, result);
            track.hold_back(host.recording, profile::Call { result, bytes, is_exitless: 1, ..call })
        });
        resolved.finish(buffer.call_buffer());
        process.batches.note(process.host(), &request, result, buffer);
        let (turn, result) = cfg_select! {
            feature = "test-hooks" => crate::services::hostile::after_help(host, &request, result),
            _ => (turn::ANSWERED, result),
        };
        buffer.set(area::OFFER, result as u64);
        buffer.set(area::TURN, turn);
        record.inspect(|call| track.add_held_back(host.recording, *call));
        host.counters.exitless.fetch_add(1, Relaxed);
        self.calls_made.store(self.calls_made() + 1, Relaxed);
        true
    }

    /// They can be made again, so it leaves every failure to the caller's own thread.
    fn make_steps(&self, process: &Process, request: &Call, buffer: &mut OcallBuffer) -> bool {
        let (host, [fd, count, ..]) = (process.host(), request.args);
        let steps = FileSteps { fd: fd as i32, count: count as usize };
        let is_done = takes_steps(process) && files::make_steps(host, buffer, steps).is_ok();
        buffer.set(area::OFFER, 0);
        buffer.set(area::TURN, if is_done { turn::ANSWERED } else { turn::DECLINED });
        host.counters.exitless.fetch_add(is_done.into(), Relaxed);
        self.calls_made.store(self.calls_made() + u64::from(is_done), Relaxed);
        is_done
    }

    /// `None` if the caller's own thread must make the call. It has then had no effect.
    fn make(
        &self,
        process: &Process,
        request: &Call,
        buffer: &mut OcallBuffer,
        kinds: &mut Kinds,
    ) -> Option<(i64, Resolved)> {
        let row = row(request.number).filter(|_| may_run_anywhere(request))?;
        let resolved = resolve(request, buffer.call_buffer()).ok()?;
        let enforcer = process.sandbox.checks.enforcer.as_ref();
        enforcer.is_none_or(|enforcer| enforcer.ignores(&resolved)).then_some(())?;
        // What `epoll_ctl` does depends on the file that it is to watch.
        let position = usize::from(request.number == libc::SYS_epoll_ctl as u64);
        if matches!(request.number as i64, libc::SYS_newfstatat | libc::SYS_statx) {
            let path = buffer.call_buffer().get(request.args[1] as usize);
            path.filter(|first| **first == 0)?;
        }
        let Some(&(Descriptor::Used(fd) | Descriptor::Named(fd))) =
            resolved.descriptors().get(position)
        else {
            return Some((call::make_resolved(&resolved, None).result, resolved));
        };
        // The host closes descriptors of its own without telling its helpers.
        let numbers =
            Some(&process.helpers.numbers).filter(|_| fd < process.host().hidden.limit())?;
        let (kind, held) = kinds.hold(numbers, fd)?;
        if request.number == libc::SYS_close as u64 {
            drop(held);
            return (kind == Kind::File).then(|| {
                let _closing = numbers.begin_change(fd as u32..=fd as u32);
                (call::make_resolved(&resolved, None).result, resolved)
            });
        }
        let result = match kind {
            Kind::Control => {
                self.dismiss();
                return None;
            }
            Kind::Other => return None,
            Kind::File if resolved.extent() > step::LARGEST_OFFER => return None,
            Kind::Pipe | Kind::Socket if row.runs_on == RunsOn::ByDescriptor => {
                transfer_without_waiting(&resolved, kind, fd)?
            }
            _ => call::make_resolved(&resolved, None).result,
        };
        // These come with a signal for the calling thread. The helper's stays blocked for good.
        if [libc::EPIPE, libc::EFBIG].map(i64::from).contains(&-result) {
            return None;
        }
        Some((result, resolved))
    }
}

/// A policy and a profile must each see the steps on a file.
pub fn takes_steps(process: &Process) -> bool {
    process.sandbox.checks.enforcer.is_none() && process.host().recording.rings.is_none()
}

fn stalls() -> bool {
    cfg_select! {
        feature = "test-hooks" => crate::services::hostile::helper_stalls(),
        _ => false,
    }
}

/// `None` unless the outcome is what the call as it stands would have had.
fn transfer_without_waiting(resolved: &Resolved, kind: Kind, fd: i32) -> Option<i64> {
    let is_read = matches!(resolved.call().number as i64, libc::SYS_read | libc::SYS_readv);
    // Otherwise a blocking call may have to wait when it is half done.
    let waits_only_at_first =
        kind == Kind::Pipe && (is_read || resolved.extent() <= libc::PIPE_BUF as u64);
    if !waits_only_at_first && !is_nonblocking(fd) {
        return None;
    }
    let result = call::make_without_waiting(resolved)?.result;
    match i32::try_from(-result) {
        // Not every pipe or kernel has RWF_NOWAIT.
        Ok(libc::EOPNOTSUPP) => None,
        Ok(libc::EAGAIN) if waits_only_at_first && !is_nonblocking(fd) => None,
        _ => Some(result),
    }
}
