//! Serves one OCALL. It takes offsets and ranges from the enclave, and checks each.

use crate::children::{self, Birth, Forked};
use crate::os::call::{self, Outcome};
use crate::os::{alarm, area::Area, relay};
use crate::threads::HostThread;
use crate::watch::Outlook;
use crate::{Host, Role, errno, policy, services, streams, watch};
use ratel_abi::ocall::{Op, area, timeout};
use ratel_syscalls::{Call, Errno, host::Resolved};
use rustix::time::{ClockId, clock_gettime};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::IntoBytes;

/// What a host thread does after an OCALL.
pub enum Step {
    Continue,
    End,
    BecomeLeader,
    /// Its requests come through this area for now.
    Lend(Area),
    Reclaim,
    /// It is now the only thread of a new process, which does not have the area.
    Born(Birth),
}

pub fn serve(
    host: &'static Host,
    thread: &HostThread,
    area: &mut Area,
    longest_sleep: Option<Duration>,
) -> Step {
    let ((op, args), mut step) = (area.request(), Step::Continue);
    area.set(area::BEGAN, now(ClockId::MonotonicCoarse) as u64);
    let outcome = match op {
        #[cfg(feature = "test-hooks")]
        _ if crate::hostile::shirks(host, thread, area, op, args) => Outcome::of(Ok(0)),
        Some(Op::ExitThread) => return Step::End,
        Some(Op::BecomeLeader) => return Step::BecomeLeader,
        Some(Op::Fork) => {
            let kept = area.descriptors(args[1]).map(|kept| kept.to_vec());
            let lender = Some(&*area).filter(|_| args[0] == 1);
            let place = policy::services::admit_child(host, area);
            match kept.and_then(|kept| children::fork(host, thread, lender, &kept, place?)) {
                Ok(Forked::Child(birth)) => return Step::Born(birth),
                Ok(Forked::Parent { child, lent }) => {
                    if let Some(lent) = lent {
                        area.leave(lent.extent().as_bytes());
                        step = Step::Lend(lent);
                    } else {
                        relay::apply_mask(area);
                        host.watcher
                            .as_ref()
                            .inspect(|it| it.send(watch::Use::Fork, PathBuf::new()));
                    }
                    Outcome::of(Ok(child.as_raw_pid() as u64))
                }
                Err(error) => {
                    relay::apply_mask(area);
                    Outcome::of(Err(error))
                }
            }
        }
        Some(op @ (Op::Syscall | Op::WholeSyscall)) => {
            system_call(host, thread, area, args, op == Op::Syscall)
                .unwrap_or_else(|error| Outcome::of(Err(error)))
        }
        Some(Op::Stream) => {
            streams::serve(host, area, args).unwrap_or_else(|error| Outcome::of(Err(error)))
        }
        Some(Op::WaitSignal) => relay::wait_for(area, args[0], args[1] as i64),
        Some(Op::PublicFutex) => host.window.futex(args, area.attention()),
        Some(Op::Sleep) => Outcome::of(sleep(thread, area, args[0], args[1] as i64, longest_sleep)),
        Some(op) => Outcome::of(services::serve(host, thread, area, op, args)),
        None => Outcome::of(Err(io::Error::from_raw_os_error(libc::ENOSYS))),
    };
    if let Some(op) = op.filter(|_| host.is_watched() && outcome.has_succeeded()) {
        let text = area.service(area::SERVICE_SIZE).expect("that is its size");
        host.tell_of(thread, watch::after_service(op, args, text));
    }
    // The program must not see that another of the run's processes has been ended.
    alarm::end_if_raised();
    outcome.leave_in(area);
    #[cfg(feature = "test-hooks")]
    crate::hostile::after_ocall(host, area, op, args);
    step
}

fn system_call(
    host: &Host,
    thread: &HostThread,
    area: &mut Area,
    [number, args @ ..]: [u64; 7],
    interruptible: bool,
) -> io::Result<Outcome> {
    let mut request = Call { number, args };
    if let Role::Broker(broker) = &host.role {
        broker.adjust(&mut request)?;
    }
    let mut resolved = ratel_syscalls::host::resolve(&request, area.call_buffer())
        .or_else(|Errno(code)| errno(code.into()))?;
    let extent = resolved.extent();
    let attempt = host.is_watched().then(|| watch::attempt(&request, area.call_buffer()));
    let survey = host.watcher.as_ref().filter(|watcher| watcher.is_for_init).zip(attempt.as_ref());
    let outlook =
        survey.map(|(it, attempt)| Outlook::of(host, it, &request, attempt)).transpose()?;
    area.shrink_towards(extent);
    let attention = interruptible.then(|| area.attention());
    let make = |resolved: &Resolved| {
        #[cfg(feature = "test-hooks")]
        if let Some(outcome) = crate::hostile::dawdles(area, &request) {
            return outcome;
        }
        call::make_resolved(resolved, attention)
    };
    // The calls that a jail makes by itself reach nothing.
    let enforcer = host.enforcer.as_ref().filter(|_| !matches!(host.role, Role::Jail(_)));
    let make = |resolved: &mut Resolved| match enforcer {
        Some(it) => it.pass(&policy::Request::new(host, area, number, attention), resolved, make),
        None => make(resolved),
    };
    let outcome = match &host.guard {
        Some(guard) => guard.pass(&mut resolved, make)?,
        None => make(&mut resolved),
    };
    if let (Role::Broker(broker), true) = (&host.role, outcome.has_succeeded()) {
        broker.note(&request);
    }
    if let Some(outlook) = outlook {
        host.tell_of(thread, outlook.after(&outcome));
    }
    if let Some(attempt) = attempt {
        host.tell_of(thread, watch::after_call(attempt, &outcome));
    }
    if let Some(watcher) = host.watcher.as_ref().filter(|_| watch::passes_a_pipe(&resolved)) {
        watcher.send(watch::Use::PassPipe, PathBuf::new());
    }
    if host.rings.is_some() {
        area.set(area::COPIED, resolved.bytes_copied(&request, outcome.result));
    }
    resolved.finish(area.call_buffer());
    if number == libc::SYS_vmsplice as u64 && outcome.result > 0 {
        // The pipe holds these very pages, which the next call must not write.
        area.give_up(0..extent);
    }
    Ok(outcome)
}

fn now(clock: ClockId) -> i64 {
    let now = clock_gettime(clock);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

fn sleep(
    thread: &HostThread,
    area: &Area,
    clock: u64,
    nanoseconds: i64,
    longest: Option<Duration>,
) -> io::Result<u64> {
    let realtime = clock == timeout::REALTIME;
    let measure = if realtime { ClockId::Realtime } else { ClockId::Monotonic };
    let from_now = |nanoseconds: i64| nanoseconds.saturating_add(now(measure));
    let deadline = match clock {
        timeout::NONE => None,
        timeout::RELATIVE => Some(from_now(nanoseconds)),
        _ => Some(nanoseconds),
    };
    let end =
        longest.map(|time| from_now(time.as_nanos() as i64)).into_iter().chain(deadline).min();
    let outcome = call::sleep(&thread.event, end, realtime, area.attention());
    let timed_out = outcome.result == -i64::from(libc::ETIMEDOUT) && end == deadline;
    if thread.event.swap(0, SeqCst) == 0 && timed_out {
        return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
    }
    Ok(deadline.unwrap_or(0) as u64)
}
