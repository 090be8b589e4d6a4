//! Where the host has a file that the resolver has found.
//!
//! The host gets no path of the program's. It opens the file or its directory without following any
//! link, and a call goes through that descriptor. So no race with a rename leads outside the mount.

use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{IN_PRIVATE_DIRECTORY, Mount};
use ratel_platform::{Host, HostFd, Run, Stat};
use ratel_syscalls::Errno;
use ratel_vault::names;
use ratel_vfs::{Caller, HostCall, path};
use zeroize::Zeroizing;

/// Short enough for one more name to fit in PATH_MAX.
const LONGEST: usize = 3800;

pub fn names_key(run: &Run) -> Zeroizing<[u8; 32]> {
    run.secrets().run_key(b"names")
}

/// The host's path of the mount, and the rest from there.
fn parts(run: &Run, path: &ResolvedPath) -> (Vec<u8>, Vec<u8>) {
    let (settings, root) = (&run.settings, path.host_root());
    let under = |directory: &[u8], name: &[u8]| [directory, b"/", name].concat();
    if path.mount() == Some(&Mount::Private) {
        let (key, names) = (names_key(run), path::names(path.beneath()));
        let hidden = names.flat_map(|name| [b'/'].into_iter().chain(names::hide(&key, name)));
        return (under(&settings.private_directory, root), hidden.collect());
    }
    let root = match root {
        [] => b"/".into(),
        [IN_PRIVATE_DIRECTORY, name @ ..] => under(&settings.private_directory, name),
        [b'/', ..] => root.into(),
        _ => under(&settings.base_directory, root),
    };
    (root, path.beneath().into())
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
    held: Option<HostFd>,
}

impl HostPath {
    pub fn of(cx: &Caller, path: &ResolvedPath) -> Result<Self, Errno> {
        let (root, rest) = parts(cx.run(), path);
        let mut this = Self { host: cx.host, root, rest, held: None };
        while this.root.len() + this.rest.len() > LONGEST {
            let start = &this.rest[..LONGEST.saturating_sub(this.root.len())];
            let Some(end @ 1..) = start.iter().rposition(|byte| *byte == b'/') else { break };
            let flags = O_PATH | O_DIRECTORY;
            let directory = HostFd::beneath(cx.host, &this.root, &start[..end], flags, 0)?;
            this.rest.drain(..end);
            (this.root, this.held) = (directory.link(), Some(directory));
        }
        Ok(this)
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

/// `None` if it is no link.
pub fn link_target(host: &Host, host_path: &[u8]) -> Result<Option<Vec<u8>>, Errno> {
    match host.read_link(AT_FDCWD, host_path) {
        Err(Errno::EINVAL) => Ok(None),
        Ok(target) if target.contains(&0) => host.lied("a link with a NUL in it"),
        outcome => outcome.map(Some),
    }
}
