//! Where the host has a file that the resolver has found.
//!
//! The host gets no path of the program's. It opens the file or its directory without following any
//! link, and a call goes through that descriptor. So no race with a rename leads outside the mount.

use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::IN_PRIVATE_DIRECTORY;
use ratel_catalog::walk::ResolvedPath;
use ratel_platform::{Host, HostFd, Run, Stat, syscall};
use ratel_syscalls::Errno;
use ratel_vfs::directory::{Entry, Format};
use ratel_vfs::{Caller, HostCall, path};

/// The host's path of the mount, and the rest from there.
fn parts(run: &Run, path: &ResolvedPath) -> (Vec<u8>, Vec<u8>) {
    let (settings, root) = (&run.settings, path.host_root());
    let under = |directory: &[u8], name: &[u8]| [directory, b"/", name].concat();
    let root = match root {
        [] => b"/".into(),
        [IN_PRIVATE_DIRECTORY, name @ ..] => under(&settings.private_directory, name),
        [b'/', ..] => root.into(),
        _ => under(&settings.base_directory, root),
    };
    (root, path.beneath().into())
}

/// The host's path of the mount alone.
pub fn of_mount(run: &Run, path: &ResolvedPath) -> Vec<u8> {
    parts(run, path).0
}

/// In full, however long that is.
pub fn whole(run: &Run, path: &ResolvedPath) -> Vec<u8> {
    let (root, rest) = parts(run, path);
    [root, rest].concat()
}

pub struct HostPath {
    host: &'static Host,
    /// The host may have this behind links.
    root: Vec<u8>,
    /// Empty, or from a slash on.
    rest: Vec<u8>,
    /// The directory that `root` names, if the whole path is too long for one call.
    _held: Option<HostFd>,
}

impl HostPath {
    pub fn of(cx: &Caller, path: &ResolvedPath) -> Result<Self, Errno> {
        let (root, rest) = parts(cx.run(), path);
        Self::beneath(cx.host, root, &rest)
    }

    pub fn beneath(host: &'static Host, root: Vec<u8>, rest: &[u8]) -> Result<Self, Errno> {
        let (held, rest) = HostFd::shorten(host, &root, rest)?;
        Ok(Self {
            host,
            root: held.as_ref().map_or(root, HostFd::link),
            rest: rest.into(),
            _held: held,
        })
    }

    /// Good for as long as this lives. A call on it follows any link on the way.
    pub fn joined(&self) -> Vec<u8> {
        [&self.root[..], &self.rest].concat()
    }

    /// `stat` or `lstat`
    pub fn examine(&self, number: u32) -> Result<Stat, Errno> {
        self.host.examine(number, &self.joined())
    }

    pub fn open(&self, flags: u32) -> Result<HostFd, Errno> {
        HostFd::beneath(self.host, &self.root, &self.rest, flags, 0)
    }

    /// Opens it as a path, so that it stays the same file.
    pub fn pin(&self) -> Result<HostFd, Errno> {
        self.open(if self.rest.is_empty() { O_PATH } else { O_PATH | O_NOFOLLOW })
    }

    /// Its directory, and its name there.
    pub fn parent(&self) -> Result<(HostFd, &[u8]), Errno> {
        let (parent, name) = path::split(&self.rest);
        Ok((HostFd::beneath(self.host, &self.root, parent, O_PATH | O_DIRECTORY, 0)?, name))
    }

    /// A path that is good for the length of a call. Unless that `follows` links, it ends in the
    /// file's own name.
    pub fn hold(self, call: &mut HostCall, follows: bool) -> Result<Vec<u8>, Errno> {
        let (file, name) = match self.rest[..] {
            // A slash makes even `lstat` follow a link to a volume.
            [] if !follows && self.is_link_to_directory() => {
                return Ok([&self.root[..], b"/"].concat());
            }
            [] => return Ok(self.root),
            _ if follows => (self.pin()?, Vec::new()),
            _ => self.parent().map(|(parent, name)| (parent, [b"/", name].concat()))?,
        };
        let path = [file.link(), name].concat();
        call.hold(Some(file));
        Ok(path)
    }

    fn is_link_to_directory(&self) -> bool {
        link_target(self.host, &self.root).is_ok_and(|target| target.is_some())
            && self.open(O_PATH | O_DIRECTORY).is_ok()
    }
}

/// The entries of one of the host's directories, without the dots.
pub fn entries(host: &Host, fd: i32) -> Result<Vec<Entry>, Errno> {
    const SIZE: usize = 32 << 10;
    // A hostile host could list for ever.
    const MOST_ENTRIES: usize = 1 << 21;
    let (mut entries, mut buffer) = (Vec::new(), vec![0; SIZE]);
    while entries.len() < MOST_ENTRIES {
        let length = syscall!(host, __NR_getdents64, fd, &mut buffer[..], SIZE)?;
        if length == 0 {
            return Ok(entries);
        }
        let records = Format::Wide.records(&buffer[..length as usize]);
        entries.extend(records.filter(|(_, name)| !path::is_dots(name)).map(|(record, name)| {
            Entry {
                name: name.into(),
                inode: u64::from_ne_bytes(*record.first_chunk().expect("a record starts with it")),
                kind: record[18].into(),
            }
        }));
    }
    Err(Errno::EOVERFLOW)
}

/// `None` if it is no link.
pub fn link_target(host: &Host, host_path: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
    match host.read_link(AT_FDCWD, host_path) {
        Err(Errno::EINVAL) => Ok(None),
        Ok(target) if target.contains(&0) => host.lied("a link with a NUL in it"),
        outcome => outcome.map(Some),
    }
}
