//! The files that a manifest gives the program, in place of the host's.
//!
//! Every path is followed here, through the catalog. It leads to something that the manifest has
//! [`fixed`], to a [`plain`] file of the host's, to an [`encrypted`] one, to [`proc`], or is denied.

mod catalog;
pub mod cursor;
mod encrypted;
mod fixed;
mod handle;
mod listing;
mod lookup;
mod machine;
mod mapping;
mod plain;
mod proc;
mod protected;
mod sockets;
pub mod steps;
mod trusted;

pub use encrypted::check_keys;
pub use handle::share_positions;
pub use lookup::place;
pub use mapping::{inherited_mapping, map};
pub use protected::Protected;
pub use sockets::socket_path;

use crate::arch::lock::Mutex;
use crate::calls::link::{Link, OWN, own_call};
use crate::files::hidden::{self, HiddenFile};
use crate::files::{self, Opened, source::Source};
use crate::memory::{GuestMemory, calls::Mapped};
use crate::streams::Stream;
use crate::{enclave, host, manifest, policy, process};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use handle::Handle;
use linux_raw_sys::general::*;
use lookup::Found;
use ratel_abi::config::flags;
use ratel_catalog::{Mount, walk::Node, walk::ResolvedPath};
use ratel_core::signal::Signal;
use ratel_syscalls::files::{FileCall, FileOp};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory, Row};
use serde::{Deserialize, Serialize};

const MEMORY: GuestMemory = GuestMemory::Program;
const SIGNAL_RECORD: usize = 128;

/// What a descriptor stands for.
#[derive(Serialize, Deserialize)]
pub enum Description {
    /// With its path.
    Plain(Vec<u8>),
    /// Neither its contents nor its position are the host's business.
    Protected(Box<Handle>),
    /// An end of a pipe or of a pair of sockets.
    Stream(Arc<Stream>),
    /// One of the Unix family.
    Socket(Mutex<sockets::Socket>),
    /// A `signalfd`.
    Signals,
}

fn with_description<T>(fd: i32, look: impl FnOnce(&Description) -> Option<T>) -> Option<T> {
    let opened = files::table().inner_file(fd)?;
    look(opened.description.as_ref()?)
}

fn with_handle<T>(fd: i32, action: impl FnOnce(&Handle) -> T) -> Option<T> {
    with_description(fd, |description| match description {
        Description::Protected(handle) => Some(action(handle)),
        _ => None,
    })
}

pub fn is_protected(fd: i32) -> bool {
    with_handle(fd, |_| ()).is_some() || stream_of(fd).is_some()
}

pub fn stream_of(fd: i32) -> Option<Arc<Stream>> {
    with_description(fd, |description| match description {
        Description::Stream(stream) => Some(stream.clone()),
        Description::Socket(socket) => socket.lock().stream.clone(),
        _ => None,
    })
}

/// `None` for what the host does not have. Also says whether the file is private to the run.
pub fn path_on_host(place: &ResolvedPath) -> (Option<Vec<u8>>, bool) {
    let path = match &place.node {
        Node::Mounted(Mount::Processes { .. }) => Some(place.path.clone()),
        Node::Mounted(mount) if *mount != Mount::Plain && !mount.is_encrypted() => None,
        Node::Mounted(_) | Node::File(_) => Some(plain::host_path(place)),
        _ => None,
    };
    (path, place.mount() == Some(&Mount::Private))
}

fn path_of(fd: i32) -> Option<Vec<u8>> {
    with_description(fd, |description| match description {
        Description::Plain(path) => Some(path.clone()),
        Description::Protected(handle) => Some(handle.path.clone()),
        _ => None,
    })
}

fn unsupported(errno: Errno, what: &str) -> Failure {
    Failure::Unsupported { errno, what: what.into() }
}

/// A call that names a file, on its way.
struct Request<'a, 'b> {
    link: &'a mut Link<'b>,
    row: &'a Row,
    call: Call,
    file: FileCall,
}

pub fn forward(link: &mut Link, row: &Row, call: &Call) -> Result<u64, Failure> {
    if let Some(file) = FileCall::of(call) {
        return Request { link, row, call: *call, file }.serve();
    }
    let [first, second, ..] = call.args;
    let by_stream = |fd| stream_of(fd)?.call(fd, call);
    if let Some(outcome) = row.descriptors(call).find_map(by_stream) {
        return outcome;
    }
    let mut handles = row.descriptors(call);
    if let Some(outcome) = handles.find_map(|fd| with_handle(fd, |it| it.call(link, fd, call))) {
        return outcome;
    }
    match call.number as u32 {
        __NR_getcwd => {
            let directory = process::current().under_manifest.lock().directory.clone();
            let text = [if directory.is_empty() { b"/" } else { &directory[..] }, b"\0"].concat();
            let text =
                Some(text).filter(|text| text.len() as u64 <= second).ok_or(Errno::ERANGE)?;
            Ok(MEMORY.write(first, &text).map(|()| text.len() as u64)?)
        }
        __NR_uname if manifest::is_signed() => {
            Ok(MEMORY.write_value(first, &manifest::system_names()?).map(|()| 0)?)
        }
        // The host could read its own.
        __NR_memfd_create
            if manifest::is_signed() && !enclave::has(flags::PUBLIC_SHARED_MEMORY) =>
        {
            encrypted::open_nameless(link, second as u32 & MFD_CLOEXEC != 0)
        }
        _ if let Some(outcome) = sockets::forward(link, call) => outcome,
        __NR_read | __NR_readv | __NR_preadv2 if reads_signals(first as i32) => {
            read_signals(link, call)
        }
        _ => files::forward_to_hosts_files(link, row, call),
    }
}

fn reads_signals(fd: i32) -> bool {
    with_description(fd, |it| matches!(it, Description::Signals).then_some(())).is_some()
}

/// One at a time, so that a denied one can be left out.
fn read_signals(link: &mut Link, call: &Call) -> Result<u64, Failure> {
    if call.number != __NR_read.into() {
        return Err(unsupported(Errno::EINVAL, "a vectored read of a signalfd"));
    }
    let mut call = *call;
    call.args[2] = call.args[2].min(SIGNAL_RECORD as u64);
    loop {
        let count = ratel_syscalls::forward(link, &call)?;
        let [number, _, _, sender]: [u32; 4] = MEMORY.read_value(call.args[1])?;
        let signal = Signal::new(number.into()).filter(|_| count == SIGNAL_RECORD as u64);
        let signal = signal.unwrap_or_else(|| host::lied("a malformed record of a signal"));
        if manifest::signals::admits(signal, sender as i32) {
            return Ok(count);
        }
    }
}

impl Request<'_, '_> {
    fn serve(mut self) -> Result<u64, Failure> {
        let FileCall { act, subject, destination } = self.file;
        match act {
            FileOp::OpenHow(_) => {
                return Err(unsupported(Errno::ENOSYS, "openat2 under a manifest or --root"));
            }
            FileOp::Administer => return Err(unsupported(Errno::EPERM, self.row.name)),
            FileOp::MakeNode(mode) if matches!(mode & S_IFMT, S_IFCHR | S_IFBLK) => {
                return Err(unsupported(
                    Errno::EPERM,
                    "making a device under a manifest or --root",
                ));
            }
            FileOp::ReadLink { size: ..=0, .. } => return Err(Errno::EINVAL.into()),
            _ => {}
        }
        let found = lookup::subject(self.link, &self.call, subject, act)?;
        if let Some(destination) = destination {
            let to = match lookup::subject(
                self.link,
                &self.call,
                destination,
                FileOp::MakeDirectory,
            ) {
                Ok(Found::ResolvedPath(to)) => to,
                _ if matches!(&found, Found::ResolvedPath(from) if lookup::is_under_a_file(from)) =>
                {
                    return Err(Errno::ENOTDIR.into());
                }
                other => return Err(other.err().unwrap_or(Errno::ENOENT).into()),
            };
            self.check_policy(&found, Some(&to))?;
            return self.give_name(found, &to);
        }
        self.check_policy(&found, None)?;
        match found {
            Found::Descriptor(fd) if act == FileOp::Enter => {
                let known = if files::table().is_open(fd) { Errno::EACCES } else { Errno::EBADF };
                enter(&lookup::place(AT_FDCWD, &path_of(fd).ok_or(known)?, true)?)
            }
            Found::Descriptor(fd) => {
                if let Some(index) = subject.path {
                    self.link.pin(self.call.args[index], Vec::new());
                }
                with_handle(fd, |handle| handle.act(&mut self, fd)).unwrap_or_else(|| self.go_on())
            }
            Found::ResolvedPath(place) if act == FileOp::Enter => enter(&place),
            Found::ResolvedPath(place) => match &place.node {
                Node::Unlisted => Err(lookup::deny(&place, act).into()),
                Node::Mounted(Mount::Plain) => plain::serve(self, &place),
                Node::Mounted(mount) if mount.is_encrypted() => encrypted::serve(self, &place),
                Node::Mounted(Mount::Processes { .. } | Mount::Attestation) => {
                    proc::serve(self, &place)
                }
                _ => fixed::serve(self, &place),
            },
        }
    }

    fn check_policy(&self, found: &Found, to: Option<&ResolvedPath>) -> Result<(), Errno> {
        let (number, act) = (self.call.number, self.file.act);
        match found {
            Found::ResolvedPath(place) => policy::places::check_places(number, act, place, to),
            Found::Descriptor(fd) => match path_of(*fd).filter(|_| act.alters_open_file()) {
                Some(path) if let Ok(place) = lookup::place(AT_FDCWD, &path, false) => {
                    policy::places::check_places(number, act, &place, to)
                }
                _ => Ok(()),
            },
        }
    }

    fn give_name(self, from: Found, to: &ResolvedPath) -> Result<u64, Failure> {
        let moves = matches!(self.file.act, FileOp::Rename(_));
        let is_writable = |place: &ResolvedPath| {
            place.mount().is_some_and(|it| *it == Mount::Plain || it.is_encrypted())
        };
        match &from {
            Found::ResolvedPath(from) if from.node == Node::Absent => {
                return Err(Errno::ENOENT.into());
            }
            Found::ResolvedPath(from)
                if from.node == Node::Unlisted || moves && !is_writable(from) =>
            {
                return Err(lookup::deny(from, FileOp::Unlink).into());
            }
            Found::ResolvedPath(from) if moves && from.inode != 0 => {
                return Err(Errno::EBUSY.into());
            }
            _ if !is_writable(to) => return Err(lookup::deny(to, FileOp::MakeDirectory).into()),
            _ if to.inode != 0 => {
                return Err(if moves { Errno::EBUSY } else { Errno::EEXIST }.into());
            }
            _ => {}
        }
        match from {
            from if to.mount() == Some(&Mount::Plain) => plain::give_name(self, from, to),
            Found::ResolvedPath(from) if (from.root(), from.mount()) == (to.root(), to.mount()) => {
                encrypted::give_name(self, &from, to)
            }
            _ => Err(Errno::EXDEV.into()),
        }
    }

    /// Gives the host `path` in place of the program's, as argument `index`.
    fn replace_path(&mut self, index: Option<usize>, path: Vec<u8>) {
        if let Some(index) = index {
            // Both paths of a call may lie at one address. None lies at these.
            self.call.args[index] = 1 + index as u64;
            self.link.pin(self.call.args[index], path);
        }
    }

    fn go_on(&mut self) -> Result<u64, Failure> {
        files::forward_to_hosts_files(self.link, self.row, &self.call)
    }
}

fn enter(place: &ResolvedPath) -> Result<u64, Failure> {
    lookup::check_directory(place)?;
    if place.mount() == Some(&Mount::Plain) {
        let args = [AT_FDCWD as u64, OWN, X_OK.into(), AT_EACCESS.into()];
        own_call(__NR_faccessat2, &args, &mut plain::host_path(place))?;
    }
    process::current().under_manifest.lock().directory = place.path.clone();
    Ok(0)
}

fn check_plain_code(path: &[u8]) -> Result<(), Errno> {
    if manifest::get().runs_plain_code {
        return Ok(());
    }
    host::log_once(format_args!(
        "the manifest denies running {}, which the host can change or choose\n\
         help: list it in `trusted`; or this line would allow it: run_plain_code = true",
        host::shown(path)
    ));
    Err(Errno::EACCES)
}

pub fn mappable(fd: i32, opened: Option<Arc<Opened>>, prot: u64) -> Result<Mapped, Errno> {
    if let Some(Description::Protected(handle)) =
        opened.as_ref().and_then(|it| it.description.as_ref())
    {
        if prot as u32 & PROT_EXEC != 0 && handle.is_led_by_host() {
            check_plain_code(&handle.path)?;
        }
        return handle.mappable(fd);
    }
    if prot as u32 & PROT_EXEC != 0 {
        check_plain_code(&path_of(fd).unwrap_or("a file of the host's".into()))?;
    }
    Ok(Mapped::HostFile(fd))
}

/// With its real path. A file that is not protected is open only as a path, and not yet checked.
pub fn find_program(path: &[u8], follows: bool) -> Result<(Source, Vec<u8>), Errno> {
    let place = lookup::place(AT_FDCWD, path, follows)?;
    let (file, protection) = match &place.node {
        Node::File(file) if file.is_executable => {
            if place.is_led_by_host {
                check_plain_code(path)?;
            }
            let opened = HiddenFile::open(&plain::host_path(&place), O_RDONLY | O_NONBLOCK, 0);
            let fd = opened.as_ref().map(HiddenFile::descriptor).map_err(|errno| *errno);
            let trusted = trusted::Trusted::new(&place, *file, Some(fd));
            (trusted.require(opened), Some(Protected::Trusted(trusted)))
        }
        Node::Mounted(Mount::Plain) => {
            let file = plain::pin(&place)?;
            if hidden::status(file.descriptor())?.mode & 0o111 != 0 {
                check_plain_code(&place.path)?;
            }
            (file, None)
        }
        Node::Mounted(mount) if mount.is_encrypted() => {
            let (file, encrypted) = encrypted::open_program(&place)?;
            (file, Some(Protected::Encrypted(encrypted)))
        }
        Node::Unlisted => return Err(lookup::deny(&place, FileOp::Execute)),
        Node::Absent => return Err(Errno::ENOENT),
        Node::Link(_) => return Err(Errno::ELOOP),
        _ => return Err(Errno::EACCES),
    };
    Ok((Source { file, protection: protection.map(Arc::new) }, place.path))
}
