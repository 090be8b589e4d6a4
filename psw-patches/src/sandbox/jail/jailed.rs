//! The jail's side: it runs the enclave, serves what concerns its own memory and threads, and asks
//! the broker for the rest.

use super::{HELP, filter, usage};
use crate::enclave::runner::Runner;
use crate::enclave::threads::HostThread;
use crate::os::call::{self, Outcome};
use crate::os::error::{Error, failed};
use crate::os::jail_queue::{InterruptRequests, JailQueue, Message};
use crate::os::queue::Queue;
use crate::os::{
    buffer_pool::BufferPool, cmdline, cpu_time, death_watch, ocall_buffer::OcallBuffer, process,
    relay, timers,
};
use crate::services::profile::recorder::Recorder;
use crate::services::signed::Run;
use crate::services::{self, Host, RunConfig, abort};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::messages::Start;
use ratel_abi::ocall::{Fork, MapPublic, Ocall, Op, Protect, Spawn, Syscall, Words, area};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromBytes;

const NAME: &std::ffi::CStr = c"ratel-jail";

/// After this much CPU time a thread reports to the broker, and so stops if that has been stopped.
const HEARTBEAT_NANOSECONDS: i64 = 40_000_000;

#[derive(Clone, Copy)]
struct Jail {
    host: &'static Host,
    pool: &'static BufferPool,
    broker: i32,
}

/// The life of the jail's first thread, which only passes on interrupts.
pub fn main(
    run_config: &'static RunConfig,
    pool: &'static BufferPool,
    first_buffer: u64,
    start: &Start,
    device: OwnedFd,
    sockets: [OwnedFd; 2],
) -> ! {
    let jail = set_up(run_config, start, device, sockets).and_then(|host| {
        let jail = Jail { host, pool, broker: start.pid };
        let queue = Queue::in_pool(pool).open_to_all(run_config.confinement);
        queue.map_err(failed("open the queue to the enclave", HELP))?;
        let first = jail.spawn(0, start.pid, first_buffer);
        first.map_err(failed("start a thread in the jail", HELP))?.wake();
        Ok(jail)
    });
    let Jail { host, .. } = jail.unwrap_or_else(|error| {
        run_config.hidden.say(&error.to_string());
        call::exit(RATEL_FAILED)
    });
    InterruptRequests::of(pool)
        .listen(|index| _ = host.threads.get(index).inspect(|thread| thread.interrupt()))
}

fn set_up(
    run_config: &'static RunConfig,
    start: &Start,
    device: OwnedFd,
    [watch_socket, fd_socket]: [OwnedFd; 2],
) -> Result<&'static Host, Error> {
    let start_time = run_config.recording.now();
    let drop_inheritance = || {
        relay::catch_signals_in_jail(&run_config.platform)?;
        rustix::process::setsid()?;
        run_config.hidden.use_current_stderr();
        run_config.executed.keep_from_jail()?;
        run_config.mailbox.keep_from_jail()?;
        run_config.run.as_ref().map_or(Ok(()), Run::keep_from_jail)?;
        run_config.views.lock().clear();
        run_config.shared_usage.map_or(Ok(()), |shared_usage| shared_usage.keep_from_jail())?;
        process::raise_descriptor_limit()?;
        death_watch::attach_jail(watch_socket, fd_socket, device.as_raw_fd())?;
        // So that looking for the program by its name finds only the broker. There may be no /proc.
        let _ = cmdline::show(NAME.to_bytes_with_nul().into(), NAME.count_bytes() as u64 + 1);
        Ok(rustix::thread::set_name(NAME)?)
    };
    drop_inheritance().map_err(failed("set up the jail", HELP))?;

    let runner =
        run_config.build_enclave(crate::enclave::Device::Unused(device), start.first.is_none())?;
    let lock_down = || {
        timers::PROFILE.forget();
        timers::HEARTBEAT.repeat_every(HEARTBEAT_NANOSECONDS)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets)?;
        filter::apply(&run_config.image.config, runner.enclave.descriptor())
    };
    lock_down().map_err(failed("lock the jail", HELP))?;
    Ok(Host::new(run_config, Some(runner), start_time))
}

impl Jail {
    fn has_queued_calls(self) -> bool {
        !Queue::in_pool(self.pool).is_empty()
    }

    /// The broker must hear of queued calls, and of the signals of the thread's CPU time.
    fn report_interruption(self, thread: &HostThread, buffer: &OcallBuffer) {
        let queue = JailQueue::of(buffer);
        let has_signals = queue.signals.load(SeqCst) != 0;
        if has_signals || self.has_queued_calls() {
            queue.ask(Message::Report);
        }
        if has_signals {
            cpu_time::copy_scheduling(thread.broker_thread.load(SeqCst));
        }
    }

    fn runner(self) -> &'static Runner {
        self.host.runner().expect("a jail has an enclave")
    }

    fn spawn(self, index: u64, broker_thread: i32, buffer: u64) -> io::Result<Arc<HostThread>> {
        let buffer = OcallBuffer::of_broker(self.pool, buffer)
            .open_to(self.runner().enclave.thread_key())?;
        let main = move |thread: Arc<HostThread>| {
            relay::attach_in_jail(&buffer);
            thread.wait_for_wake();
            self.run(&thread, buffer);
        };
        self.host
            .threads
            .start(index, main)
            .inspect(|thread| thread.broker_thread.store(broker_thread, SeqCst))
    }

    fn run(self, thread: &Arc<HostThread>, mut own: OcallBuffer) {
        let (mut vfork_buffer, mut is_in_vfork, mut brokers_mask) =
            (None::<OcallBuffer>, false, None);
        let mut recorder =
            Recorder::start(self.host, thread, [self.broker, thread.broker_thread.load(SeqCst)]);
        loop {
            self.host.run_to_ocall(thread, &own, &|own| self.report_interruption(thread, own));
            // The enclave looks at a `vfork` child's buffer once more after the `vfork` has ended.
            vfork_buffer.take_if(|_| !is_in_vfork);
            let was_in_vfork = is_in_vfork;
            recorder
                .iter_mut()
                .for_each(|it| it.begin(&own, vfork_buffer.as_ref().unwrap_or(&own)));
            let mask = (!is_in_vfork).then(|| own.get(area::BLOCKED));
            let (op, args) = vfork_buffer.as_ref().unwrap_or(&own).request();
            if self.serves(op, args, is_in_vfork) {
                if brokers_mask != mask || self.has_queued_calls() {
                    JailQueue::of(&own).ask(Message::Report);
                }
                let buffer = vfork_buffer.as_mut().unwrap_or(&mut own);
                self.serve(thread, buffer, is_in_vfork);
            } else if op == Some(Op::ExitThread) {
                self.report_interruption(thread, &own);
                recorder.into_iter().for_each(|it| it.stop(&own));
                thread.track.release(self.host.recording);
                relay::detach();
                // The broker may hand the buffer out again at once.
                let [start, _] = own.extent();
                drop(own);
                return self.leave(start);
            } else {
                if op == Some(Op::Exit) {
                    let counters =
                        JailQueue::of(&own).counters.iter().zip(self.host.counters.each());
                    counters.for_each(|(brokers, ours)| brokers.store(ours.load(SeqCst), SeqCst));
                }
                JailQueue::of(&own).ask(Message::Ocall);
                let buffer = vfork_buffer.as_mut().unwrap_or(&mut own);
                match op.filter(|op| *op == Op::EndVfork || buffer.get(area::RESULT) as i64 >= 0) {
                    Some(Op::Fork) if Fork::from_words(args).is_vfork => {
                        let buffer = OcallBuffer::of_broker(self.pool, named_buffer(buffer))
                            .open_to(own.key().cloned());
                        (vfork_buffer, is_in_vfork) = (
                            Some(buffer.unwrap_or_else(|error| {
                                abort::end_process(
                                    self.host,
                                    RATEL_FAILED,
                                    &format!("cannot open a child's area: {error}"),
                                )
                            })),
                            true,
                        );
                    }
                    Some(Op::EndVfork) => is_in_vfork = false,
                    Some(op) if !(is_in_vfork && op.is_the_childs()) => {
                        self.finish_in_jail(thread, buffer, op)
                    }
                    _ => {}
                }
            }
            recorder.iter_mut().for_each(|it| {
                it.end(vfork_buffer.as_ref().filter(|_| was_in_vfork).unwrap_or(&own))
            });
            brokers_mask = mask.filter(|_| !is_in_vfork);
        }
    }

    /// Ends the broker's thread that has this buffer.
    fn leave(self, buffer: u64) {
        JailQueue::of(&OcallBuffer::of_broker(self.pool, buffer)).leave();
    }

    /// The sandbox is the broker's business: what a jail does by itself reaches nothing.
    fn serve(self, thread: &HostThread, buffer: &mut OcallBuffer, is_in_vfork: bool) {
        services::answer(self.host, thread, buffer, is_in_vfork, |cx| Some(services::serve(cx)));
    }

    /// Whether the broker has no part in a request.
    fn serves(self, op: Option<Op>, words: Words, is_in_vfork: bool) -> bool {
        match op {
            Some(Op::Protect) => {
                Protect::from_words(words).start < self.host.image.config.enclave_size
            }
            Some(Op::Restrict | Op::Retype | Op::Remove | Op::AddTcs) => true,
            Some(Op::Cpuid | Op::Timestamp | Op::SetProfileTimer | Op::Note) => true,
            Some(Op::Sleep | Op::Wake | Op::Yield | Op::AwaitUnlock | Op::Unlocked) => true,
            Some(Op::Syscall | Op::WholeSyscall) if !is_in_vfork => {
                let Syscall { number, a, .. } = Syscall::from_words(words);
                usage::is_the_jails(number, a)
            }
            _ => false,
        }
    }

    /// Does the jail's part of a request that the broker has served.
    fn finish_in_jail(self, thread: &HostThread, buffer: &mut OcallBuffer, op: Op) {
        let (_, words) = buffer.request();
        let outcome = match op {
            Op::Protect | Op::UnmapPublic | Op::MovePublic | Op::AttachPublic => {
                self.serve(thread, buffer, false);
                Ok(())
            }
            Op::MapPublic => death_watch::receive_from_broker().and_then(|file| {
                let MapPublic { start, size, prot, offset, .. } = MapPublic::from_words(words);
                self.host.window.map(start, size, prot, file.as_raw_fd(), offset)
            }),
            Op::Spawn => {
                let (broker_thread, start) =
                    (buffer.get(area::RESULT) as i32, named_buffer(buffer));
                self.spawn(Spawn::from_words(words).thread as u64, broker_thread, start)
                    .inspect_err(|_| self.leave(start))
                    .map(drop)
            }
            Op::BecomeLeader => return thread.broker_thread.store(self.broker, SeqCst),
            Op::ForgetProgram => timers::PROFILE.repeat_every(0),
            Op::Syscall | Op::WholeSyscall
                if Syscall::from_words(words).number == libc::SYS_sched_setaffinity as u64 =>
            {
                return cpu_time::copy_scheduling(thread.broker_thread.load(SeqCst));
            }
            Op::Syscall | Op::WholeSyscall => usage::finish_in_jail(self.host, self.broker, buffer),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            Outcome::of(Err(error)).leave_in(buffer);
        }
    }
}

/// The address of the buffer that the broker has just made.
fn named_buffer(buffer: &mut OcallBuffer) -> u64 {
    u64::read_from_bytes(buffer.service(8).expect("it has a word")).expect("that is a word")
}
