//! Serves one OCALL. It takes offsets and ranges from the enclave, and checks each.

use crate::children::{self, Birth, Forked};
use crate::os::area::Area;
use crate::os::call::{self, Outcome};
use crate::os::{process, relay, timers, title, view::View};
use crate::threads::{self, HostThread};
use crate::{Host, Role, ending, errno, jail, symbols, views};
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area, timeout};
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use ratel_syscalls::{Call, Errno};
use rustix::fs::{Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};
use std::io;
use std::ops::Range;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::IntoBytes;

fn invalid() -> io::Error {
    io::Error::from_raw_os_error(libc::EINVAL)
}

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
            match kept.and_then(|kept| children::fork(host, thread, lender, &kept)) {
                Ok(Forked::Child(birth)) => return Step::Born(birth),
                Ok(Forked::Parent { child, lent }) => {
                    if let Some(lent) = lent {
                        area.leave(lent.extent().as_bytes());
                        step = Step::Lend(lent);
                    } else {
                        relay::apply_mask(area);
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
            system_call(host, area, args, op == Op::Syscall)
                .unwrap_or_else(|error| Outcome::of(Err(error)))
        }
        Some(Op::WaitSignal) => relay::wait_for(area, args[0], args[1] as i64),
        Some(Op::PublicFutex) => host.window.futex(args, area.attention()),
        Some(Op::Sleep) => Outcome::of(sleep(thread, area, args[0], args[1] as i64, longest_sleep)),
        Some(op) => Outcome::of(service(host, thread, area, op, args)),
        None => Outcome::of(Err(io::Error::from_raw_os_error(libc::ENOSYS))),
    };
    outcome.leave_in(area);
    #[cfg(feature = "test-hooks")]
    crate::hostile::after_ocall(host, area, op, args);
    step
}

fn system_call(
    host: &Host,
    area: &mut Area,
    [number, args @ ..]: [u64; 7],
    interruptible: bool,
) -> io::Result<Outcome> {
    let mut request = Call { number, args };
    if let Role::Broker(broker) = &host.role {
        broker.adjust(&mut request)?;
    }
    let resolved = ratel_syscalls::host::resolve(&request, area.call_buffer())
        .or_else(|Errno(code)| errno(code.into()))?;
    let extent = resolved.extent();
    area.shrink_towards(extent);
    let make = || {
        #[cfg(feature = "test-hooks")]
        if let Some(outcome) = crate::hostile::dawdles(area, &request) {
            return outcome;
        }
        call::make_resolved(&resolved, interruptible.then(|| area.attention()))
    };
    let outcome = match &host.guard {
        Some(guard) => guard.pass(&resolved, make)?,
        None => make(),
    };
    if let (Role::Broker(broker), true) = (&host.role, outcome.has_succeeded()) {
        broker.note(&request);
    }
    resolved.finish(area.call_buffer());
    if number == libc::SYS_vmsplice as u64 && outcome.result > 0 {
        // The pipe holds these very pages, which the next call must not write.
        area.give_up(0..extent);
    }
    Ok(outcome)
}

fn service(
    host: &'static Host,
    thread: &HostThread,
    area: &mut Area,
    op: Op,
    args: [u64; 7],
) -> io::Result<u64> {
    let [first, second, third, fourth, fifth, ..] = args;
    let text = |area: &mut Area, length| {
        let copy = area.service(length)?.to_vec();
        Ok::<_, io::Error>(String::from_utf8_lossy(&copy).into_owned())
    };
    let descriptor = match op {
        Op::MapPublic => Some(fourth as RawFd).filter(|fd| *fd >= 0),
        Op::OpenView | Op::CheckExecutable | Op::ShowProgram => Some(first as RawFd),
        _ => None,
    };
    let _held =
        host.guard.as_ref().zip(descriptor).map(|(guard, fd)| guard.hold(fd)).transpose()?;
    let enclave = || host.inside().map(|inside| &inside.enclave);
    match op {
        Op::Exit => {
            let report = area.call_buffer().get(..second as usize).map(<[u8]>::to_vec);
            let report = report.and_then(|report| messages::decode(&report));
            ending::finish(host, first as i32, &report.unwrap_or_default())
        }
        Op::Abort => ending::abort(host, first as u8, &text(area, second)?),
        Op::Log => host.hidden.say(&text(area, first)?),
        Op::LogPlace => {
            let both = area.service(first.saturating_add(second))?.to_vec();
            let (text, path) = both.split_at(first as usize);
            let place = symbols::describe(host.hidden, path, third);
            host.hidden.say(&(String::from_utf8_lossy(text).into_owned() + &place));
        }
        Op::Cpuid => {
            let answer = std::arch::x86_64::__cpuid_count(first as u32, second as u32);
            area.leave([answer.eax, answer.ebx, answer.ecx, answer.edx].as_bytes());
        }
        Op::Timestamp => area.leave(call::timestamp().as_bytes()),

        Op::Protect if first >= host.image.config.enclave_size => {
            host.window.protect(first, second, third)?
        }
        Op::Protect => enclave()?.protect(in_enclave(host, first, second)?, third as i32)?,
        Op::Restrict => enclave()?.restrict_permissions(in_enclave(host, first, second)?, third)?,
        Op::Retype => {
            let range = in_enclave(host, first, second)?;
            enclave()?.modify_types(range.clone(), third)?;
            if third == secinfo::TCS {
                enclave()?.protect(range, libc::PROT_READ | libc::PROT_WRITE)?;
            }
        }
        Op::Remove => enclave()?.remove_pages(in_enclave(host, first, second)?)?,
        Op::AddTcs => host.inside()?.tcs_pool.give(first),

        Op::MapPublic => {
            let map = |fd| host.window.map(first, second, third, fd, fifth);
            match &host.role {
                Role::Broker(_) => jail::map_for_both(host.hidden, descriptor, second, map)?,
                _ => map(fourth as RawFd)?,
            }
            if fourth as RawFd >= 0 {
                views::describe(fourth as RawFd, area.service(area::SERVICE_SIZE)?)?;
            }
        }
        Op::UnmapPublic => host.window.unmap(first, second)?,
        Op::MovePublic => host.window.remap(first, second, third, fourth)?,
        Op::SyncPublic => host.window.sync(first, second, third)?,
        Op::PunchPublic => host.window.punch(first, second)?,
        Op::ProbePublic => host.window.probe(first, area.service(second / PAGE_SIZE)?)?,
        Op::AttachPublic if matches!(&host.role, Role::Broker(it) if it.has_other_segments()) => {
            return Err(invalid());
        }
        Op::AttachPublic => host
            .window
            .attach([first, second, third, fourth], matches!(host.role, Role::Jail(_)))?,

        Op::OpenView => {
            let view = View::open(first as RawFd, second, third, fourth as i32, fifth != 0)?;
            if fifth != 0 {
                views::check_unshared(
                    host.hidden,
                    first as RawFd,
                    second..second.saturating_add(third),
                )?;
            }
            views::describe(first as RawFd, area.service(area::SERVICE_SIZE)?)?;
            return Ok(host.views.add(view));
        }
        Op::ReadView => {
            return host.views.with(first, |view| view.read(second, area.service(third)?));
        }
        Op::WriteView => {
            return host.views.with(first, |view| view.write(second, area.service(third)?));
        }
        Op::SyncView => return host.views.with(first, View::sync),
        Op::PunchView => return host.views.with(first, |view| view.punch(second, third)),
        Op::ProbeView => {
            let pages = area.service(third / PAGE_SIZE)?;
            return host.views.with(first, |view| view.probe(second, pages));
        }
        Op::CloseView => host.views.close(first),
        Op::OpenHidden => {
            let flags = OFlags::from_bits_retain(second as u32) | OFlags::NOCTTY;
            let (path, mode) =
                (area.service(first)?.to_vec(), Mode::from_bits_retain(third as u32));
            let [file] = host.hidden.open(|| Ok([rustix::fs::open(path, flags, mode)?]))?;
            let fd = file.into_raw_fd();
            host.guard.as_ref().inspect(|guard| guard.lend(fd));
            return Ok(fd as u64);
        }
        Op::CheckExecutable if process::is_being_written(first as RawFd) => {
            return Err(io::Error::from_raw_os_error(libc::ETXTBSY));
        }
        Op::CheckExecutable => views::describe(first as RawFd, area.service(area::SERVICE_SIZE)?)?,

        Op::SetDisposition => relay::set_disposition(&host.platform, first as i32, second, third)?,
        Op::SyncSignals => {}
        Op::Raise => relay::raise(&area.service(area::SIGINFO_SIZE)?.to_owned(), first != 0)?,
        Op::PendingSignals => return Ok(relay::pending_now()),
        Op::SetProfileTimer => timers::PROFILE.repeat_every(first as i64)?,

        Op::Wake => host.threads.get(first)?.wake(),
        Op::Yield => std::thread::yield_now(),
        Op::Interrupt => host.threads.get(first)?.interrupt(),
        Op::Spawn => {
            let (tid, extent) = threads::spawn(host, first, area.get(area::BLOCKED))?;
            area.leave(extent.as_bytes());
            return Ok(tid as u64);
        }

        Op::Send => thread.channel.send(area.service(first)?)?,
        Op::Receive => return Ok(thread.channel.receive(area.service(area::SERVICE_SIZE)?)? as u64),
        Op::HangUp => children::hang_up(thread, first == 1),
        Op::CloseOnExec => {
            let mut list = area.descriptors(first)?.to_vec();
            for fd in &mut list {
                if *fd >= host.hidden.limit() || !process::closes_on_exec(*fd) {
                    *fd = -1;
                    continue;
                }
                // As on Linux, it is gone even if closing fails.
                let _ = host.guard.as_ref().map_or_else(|| process::close(*fd), |it| it.close(*fd));
            }
            area.descriptors(first)?.copy_from_slice(&list);
        }
        Op::ForgetProgram => {
            process::delete_timers();
            timers::PROFILE.forget();
            process::settle_credentials()?;
        }
        Op::ShowProgram => {
            let strings = area.call_buffer().get(..second.saturating_add(third) as usize);
            let strings = strings.ok_or_else(invalid)?.to_vec();
            host.hidden.show_program_file(first as RawFd)?;
            host.hidden.lifted(|| title::show(strings, second))?;
        }
        // The caller serves these, where they have a meaning.
        Op::Syscall | Op::WholeSyscall | Op::WaitSignal | Op::PublicFutex | Op::Sleep => {
            return Err(invalid());
        }
        Op::ExitThread | Op::BecomeLeader | Op::Fork | Op::EndLoan => return Err(invalid()),
    }
    Ok(0)
}

fn in_enclave(host: &Host, start: u64, size: u64) -> io::Result<Range<u64>> {
    let end = start.checked_add(size).filter(|end| *end <= host.image.config.enclave_size);
    Ok(start..end.ok_or_else(invalid)?)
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
