//! A directory that the catalog describes, with the entries that its patterns let in.

use crate::host_path::{self, HostPath};
use crate::{generated, volume};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{Catalog, Kind, Mount, PATTERNS};
use ratel_platform::{HostFd, Stat, SysResult, syscall};
use ratel_syscalls::{Call, Errno};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, File, HostCall};
use serde::{Deserialize, Serialize};

/// An open directory, or a link that was opened with O_PATH.
#[derive(Serialize, Deserialize)]
pub struct SignedEntry(pub Stat);

impl File for SignedEntry {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(self.0)
    }

    fn entries(&self, cx: &Caller, fd: &Descriptor) -> Result<Vec<Entry>, Errno> {
        entries(cx, &fd.resolve_again(cx)?.resolved)
    }

    /// A name that a pattern lets in may have come or gone.
    fn sync(&self, call: &mut HostCall, fd: &Descriptor, _: &Call) -> SysResult {
        let cx = &call.cx;
        for mount in mounts(cx, &fd.resolve_again(cx)?.resolved) {
            if mount.mount() == Some(&Mount::Plain) {
                syscall!(cx.host, __NR_fsync, open(cx, &mount)?.number())?;
            }
        }
        Ok(0)
    }
}

/// The directory as each of the mounts that its patterns make of it.
fn mounts(cx: &Caller, directory: &ResolvedPath) -> Vec<ResolvedPath> {
    let patterns = directory.patterns(&mut &cx.vfs.catalog);
    let mut all = Vec::from_iter(patterns.into_iter().map(|it| it.1));
    all.sort_by(|left, right| left.host_root().cmp(right.host_root()));
    all.dedup();
    all
}

fn open(cx: &Caller, mount: &ResolvedPath) -> Result<HostFd, Errno> {
    HostPath::of(cx, mount)?.open(O_DIRECTORY)
}

pub fn has_patterns(cx: &Caller, directory: &ResolvedPath) -> bool {
    (&cx.vfs.catalog).find(directory.children, PATTERNS).is_some()
}

pub fn entries(cx: &Caller, directory: &ResolvedPath) -> Result<Vec<Entry>, Errno> {
    let catalog = &cx.vfs.catalog;
    let is_missing = |name: &[u8]| {
        let on_host = HostPath::of(cx, &catalog.step(directory, name));
        on_host.and_then(|it| it.examine(__NR_stat)).err() == Some(Errno::ENOENT)
    };
    let listed = |index| {
        let (inode, entry) = { catalog }.child(directory.children, index);
        let kind = match entry.kind {
            _ if entry.name == PATTERNS => return None,
            Kind::Mount(Mount::Plain) if is_missing(&entry.name) => return None,
            Kind::File(_) | Kind::Carried(_) => DT_REG,
            Kind::Link(_) => DT_LNK,
            Kind::Directory | Kind::Passage => DT_DIR,
            Kind::Mount(_) => DT_UNKNOWN,
        };
        { catalog }.note_use(inode);
        Some(Entry { name: entry.name, inode, kind })
    };
    let mut entries = Vec::from_iter((0..directory.children.count).filter_map(listed));
    for mount in mounts(cx, directory) {
        let is_let_in = |entry: &Entry| {
            let path = catalog.step(directory, &entry.name);
            path.inode == 0 && path.shares_mount_with(&mount)
        };
        let all = match mount.mount() {
            Some(Mount::Private) => volume::entries(cx, &mount),
            _ => open(cx, &mount).and_then(|opened| host_path::entries(cx.host, opened.number())),
        };
        let all =
            all.or_else(|errno| if errno == Errno::ENOENT { Ok(Vec::new()) } else { Err(errno) })?;
        entries.extend(all.into_iter().filter(is_let_in));
    }
    entries.extend(generated::more_entries(cx.host, directory));
    Ok(entries)
}
