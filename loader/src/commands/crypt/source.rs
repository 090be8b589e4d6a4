//! An encrypted directory that is to be read, or a path in one, in either format.

use super::on_disk::{self, OnDisk, under};
use super::{errno, failure};
use crate::util::encrypted_directory::{is_volume, strays};
use crate::util::failure::Failure;
use crate::util::file_kinds::is_ciphertext;
use ratel_volume::{
    Error, Inode, Keys, MOST_AT_ONCE, MasterKey, TOP, Usage, User, Volume, format1,
};
use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use walkdir::WalkDir;

/// Where the files go whose names are lost.
const LOST_AND_FOUND: &str = "/lost+found";

pub struct Source {
    pub volume: Volume,
    /// As the user has written it.
    pub named: PathBuf,
    top: PathBuf,
    /// From the top: empty, or from a slash on.
    beneath: Vec<u8>,
}

/// Something in a source. Its path starts with a slash, at the source or at a lone file's directory.
pub struct Item {
    pub path: Vec<u8>,
    pub inode: Inode,
}

/// A file in format 1 knows its path from the top.
fn top_of_format_1(keys: &[MasterKey], source: &Path) -> Option<PathBuf> {
    let keys = Vec::from_iter(keys.iter().map(|key| key as &dyn Keys));
    WalkDir::new(source).into_iter().flatten().filter(|it| it.file_type().is_file()).find_map(
        |entry| {
            let whole = entry.path().as_os_str().as_bytes();
            let file = format1::File::open(&mut OnDisk::default(), &keys, whole).ok()?;
            source
                .ancestors()
                .find(|top| file.has_name(&whole[top.as_os_str().len()..]))
                .map(PathBuf::from)
        },
    )
}

impl Source {
    pub fn open(keys: &[MasterKey], named: &Path, verb: &str) -> Result<Self, Failure> {
        let fail = |error| failure(verb, named, errno(error));
        let (top, whole) = match named.canonicalize() {
            Ok(whole) if is_volume(&whole) => (whole.clone(), whole),
            Ok(whole) if !whole.is_dir() && !is_ciphertext(&whole) => {
                return Err(failure(verb, named, Error::NotEncrypted));
            }
            Ok(whole) => {
                let usual = || {
                    if whole.is_dir() { &whole } else { whole.parent().unwrap_or(&whole) }.into()
                };
                (top_of_format_1(keys, &whole).unwrap_or_else(usual), whole)
            }
            // Only its volume knows of it.
            Err(error) => {
                let whole = path::absolute(named).map_err(fail)?;
                (
                    whole.ancestors().find(|top| is_volume(top)).ok_or_else(|| fail(error))?.into(),
                    whole,
                )
            }
        };
        let volume = on_disk::open(keys, &top, &whole, Usage::Salvage, verb)?;
        let beneath = whole.as_os_str().as_bytes()[top.as_os_str().len()..].into();
        Ok(Self { volume, named: named.into(), top, beneath })
    }

    pub fn check_top(&mut self, verb: &str) -> Result<(), Failure> {
        let has_nothing = !is_volume(&self.top) && self.volume.inode_after(TOP) == Ok(None);
        match self.beneath.is_empty() && !has_nothing {
            true => Ok(()),
            false => Err(Failure::new(
                format_args!(
                    "cannot {verb} {}: it is not the top of an encrypted directory",
                    self.named.display()
                ),
                "name the directory that the manifest lists as `encrypted`",
            )),
        }
    }

    pub fn is_at(&self, top: &Path) -> bool {
        top.canonicalize().is_ok_and(|it| it == self.top)
    }

    /// What lies there on the host, and is no part of it.
    pub fn strays(&self) -> Vec<PathBuf> {
        strays(&self.named, |_| false).collect()
    }

    /// The path to show the user for an item.
    pub fn shown(&self, item: &Item) -> PathBuf {
        let is_lone = !item.inode.is_directory()
            && self.beneath.ends_with(&item.path)
            && !self.named.is_dir();
        if is_lone {
            self.named.clone()
        } else {
            under(self.named.components().as_path(), &item.path)
        }
    }

    /// Each directory comes before what it holds. Damage hides some, and `Volume::damage_count`
    /// tells of that.
    pub fn items(&mut self) -> Result<Vec<Item>, Error> {
        let start = match self
            .volume
            .find(&User::default(), TOP, &self.beneath)
            .and_then(|it| it.inode())
        {
            Ok(inode) if !inode.is_directory() => {
                let name = self.beneath.iter().rposition(|byte| *byte == b'/').unwrap_or(0);
                return Ok(vec![Item { path: self.beneath[name..].into(), inode }]);
            }
            Ok(inode) => inode.number,
            Err(_) if self.beneath.is_empty() => TOP,
            Err(error) => {
                return Err(if self.volume.damage_count() == 0 { error } else { Error::Damaged });
            }
        };
        let mut items = Vec::new();
        self.add_tree(&mut items, Vec::new(), start)?;
        if self.volume.damage_count() != 0 && start == TOP {
            self.add_nameless(&mut items)?;
        }
        Ok(items)
    }

    fn add_tree(&mut self, items: &mut Vec<Item>, path: Vec<u8>, number: u64) -> Result<(), Error> {
        let mut pending = vec![(path, number)];
        while let Some((directory, number)) = pending.pop() {
            for (entry, _) in self.volume.list(number, 0, usize::MAX)? {
                let path = [&directory, &b"/"[..], &entry.name].concat();
                // Without its inode, a directory can still be listed, and a file can be named.
                let lost = Inode {
                    number: entry.inode,
                    mode: entry.kind << 12 | 0o700,
                    ..Inode::default()
                };
                let inode = self.volume.inode(entry.inode).unwrap_or(lost);
                pending.extend(inode.is_directory().then(|| (path.clone(), inode.number)));
                items.push(Item { path, inode });
            }
        }
        Ok(())
    }

    fn add_nameless(&mut self, items: &mut Vec<Item>) -> Result<(), Error> {
        let (mut reached, mut number) =
            (HashSet::<u64>::from_iter(items.iter().map(|it| it.inode.number)), TOP);
        while let Some(inode) = self.volume.inode_after(number)? {
            number = inode.number;
            if inode.links != 0 && !reached.contains(&number) {
                let (path, count) = (Vec::from(format!("{LOST_AND_FOUND}/{number}")), items.len());
                items.push(Item { path: path.clone(), inode });
                self.add_tree(items, path, number)?;
                reached.extend(items[count..].iter().map(|it| it.inode.number));
            }
        }
        Ok(())
    }

    /// Shows `take` each part of a file that is no hole, with its offset. Says whether that was all.
    pub fn read(
        &mut self,
        inode: &Inode,
        mut take: impl FnMut(u64, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let (count, mut offset, mut is_whole) = (self.volume.damage_count(), 0, inode.links != 0);
        let mut careful_until = 0;
        while let Ok(start) = self.volume.seek(inode, offset, true) {
            let length = if start < careful_until { ratel_volume::BLOCK } else { MOST_AT_ONCE };
            match self.volume.read(inode, start, length) {
                Ok(bytes) => take(start, &bytes)?,
                Err(_) if start >= careful_until => {
                    careful_until = start + length as u64;
                    continue;
                }
                Err(_) => is_whole = false,
            }
            offset = start + length as u64;
        }
        Ok(is_whole && self.volume.damage_count() == count)
    }
}
