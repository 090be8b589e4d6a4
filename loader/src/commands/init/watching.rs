//! Runs the program as a child, passes signals on to it, and collects what it does.

use super::Options;
use crate::choices::SharedMemory;
use crate::failure::Failure;
use crate::manifest::schema::Signal;
use crate::monitors;
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use ratel_abi::messages;
use ratel_driver::SgxVersion;
use ratel_host::watch::{Event, Use};
use rustix::process::{Pid, kill_process};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};
use std::collections::{BTreeSet, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{env, io, thread};

const PASSED_ON: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
/// Two paths of the greatest length, joined.
const LARGEST_EVENT: usize = 16 << 10;

pub struct Watched {
    pub status: ExitStatus,
    pub events: Vec<Event>,
    /// Those that came from outside.
    pub signals: BTreeSet<Signal>,
    pub was_interrupted: bool,
}

pub fn watch(options: &Options, program: &str) -> Result<Watched, Failure> {
    supervise(options, program).map_err(|error| {
        Failure::new(
            format_args!("cannot watch the program: {error}"),
            "check that TMPDIR is a short path that you may write to, and that /proc is mounted",
        )
    })
}

fn supervise(options: &Options, program: &str) -> io::Result<Watched> {
    let directory = tempfile::Builder::new().prefix("ratel-").tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
    let path = directory.path().join("s");
    let (socket, closer) = (UnixDatagram::bind(&path)?, UnixDatagram::unbound()?);
    closer.connect(&path)?;
    let collector = thread::spawn(move || collect(&socket));

    let mut arrivals = SignalsInfo::<WithOrigin>::new(PASSED_ON.into_iter().chain([SIGCHLD]))?;
    let mut child = command(options, program, &path)?.spawn()?;
    let (pid, mut signals) = (Pid::from_child(&child), BTreeSet::new());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for arrival in arrivals.wait().filter(|arrival| arrival.signal != SIGCHLD) {
            let sender = arrival.process.map(|process| process.pid);
            if sender != Some(pid.as_raw_pid()) {
                signals.insert(Signal(arrival.signal as u8));
                // A terminal signals the child itself.
                let signal = rustix::process::Signal::from_named_raw(arrival.signal);
                signal.filter(|_| sender.is_some()).map(|signal| kill_process(pid, signal));
            }
        }
    };
    signals.extend(
        arrivals.pending().filter(|it| it.signal != SIGCHLD).map(|it| Signal(it.signal as u8)),
    );
    closer.send(&[])?;
    let events = collector.join().expect("a panic ends the process")?;
    let was_interrupted = [SIGINT, SIGTERM].iter().any(|it| signals.contains(&Signal(*it as u8)));
    Ok(Watched { status, events, signals, was_interrupted })
}

/// Until an empty datagram. Only for shared memory does it matter which process did what, and when.
fn collect(socket: &UnixDatagram) -> io::Result<Vec<Event>> {
    let (mut events, mut seen, mut buffer) = (Vec::new(), HashSet::new(), [0; LARGEST_EVENT]);
    let mut sharers = HashSet::new();
    loop {
        let length = match socket.recv(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) => return Ok(events),
            length => length?,
        };
        let Some(event) = messages::decode::<Event>(&buffer[..length]) else { continue };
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

fn command(options: &Options, program: &str, socket: &Path) -> io::Result<Command> {
    let (mut command, choices) = (Command::new(env::current_exe()?), &options.choices);
    command.args(["run", "--watch"]).arg(socket);
    let fixed = options
        .environment()
        .into_iter()
        .filter(|(name, _)| !options.pass_env.contains(name) || env::var_os(name).is_none());
    let variables =
        fixed.map(|(name, value)| format!("{name}={value}")).chain(options.pass_env.clone());
    command.args(variables.map(|setting| format!("--watch-variable={setting}")));
    command.args(
        monitors::modes(&choices.monitor).map(|(name, mode)| format!("--monitor={name}={mode}")),
    );
    let given = [
        options.backend.map(|backend| format!("--backend={backend}")),
        (choices.version() == SgxVersion::One).then(|| "--sgx=1".into()),
        choices.size.map(|size| format!("--size={size}")),
        choices.tcs.map(|count| format!("--tcs={count}")),
        choices.isolate.then(|| "--isolate".into()),
        (choices.shared_memory == Some(SharedMemory::Private))
            .then(|| "--shared-memory=private".into()),
    ];
    command.args(given.into_iter().flatten()).args(["--", program]).args(&options.arguments[1..]);
    Ok(command)
}
