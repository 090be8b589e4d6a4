//! The jail's side: it runs the enclave, serves what concerns its own memory and threads, and asks
//! the broker for the rest.

use super::{HELP, filter, usage};
use crate::enclave::runner::Runner;
use crate::enclave::threads::HostThread;
use crate::os::call::{self, Outcome};
use crate::os::door::{Bell, Door, Errand};
use crate::os::error::{Error, failed};
use crate::os::{area::Area, lifeline, pool::Pool, relay, timers, title, twin};
use crate::services::profile::recorder::Recorder;
use crate::services::signed::Run;
use crate::services::{self, Host, Lineage, abort};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::messages::Start;
use ratel_abi::ocall::{Op, area};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromBytes;

const NAME: &std::ffi::CStr = c"ratel-jail";

/// After this much CPU time a thread reports to the broker, and so stops if that has been stopped.
const PULSE_NANOSECONDS: i64 = 40_000_000;

#[derive(Clone, Copy)]
struct Cell {
    host: &'static Host,
    pool: &'static Pool,
    broker: i32,
}

/// The life of the jail's first thread, which only listens for the bell.
pub fn live(
    lineage: &'static Lineage,
    pool: &'static Pool,
    first_area: u64,
    start: &Start,
    sockets: [OwnedFd; 2],
) -> ! {
    let cell = move_in(lineage, start, sockets).and_then(|host| {
        let cell = Cell { host, pool, broker: start.pid };
        let first = cell.spawn(0, start.pid, first_area);
        first.map_err(failed("start a thread in the jail", HELP))?.wake();
        Ok(cell)
    });
    let Cell { host, .. } = cell.unwrap_or_else(|error| {
        lineage.hidden.say(&error.to_string());
        call::exit(RATEL_FAILED)
    });
    Bell::of(pool).listen(|index| _ = host.threads.get(index).inspect(|thread| thread.interrupt()))
}

fn move_in(
    lineage: &'static Lineage,
    start: &Start,
    [lifeline, post]: [OwnedFd; 2],
) -> Result<&'static Host, Error> {
    let born = lineage.recording.now();
    let leave_all_behind = || {
        relay::catch_signals_in_jail(&lineage.platform)?;
        rustix::process::setsid()?;
        lineage.hidden.use_current_stderr();
        lineage.run.as_ref().map_or(Ok(()), Run::keep_from_jail)?;
        lineage.views.lock().clear();
        lineage.ledger.map_or(Ok(()), |ledger| ledger.keep_from_jail())?;
        let limits = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits })?;
        lifeline::hang_from(lifeline, post)?;
        // So that looking for the program by its name finds only the broker. There may be no /proc.
        let _ = title::show(NAME.to_bytes_with_nul().into(), NAME.count_bytes() as u64 + 1);
        Ok(rustix::thread::set_name(NAME)?)
    };
    leave_all_behind().map_err(failed("set up the jail", HELP))?;

    let runner = lineage.build_enclave(start.first.is_none())?;
    let lock_the_door = || {
        timers::PROFILE.forget();
        timers::PULSE.repeat_every(PULSE_NANOSECONDS)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets)?;
        filter::apply(&lineage.image.config, runner.enclave.descriptor())
    };
    lock_the_door().map_err(failed("lock the jail", HELP))?;
    Ok(Host::new(lineage, Some(runner), born))
}

/// After an interruption: passes on the signals of the thread's CPU time, if it has had any.
fn report_in(thread: &HostThread, area: &Area) {
    let door = Door::of(area);
    if door.signals.load(SeqCst) != 0 {
        door.ask(Errand::Report);
        twin::copy_scheduling(thread.twin.load(SeqCst));
    }
}

impl Cell {
    fn runner(self) -> &'static Runner {
        self.host.runner().expect("a jail has an enclave")
    }

    fn spawn(self, index: u64, twin: i32, area: u64) -> io::Result<Arc<HostThread>> {
        let area = Area::of_broker(self.pool, area).open_to(self.runner().enclave.thread_key())?;
        let main = move |thread: Arc<HostThread>| {
            relay::attach_in_jail(&area);
            thread.wait_for_wake();
            self.run(&thread, area);
        };
        self.host.threads.start(index, main).inspect(|thread| thread.twin.store(twin, SeqCst))
    }

    fn run(self, thread: &Arc<HostThread>, mut own: Area) {
        let (mut lent, mut is_lent, mut brokers_mask) = (None::<Area>, false, None);
        let mut recorder =
            Recorder::start(self.host, thread, [self.broker, thread.twin.load(SeqCst)]);
        loop {
            self.host.run_to_ocall(thread, &own, report_in);
            // The enclave looks at a lent area once more after the loan has ended.
            lent.take_if(|_| !is_lent);
            let was_lent = is_lent;
            recorder.iter_mut().for_each(|it| it.begin(&own, lent.as_ref().unwrap_or(&own)));
            let mask = (!is_lent).then(|| own.get(area::BLOCKED));
            let (op, args) = lent.as_ref().unwrap_or(&own).request();
            if self.serves(op, args, is_lent) {
                if brokers_mask != mask {
                    Door::of(&own).ask(Errand::Report);
                }
                let area = lent.as_mut().unwrap_or(&mut own);
                self.serve(thread, area, is_lent);
            } else if op == Some(Op::ExitThread) {
                recorder.into_iter().for_each(|it| it.stop(&own));
                thread.track.release(self.host.recording);
                relay::detach();
                // The broker may hand the area out again at once.
                let [start, _] = own.extent();
                drop(own);
                return self.leave(start);
            } else {
                if op == Some(Op::Exit) {
                    let counters = Door::of(&own).counters.iter().zip(self.host.counters.each());
                    counters.for_each(|(brokers, ours)| brokers.store(ours.load(SeqCst), SeqCst));
                }
                Door::of(&own).ask(Errand::Ocall);
                let area = lent.as_mut().unwrap_or(&mut own);
                match op.filter(|op| *op == Op::EndVfork || area.get(area::RESULT) as i64 >= 0) {
                    Some(Op::Fork) if args[0] == 1 => {
                        let area = Area::of_broker(self.pool, named_area(area))
                            .open_to(own.key().cloned());
                        (lent, is_lent) = (
                            Some(area.unwrap_or_else(|error| {
                                abort::end_process(
                                    self.host,
                                    RATEL_FAILED,
                                    &format!("cannot open a child's area: {error}"),
                                )
                            })),
                            true,
                        );
                    }
                    Some(Op::EndVfork) => is_lent = false,
                    Some(op) if !(is_lent && op.is_the_childs()) => self.follow(thread, area, op),
                    _ => {}
                }
            }
            recorder
                .iter_mut()
                .for_each(|it| it.end(lent.as_ref().filter(|_| was_lent).unwrap_or(&own)));
            brokers_mask = mask.filter(|_| !is_lent);
        }
    }

    /// Ends the broker's thread that has this area.
    fn leave(self, area: u64) {
        Door::of(&Area::of_broker(self.pool, area)).leave();
    }

    /// The sandbox is the broker's business: what a jail does by itself reaches nothing.
    fn serve(self, thread: &HostThread, area: &mut Area, is_lent: bool) {
        services::answer(self.host, thread, area, is_lent, |ocall| Some(services::serve(ocall)));
    }

    /// Whether the broker has no part in a request.
    fn serves(self, op: Option<Op>, [first, second, ..]: [u64; 7], is_lent: bool) -> bool {
        use Op::*;
        match op {
            Some(Protect) => first < self.host.image.config.enclave_size,
            Some(Restrict | Retype | Remove | AddTcs | Cpuid | Timestamp) => true,
            Some(Sleep | Wake | Yield | SetProfileTimer | Note) => true,
            Some(Syscall | WholeSyscall) if !is_lent => usage::is_the_jails(first, second),
            _ => false,
        }
    }

    /// Does the jail's part of a request that the broker has served.
    fn follow(self, thread: &HostThread, area: &mut Area, op: Op) {
        let [first, second, third, _, fifth, ..] = area.request().1;
        let outcome = match op {
            Op::Protect | Op::UnmapPublic | Op::MovePublic | Op::AttachPublic => {
                self.serve(thread, area, false);
                Ok(())
            }
            Op::MapPublic => lifeline::receive_from_broker().and_then(|file| {
                self.host.window.map(first, second, third, file.as_raw_fd(), fifth)
            }),
            Op::Spawn => {
                let (twin, start) = (area.get(area::RESULT) as i32, named_area(area));
                self.spawn(first, twin, start).inspect_err(|_| self.leave(start)).map(drop)
            }
            Op::BecomeLeader => return thread.twin.store(self.broker, SeqCst),
            Op::ForgetProgram => timers::PROFILE.repeat_every(0),
            Op::Syscall | Op::WholeSyscall if first == libc::SYS_sched_setaffinity as u64 => {
                return twin::copy_scheduling(thread.twin.load(SeqCst));
            }
            Op::Syscall | Op::WholeSyscall => usage::follow(self.host, self.broker, area),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            Outcome::of(Err(error)).leave_in(area);
        }
    }
}

/// The address of the area that the broker has just made.
fn named_area(area: &mut Area) -> u64 {
    u64::read_from_bytes(area.service(8).expect("it has a word")).expect("that is a word")
}
