//! The OCALLs that neither wait nor change what the thread does next.

use crate::os::{area::Area, call, process, relay, timers, title, view::View};
use crate::profile::recorder;
use crate::threads::{self, HostThread};
use crate::{Host, Role, children, clocks, ending, jail, policy, quoting, signed, symbols, views};
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area};
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use rustix::fs::{Mode, OFlags};
use std::io;
use std::ops::Range;
use std::os::fd::{IntoRawFd, RawFd};
use zerocopy::IntoBytes;

fn invalid() -> io::Error {
    io::Error::from_raw_os_error(libc::EINVAL)
}

pub fn serve(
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
        Op::OpenView | Op::CheckExecutable | Op::ShowProgram | Op::FileSteps => {
            Some(first as RawFd)
        }
        Op::RealPath => Some(second as RawFd).filter(|fd| *fd >= host.hidden.limit()),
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
        Op::Abort if third == 1 => ending::end_run(host, &text(area, second)?),
        Op::Abort => ending::abort(host, first as u8, &text(area, second)?),
        Op::Log => host.hidden.say(&text(area, first)?),
        Op::LogPlace => {
            let both = area.service(first.saturating_add(second))?.to_vec();
            let (text, path) = both.split_at(first as usize);
            let place =
                symbols::describe(host.hidden, &host.surroundings.base_directory, path, third);
            host.hidden.say(&(String::from_utf8_lossy(text).into_owned() + &place));
        }
        Op::Cpuid => {
            let answer = std::arch::x86_64::__cpuid_count(first as u32, second as u32);
            area.leave([answer.eax, answer.ebx, answer.ecx, answer.edx].as_bytes());
        }
        Op::Timestamp => area.leave(call::timestamp().as_bytes()),
        Op::SampleClock => area.leave(clocks::sample(first)?.as_bytes()),
        Op::QuoteTarget => quoting::leave_target(host, area)?,
        Op::Quote => return quoting::leave_quote(host, area),
        Op::ReadCatalog => signed::leave_catalog(host, area, first, second)?,
        Op::FileSteps => signed::do_steps(host, area, first as RawFd, second)?,
        Op::Denied => return signed::explain_denial(host, area, [first, second, third]),
        Op::CgroupLimits => {
            area.leave(host.hidden.lifted(|| Ok(signed::cgroups::limits()))?.as_bytes())
        }
        Op::FetchKeys => return signed::leave_keys(host, area, first),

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

        Op::RealPath | Op::Incident | Op::Evidence | Op::Times | Op::Memory => {
            return policy::services::serve(host, area, op, args);
        }

        Op::Note | Op::DescribeFrame => return recorder::serve(host, thread, area, op, args),

        Op::MapPublic => {
            descriptor.map_or(Ok(()), |fd| policy::services::charge_mapping(host, fd, second))?;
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
            policy::services::charge(host, third)?;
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
            let flags = OFlags::from_bits_retain(second as u32);
            let (path, mode) =
                (area.service(first)?.to_vec(), Mode::from_bits_retain(third as u32));
            let pin = policy::services::pin_hidden(host, area, &path, fourth as usize, flags)?;
            let (path, root_length, flags) = match &pin {
                None => (path, fourth as usize, flags),
                Some(pin) if fourth != 0 => {
                    ([&pin.path(), &path[fourth as usize..]].concat(), pin.path().len(), flags)
                }
                Some(pin) if pin.name.is_some() => (pin.path(), 0, flags | OFlags::NOFOLLOW),
                Some(pin) => (pin.path(), 0, flags),
            };
            let [file] =
                host.hidden.open(|| Ok([signed::open(&path, root_length, flags, mode)?]))?;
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
        Op::Raise => {
            let info = area.service(area::SIGINFO_SIZE)?.to_vec();
            relay::raise(&info, first != 0)?
        }
        Op::PendingSignals => return Ok(relay::pending_now()),
        Op::SetProfileTimer => timers::PROFILE.repeat_every(first as i64)?,

        Op::Wake => {
            let others = area.service(second.saturating_mul(2))?.as_chunks().0.iter();
            // A thread may have ended since, woken by something else.
            let all =
                [first].into_iter().chain(others.map(|index| u16::from_ne_bytes(*index).into()));
            all.filter_map(|index| host.threads.get(index).ok()).for_each(|sleeper| {
                sleeper.track.note_wake_by(host, &thread.track);
                sleeper.wake();
            });
        }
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
            thread.track.note_program(host, first as RawFd);
            host.hidden.show_program_file(first as RawFd)?;
            host.hidden.lifted(|| title::show(strings, second))?;
        }
        // The caller serves these, where they have a meaning.
        Op::Syscall | Op::WholeSyscall | Op::WaitSignal | Op::PublicFutex | Op::Sleep => {
            return Err(invalid());
        }
        Op::ExitThread | Op::BecomeLeader | Op::Fork | Op::EndVfork => return Err(invalid()),
        Op::OfferedSyscall | Op::Stream => return Err(invalid()),
    }
    Ok(0)
}

fn in_enclave(host: &Host, start: u64, size: u64) -> io::Result<Range<u64>> {
    let end = start.checked_add(size).filter(|end| *end <= host.image.config.enclave_size);
    Ok(start..end.ok_or_else(invalid)?)
}
