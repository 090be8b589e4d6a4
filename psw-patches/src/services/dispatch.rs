//! Takes a request out of a thread's buffer, hands it to its family, and leaves the answer there.

use super::{Host, cpu, enclave_memory, exec, files, log, profile, public_memory, quoting};
use super::{signals, signed, streams, syscalls, threads, views, watch};
use crate::enclave::threads::HostThread;
use crate::os::{abort_pipe, call::Outcome, errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Op, area};
use rustix::time::ClockId;
use std::io;

/// One request. Its arguments are a copy, which the enclave cannot change after a check.
pub struct Ocall<'a> {
    pub host: &'static Host,
    pub thread: &'a HostThread,
    pub buffer: &'a mut OcallBuffer,
    pub op: Op,
    pub args: [u64; 7],
    /// Whether the thread is running its `vfork` child's code.
    pub is_in_vfork: bool,
}

/// Has `serve` see to the request in `buffer`. If that gives no outcome, the buffer is left alone.
pub fn answer(
    host: &'static Host,
    thread: &HostThread,
    buffer: &mut OcallBuffer,
    is_in_vfork: bool,
    serve: impl FnOnce(&mut Ocall) -> Option<io::Result<Outcome>>,
) {
    let (op, args) = buffer.request();
    buffer.set(area::BEGAN, cpu::now(ClockId::MonotonicCoarse) as u64);
    let result = match op {
        #[cfg(feature = "test-hooks")]
        _ if super::hostile::skips_ocall(host, thread, buffer, op, args) => {
            Some(Ok(Outcome::of(Ok(0))))
        }
        Some(op) => serve(&mut Ocall { host, thread, buffer, op, args, is_in_vfork }),
        None => Some(errno(libc::ENOSYS)),
    };
    let Some(result) = result else { return };
    let outcome = result.unwrap_or_else(|error| Outcome::of(Err(error)));
    if let Some(op) = op.filter(|_| host.is_watched() && outcome.has_succeeded()) {
        let text = buffer.service(area::SERVICE_SIZE).expect("that is its size");
        host.record_uses(thread, watch::after_service(op, args, text));
    }
    // The program must not see that another of the run's processes has been ended.
    abort_pipe::end_if_raised();
    outcome.leave_in(buffer);
    #[cfg(feature = "test-hooks")]
    super::hostile::after_ocall(host, buffer, op, args);
}

pub fn serve(ocall: &mut Ocall) -> io::Result<Outcome> {
    use Op::*;
    let value = match ocall.op {
        // A signal can cut these short.
        Syscall | WholeSyscall => {
            return syscalls::serve(ocall, |_, resolved, make| Ok(make(resolved)));
        }
        Stream => return streams::serve(ocall.host, ocall.buffer, ocall.args),
        WaitSignal => return Ok(signals::wait(ocall)),
        PublicFutex => return Ok(public_memory::futex(ocall)),

        Abort | Log | LogPlace => log::serve(ocall),
        Cpuid | Timestamp | SampleClock => cpu::serve(ocall),
        Protect if ocall.args[0] >= ocall.host.image.config.enclave_size => {
            public_memory::serve(ocall)
        }
        Protect | Restrict | Retype | Remove | AddTcs => enclave_memory::serve(ocall),
        MapPublic | UnmapPublic | MovePublic | SyncPublic => public_memory::serve(ocall),
        AttachPublic | PunchPublic | ProbePublic => public_memory::serve(ocall),
        OpenView | ReadView | WriteView | SyncView => views::serve(ocall),
        CloseView | PunchView | ProbeView => views::serve(ocall),
        OpenHidden | FileSteps => files::serve(ocall),
        QuoteTarget | Quote => quoting::serve(ocall),
        ReadCatalog | Denied | FetchKeys | CgroupLimits => signed::serve(ocall),
        SetDisposition | SyncSignals | Raise | PendingSignals | SetProfileTimer => {
            signals::serve(ocall)
        }
        Sleep | Wake | Yield | Interrupt => threads::serve(ocall),
        CheckExecutable | CloseOnExec | ForgetProgram | ShowProgram => exec::serve(ocall),
        Note | DescribeFrame => profile::serve(ocall),

        // The layers above serve these, where they have a meaning.
        RealPath | Incident | Evidence | Times | Memory => errno(libc::EINVAL),
        Exit | Spawn | ExitThread | BecomeLeader | OfferedSyscall => errno(libc::EINVAL),
        Fork | EndVfork | Send | Receive | HangUp => errno(libc::EINVAL),
    };
    Ok(Outcome::of(value))
}
