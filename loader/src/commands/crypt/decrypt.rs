//! `ratel crypt decrypt`. One damaged file does not keep the others from being saved.

use super::on_disk::under;
use super::source::{Item, Source};
use super::{attributes, errno, failure, skip};
use crate::image::code::printable_path;
use crate::util::encrypted_directory::is_volume;
use crate::util::failure::Failure;
use crate::util::whole_files;
use ratel_volume::{Error, Inode, MasterKey, TOP};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

pub fn run(key: &MasterKey, named: &Path, directory: &Path) -> Result<u8, Failure> {
    let mut source = Source::open(std::slice::from_ref(key), named, "decrypt")?;
    if let Some(top) = std::path::absolute(directory)
        .iter()
        .flat_map(|it| it.ancestors())
        .find(|it| is_volume(it) && source.is_at(it))
    {
        return Err(Failure::new(
            format_args!(
                "{} lies in the encrypted directory {}, which is no place for plaintext",
                directory.display(),
                top.display()
            ),
            "name a directory outside it",
        ));
    }
    let (items, mut strays) =
        (source.items().map_err(|error| failure("decrypt", named, error))?, source.strays());
    let has_lost_names = source.volume.damage_count() != 0;
    strays.retain(|path| !path.starts_with(directory));
    let is_taken = |item: &Item| {
        let to = under(directory, &item.path);
        (to.symlink_metadata().is_ok() && !(item.inode.is_directory() && to.is_dir())).then_some(to)
    };
    if let Some(to) = items.iter().find_map(is_taken) {
        return Err(whole_files::cannot_write(&to)(io::ErrorKind::AlreadyExists.into()));
    }
    let top = source.volume.inode(TOP).ok().filter(|_| source.is_at(named) && !directory.exists());
    fs::create_dir_all(directory).map_err(whole_files::cannot_write(directory))?;
    let new_directories = Vec::from_iter(
        items.iter().filter(|it| it.inode.is_directory() && !under(directory, &it.path).exists()),
    );
    let (mut status, mut linked) = (0, HashMap::new());
    for item in &items {
        let (from, to) = (source.shown(item), under(directory, &item.path));
        let outcome = match item.inode.kind() {
            libc::S_IFIFO | libc::S_IFSOCK => {
                skip(&from, if item.inode.kind() == libc::S_IFIFO { "a FIFO" } else { "a socket" });
                continue;
            }
            _ => copy(&mut source, &item.inode, &to, &mut linked),
        };
        status = match outcome {
            Ok(None) => continue,
            Ok(Some(partial)) => Failure::new(
                format_args!("cannot decrypt {}: it was changed or damaged", printable_path(&from)),
                format_args!(
                    "restore it from a backup; {} has what is left, with zeros for the rest",
                    printable_path(&partial)
                ),
            ),
            Err(error) => failure("decrypt", &from, error),
        }
        .report();
    }
    for Item { path, inode } in new_directories.into_iter().rev() {
        let to = under(directory, path);
        let _ = (
            copy_attributes(&mut source, inode, &to),
            fs::set_permissions(&to, Permissions::from_mode(inode.mode & 0o3777)),
        );
    }
    top.inspect(|top| _ = attributes::copy_out(&mut source.volume, top, directory));
    for path in strays {
        status = failure("decrypt", &path, Error::NotEncrypted).report();
    }
    if has_lost_names {
        return Err(Failure::new(
            format_args!(
                "{} was changed or damaged, so some of its names or latest changes are lost",
                named.display()
            ),
            "restore it from a backup; any file that has only lost its name is now in lost+found",
        ));
    }
    Ok(status)
}

/// Gives the name that a damaged file has got instead.
fn copy(
    source: &mut Source,
    inode: &Inode,
    to: &Path,
    linked: &mut HashMap<u64, PathBuf>,
) -> Result<Option<PathBuf>, Error> {
    fs::create_dir_all(if inode.is_directory() { to } else { whole_files::folder_of(to) })
        .map_err(errno)?;
    match (inode.kind(), linked.get(&inode.number)) {
        (libc::S_IFDIR, _) => {}
        (_, Some(first)) => fs::hard_link(first, to).map_err(errno)?,
        (libc::S_IFLNK, _) => {
            let target = Some(source.volume.target(inode)?)
                .filter(|it| it.len() as u64 == inode.size && inode.size != 0);
            symlink(OsStr::from_bytes(&target.ok_or(Error::Damaged)?), to).map_err(errno)?;
            copy_attributes(source, inode, to)?;
        }
        _ => {
            let new = whole_files::begin(to, whole_files::SECRET).map_err(errno)?;
            let (file, mut has_bytes) = (new.as_file(), false);
            let is_whole = source.read(inode, |offset, bytes| {
                has_bytes = true;
                // In format 1, a hole reads as zeros.
                let is_blank = bytes.iter().all(|byte| *byte == 0);
                Ok(if is_blank { Ok(()) } else { file.write_all_at(bytes, offset) }
                    .map_err(errno)?)
            })?;
            if !is_whole && !has_bytes {
                return Err(Error::Damaged);
            }
            file.set_len(inode.size).map_err(errno)?;
            copy_attributes(source, inode, new.path())?;
            file.set_permissions(Permissions::from_mode(inode.mode & 0o777))
                .and_then(|()| file.sync_all())
                .map_err(errno)?;
            let name = if is_whole { to.into() } else { to.with_added_extension("damaged") };
            new.persist_noclobber(&name).map_err(errno)?;
            if !is_whole {
                return Ok(Some(name));
            }
            linked.extend((inode.links > 1).then_some((inode.number, name)));
        }
    }
    Ok(None)
}

/// The times, and whatever [`attributes`] carries.
fn copy_attributes(source: &mut Source, inode: &Inode, to: &Path) -> Result<(), Error> {
    attributes::copy_out(&mut source.volume, inode, to)?;
    let [last_access, last_modification, _] = inode
        .times
        .map(|[seconds, rest]| Timespec { tv_sec: seconds as i64, tv_nsec: rest as i64 });
    Ok(rustix::fs::utimensat(
        CWD,
        to,
        &Timestamps { last_access, last_modification },
        AtFlags::SYMLINK_NOFOLLOW,
    )
    .map_err(errno)?)
}
