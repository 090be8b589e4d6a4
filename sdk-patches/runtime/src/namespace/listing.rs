//! The entries of a directory that the catalog describes, with those that its patterns let in.

use super::catalog::Checked;
use super::{encrypted, machine, plain};
use crate::calls::link::own_call;
use crate::files::hidden::{self, HiddenFile};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{Catalog, Kind, Mount, PATTERNS};
use ratel_core::{directory::Entry, status::Status};
use ratel_syscalls::Errno;

/// The directory as each of the mounts that its patterns make of it.
fn mounts(directory: &ResolvedPath) -> Vec<ResolvedPath> {
    let mut all = Vec::from_iter(directory.patterns(&mut Checked).into_iter().map(|it| it.1));
    all.sort_by(|left, right| left.host_root().cmp(right.host_root()));
    all.dedup();
    all
}

fn open(mount: &ResolvedPath) -> Result<HiddenFile, Errno> {
    HiddenFile::open(&plain::host_path(mount), O_DIRECTORY, 0)
}

pub fn has_patterns(directory: &ResolvedPath) -> bool {
    Checked.find(directory.children, PATTERNS).is_some()
}

pub fn entries(directory: &ResolvedPath) -> Result<Vec<Entry>, Errno> {
    let is_missing = |name: &[u8]| {
        let path = plain::host_path(&directory.step(&mut Checked, name));
        hidden::ask_about::<Status>(__NR_stat, &path).err() == Some(Errno::ENOENT)
    };
    let listed = |index| {
        let (inode, entry) = Checked.child(directory.children, index);
        let kind = match entry.kind {
            _ if entry.name == PATTERNS => return None,
            Kind::Mount(Mount::Plain) if is_missing(&entry.name) => return None,
            Kind::File(_) | Kind::Carried(_) => DT_REG,
            Kind::Link(_) => DT_LNK,
            Kind::Directory | Kind::Passage => DT_DIR,
            Kind::Mount(_) => DT_UNKNOWN,
        };
        Some(Entry { name: entry.name, inode, kind })
    };
    let mut entries = Vec::from_iter((0..directory.children.count).filter_map(listed));
    for mount in mounts(directory) {
        let is_let_in = |entry: &Entry| {
            let place = directory.step(&mut Checked, &entry.name);
            place.inode == 0 && (place.mount(), place.root()) == (mount.mount(), mount.root())
        };
        let on_host = match open(&mount) {
            Err(Errno::ENOENT) => continue,
            opened => encrypted::entries(opened?.descriptor(), &mount)?,
        };
        entries.extend(on_host.into_iter().filter(is_let_in));
    }
    if directory.path == machine::CPU_DIRECTORY {
        entries.extend(machine::cpu_entries());
    }
    Ok(entries)
}

/// `fsync`, after a name that a pattern lets in has come or gone.
pub fn sync(directory: &ResolvedPath) -> Result<(), Errno> {
    let mut lasting = mounts(directory).into_iter().filter(|it| it.mount() == Some(&Mount::Plain));
    lasting.try_for_each(|mount| {
        own_call(__NR_fsync, &[open(&mount)?.descriptor() as u64], &mut []).map(drop)
    })
}
