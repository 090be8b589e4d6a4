//! Runs the program as a child, passes signals on to it, and collects what it does.

use crate::commands::forward_signals::{SignalForwarder, shell_status};
use crate::config::manifest::schema::Signal;
use crate::util::failure::{Failure, say};
use libc::{SIGINT, SIGTERM};
use ratel_abi::messages;
use ratel_host::watch::{Event, Use};
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, wait};
use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

/// A process that is ending already, such as the coordinator, is not worth a message.
const TIME_TO_END: Duration = Duration::from_millis(250);

/// Two paths of the greatest length, joined.
const LARGEST_EVENT: usize = 16 << 10;

pub struct Watched {
    /// As a shell would give it.
    pub status: u8,
    pub events: Vec<Event>,
    /// Those that came from outside.
    pub signals: BTreeSet<Signal>,
    pub was_interrupted: bool,
    pub processes: HashSet<u32>,
}

impl Watched {
    pub fn has_started(&self) -> bool {
        self.events.iter().any(|event| event.kind == Use::Run)
    }
}

/// `words` are those of `ratel run`. It lasts until the program's last process has ended.
pub fn watch(words: &[OsString]) -> Result<Watched, Failure> {
    supervise(words).map_err(cannot_watch)
}

pub fn cannot_watch(error: io::Error) -> Failure {
    Failure::new(
        format_args!("cannot watch the program: {error}"),
        "check that TMPDIR is a short path that you may write to, and that /proc is mounted",
    )
}

fn supervise(words: &[OsString]) -> io::Result<Watched> {
    let directory = tempfile::Builder::new().prefix("ratel-").tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
    let path = directory.path().join("s");
    let (socket, closer) = (UnixDatagram::bind(&path)?, UnixDatagram::unbound()?);
    closer.connect(&path)?;
    let collector = thread::spawn(move || collect(&socket));

    let mut forwarder = SignalForwarder::catch()?;
    set_child_subreaper(Some(getpid()))?;
    let mut child = Command::new(env::current_exe()?)
        .args(["run", "--watch"])
        .arg(&path)
        .args(words)
        .spawn()?;
    let (pid, mut signals) = (Pid::from_child(&child), BTreeSet::new());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break shell_status(status);
        }
        signals.extend(forwarder.wait(Some(pid)).into_iter().map(|it| Signal(it as u8)));
    };
    signals.extend(await_orphans(&mut forwarder));
    signals.extend(forwarder.pending().map(|it| Signal(it as u8)));
    closer.send(&[])?;
    let (events, processes) = collector.join().expect("a panic ends the process")?;
    let was_interrupted = [SIGINT, SIGTERM].iter().any(|it| signals.contains(&Signal(*it as u8)));
    Ok(Watched { status, events, signals, was_interrupted, processes })
}

/// Gives the signals that it has passed on to them.
pub fn await_orphans(forwarder: &mut SignalForwarder) -> Vec<Signal> {
    let (mut signals, mut has_said, began) = (Vec::new(), false, Instant::now());
    while let Ok(ended) = wait(WaitOptions::NOHANG) {
        if ended.is_some() {
            continue;
        } else if began.elapsed() < TIME_TO_END {
            thread::sleep(TIME_TO_END / 50);
            continue;
        } else if !std::mem::replace(&mut has_said, true) {
            say(
                "waiting for the program's other processes; SIGINT and SIGTERM are passed on to them",
            );
        }
        for signal in forwarder.wait(None) {
            let children =
                fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()));
            let children =
                children.iter().flat_map(|list| list.split_whitespace()).flat_map(str::parse);
            children.for_each(|pid| _ = ratel_host::kill(pid, signal));
            signals.push(Signal(signal as u8));
        }
    }
    signals
}

/// Until an empty datagram. Only for shared memory does it matter which process did what, and when.
fn collect(socket: &UnixDatagram) -> io::Result<(Vec<Event>, HashSet<u32>)> {
    let (mut events, mut seen, mut buffer) = (Vec::new(), HashSet::new(), [0; LARGEST_EVENT]);
    let (mut sharers, mut processes) = (HashSet::new(), HashSet::new());
    loop {
        let length = match socket.recv(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) => return Ok((events, processes)),
            length => length?,
        };
        let Some(event) = messages::decode::<Event>(&buffer[..length]) else { continue };
        processes.insert(event.process);
        let is_news = match event.kind {
            Use::Share => {
                sharers.insert(event.process);
                true
            }
            Use::Fork => sharers.remove(&event.process),
            _ if event.path.starts_with(b"/proc") => true,
            kind => seen.insert((kind, event.path.clone())),
        };
        events.extend(is_news.then_some(event));
    }
}
