//! Ratel as process 1 of a container. Linux would keep default signals from a program there, and leave it
//! all orphans. So the program runs as a child, and this process is its `init`.

use crate::commands::forward_signals::{SignalForwarder, shell_status};
use crate::util::failure::Failure;
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, getpid, wait};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};
use std::{thread, time::Duration};

const EVERY_OTHER_PROCESS: i32 = -1;
/// As long as Kubernetes waits by default.
const TIME_TO_DRAIN: Duration = Duration::from_secs(30);

/// Gives the program's exit status, or `None` in the process that is to run it.
pub fn serve_as_init() -> Result<Option<u8>, Failure> {
    let cannot_start = |error| {
        Failure::new(
            format_args!("cannot start the program as a child of process 1: {error}"),
            "raise the container's limit on processes",
        )
    };
    if getpid() != Pid::INIT {
        return Ok(None);
    }
    let Some(program) = ratel_host::fork().map_err(cannot_start)? else { return Ok(None) };
    let mut forwarder = SignalForwarder::catch().map_err(cannot_start)?;
    let status = shell_status(ExitStatus::from_raw(forwarder.reap_until(program)));

    // Linux kills the others when this process ends, so they are asked first.
    for signal in [libc::SIGTERM, libc::SIGCONT] {
        let _ = ratel_host::kill(EVERY_OTHER_PROCESS, signal);
    }
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(TIME_TO_DRAIN);
        process::exit(status.into())
    });
    while matches!(wait(WaitOptions::empty()), Ok(_) | Err(Errno::INTR)) {}
    Ok(Some(status))
}
