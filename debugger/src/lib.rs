//! Serves gdb's remote protocol for the processes of a run. It lives in a helper process on the
//! host, and is to the enclaves' stopped threads what `gdbserver` is to `ptrace`.
//!
//! [`inferiors`] knows the processes, and [`execution`] decides which of their threads run. The
//! [`session`] answers gdb's packets about those, and leaves memory, registers, breakpoints and
//! files to `gdbstub`, which knows only one process.
#![forbid(unsafe_code)]

mod execution;
mod files;
mod inferiors;
mod listener;
mod packets;
mod registers;
mod session;
mod signals;
mod target;
mod tls;

pub use files::Locate;
pub use listener::Listener;

use inferiors::Inferiors;
use packets::Gdb;
use ratel_host::helper_process;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// Gives the helper's socket, for the run.
pub fn start(listener: Listener, locate: Locate) -> io::Result<OwnedFd> {
    let kept = [libc::STDERR_FILENO, listener.as_fd().as_raw_fd()];
    helper_process::start(c"ratel-gdb", &kept, |socket| {
        let mut inferiors = Inferiors::new(socket);
        if let Some(gdb) = wait_for_gdb(&mut inferiors, listener) {
            session::Session::new(gdb, inferiors, locate).run();
        }
    })
}

/// `None` if the run ends first.
fn wait_for_gdb(inferiors: &mut Inferiors, listener: Listener) -> Option<Gdb> {
    let (mut has_started, mut caller) = (false, None::<Gdb>);
    let gdb = loop {
        if inferiors.is_over() {
            break None;
        } else if !has_started && inferiors.adopt_first() {
            has_started = true;
            let _ = writeln!(io::stderr(), "ratel: waiting for gdb: target remote {listener}");
            // Whoever reads the run's stderr must not wait for this process.
            let _ = File::open("/dev/null").map(rustix::stdio::dup2_stderr);
        }
        let awaited = [has_started.then(|| listener.as_fd()), caller.as_ref().map(AsFd::as_fd)];
        match inferiors.take_news(None, &Vec::from_iter(awaited.into_iter().flatten()))[..] {
            // A connection that says nothing, such as a probe of the port, does not count.
            [_, true] if caller.as_mut().is_some_and(Gdb::fill) => break caller,
            [_, true] => caller = None,
            [true, ..] => caller = listener.accept().ok().map(Gdb::new),
            _ => {}
        }
    };
    listener.close();
    gdb
}
