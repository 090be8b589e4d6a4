//! The parts of `execve` that concern the host's process.

use super::{Ocall, views};
use crate::os::{cmdline, errno, process, timers};
use ratel_abi::ocall::{Op, area};
use std::io;
use std::os::fd::RawFd;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, thread, op, args: [first, second, third, ..], .. } = *ocall;
    match op {
        Op::CheckExecutable if process::is_being_written(first as RawFd) => {
            return errno(libc::ETXTBSY);
        }
        Op::CheckExecutable => {
            views::describe(first as RawFd, ocall.buffer.service(area::SERVICE_SIZE)?)?
        }
        Op::CloseOnExec => close_on_exec(ocall, process::close)?,
        Op::ForgetProgram => {
            process::delete_timers();
            timers::PROFILE.forget();
            process::apply_exec_credentials()?;
        }
        Op::ShowProgram => {
            let strings = ocall.buffer.call_buffer().get(..second.saturating_add(third) as usize);
            let Some(strings) = strings.map(<[u8]>::to_vec) else { return errno(libc::EINVAL) };
            thread.track.note_program(host.recording, first as RawFd);
            host.hidden.show_program_file(first as RawFd)?;
            host.hidden.with_limit_raised(|| cmdline::show(strings, second))?;
        }
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

pub fn close_on_exec(ocall: &mut Ocall, close: impl Fn(RawFd) -> io::Result<()>) -> io::Result<()> {
    let count = ocall.args[0];
    let mut list = ocall.buffer.descriptors(count)?.to_vec();
    for fd in &mut list {
        if *fd >= ocall.host.hidden.limit() || !process::closes_on_exec(*fd) {
            *fd = -1;
            continue;
        }
        // As on Linux, it is gone even if closing fails.
        let _ = close(*fd);
    }
    ocall.buffer.descriptors(count)?.copy_from_slice(&list);
    Ok(())
}
