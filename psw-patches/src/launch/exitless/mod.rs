//! Exitless calls. A thread whose calls come in quick succession gets a *helper*: a host thread that
//! watches its buffer, and makes the calls that cannot tell one thread from another.
//!
//! A helper is started by its caller's own host thread, so it has the same credentials, namespaces,
//! descriptors and scheduling. It ends before any of those change, and as soon as calls thin out or
//! something else wants its core.

mod descriptors;
mod effects;
mod helper;

pub use descriptors::PLAIN_FILE_SYSTEMS;

use super::dispatch::{self, Step};
use super::process::Process;
use crate::enclave::threads::HostThread;
use crate::os::{call, cpu_time, lock, ocall_buffer::OcallBuffer, relay};
use crate::services::{Host, profile::recorder::Recorder};
use descriptors::Numbers;
use effects::Effect;
use helper::Helper;
use ratel_abi::ocall::{Op, area, step};
use ratel_syscalls::{Call, may_run_anywhere};
use rustix::process::{Pid, Resource, getrlimit};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

/// A helper is started after this many exits that it could have saved, within this many nanoseconds.
const BURST: u32 = 64;
const BURST_TIME: i64 = BURST as i64 * 25_000;

/// After each helper in a row that made fewer calls than this, the pause before the next doubles.
const WORTHWHILE_CALLS: u64 = 1000;
const SHORTEST_PAUSE: i64 = 250_000;
const LONGEST_PAUSE: i64 = 64_000_000;

const STACK_SIZE: usize = 128 << 10;

fn is_eager() -> bool {
    cfg_select! {
        feature = "test-hooks" => crate::services::hostile::has_eager_helpers(),
        _ => false,
    }
}

/// Each takes a core besides its caller's.
pub fn most_helpers() -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    if is_eager() { usize::MAX } else { cores / 2 }
}

struct Started {
    helper: Arc<Helper>,
    handle: JoinHandle<()>,
    tid: i32,
}

/// Those of one process.
#[derive(Default)]
pub struct Helpers {
    /// How many threads may have one at once.
    pub most: usize,
    /// Also those that have ended by themselves, until they are waited for.
    threads: Mutex<Vec<Started>>,
    are_disabled: AtomicBool,
    numbers: Numbers,
}

impl Helpers {
    pub fn new(most: usize) -> Self {
        Self { most, ..Self::default() }
    }

    /// While the result lives, no helper uses the descriptor.
    pub fn begin_change(&self, fd: i32) -> impl Drop {
        self.numbers.begin_change(fd as u32..=fd as u32)
    }

    fn start(
        &self,
        process: &'static Process,
        caller: Arc<HostThread>,
        buffer: &OcallBuffer,
    ) -> Option<Arc<Helper>> {
        let mut threads = self.threads.try_lock().ok()?;
        let mut allowed = sched_getaffinity(None).ok()?;
        let cores = allowed.count() as usize;
        let running = threads.iter().filter(|started| !started.helper.is_over()).count();
        let has_room = running < self.most.min(cores / 2) || is_eager();
        // A helper's time would count towards the limit.
        let is_limited = getrlimit(Resource::Cpu).current.is_some();
        if !has_room || is_limited || self.are_disabled.load(SeqCst) {
            return None;
        }
        let (helper, view) = (Arc::new(Helper::default()), buffer.for_helper());
        let (builder, own) = (thread::Builder::new().stack_size(STACK_SIZE), helper.clone());
        let handle = relay::with_all_blocked(|| {
            builder.spawn(move || own.run(process, &caller.track, view))
        })
        .ok()?;
        let tid = call::id_of(&handle);
        // On its caller's core it would only be in the way. This fails if it has ended already.
        allowed.unset(sched_getcpu());
        if tid > 0 {
            let _ = sched_setaffinity(Pid::from_raw(tid), &allowed);
        }
        threads.push(Started { helper: helper.clone(), handle, tid });
        Some(helper)
    }

    /// Returns once the kernel no longer counts those helpers, and says whether there were any.
    fn dismiss(&self, host: &Host, is_meant: impl Fn(&Arc<Helper>) -> bool) -> bool {
        let mut threads = lock(&self.threads);
        let leaving = Vec::from_iter(threads.extract_if(.., |started| is_meant(&started.helper)));
        leaving.iter().for_each(|started| started.helper.dismiss());
        let ids = Vec::from_iter(leaving.into_iter().map(|Started { handle, tid, .. }| {
            handle.join().expect("a panic ends the process");
            tid
        }));
        let is_reused = |tid| {
            threads.iter().any(|other| other.tid == tid)
                || host.threads.all().iter().any(|thread| thread.tid() == tid)
        };
        while ids.iter().any(|tid| call::is_thread(*tid) && !is_reused(*tid)) {
            thread::yield_now();
        }
        !ids.is_empty()
    }
}

/// What a host thread knows of its own helper, and of the need for one.
#[derive(Default)]
pub struct HelperClient {
    helper: Option<Arc<Helper>>,
    /// The exits that a helper could have saved since a time on the monotonic clock.
    exits: u32,
    since: i64,
    pause: i64,
    paused_until: i64,
}

impl HelperClient {
    /// [`dispatch::serve`], with all that the request means for helpers.
    pub fn serve(
        &mut self,
        process: &'static Process,
        thread: &Arc<HostThread>,
        buffer: &mut OcallBuffer,
        recorder: Option<&mut Recorder>,
    ) -> Step {
        let (mut op, [number, args @ ..]) = buffer.request();
        let (request, helpers) = (Call { number, args }, &process.helpers);
        let host = process.host();
        if op == Some(Op::OfferedSyscall) {
            if self.helper.as_ref().is_some_and(|helper| helper.resolve_offer(host, buffer)) {
                thread.track.count_late_answer();
                return Step::Continue;
            } else if number == step::OFFER {
                call::Outcome::of(crate::os::errno(libc::EAGAIN)).leave_in(buffer);
                return Step::Continue;
            }
            let plain =
                if number == libc::SYS_close as u64 { Op::WholeSyscall } else { Op::Syscall };
            buffer.set(area::OP, plain as u64);
            op = Some(plain);
            recorder.into_iter().for_each(|recorder| recorder.begin_call(buffer, buffer, plain));
        }
        let mut closing = None;
        match effects::of(op, &request) {
            Effect::None if op == Some(Op::Syscall) && may_run_anywhere(&request) => {
                self.count_exit(process, thread, buffer);
            }
            Effect::None
                if op == Some(Op::FileSteps)
                    && helper::takes_steps(process)
                    && !host.role.is_coordinator() =>
            {
                self.count_exit(process, thread, buffer)
            }
            Effect::None => {}
            Effect::Closes(fds) => closing = Some(helpers.numbers.begin_change(fds)),
            Effect::EndsThread => self.dismiss_own(process),
            effect @ (Effect::StopsHelpers | Effect::DisablesHelpers) => {
                helpers.are_disabled.fetch_or(effect == Effect::DisablesHelpers, SeqCst);
                helpers.dismiss(host, |_| true);
            }
        }
        let step = dispatch::serve(process, thread, buffer, false);
        drop(closing);
        if effects::may_have_counted_threads(op, &request, buffer)
            && helpers.dismiss(host, |_| true)
        {
            return dispatch::serve(process, thread, buffer, false);
        }
        step
    }

    fn dismiss_own(&mut self, process: &Process) {
        if let Some(own) = self.helper.take() {
            process.helpers.dismiss(process.host(), |helper| Arc::ptr_eq(helper, &own));
        }
    }

    fn count_exit(
        &mut self,
        process: &'static Process,
        thread: &Arc<HostThread>,
        buffer: &OcallBuffer,
    ) {
        self.exits += 1;
        if self.exits < BURST && !is_eager() {
            return;
        }
        // Not through the vDSO, whose RDTSC the simulator may have to emulate.
        let [seconds, nanoseconds] = cpu_time::read_clock(libc::CLOCK_MONOTONIC);
        let now = seconds * 1_000_000_000 + nanoseconds;
        let is_burst = now - self.since < BURST_TIME;
        (self.exits, self.since) = (0, now);
        match &self.helper {
            Some(helper) if helper.is_over() => {
                self.pause_after(helper.calls_made() >= WORTHWHILE_CALLS, now);
                self.dismiss_own(process);
            }
            Some(_) => return,
            None => {}
        }
        if is_burst && now >= self.paused_until || is_eager() {
            self.helper = process.helpers.start(process, thread.clone(), buffer);
            match &self.helper {
                None => self.pause_after(false, now),
                Some(helper) if is_eager() => helper.wait_until_listening(buffer),
                Some(_) => {}
            }
        }
    }

    fn pause_after(&mut self, was_worthwhile: bool, now: i64) {
        let longer = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.pause = if was_worthwhile { 0 } else { longer };
        self.paused_until = now + self.pause;
    }
}
