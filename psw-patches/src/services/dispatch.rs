//! Takes a request out of a thread's buffer, hands it to its family, and leaves the answer there.

use super::{
    Host, coordinator, cpu, enclave_memory, exec, files, log, profile, public_memory, quoting,
};
use super::{cores, debugger};
use super::{remote_memory, signals, signed, streams, syscalls, threads, views, watch};
use crate::enclave::threads::HostThread;
use crate::os::{abort_pipe, call::Outcome, errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Ocall, Op, Protect, Words, area};
use rustix::time::ClockId;
use std::io;
use zerocopy::IntoBytes;

/// One request, and who has made it. Its arguments are a copy, which the enclave cannot change
/// after a check.
pub struct Context<'a> {
    pub host: &'static Host,
    pub thread: &'a HostThread,
    pub buffer: &'a mut OcallBuffer,
    pub op: Op,
    pub args: Words,
    /// Whether the thread is running its `vfork` child's code.
    pub is_in_vfork: bool,
}

impl Context<'_> {
    /// `R` must be the type of [`Self::op`].
    pub fn request<R: Ocall>(&self) -> R {
        assert_eq!(R::OP, self.op);
        R::from_words(self.args)
    }

    /// Decodes the request as the type that `handler` takes.
    pub fn call<R: Ocall, T: Into<Outcome>>(
        &mut self,
        handler: impl FnOnce(&mut Self, R) -> io::Result<T>,
    ) -> io::Result<Outcome> {
        handler(self, self.request()).map(T::into)
    }

    pub fn leave<R: Ocall>(&mut self, _: R, output: R::Output) -> io::Result<()> {
        self.buffer.leave(output.as_bytes());
        Ok(())
    }
}

/// Has `serve` see to the request in `buffer`. If that gives no outcome, the buffer is left alone.
pub fn answer(
    host: &'static Host,
    thread: &HostThread,
    buffer: &mut OcallBuffer,
    is_in_vfork: bool,
    serve: impl FnOnce(&mut Context) -> Option<io::Result<Outcome>>,
) {
    let (op, args) = buffer.request();
    buffer.set(area::BEGAN, cpu::now(ClockId::MonotonicCoarse) as u64);
    let result = match op {
        #[cfg(feature = "test-hooks")]
        _ if super::hostile::skips_ocall(host, thread, buffer, op, args) => {
            Some(Ok(Outcome::of(Ok(0))))
        }
        Some(op) => serve(&mut Context { host, thread, buffer, op, args, is_in_vfork }),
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

pub fn serve(cx: &mut Context) -> io::Result<Outcome> {
    match cx.op {
        Op::Syscall | Op::WholeSyscall => {
            syscalls::serve(cx, cx.syscall(), |_, resolved, make| Ok(make(resolved)))
        }
        Op::Abort => cx.call(log::abort),
        Op::Log => cx.call(log::log),
        Op::LogPlace => cx.call(log::log_place),
        Op::Cpuid => cx.call(cpu::cpuid),
        Op::Timestamp => cx.call(cpu::timestamp),
        Op::SampleClock => cx.call(cpu::sample_clock),

        Op::Protect if cx.request::<Protect>().start >= cx.host.image.config.enclave_size => {
            cx.call(public_memory::protect)
        }
        Op::Protect => cx.call(enclave_memory::protect),
        Op::Restrict => cx.call(enclave_memory::restrict),
        Op::Retype => cx.call(enclave_memory::retype),
        Op::Remove => cx.call(enclave_memory::remove),
        Op::AddTcs => cx.call(enclave_memory::add_tcs),

        Op::MapPublic => cx.call(public_memory::map),
        Op::UnmapPublic => cx.call(public_memory::unmap),
        Op::MovePublic => cx.call(public_memory::remap),
        Op::SyncPublic => cx.call(public_memory::sync),
        Op::AttachPublic => cx.call(public_memory::attach),
        Op::PublicFutex => cx.call(public_memory::futex),
        Op::PublicFutexes => cx.call(public_memory::wait_on_all),
        Op::PunchPublic => cx.call(public_memory::punch),
        Op::DiscardPublic => cx.call(public_memory::discard),
        Op::ProbePublic => cx.call(public_memory::probe),

        Op::OpenView => cx.call(views::open),
        Op::ReadView => cx.call(views::read),
        Op::WriteView => cx.call(views::write),
        Op::SyncView => cx.call(views::sync),
        Op::CloseView => cx.call(views::close),
        Op::PunchView => cx.call(views::punch),
        Op::ProbeView => cx.call(views::probe),

        Op::OpenHidden => cx.call(files::open_hidden),
        Op::StatWithoutLinks => cx.call(files::stat_without_links),
        Op::FileSteps => cx.call(files::do_steps),
        Op::Stream => cx.call(streams::serve),
        Op::QuoteTarget => cx.call(quoting::target),
        Op::Quote => cx.call(quoting::quote),
        Op::ReadCatalog => cx.call(signed::read_catalog),
        Op::Denied => cx.call(signed::explain_denial),
        Op::FetchKeys => cx.call(signed::key_server::fetch_keys),
        Op::AskKeyServer => cx.call(signed::key_server::ask),
        Op::KeyServerEvent => cx.call(signed::key_server::note_event),
        Op::Replica => cx.call(signed::key_server::replica),
        Op::CgroupLimits => cx.call(signed::cgroup_limits),

        Op::SetDisposition => cx.call(signals::set_disposition),
        // The mask has been applied already, as before every OCALL.
        Op::SyncSignals => Ok(().into()),
        Op::Raise => cx.call(signals::raise),
        Op::PendingSignals => cx.call(signals::pending),
        Op::WaitSignal => cx.call(signals::wait),
        Op::SetProfileTimer => cx.call(signals::set_profile_timer),
        Op::Sleep => cx.call(threads::sleep),
        Op::Wake => cx.call(threads::wake),
        Op::AwaitUnlock => cx.call(threads::await_unlock),
        Op::Unlocked => cx.call(threads::unlocked),
        Op::Yield => cx.call(threads::yield_now),
        Op::Interrupt => cx.call(threads::interrupt),

        Op::CheckExecutable => cx.call(exec::check_executable),
        Op::CloseOnExec => cx.call(exec::close_on_exec),
        Op::ForgetProgram => cx.call(exec::forget_program),
        Op::ShowProgram => cx.call(exec::show_program),
        Op::AskProcess => cx.call(remote_memory::ask),
        Op::AnswerProcess => cx.call(remote_memory::answer),
        Op::SendRequest => cx.call(coordinator::send_request),
        Op::ReceiveReply => cx.call(coordinator::receive_reply),
        Op::ServeRequests => cx.call(coordinator::serve_requests),

        Op::AskDebugger => cx.call(debugger::ask),
        Op::OpenCore => cx.call(cores::open),
        Op::WriteCore => cx.call(cores::write),

        Op::Note => cx.call(profile::note),
        Op::DescribeTarget => cx.call(profile::targets::describe),
        Op::DescribeFrame => cx.call(profile::describe_frame),

        // The layers above serve these, where they have a meaning.
        Op::RealPath | Op::Incident | Op::Evidence | Op::Times | Op::Memory => errno(libc::EINVAL),
        Op::Exit | Op::Spawn | Op::ExitThread | Op::BecomeLeader => errno(libc::EINVAL),
        Op::Fork | Op::EndVfork | Op::Send | Op::Receive | Op::HangUp => errno(libc::EINVAL),
        Op::OfferedSyscall | Op::StartCoordinator => errno(libc::EINVAL),
    }
}
