//! Applies layers to a folder. The kernel follows each path as if that folder were the root, so no
//! link leads out of it.

use super::{check_size, invalid};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, openat2, utimensat,
};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use tar::{Archive, Entry, EntryType};

const MOST_ENTRIES: u64 = 2_000_000;
const WHITEOUT: &[u8] = b".wh.";
/// After that prefix: the directory hides all that lower layers have in it.
const OPAQUE: &[u8] = b".wh..opq";

#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    /// Only root can do this.
    Kept,
    /// All belongs to the caller.
    Own,
    /// The same, and every user can read it, and only the caller can change it.
    Public,
}

pub struct Top(OwnedFd);

/// A name in a directory that is held open.
pub struct Place {
    _directory: OwnedFd,
    pub path: PathBuf,
}

impl Place {
    pub fn clear(&self) -> io::Result<()> {
        remove(&self.path)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

impl Top {
    pub fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(|it| Self(it.into()))
    }

    fn directory(&self, path: &Path, makes: bool) -> io::Result<OwnedFd> {
        let open = || loop {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            match openat2(
                &self.0,
                Path::new(".").join(path),
                flags,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            ) {
                // A rename anywhere on the machine can cause this.
                Err(rustix::io::Errno::AGAIN) => {}
                outcome => break outcome.map_err(io::Error::from),
            }
        };
        open().or_else(|error| {
            if error.kind() != ErrorKind::NotFound || !makes {
                return Err(error);
            }
            let place = self.place(path, true)?;
            match fs::read_link(&place.path) {
                Ok(target) => drop(self.directory(&path.with_file_name("").join(target), true)?),
                Err(_) => fs::create_dir(&place.path).and_then(|()| {
                    fs::set_permissions(&place.path, Permissions::from_mode(0o755))
                })?,
            }
            open()
        })
    }

    /// With `makes`, the directories on the way are made if they are missing.
    pub fn place(&self, path: &Path, makes: bool) -> io::Result<Place> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or_else(|| invalid("it names no file"))?;
        let directory = self.directory(parent, makes)?;
        let path = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
        Ok(Place { _directory: directory, path })
    }

    fn white_out(&self, path: &Path, hidden: &[u8]) -> io::Result<()> {
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(invalid("it is a whiteout of no name"));
        }
        let Ok(place) = self.place(&path.with_file_name(OsStr::from_bytes(hidden)), false) else {
            return Ok(());
        };
        // The same layer puts a directory in the place of a link, and does not mean what that leads to.
        let is_behind_link =
            || self.place(&path.with_file_name(""), false).is_ok_and(|it| it.path.is_symlink());
        match hidden {
            OPAQUE if is_behind_link() => Ok(()),
            OPAQUE => {
                fs::read_dir(place.path.with_file_name(""))?.try_for_each(|it| remove(&it?.path()))
            }
            _ => place.clear(),
        }
    }

    fn add(&self, path: &Path, entry: &mut Entry<impl Read>, owners: Owners) -> io::Result<()> {
        let (header, place) = (entry.header().clone(), self.place(path, true)?);
        let (kind, to) = (header.entry_type(), &place.path);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        if !kind.is_dir() || !to.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            place.clear()?;
            match kind {
                EntryType::Directory => fs::create_dir(to)?,
                EntryType::Symlink => symlink(target, to)?,
                EntryType::Link => {
                    return fs::hard_link(&self.place(&inside(&target)?, false)?.path, to);
                }
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    _ = io::copy(entry, &mut File::create_new(to)?)?
                }
                // The program gets Ratel's own devices.
                _ => return Ok(()),
            }
        }
        if owners == Owners::Kept {
            // In a user namespace, even root has only some ids.
            let _ = lchown(
                to,
                Some(header.uid().unwrap_or(0) as u32),
                Some(header.gid().unwrap_or(0) as u32),
            );
        }
        if !kind.is_symlink() {
            fs::set_permissions(
                to,
                Permissions::from_mode(mode_for(header.mode()?, kind.is_dir(), owners)),
            )?;
        }
        let time = Timespec {
            tv_sec: header.mtime().unwrap_or(0).min(u32::MAX.into()) as i64,
            tv_nsec: 0,
        };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// No file becomes set-user-ID on the host, and the caller can always read and remove it.
fn mode_for(mode: u32, is_directory: bool, owners: Owners) -> u32 {
    match (owners, is_directory) {
        (Owners::Public, _) if is_directory || mode & 0o111 != 0 => 0o755,
        (Owners::Public, _) => 0o644,
        (_, true) => mode & 0o3777 | 0o700,
        (_, false) => mode & 0o777 | 0o400,
    }
}

fn inside(path: &Path) -> io::Result<PathBuf> {
    let names =
        path.components().filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
    match names.clone().any(|it| it == Component::ParentDir) {
        true => Err(invalid("its path leads out of the image")),
        false if path.as_os_str().len() >= libc::PATH_MAX as usize => {
            Err(invalid("its path is too long"))
        }
        false => Ok(names.collect()),
    }
}

pub fn apply(
    layers: &[PathBuf],
    folder: &Path,
    directory: &Path,
    owners: Owners,
) -> io::Result<()> {
    let (top, mut bytes, mut count) = (Top::open(folder)?, 0u64, 0);
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    // A whiteout hides only what lies below its layer, wherever it stands in that.
    for (layer, adds) in layers.iter().flat_map(|layer| [(layer, false), (layer, true)]) {
        let mut archive = Archive::new(BufReader::new(File::open(layer)?));
        for entry in archive.entries_with_seek()? {
            let mut entry = entry?;
            (bytes, count) =
                if adds { (bytes, count) } else { (bytes.saturating_add(entry.size()), count + 1) };
            check_size(bytes)?;
            if count > MOST_ENTRIES {
                return Err(io::Error::new(
                    ErrorKind::FileTooLarge,
                    format!("it has more than {MOST_ENTRIES} files"),
                ));
            }
            let named = entry.path()?.into_owned();
            let outcome = inside(&named).and_then(|path| {
                match path.file_name().map(|it| it.as_bytes().strip_prefix(WHITEOUT)) {
                    Some(Some(hidden)) if !adds => top.white_out(&path, hidden),
                    Some(None) if adds => top.add(&path, &mut entry, owners),
                    _ => Ok(()),
                }
            });
            outcome.map_err(|error| {
                io::Error::new(error.kind(), format!("cannot unpack {named:?}: {error}"))
            })?;
        }
    }
    top.directory(&inside(directory)?, true).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;
    use walkdir::WalkDir;

    fn layer(entries: &[(u8, String, String)], outside: &Path) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, path, target) in entries {
            let (mut header, target) =
                (tar::Header::new_gnu(), target.replace("OUT", &outside.to_string_lossy()));
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(&target).unwrap();
            header.set_entry_type(EntryType::new(*kind));
            header.set_size(0);
            header.set_mode(0o4777);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_entry_reaches_outside(layers in prop::collection::vec(prop::collection::vec((
            prop::sample::select(&b"012225"[..]),
            r"/?(a/|b/|a/|b/|\./){0,2}(a|b|a|b|kept|\.wh\.(a|kept|\.wh\.\.opq))|\.\./kept",
            r"OUT|OUT/kept|\.\.|\.\./\.\.|/|a|b|a/kept",
        ), 0..6), 1..4)) {
            let [work, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let (folder, kept) = (outside.path().join("root"), outside.path().join("kept"));
            fs::create_dir(&folder).unwrap(); fs::write(&kept, "kept").unwrap();
            let state = || {
                use std::os::unix::fs::MetadataExt;
                let all = WalkDir::new(&outside).into_iter().filter_entry(|it| it.path() != folder).flatten();
                Vec::from_iter(all.map(|it| it.metadata().unwrap()).map(|it| (it.ino(), it.mode(), it.nlink(), it.len(), it.mtime())))
            };
            let paths = Vec::from_iter((0..layers.len()).map(|at| work.path().join(at.to_string())));
            paths.iter().zip(&layers).for_each(|(path, it)| fs::write(path, layer(it, outside.path())).unwrap());
            let before = state();
            let _ = apply(&paths, &folder, "/a/b".as_ref(), Owners::Own);
            prop_assert_eq!(state(), before);
        }
    }
}
