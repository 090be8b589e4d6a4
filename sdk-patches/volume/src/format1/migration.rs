//! Moves the files of a directory in format 1 into its volume.
//!
//! A file gets its name in the volume once it is whole, and the old one is removed once that has
//! been synced. So a migration that is cut short goes on where it was.

use super::{File, is_unfinished};
use crate::{Actor, Disk, Error, Inode, Listed, Options, Part, Place, Refusal, Result, SET_ASIDE};
use crate::{BLOCK_SIZE, ROOT_NAME, TOP, User, Volume, encode};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;

/// The old files are removed after this many, or this many of their bytes.
const MOST_PENDING: (usize, u64) = (1024, 64 << 20);
/// No program could make a longer one.
const LONGEST_PATH: usize = 32 << 10;

pub struct Migration<'a> {
    options: &'a Options<'a>,
    /// The files that have several names, by their ids.
    linked: BTreeMap<[u8; 16], u64>,
    /// Old files that can be removed after the next sync, and their size.
    pending: (Vec<Vec<u8>>, u64),
    /// Those that have several names stay until the end, so that the host's count stays true.
    last: Vec<Vec<u8>>,
    directories: Vec<Vec<u8>>,
    /// Whether there has been a file in format 1. Otherwise the directories may be the user's own.
    has_files: bool,
    /// The first names of the paths that hold something else than the program's files.
    mixed: Vec<Vec<u8>>,
}

fn at<T>(path: &[u8], outcome: Result<T>) -> Result<T, Refusal> {
    outcome.map_err(|error| Refusal { error, path: path.into() })
}

fn first_name(path: &[u8]) -> &[u8] {
    path[1..].split(|byte| *byte == b'/').next().unwrap_or_default()
}

impl<'a> Migration<'a> {
    pub fn new(options: &'a Options) -> Self {
        let (linked, pending, last, directories, mixed) = Default::default();
        Self { options, linked, pending, last, directories, has_files: false, mixed }
    }

    /// Shows `visit` each path, in the same order every time, and a directory before what it holds.
    fn walk(
        options: &Options,
        mut visit: impl FnMut(&[u8], Inode) -> Result<()>,
    ) -> Result<(), Refusal> {
        let mut pending = vec![Vec::new()];
        while let Some(directory) = pending.pop() {
            let mut listed =
                at(&directory, options.directory.list(&directory).map_err(Error::Unreadable))?;
            if !directory.is_empty() && listed.iter().any(|it| it.name == ROOT_NAME.as_bytes()) {
                // It is another volume.
                continue;
            }
            listed.retain(|it| {
                !directory.is_empty() || !Part::is_own_name(&it.name) && it.name != b"lost+found"
            });
            listed.sort_by(|left, right| left.name.cmp(&right.name));
            for Listed { name, found } in listed {
                let (path, is_directory) =
                    ([&directory, &b"/"[..], &name].concat(), found.is_directory());
                if path.len() > LONGEST_PATH || !(1..=NAME_MAX as usize).contains(&name.len()) {
                    return at(&directory, Err(Error::Unreadable(Errno::ENAMETOOLONG)));
                }
                at(&path, visit(&path, found))?;
                pending.extend(is_directory.then_some(path));
            }
        }
        Ok(())
    }

    /// Refuses a directory that has files which only others can read, or whose files are mostly
    /// under another key or from another top. To set those aside would start the program afresh.
    pub fn check_keys(&self, disk: &mut dyn Disk) -> Result<(), Refusal> {
        let (mut surplus, mut foreign) = (0i64, None);
        Self::walk(self.options, |path, found| {
            match (found.kind() == S_IFREG).then(|| self.open(disk, path)) {
                Some(Ok(_)) => surplus += 1,
                None | Some(Err(Error::NotEncrypted | Error::Damaged)) => {}
                Some(Err(Error::Misplaced))
                    if path.rsplit(|it| *it == b'/').next().is_some_and(is_unfinished) => {}
                Some(Err(
                    error @ (Error::WrongKey
                    | Error::OtherSource
                    | Error::NewerFormat
                    | Error::Misplaced),
                )) => {
                    foreign.get_or_insert(Refusal { error, path: path.into() });
                    surplus -= 1;
                }
                Some(Err(error)) => return Err(error),
            }
            Ok(())
        })?;
        foreign.filter(|_| surplus < 0).map_or(Ok(()), Err)
    }

    fn open(&self, disk: &mut dyn Disk, path: &[u8]) -> Result<File> {
        let old = File::open(disk, self.options.keys, path)?;
        let is_in_place = old.has_name(path) && !self.options.other_homes.contains(&old.home());
        if is_in_place { Ok(old) } else { Err(Error::Misplaced) }
    }

    /// A directory's mode is safe in the volume by now, so it can be changed to get a file out.
    fn take_out(&self, path: &[u8], action: impl Fn() -> Result<(), Errno>) -> Result<()> {
        let parent = &path[..path.iter().rposition(|it| *it == b'/').unwrap_or(0)];
        let retry = |errno| {
            if errno == Errno::EACCES {
                self.options.directory.make_writable(parent).and_then(|()| action())
            } else {
                Err(errno)
            }
        };
        match action().or_else(retry) {
            // It is another user's. The file stays where it is, and the loader warns of it.
            Err(Errno::EACCES | Errno::EPERM) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// For a volume that is read in place, this only notes where each file is.
    pub fn run(mut self, volume: &mut Volume) -> Result<(), Refusal> {
        self.has_files = volume.inode_after(TOP)?.is_some();
        Self::walk(self.options, |path, found| match self.visit(volume, path, &found) {
            Err(Error::Errno(Errno::ENOSPC | Errno::EDQUOT)) => {
                volume.release_orphans(self.options.now)?;
                self.remove_pending(volume)?;
                self.visit(volume, path, &found)
            }
            outcome => outcome,
        })?;
        if volume.is_in_place {
            return Ok(());
        }
        self.pending.0.append(&mut self.last);
        self.remove_pending(volume)?;
        for path in self.directories.iter().rev() {
            if self.has_files && !self.mixed.iter().any(|name| name == first_name(path)) {
                let _ = self.take_out(path, || self.options.directory.remove(path, true));
            }
        }
        volume.store.root.state.is_migrating = false;
        Ok(volume.store.checkpoint()?)
    }

    fn remove_pending(&mut self, volume: &mut Volume) -> Result<()> {
        let (paths, _) = core::mem::take(&mut self.pending);
        if !paths.is_empty() {
            volume.sync()?;
        }
        paths
            .iter()
            .try_for_each(|path| self.take_out(path, || self.options.directory.remove(path, false)))
    }

    fn visit(&mut self, volume: &mut Volume, path: &[u8], found: &Inode) -> Result<()> {
        let (place, name) =
            (volume.find(&User::default(), TOP, path)?, path.rsplit(|it| *it == b'/').next());
        let outcome = match found.kind() {
            S_IFDIR => {
                if place.found.is_none() {
                    volume.import(&place, &Inode { number: 0, blocks: 0, ..found.clone() }, &[])?;
                }
                self.directories.push(path.into());
                return Ok(());
            }
            S_IFREG if name.is_some_and(is_unfinished) => Ok(()),
            S_IFREG => self.take_file(volume, path, &place, found),
            _ => Err(Error::NotEncrypted),
        };
        match outcome {
            Err(Error::NotEncrypted) => {
                if !self.mixed.iter().any(|name| name == first_name(path)) {
                    self.mixed.push(first_name(path).into());
                }
                Ok(())
            }
            Err(
                cause @ (Error::Damaged
                | Error::Misplaced
                | Error::WrongKey
                | Error::OtherSource
                | Error::NewerFormat),
            ) => {
                if volume.is_in_place {
                    // It must not seem absent. With no record of where it lies, it reads as damaged.
                    let damaged = Inode { number: 0, size: found.size.max(1), ..found.clone() };
                    return volume.import(&place, &damaged, &[]).map(drop);
                }
                volume.release_orphans(self.options.now)?;
                volume.sync()?;
                self.set_aside(path, cause)
            }
            Ok(()) if volume.is_in_place => Ok(()),
            Err(error) => Err(error),
            Ok(()) => {
                if found.links > 1 { &mut self.last } else { &mut self.pending.0 }
                    .push(path.into());
                self.pending.1 = self.pending.1.saturating_add(found.size);
                let is_due =
                    self.pending.0.len() >= MOST_PENDING.0 || self.pending.1 >= MOST_PENDING.1;
                if is_due { self.remove_pending(volume) } else { Ok(()) }
            }
        }
    }

    fn set_aside(&self, path: &[u8], cause: Error) -> Result<()> {
        let (directory, new) =
            (self.options.directory, [b"/", SET_ASIDE.as_bytes(), path].concat());
        for end in (1..new.len()).filter(|end| new[*end] == b'/') {
            directory.make(&new[..end])?;
        }
        self.take_out(path, || directory.rename(path, &new))?;
        directory.report(path, cause);
        Ok(())
    }

    fn take_file(
        &mut self,
        volume: &mut Volume,
        path: &[u8],
        place: &Place,
        found: &Inode,
    ) -> Result<()> {
        let old = self.open(volume.store.tree.blocks.disk(), path)?;
        self.has_files = true;
        let (mode, size) = (old.mode(), old.size());
        let mut new = Inode { number: 0, mode, size, blocks: 0, ..found.clone() };
        let imported = match (&place.found, self.linked.get(&old.id())) {
            (Some(earlier), _) => earlier.clone(),
            (_, Some(number)) => {
                let inode = volume.inode(*number)?;
                volume.import_link(place, &inode)?
            }
            _ if new.kind() == S_IFLNK => {
                let target =
                    old.read(volume.store.tree.blocks.disk(), 0..size.min(PATH_MAX.into()))?;
                volume.import(place, &new, &target)?
            }
            _ if volume.is_in_place => {
                new.blocks = size.div_ceil(BLOCK_SIZE);
                volume.import(place, &new, &encode(&old))?
            }
            _ => {
                let (actor, top) =
                    (&Actor { now: self.options.now, ..Actor::default() }, volume.inode(TOP)?);
                let mut copy = volume.create_unnamed(actor, &top, 0)?;
                while let Some((offset, bytes)) =
                    old.next_data(volume.store.tree.blocks.disk(), copy.size..size)?
                {
                    volume.write(actor, &mut copy, offset, &bytes)?;
                }
                volume.import(
                    place,
                    &Inode { number: copy.number, blocks: copy.blocks, ..new },
                    &[],
                )?
            }
        };
        self.linked.extend((found.links > 1).then_some((old.id(), imported.number)));
        Ok(())
    }
}
