//! `rename` and `link`. A file's header lists the paths that it may have, so that the host cannot
//! swap two files. It gets the new one before it moves, and loses the old one afterwards.

use super::locks::NamesLock;
use super::{Aside, Encrypted, Stored, entries, keys};
use crate::calls::link::{OWN, own_call};
use crate::files::hidden::{self, HiddenFile};
use crate::namespace::{Request, catalog::Checked, lookup, plain};
use alloc::vec;
use linux_raw_sys::general::*;
use ratel_catalog::walk::ResolvedPath;
use ratel_core::status::Status;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure};
use ratel_vault::{Metadata, Tag, tag_of};
use zerocopy::IntoBytes;

/// Changes the header, but not the file's times. `fd` need not be writable.
pub fn amend(
    fd: i32,
    file: &Encrypted,
    amend: impl FnOnce(&mut Metadata, &Status) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let (aside, mut before) = (Aside::open(fd, file.host_file, true)?, hidden::status(fd)?);
    file.change(aside.descriptor(), |session| {
        let mut metadata = session.metadata();
        amend(&mut metadata, &before)?;
        session.set_metadata(metadata)
    })?;
    let args = [aside.descriptor() as u64, 0, OWN, 0];
    let _ = own_call(__NR_utimensat, &args, before.times.as_mut_bytes());
    Ok(())
}

/// Only a file that has the old name gets the new one.
fn add_name(metadata: &mut Metadata, on_host: &Status, old: Tag, new: Tag) -> Result<(), Errno> {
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

/// Calls `change` on each file at or under `top`, with its tags as they are under `old` and `new`.
fn amend_all(
    top: &ResolvedPath,
    [old, new]: [&ResolvedPath; 2],
    change: impl Fn(&mut Metadata, &Status, Tag, Tag) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let mut places = vec![top.clone()];
    while let Some(place) = places.pop() {
        let stored = match Stored::any(&place, false) {
            Err(Errno::ENOENT) => continue,
            stored => stored?,
        };
        let rest = &place.path[top.path.len()..];
        let [old, new] = [old, new].map(|top| tag_of(&[top.beneath(), rest].concat()));
        if let Some((aside, file, _)) = &stored.file {
            amend(aside.descriptor(), file, |metadata, status| change(metadata, status, old, new))?;
        } else if stored.status.kind() == S_IFDIR {
            let directory =
                HiddenFile::open(&hidden::link_to(stored.pin.descriptor()), O_RDONLY, 0)?;
            let entries = entries(directory.descriptor(), &place)?;
            places.extend(entries.iter().map(|entry| place.step(&mut Checked, &entry.name)));
        }
    }
    Ok(())
}

fn move_name(metadata: &mut Metadata, on_host: &Status, old: Tag, new: Tag) -> Result<(), Errno> {
    add_name(metadata, on_host, old, new)?;
    metadata.names.iter_mut().filter(|name| **name == old).for_each(|name| *name = Tag::default());
    Ok(())
}

pub(in crate::namespace) fn give_name(
    mut request: Request,
    from: &ResolvedPath,
    to: &ResolvedPath,
) -> Result<u64, Failure> {
    let moves = match request.file.act {
        FileOp::Rename(flags) if flags & !RENAME_NOREPLACE != 0 => return Err(Errno::EINVAL.into()),
        act => act != FileOp::Link,
    };
    let _names = NamesLock::take()?;
    let source = match Stored::at(from, false) {
        Err(_) if moves && lookup::is_under_a_file(to) => return Err(Errno::ENOTDIR.into()),
        source => source?.status,
    };
    let target = hidden::ask_about::<Status>(__NR_lstat, &plain::host_path(to)).ok();
    let is_same_file = target.is_some_and(|target| target.key() == source.key());
    let may_change = !is_same_file && (moves || target.is_none() && source.kind() == S_IFREG);
    if may_change {
        target.inspect(|_| keys::check_key(to));
        amend_all(from, [from, to], add_name)?;
    }
    request.link.go_to_the_end();
    let path = plain::hold(request.link, from, request.file.subject.follows)?;
    let outcome = plain::forward_pair(&mut request, path, to);
    // A name that stays only lets the host put the file back there.
    let _ = match outcome {
        Ok(_) if moves && may_change => amend_all(to, [from, to], move_name),
        Err(_) if may_change => amend_all(from, [to, from], move_name),
        _ => Ok(()),
    };
    outcome
}
