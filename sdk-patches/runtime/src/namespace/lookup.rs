//! From a path of the program's to its place, or to a denial.

use super::catalog::Checked;
use super::{encrypted, fixed, path_of, plain, proc};
use crate::calls::link::Link;
use crate::files::{self, hidden};
use crate::host::{self, Area};
use crate::{manifest, process};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Op, area, denial};
use ratel_catalog::Mount;
use ratel_catalog::walk::{self, Mounts, Node, Place};
use ratel_core::{attestation_tree, directory::is_dots, proc_path, status::Status};
use ratel_syscalls::files::{Act, Subject};
use ratel_syscalls::{Call, Errno, ProgramMemory};

pub enum Found {
    Descriptor(i32),
    Place(Place),
}

impl Mounts for Checked {
    fn link_target(&mut self, place: &Place, is_last: bool) -> Result<Option<Vec<u8>>, Errno> {
        match place.mount() {
            Some(Mount::Plain) => plain::link_target(&plain::host_path(place)),
            Some(Mount::Processes { .. }) => proc::link_target(place, is_last),
            Some(mount) if mount.is_encrypted() => encrypted::link_target(place),
            _ => Ok(None),
        }
    }

    fn is_hosts_link(&self, place: &Place) -> bool {
        manifest::is_signed()
            && (place.mount() == Some(&Mount::Plain) || proc::is_another_process(place))
    }
}

pub fn place(directory: i32, path: &[u8], follows: bool) -> Result<Place, Errno> {
    let start = match directory {
        _ if path.first().is_none_or(|byte| *byte == b'/') => Vec::new(),
        AT_FDCWD => process::current().under_manifest.lock().directory.clone(),
        fd if !files::table().is_open(fd) => return Err(Errno::EBADF),
        // One that the host has given could be anywhere.
        fd => path_of(fd).ok_or(Errno::EACCES)?,
    };
    let top = Place::top(&mut Checked, manifest::get().catalog.top);
    walk::resolve(&mut Checked, top, &start, path, follows)
}

pub fn subject(link: &Link, call: &Call, subject: Subject, act: Act) -> Result<Found, Errno> {
    let path = match subject.path.map(|index| call.args[index]) {
        None => return Ok(Found::Descriptor(subject.descriptor)),
        Some(0) if subject.may_be_empty => Vec::new(),
        Some(address) => link.read_c_string(address, PATH_MAX as usize - 1)?,
    };
    let slashes = path.iter().skip(1).rev().take_while(|byte| **byte == b'/').count();
    let bare = &path[..path.len() - slashes];
    let ends_in_dots = is_dots(proc_path::split(bare).1);
    let path = match (bare, subject.descriptor) {
        ([], AT_FDCWD) if subject.may_be_empty => b".",
        ([], fd) if subject.may_be_empty => return Ok(Found::Descriptor(fd)),
        _ if act.changes_names() && ends_in_dots => {
            return Err(if act.creates() { Errno::EEXIST } else { Errno::EINVAL });
        }
        // These act on a link even if a slash follows it.
        _ if act.changes_names() => bare,
        _ => &path[..],
    };
    let place = place(subject.descriptor, path, subject.follows)?;
    if (slashes > 0 || ends_in_dots) && act != Act::MakeDirectory && place.node != Node::Unlisted {
        check_directory(&place)
            .map_err(|errno| if act.creates() { Errno::EISDIR } else { errno })?;
    }
    Ok(Found::Place(place))
}

/// The walk leaves this to the host. But Linux finds it out before it looks at a call's other path.
pub fn is_under_a_file(place: &Place) -> bool {
    let parent = || self::place(AT_FDCWD, proc_path::split(&place.path).0, true);
    place.mount().is_some()
        && !place.is_root()
        && parent().and_then(|parent| check_directory(&parent)) == Err(Errno::ENOTDIR)
}

pub fn check_directory(place: &Place) -> Result<(), Errno> {
    let on_host = |path: &[u8]| hidden::ask_about::<Status>(__NR_stat, path).map(|it| it.kind());
    let kind = match &place.node {
        Node::Unlisted => return Err(deny(place, Act::Enter)),
        Node::Mounted(Mount::Attestation) => match attestation_tree::locate(None, &place.path)? {
            attestation_tree::Located::Inside(node) => node.mode() & S_IFMT,
            _ => S_IFREG,
        },
        Node::Mounted(Mount::Processes { .. }) => {
            proc::check(place, Act::Enter).and_then(|()| on_host(&place.path))?
        }
        Node::Mounted(mount) if mount.may_be_directory() => on_host(&plain::host_path(place))?,
        _ => fixed::kind(place)?,
    };
    if kind == S_IFDIR { Ok(()) } else { Err(Errno::ENOTDIR) }
}

/// Programs look for many files that no machine has. So the user is told, and the program gets
/// EACCES, only if the host has such a file or the call would have made one.
pub fn deny(place: &Place, act: Act) -> Errno {
    let manifest = manifest::get();
    let (kind, unasked) = match act {
        _ if act.creates() => (denial::CREATE, Errno::EACCES),
        _ if act.writes() => (denial::WRITE, Errno::EACCES),
        _ => (denial::READ, Errno::ENOENT),
    };
    let is_listed = place.node != Node::Unlisted;
    if !manifest.explains_denials {
        return if is_listed { Errno::EROFS } else { unasked };
    }
    let (path, home) = (place.name(), &manifest.directory);
    let is_at_home = path.strip_prefix(&home[..]).is_some_and(|rest| rest.starts_with(b"/"));
    let ask = |kind| {
        Area::current().put(area::SERVICE, path);
        let args = [path.len() as u64, if is_at_home { home.len() as u64 } else { 0 }, kind];
        host::request(Op::Denied, &args) == 1
    };
    let matters = ask(kind | denial::QUIET) || is_listed;
    if matters && host::is_news(&[path, &[kind as u8]].concat()) {
        ask(kind);
    }
    match (is_listed, matters) {
        (true, _) => Errno::EROFS,
        (_, true) => Errno::EACCES,
        _ => Errno::ENOENT,
    }
}
