//! For a command that runs the program as its child.

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};
use std::io;

const PASSED_ON: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

pub struct Arrivals(SignalsInfo<WithOrigin>);

impl Arrivals {
    pub fn catch() -> io::Result<Self> {
        SignalsInfo::new(PASSED_ON.into_iter().chain([SIGCHLD])).map(Self)
    }

    /// Waits until a child has changed or a signal has come, and passes that on. Gives those that are
    /// not from the child itself.
    pub fn wait(&mut self, child: Option<Pid>) -> Vec<i32> {
        let mut from_outside = Vec::new();
        for arrival in self.0.wait().filter(|arrival| arrival.signal != SIGCHLD) {
            let sender = arrival.process.and_then(|process| Pid::from_raw(process.pid));
            if child.is_none() || sender != child {
                from_outside.push(arrival.signal);
                // A terminal signals the child itself.
                let signal =
                    Signal::from_named_raw(arrival.signal).filter(|_| arrival.process.is_some());
                child.zip(signal).map(|(child, signal)| kill_process(child, signal));
            }
        }
        from_outside
    }

    pub fn pending(&mut self) -> impl Iterator<Item = i32> {
        self.0.pending().map(|arrival| arrival.signal).filter(|signal| *signal != SIGCHLD)
    }
}
