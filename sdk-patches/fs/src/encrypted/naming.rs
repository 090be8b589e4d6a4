//! `rename` and `link`. A file's header lists the paths that it may have, so that the host cannot
//! swap two files. It gets the new one before it moves, and loses the old one afterwards.

use super::contents::Contents;
use super::{EncryptedFs, entries};
use crate::host_path::HostPath;
use crate::{hostfs, memory};
use alloc::vec;
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_coordinator::inodes::{Link, Rename, Renaming};
use ratel_platform::{HostFd, Stat, SysResult, syscall};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;
use ratel_vault::{Metadata, Tag, tag_of};
use ratel_vfs::{Caller, Path, Request};
use zerocopy::IntoBytes;

/// Changes the header, but not the file's times. `fd` need not be writable.
pub fn amend(
    fd: i32,
    contents: &Contents,
    amend: impl FnOnce(&mut Metadata, &Stat) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let (host, file_system) = (contents.file_system.host, contents.file_system);
    let (own, before) = (file_system.open_lock_fd(fd, contents.host_file, true)?, host.fstat(fd)?);
    contents.change(own.number(), |session| {
        let mut metadata = session.metadata();
        amend(&mut metadata, &before)?;
        session.set_metadata(metadata)
    })?;
    let _ = syscall!(host, __NR_utimensat, own.number(), 0, before.times.as_bytes(), 0);
    Ok(())
}

/// Only a file that has the old name gets the new one.
fn add_name(metadata: &mut Metadata, on_host: &Stat, old: Tag, new: Tag) -> Result<(), Errno> {
    let names = &mut metadata.names;
    if names.contains(&new) || !names.contains(&old) {
        return Ok(());
    }
    if on_host.links == 1 && !names.contains(&Tag::default()) {
        names.fill(Tag::default());
        names[0] = old;
    }
    *names.iter_mut().find(|name| **name == Tag::default()).ok_or(Errno::EMLINK)? = new;
    Ok(())
}

fn move_name(metadata: &mut Metadata, on_host: &Stat, old: Tag, new: Tag) -> Result<(), Errno> {
    add_name(metadata, on_host, old, new)?;
    metadata.names.iter_mut().filter(|name| **name == old).for_each(|name| *name = Tag::default());
    Ok(())
}

impl EncryptedFs {
    /// Calls `change` on each file at or under `top`, with its tags as they are under `old` and
    /// `new`.
    fn amend_all(
        &'static self,
        cx: &Caller,
        top: &ResolvedPath,
        [old, new]: [&ResolvedPath; 2],
        change: impl Fn(&mut Metadata, &Stat, Tag, Tag) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let mut paths = vec![top.clone()];
        while let Some(path) = paths.pop() {
            let stored = match self.stored_by_any_name(cx, &path, false) {
                Err(Errno::ENOENT) => continue,
                stored => stored?,
            };
            let rest = &path.path[top.path.len()..];
            let [old, new] = [old, new].map(|top| tag_of(&[top.beneath(), rest].concat()));
            if let Some(file) = &stored.file {
                amend(file.fd.number(), &file.contents, |it, stat| change(it, stat, old, new))?;
            } else if stored.stat.kind() == S_IFDIR {
                let directory = HostFd::open(self.host, &stored.pin.link(), O_RDONLY, 0)?;
                let entries = entries(cx, directory.number(), &path)?;
                paths.extend(entries.iter().map(|entry| cx.vfs.catalog.step(&path, &entry.name)));
            }
        }
        Ok(())
    }

    pub(super) fn give_name(
        &'static self,
        request: &mut Request,
        from: &Path,
        to: &Path,
    ) -> SysResult {
        let cx = &request.cx();
        let moves = match request.op {
            FileOp::Rename(flags) if flags & !RENAME_NOREPLACE != 0 => {
                return Err(Errno::EINVAL.into());
            }
            op => op != FileOp::Link,
        };
        let _names = self.lock_names()?;
        let source = match self.stored(cx, from, false) {
            Err(_) if moves && cx.is_under_a_file(to) => return Err(Errno::ENOTDIR.into()),
            source => source?.stat,
        };
        let target = HostPath::of(cx, to).and_then(|it| it.examine(__NR_lstat)).ok();
        let is_same_file = target.is_some_and(|target| target.key() == source.key());
        let may_change = !is_same_file && (moves || target.is_none() && source.kind() == S_IFREG);
        if may_change {
            target.inspect(|_| self.check_key(cx, to));
            self.amend_all(cx, from, [from, to], add_name)?;
        }
        request.host_call.go_to_the_end();
        let held = HostPath::of(cx, from)?.hold(request.host_call, from.follows)?;
        let outcome = hostfs::forward_pair(request, held, to);
        let (from_path, path) = (from.path.clone(), to.path.clone());
        match outcome {
            Ok(_) if moves => {
                cx.link().tell(Rename { from: from_path, to: path, how: Renaming::FollowsHost })
            }
            Ok(_)
                if source.kind() != S_IFREG
                    && let Ok(found) = memory::find(cx, from) =>
            {
                cx.link().tell(Link { id: found.id, path })
            }
            _ => {}
        }
        // A name that stays only lets the host put the file back there.
        let _ = match outcome {
            Ok(_) if moves && may_change => self.amend_all(cx, to, [from, to], move_name),
            Err(_) if may_change => self.amend_all(cx, from, [to, from], move_name),
            _ => Ok(()),
        };
        outcome
    }
}
