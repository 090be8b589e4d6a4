//! Serves one OCALL. It takes offsets and ranges from the enclave, and checks each.

use crate::os::area::Area;
use crate::os::call::{self, Outcome};
use crate::os::{relay, view::View};
use crate::threads::{self, HostThread};
use crate::{Host, ending, views};
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area, status, timeout};
use ratel_sgx_arch::secinfo;
use ratel_syscalls::Call;
use rustix::fs::{Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::IntoBytes;

fn invalid() -> io::Error {
    io::Error::from_raw_os_error(libc::EINVAL)
}

/// Breaks when the thread has ended.
pub fn serve(host: &'static Host, thread: &HostThread, area: &mut Area) -> ControlFlow<()> {
    let args: [u64; 7] = std::array::from_fn(|index| area.get(area::ARGS + 8 * index as u64));
    let op = Op::from_number(area.get(area::OP));
    relay::apply_mask(area);
    let outcome = match op {
        #[cfg(feature = "test-hooks")]
        _ if crate::hostile::shirks(op) => Outcome::of(Ok(0)),
        Some(Op::ExitThread) => return ControlFlow::Break(()),
        Some(op @ (Op::Syscall | Op::WholeSyscall)) => system_call(area, args, op == Op::Syscall),
        Some(Op::WaitSignal) => relay::wait_for(area, args[0], args[1] as i64),
        Some(op) => Outcome::of(service(host, thread, area, op, args)),
        None => Outcome::of(Err(io::Error::from_raw_os_error(libc::ENOSYS))),
    };
    area.set(area::RESULT, outcome.result as u64);
    area.set(area::STATUS, outcome.status);
    #[cfg(feature = "test-hooks")]
    crate::hostile::after_ocall(host, area, op, args);
    ControlFlow::Continue(())
}

fn system_call(area: &mut Area, [number, args @ ..]: [u64; 7], interruptible: bool) -> Outcome {
    let resolved = match ratel_syscalls::host::resolve(&Call { number, args }, area.call_buffer()) {
        Ok(resolved) => resolved,
        Err(errno) => return Outcome { result: errno.to_result(), status: status::DONE },
    };
    let outcome = call::make_resolved(&resolved, interruptible.then(|| area.attention()));
    resolved.finish(area.call_buffer());
    outcome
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
        Ok::<_, io::Error>(String::from_utf8_lossy(area.service(length)?).into_owned())
    };
    match op {
        Op::Exit => {
            let report = area.call_buffer().get(..second as usize).and_then(messages::decode);
            ending::finish(host, first as i32, &report.unwrap_or_default())
        }
        Op::Abort => ending::abort(host, first as u8, &text(area, second)?),
        Op::Log => host.hidden.say(&text(area, first)?),
        Op::Cpuid => {
            let answer = std::arch::x86_64::__cpuid_count(first as u32, second as u32);
            area.leave([answer.eax, answer.ebx, answer.ecx, answer.edx].as_bytes());
        }
        Op::Timestamp => area.leave(call::timestamp().as_bytes()),

        Op::Protect if first >= host.config.enclave_size => {
            host.window.protect(first, second, third)?
        }
        Op::Protect => host.enclave.protect(in_enclave(host, first, second)?, third as i32)?,
        Op::Restrict => {
            host.enclave.restrict_permissions(in_enclave(host, first, second)?, third)?
        }
        Op::Retype => {
            let range = in_enclave(host, first, second)?;
            host.enclave.modify_types(range.clone(), third)?;
            if third == secinfo::TCS {
                host.enclave.protect(range, libc::PROT_READ | libc::PROT_WRITE)?;
            }
        }
        Op::Remove => host.enclave.remove_pages(in_enclave(host, first, second)?)?,
        Op::AddTcs => host.tcs_pool.give(first),

        Op::MapPublic => {
            host.window.map(first, second, third, fourth as RawFd, fifth)?;
            if fourth as RawFd >= 0 {
                views::describe(fourth as RawFd, area.service(area::SERVICE_SIZE)?)?;
            }
        }
        Op::UnmapPublic => host.window.unmap(first, second)?,
        Op::MovePublic => host.window.remap(first, second, third, fourth)?,
        Op::SyncPublic => host.window.sync(first, second, third)?,

        Op::OpenView => {
            let view = View::open(first as RawFd, second, third, fourth as i32, fifth != 0)?;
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
        Op::CloseView => host.views.close(first),
        Op::OpenHidden => {
            let flags = OFlags::from_bits_retain(second as u32) | OFlags::NOCTTY;
            let file = rustix::fs::open(
                &*area.service(first)?,
                flags,
                Mode::from_bits_retain(third as u32),
            )?;
            return Ok(host.hidden.hide(file)?.into_raw_fd() as u64);
        }

        Op::SetDisposition => relay::set_disposition(&host.platform, first as i32, second, third)?,
        Op::SyncSignals => {}
        Op::Raise => relay::raise(area.service(area::SIGINFO_SIZE)?, first != 0)?,
        Op::PendingSignals => return Ok(relay::pending_now()),
        Op::SetProfileTimer => relay::set_profile_timer(first as i64)?,

        Op::Sleep => return sleep(thread, area, first, second as i64),
        Op::Wake => host.threads.get(first)?.wake(),
        Op::Yield => std::thread::yield_now(),
        Op::Interrupt => host.threads.get(first)?.interrupt(),
        Op::Spawn => {
            let (tid, extent) = threads::spawn(host, first, area.get(area::BLOCKED))?;
            area.leave(extent.as_bytes());
            return Ok(tid as u64);
        }
        Op::Syscall | Op::WholeSyscall | Op::WaitSignal | Op::ExitThread => {
            unreachable!("served by the caller")
        }
    }
    Ok(0)
}

fn in_enclave(host: &Host, start: u64, size: u64) -> io::Result<Range<u64>> {
    let end = start.checked_add(size).filter(|end| *end <= host.config.enclave_size);
    Ok(start..end.ok_or_else(invalid)?)
}

fn sleep(thread: &HostThread, area: &Area, clock: u64, nanoseconds: i64) -> io::Result<u64> {
    let deadline = match clock {
        timeout::NONE => None,
        timeout::RELATIVE => {
            let now = clock_gettime(ClockId::Monotonic);
            Some(nanoseconds.saturating_add(now.tv_sec * 1_000_000_000 + now.tv_nsec))
        }
        _ => Some(nanoseconds),
    };
    let outcome =
        call::sleep(&thread.event, deadline, clock == timeout::REALTIME, area.attention());
    if thread.event.swap(0, SeqCst) == 0 && outcome.result == -i64::from(libc::ETIMEDOUT) {
        return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
    }
    Ok(deadline.unwrap_or(0) as u64)
}
