//! For a command that runs the program as its child.

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const FORWARDED: [i32; 8] = [SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];

pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default() as u8
}

pub struct SignalForwarder(SignalsInfo<WithOrigin>);

impl SignalForwarder {
    pub fn catch() -> io::Result<Self> {
        SignalsInfo::new(FORWARDED.into_iter().chain([SIGCHLD])).map(Self)
    }

    /// Waits until a child has changed or a signal has come, and passes that on. Gives those that are
    /// not from the child itself.
    pub fn wait(&mut self, child: Option<Pid>) -> Vec<i32> {
        let mut from_outside = Vec::new();
        for received in self.0.wait().filter(|received| received.signal != SIGCHLD) {
            let sender = received.process.and_then(|process| Pid::from_raw(process.pid));
            if child.is_none() || sender != child {
                from_outside.push(received.signal);
                // A terminal signals the child itself.
                let signal =
                    Signal::from_named_raw(received.signal).filter(|_| received.process.is_some());
                child.zip(signal).map(|(child, signal)| kill_process(child, signal));
            }
        }
        from_outside
    }

    /// Reaps every child that ends, until this one does. Gives its wait status.
    pub fn reap_until(&mut self, child: Pid) -> i32 {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == child => return status.as_raw(),
                Ok(Some(_)) => {}
                Ok(None) => _ = self.wait(Some(child)),
                Err(_) => return 0,
            }
        }
    }

    pub fn pending(&mut self) -> impl Iterator<Item = i32> {
        self.0.pending().map(|received| received.signal).filter(|signal| *signal != SIGCHLD)
    }
}
