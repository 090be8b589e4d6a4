//! The parts of `execve` that concern the host's process.

use super::{Context, views};
use crate::os::{cmdline, errno, process, timers};
use ratel_abi::ocall::{CheckExecutable, CloseOnExec, ForgetProgram, ShowProgram};
use std::io;
use std::os::fd::RawFd;

pub fn check_executable(
    cx: &mut Context,
    CheckExecutable { fd }: CheckExecutable,
) -> io::Result<()> {
    if process::is_being_written(fd) { errno(libc::ETXTBSY) } else { views::describe(cx, fd) }
}

pub fn forget_program(cx: &mut Context, _: ForgetProgram) -> io::Result<()> {
    cx.host.executed.set(std::process::id(), true);
    process::delete_timers();
    timers::PROFILE.forget();
    process::apply_exec_credentials()
}

pub fn show_program(cx: &mut Context, request: ShowProgram) -> io::Result<()> {
    let (host, ShowProgram { fd, arguments_length, environment_length }) = (cx.host, request);
    let strings =
        cx.buffer.call_buffer().get(..arguments_length.saturating_add(environment_length));
    let Some(strings) = strings.map(<[u8]>::to_vec) else { return errno(libc::EINVAL) };
    cx.thread.track.note_program(host.recording, fd);
    host.hidden.show_program_file(fd)?;
    host.hidden.with_limit_raised(|| cmdline::show(strings, arguments_length as u64))
}

pub fn close_on_exec(cx: &mut Context, request: CloseOnExec) -> io::Result<()> {
    close_on_exec_with(cx, request, process::close)
}

pub fn close_on_exec_with(
    cx: &mut Context,
    CloseOnExec { count }: CloseOnExec,
    close: impl Fn(RawFd) -> io::Result<()>,
) -> io::Result<()> {
    let mut list = cx.buffer.descriptors(count)?.to_vec();
    for fd in &mut list {
        if *fd >= cx.host.hidden.limit() || !process::closes_on_exec(*fd) {
            *fd = -1;
            continue;
        }
        // As on Linux, it is gone even if closing fails.
        let _ = close(*fd);
    }
    cx.buffer.descriptors(count)?.copy_from_slice(&list);
    Ok(())
}
