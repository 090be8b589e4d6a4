//! Tells `ratel init`, `ratel policy learn` or a profile what a run does with files and shared memory. Each process sends its own
//! datagrams to that command's socket.

mod pending;

pub use crate::enclave::profile::Use;
pub(crate) use pending::PendingUses;

use super::RunConfig;
use crate::enclave::profile;
use crate::enclave::threads::HostThread;
use crate::os::call::{self, Outcome};
use crate::os::descriptors::HiddenFds;
use ratel_abi::manifest::host_ipc;
use ratel_abi::messages;
use ratel_abi::ocall::{CheckExecutable, MapPublic, Ocall, Op, OpenHidden, OpenView, Words};
use ratel_syscalls::Call;
use ratel_syscalls::files::{FileCall, FileOp, PathArg};
use ratel_syscalls::host::Resolved;

use rustix::net::{SendFlags, SocketType, sockopt::socket_type};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// How many of its latest events a thread knows that it need not send again.
const REMEMBERED: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub process: u32,
    pub kind: Use,
    /// Absolute, and otherwise as the program wrote it.
    pub path: Vec<u8>,
}

pub(crate) struct Watcher {
    socket: OwnedFd,
    pub is_for_init: bool,
    volumes: Vec<PathBuf>,
}

/// What a call will have done, if it succeeds.
pub(crate) type Uses = Vec<(Use, PathBuf)>;

thread_local! {
    // Behind a lock, this could be held by another thread at a fork, and for ever in the child.
    static SENT: RefCell<HashSet<Event>> = RefCell::default();
}

fn path_of(fd: RawFd) -> Option<PathBuf> {
    let path = match fd {
        libc::AT_FDCWD => env::current_dir(),
        _ => fs::read_link(format!("/proc/thread-self/fd/{fd}")),
    };
    let path = path.ok()?.into_os_string().into_vec();
    let name = path.strip_suffix(b" (deleted)").unwrap_or(&path);
    (name.starts_with(b"/") && !name.starts_with(b"/memfd:"))
        .then(|| OsStr::from_bytes(name).into())
}

fn absolute(directory: RawFd, text: &[u8]) -> Option<PathBuf> {
    let path = Path::new(OsStr::from_bytes(text.split(|byte| *byte == 0).next()?));
    // Under a manifest, the runtime names a file by a descriptor of it, or of its directory.
    if let Ok(rest) = path.strip_prefix("/proc/thread-self/fd")
        && let Some(fd) = rest.iter().next().and_then(|name| name.to_str()?.parse().ok())
    {
        return Some(path_of(fd)?.iter().chain(rest.iter().skip(1)).collect());
    }
    if path.is_absolute() { Some(path.into()) } else { Some(path_of(directory)?.join(path)) }
}

fn use_of(op: FileOp) -> Use {
    match op {
        FileOp::Open { flags, .. } if flags as i32 & libc::O_EXCL != 0 && op.creates() => {
            Use::Rename
        }
        FileOp::MakeDirectory => Use::Write,
        _ if op.changes_names() => Use::Rename,
        _ if op.writes() || op.creates() => Use::Write,
        FileOp::Open { flags, .. } if flags as i32 & libc::O_PATH == 0 => Use::Read,
        _ => Use::Look,
    }
}

/// The arguments of `request` are offsets into `buffer`.
pub(crate) fn intended_uses(request: &Call, buffer: &[u8]) -> Uses {
    let at = |index: usize| buffer.get(request.args[index] as usize..).unwrap_or_default();
    if let Some(mut file) = FileCall::of(request) {
        if let FileOp::OpenHow(how) = file.op {
            let flags = buffer.get(how as usize..).and_then(<[u8]>::first_chunk);
            file.op =
                FileOp::Open { flags: flags.map_or(0, |it| u32::from_ne_bytes(*it)), mode: 0 };
        }
        let named = |subject: PathArg| match subject.path.map(at) {
            Some(text @ [1..=255, ..]) => absolute(subject.descriptor, text),
            _ if file.op.writes() => path_of(subject.descriptor),
            _ => None,
        };
        let paths = [file.subject].into_iter().chain(file.destination).filter_map(named);
        return paths.map(|path| (use_of(file.op), path)).collect();
    }
    let socket = |kind, index: usize| match at(index).get(..request.args[index + 1] as usize) {
        Some([family, 0, name @ ..]) if i32::from(*family) == libc::AF_UNIX => {
            name.first().filter(|byte| **byte != 0)?;
            Some((kind, absolute(libc::AT_FDCWD, name)?))
        }
        _ => None,
    };
    Vec::from_iter(match request.number as i64 {
        libc::SYS_bind => socket(Use::Rename, 1),
        libc::SYS_connect => socket(Use::Write, 1),
        libc::SYS_sendto => socket(Use::Write, 4),
        libc::SYS_ioctl if request.args[1] == libc::TIOCSPGRP => {
            Some((Use::ControlJobs, PathBuf::new()))
        }
        _ => None,
    })
}

/// What a call that may have failed shows of how processes talk to each other.
pub(crate) fn communication(resolved: &Resolved) -> Option<(Use, PathBuf)> {
    let Call { number, args } = resolved.call();
    let ipc =
        |bit| host_ipc::NAMES.iter().find(|it| it.1 == bit).map(|it| (Use::HostIpc, it.0.into()));
    let kind = match number as i64 {
        libc::SYS_msgget | libc::SYS_mq_open => return ipc(host_ipc::MESSAGE_QUEUES),
        libc::SYS_semget => return ipc(host_ipc::SEMAPHORES),
        libc::SYS_add_key | libc::SYS_request_key | libc::SYS_keyctl => {
            return ipc(host_ipc::KEYRINGS);
        }
        libc::SYS_connect if let [1, 0, path @ ..] = resolved.addresses().next()? => {
            return Some((
                Use::ConnectSocket,
                absolute(
                    libc::AT_FDCWD,
                    path.split(|it| *it == 0).next().filter(|it| !it.is_empty())?,
                )?,
            ));
        }
        libc::SYS_bind => Use::BindPort,
        libc::SYS_connect => Use::ConnectPort,
        _ => return None,
    };
    let is_stream =
        || call::examine(args[0] as i32, |fd| socket_type(fd) == Ok(SocketType::STREAM));
    let port = ratel_syscalls::local_port(resolved.addresses().next()?)?;
    (port != 0 && is_stream()).then(|| (kind, port.to_string().into()))
}

impl Watcher {
    pub fn connect(
        hidden: &HiddenFds,
        path: &Path,
        is_for_init: bool,
        volumes: &[PathBuf],
    ) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect(path)?;
        hidden.open(|| Ok([socket])).map(|[socket]| Self {
            socket,
            is_for_init,
            volumes: volumes.into(),
        })
    }

    pub fn send(&self, kind: Use, path: PathBuf) {
        if let Some(event) = if_new(kind, path) {
            // A daemon may outlive the command.
            let send =
                || rustix::net::send(&self.socket, &messages::encode(&event), SendFlags::NOSIGNAL);
            let _ = rustix::io::retry_on_intr(send);
        }
    }
}

fn if_new(kind: Use, path: PathBuf) -> Option<Event> {
    let event = Event { process: std::process::id(), kind, path: path.into_os_string().into_vec() };
    SENT.with_borrow_mut(|sent| {
        if sent.len() >= REMEMBERED {
            sent.clear();
        }
        (kind == Use::Fork || !sent.contains(&event) && sent.insert(event.clone())).then_some(event)
    })
}

impl RunConfig {
    pub(crate) fn is_watched(&self) -> bool {
        self.watcher.is_some() || self.profiles_paths
    }

    pub(crate) fn record_uses(&self, thread: &HostThread, uses: Uses) {
        for (kind, path) in uses {
            match &self.watcher {
                Some(watcher) => watcher.send(kind, path),
                None if let Some(event) = if_new(kind, path) => {
                    thread.track.add(self.recording, |_| profile::Event::UsedPath(kind, event.path))
                }
                None => {}
            }
        }
    }
}

/// What is left of an attempt after its outcome.
pub(crate) fn after_call(intended_uses: Uses, outcome: &Outcome) -> Uses {
    // These say that the file is there.
    let is_there = [libc::EEXIST, libc::EINVAL, libc::EISDIR, libc::ENODATA, libc::ENXIO]
        .contains(&(-outcome.result as i32));
    let done = intended_uses.into_iter().filter(|_| outcome.has_succeeded() || is_there);
    done.map(|(kind, path)| (if is_there { Use::Look } else { kind }, path)).collect()
}

/// For one that has succeeded, other than a system call. `text` is the service buffer.
pub(crate) fn after_service(op: Op, words: Words, text: &[u8]) -> Uses {
    let has = |prot: u64, right: i32| prot as i32 & right != 0;
    let (kind, path) = match op {
        Op::OpenHidden => (
            Use::Read,
            absolute(libc::AT_FDCWD, &text[..OpenHidden::from_words(words).path_length]),
        ),
        Op::CheckExecutable => (Use::Run, path_of(CheckExecutable::from_words(words).fd)),
        Op::OpenView
            if let OpenView { fd, prot, .. } = Ocall::from_words(words)
                && has(prot, libc::PROT_EXEC) =>
        {
            (Use::Run, path_of(fd))
        }
        Op::MapPublic
            if let MapPublic { fd, prot, .. } = Ocall::from_words(words)
                && has(prot, libc::PROT_WRITE) =>
        {
            (Use::Share, Some(path_of(fd).unwrap_or_default()))
        }
        Op::AttachPublic => (Use::AttachSegment, Some(PathBuf::new())),
        _ => return Uses::new(),
    };
    Vec::from_iter(path.map(|path| (kind, path)))
}
