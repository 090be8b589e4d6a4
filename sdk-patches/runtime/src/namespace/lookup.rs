//! From a path of the program's to its place, or to a denial.

use super::catalog::Checked;
use super::{check_plain_code, encrypted, fixed, path_of, plain, proc};
use crate::calls::link::Link;
use crate::files::{self, hidden};
use crate::host::{self, Area};
use crate::{enclave, manifest, process};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_abi::ocall::{Op, area, denial};
use ratel_catalog::Mount;
use ratel_catalog::walk::{self, Mounts, Node, ResolvedPath};
use ratel_core::{attestation_tree, directory::is_dots, proc_path, status::Status};
use ratel_syscalls::files::{FileOp, PathArg};
use ratel_syscalls::{Call, Errno, ProgramMemory};

static HAS_DENIED: AtomicBool = AtomicBool::new(false);

pub enum Found {
    Descriptor(i32),
    ResolvedPath(ResolvedPath),
}

impl Mounts for Checked {
    fn link_target(
        &mut self,
        place: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        match place.mount() {
            Some(Mount::Plain) => plain::link_target(&plain::host_path(place)),
            Some(Mount::Processes { .. }) => proc::link_target(place, is_last),
            Some(mount) if mount.is_encrypted() => encrypted::link_target(place),
            _ => Ok(None),
        }
    }

    fn is_hosts_link(&self, place: &ResolvedPath) -> bool {
        manifest::is_signed()
            && (place.mount() == Some(&Mount::Plain) || proc::is_another_process(place))
            && enclave::defends(defence::HOST_LINKS)
    }

    fn is_public(&self, place: &ResolvedPath) -> bool {
        proc::is_public(place)
    }
}

fn top() -> ResolvedPath {
    ResolvedPath::top(&mut Checked, manifest::get().catalog.top)
}

/// For a target that the program is to be given: `realpath` and its like follow it by themselves.
pub fn check_link(link: &ResolvedPath, target: &[u8]) -> Result<(), Errno> {
    if Checked.is_hosts_link(link) && plain::is_name_of_code(proc_path::split(&link.path).1) {
        check_plain_code(&link.path)?;
    }
    let is_trap = Checked.is_hosts_link(link)
        && walk::leads_to_secret(&mut Checked, top(), proc_path::split(&link.path).0, target);
    if is_trap { Err(Errno::EACCES) } else { Ok(()) }
}

pub fn place(directory: i32, path: &[u8], follows: bool) -> Result<ResolvedPath, Errno> {
    let start = match directory {
        _ if path.first().is_none_or(|byte| *byte == b'/') => Vec::new(),
        AT_FDCWD => process::current().under_manifest.lock().directory.clone(),
        fd if !files::table().is_open(fd) => return Err(Errno::EBADF),
        // One that the host has given could be anywhere.
        fd => path_of(fd).ok_or(Errno::EACCES)?,
    };
    walk::resolve(&mut Checked, top(), &start, path, follows)
}

pub fn subject(link: &Link, call: &Call, subject: PathArg, act: FileOp) -> Result<Found, Errno> {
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
    if place.is_led_by_host
        && matches!(act, FileOp::Open { .. })
        && plain::is_name_of_code(proc_path::split(bare).1)
    {
        check_plain_code(path)?;
    }
    if (slashes > 0 || ends_in_dots) && act != FileOp::MakeDirectory && place.node != Node::Unlisted
    {
        check_directory(&place)
            .map_err(|errno| if act.creates() { Errno::EISDIR } else { errno })?;
    }
    Ok(Found::ResolvedPath(place))
}

/// The walk leaves this to the host. But Linux finds it out before it looks at a call's other path.
pub fn is_under_a_file(place: &ResolvedPath) -> bool {
    let parent = || self::place(AT_FDCWD, proc_path::split(&place.path).0, true);
    place.mount().is_some()
        && !place.is_root()
        && parent().and_then(|parent| check_directory(&parent)) == Err(Errno::ENOTDIR)
}

pub fn check_directory(place: &ResolvedPath) -> Result<(), Errno> {
    let on_host = |path: &[u8]| hidden::ask_about::<Status>(__NR_stat, path).map(|it| it.kind());
    let kind = match &place.node {
        Node::Unlisted => return Err(deny(place, FileOp::Enter)),
        Node::Mounted(Mount::Attestation) => match attestation_tree::locate(None, &place.path)? {
            attestation_tree::Located::Inside(node) => node.mode() & S_IFMT,
            _ => S_IFREG,
        },
        Node::Mounted(Mount::Processes { .. }) => {
            proc::check(place, FileOp::Enter).and_then(|()| on_host(&place.path))?
        }
        Node::Mounted(mount) if mount.may_be_directory() => on_host(&plain::host_path(place))?,
        _ => fixed::kind(place)?,
    };
    if kind == S_IFDIR { Ok(()) } else { Err(Errno::ENOTDIR) }
}

/// What is not listed is absent, whatever the host has.
pub fn deny(place: &ResolvedPath, act: FileOp) -> Errno {
    let is_listed = place.node != Node::Unlisted;
    let kind = match act {
        _ if act.creates() => denial::CREATE,
        _ if act.writes() => denial::WRITE,
        _ => denial::READ,
    };
    // Every program looks for the one, and Python does as well without the other.
    let is_routine = place.path == b"/etc/ld.so.preload"
        || place.path.split(|byte| *byte == b'/').any(|name| name == b"__pycache__");
    match manifest::get().explains_denials {
        _ if is_routine || !manifest::is_signed() => {}
        true => explain(place, kind, is_listed),
        false if !HAS_DENIED.swap(true, Relaxed) => {
            host::request(Op::Denied, &[0, 0, denial::UNNAMED]);
        }
        false => {}
    }
    match kind {
        _ if is_listed => Errno::EROFS,
        denial::CREATE => Errno::EACCES,
        _ => Errno::ENOENT,
    }
}

/// Programs look for many files that no machine has. So the user is told only if the host has such a
/// file, or the call would have made one.
fn explain(place: &ResolvedPath, kind: u64, is_listed: bool) {
    let (path, home) = (place.name(), &manifest::get().directory);
    let is_at_home = path.strip_prefix(&home[..]).is_some_and(|rest| rest.starts_with(b"/"));
    let ask = |kind| {
        Area::current().put(area::SERVICE, path);
        let args = [path.len() as u64, if is_at_home { home.len() as u64 } else { 0 }, kind];
        host::request(Op::Denied, &args) == 1
    };
    if (is_listed || ask(kind | denial::QUIET)) && host::is_news(&[path, &[kind as u8]].concat()) {
        ask(kind);
    }
}
