//! Finds where a path leads, and holds that place, so that no change of a link can redirect a call.

use crate::os::descriptors::HiddenFds;
use crate::os::{call, errno};
use crate::services::Host;
use ratel_policy::Found;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

const MOST_LINKS: usize = 40;
const DESCRIPTORS: &str = "/proc/thread-self/fd";

pub struct Pin {
    /// The file, or with a name, its directory.
    pub file: OwnedFd,
    pub name: Option<Vec<u8>>,
    pub found: Found,
}

impl Pin {
    /// An empty path stands for the descriptor.
    pub fn find(
        hidden: &HiddenFds,
        directory: RawFd,
        path: &[u8],
        follows: bool,
    ) -> io::Result<Self> {
        let mut place = None;
        let [file] = hidden.open(|| {
            let walk = |start: BorrowedFd| walk(start, path, follows, hidden.limit());
            let pin = match directory {
                _ if directory == libc::AT_FDCWD || path.starts_with(b"/") => walk(CWD),
                ..0 => errno(libc::EBADF),
                _ => call::examine(directory, walk),
            }?;
            place = Some((pin.name, pin.found));
            Ok([pin.file])
        })?;
        let (name, found) = place.expect("it was opened");
        Ok(Self { file, name, found })
    }

    /// ELOOP if the path is not the real one after all.
    pub fn without_links(host: &Host, found: Found, follows: bool) -> io::Result<Self> {
        let after_slash =
            found.path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let (held, name) =
            found.path.split_at(if follows { found.path.len() } else { after_slash });
        let open = || {
            Ok([fs::openat2(
                CWD,
                held,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )?])
        };
        // Only another thread could notice that it has one of the program's numbers.
        let [file] = if host.threads.has_had_only_one() { open() } else { host.hidden.open(open) }?;
        Ok(Self { file, name: (!follows).then(|| name.into()), found })
    }

    pub fn is_link(&self) -> bool {
        self.name
            .as_ref()
            .is_some_and(|name| fs::readlinkat(&self.file, &name[..], Vec::new()).is_ok())
    }

    /// A path to it for this thread.
    pub fn path(&self) -> Vec<u8> {
        let link = format!("{DESCRIPTORS}/{}", self.file.as_raw_fd()).into_bytes();
        self.name.iter().fold(link, |link, name| [&link[..], b"/", name].concat())
    }
}

fn open(directory: impl AsFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    fs::openat(directory, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

fn is_directory(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode).is_dir()
}

fn walk(start: BorrowedFd, path: &[u8], follows: bool, limit: RawFd) -> io::Result<Pin> {
    let whole = |file: OwnedFd| Ok(Pin { found: describe(&file, limit)?, file, name: None });
    if path.is_empty() && start.as_raw_fd() != libc::AT_FDCWD {
        return whole(open(
            CWD,
            format!("{DESCRIPTORS}/{}", start.as_raw_fd()).as_bytes(),
            OFlags::empty(),
        )?);
    }
    let (mut path, mut held) = (path.to_vec(), None::<OwnedFd>);
    for _ in 0..MOST_LINKS {
        let start = held.as_ref().map_or(start, AsFd::as_fd);
        if follows || path.is_empty() {
            match open(start, &path, OFlags::empty()) {
                Err(Errno::NOENT) => {}
                file => return whole(file?),
            }
        }
        let end = path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
        let at = path[..end].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let (name, bare_name) = (path[at..].to_vec(), &path[at..end]);
        if bare_name.is_empty() {
            return whole(open(CWD, b"/", OFlags::empty())?);
        }
        let file = open(start, &path[..at], OFlags::DIRECTORY)?;
        if matches!(bare_name, b"." | b"..") {
            let found = describe(&open(&file, bare_name, OFlags::empty())?, limit)?;
            return Ok(Pin { file, name: Some(name), found });
        } else if follows && let Ok(target) = fs::readlinkat(&file, bare_name, Vec::new()) {
            (path, held) = ([target.as_bytes(), &path[end..]].concat(), Some(file));
            continue;
        }
        let status = fs::statat(&file, bare_name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let parent = describe(&file, limit)?.path;
        let found = Found {
            path: as_own([parent.strip_suffix(b"/").unwrap_or(&parent), b"/", bare_name].concat()),
            exists: status.is_some(),
            is_directory: status.as_ref().is_some_and(is_directory),
        };
        return Ok(Pin { file, name: Some(name), found });
    }
    errno(libc::ELOOP)
}

fn describe(file: &OwnedFd, limit: RawFd) -> io::Result<Found> {
    let status = fs::fstat(file)?;
    let link =
        fs::readlink(format!("{DESCRIPTORS}/{}", file.as_raw_fd()), Vec::new())?.into_bytes();
    let is_in_memory = status.st_nlink == 0 && link.starts_with(b"/memfd:");
    let path = match link.strip_suffix(b" (deleted)") {
        _ if is_in_memory || !link.starts_with(b"/") => {
            let limit = if is_in_memory { RawFd::MAX } else { limit };
            match own_number(&status, |fd| fd < limit && fd != file.as_raw_fd())? {
                Some(fd) => format!("/proc/self/fd/{fd}").into(),
                None => [b"/proc/0/fd/", &link[..]].concat(),
            }
        }
        // The file may still have another name.
        Some(old) if !fs::lstat(&link[..]).is_ok_and(|it| is_same(&it, &status)) => old.into(),
        _ => link,
    };
    Ok(Found { path: as_own(path), exists: true, is_directory: is_directory(&status) })
}

fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

/// A file with no path could also be another process's.
fn own_number(status: &Stat, counts: impl Fn(RawFd) -> bool) -> io::Result<Option<RawFd>> {
    let names = std::fs::read_dir(DESCRIPTORS)?.flatten();
    let numbers = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_it = |fd| call::examine(fd, |fd| fs::fstat(fd)).is_ok_and(|it| is_same(&it, status));
    Ok(numbers.filter(|fd| counts(*fd)).find(|fd| is_it(*fd)))
}

/// The id in a path under `/proc`, and what follows it.
pub fn process_of(path: &[u8]) -> Option<(i32, &[u8])> {
    let rest = path.strip_prefix(b"/proc/")?;
    let (id, rest) = rest.split_at(rest.iter().take_while(|byte| **byte != b'/').count());
    Some((str::from_utf8(id).ok()?.parse().ok()?, rest))
}

fn as_own(path: Vec<u8>) -> Vec<u8> {
    match process_of(&path) {
        Some((id, rest)) if call::is_thread(id) => [b"/proc/self", rest].concat(),
        _ => path,
    }
}
