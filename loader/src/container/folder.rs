//! The folders into which a container image is unpacked: one that lasts for a run, and one beside a
//! manifest.

use super::layers::Top;
use super::{Container, Digest, Owners};
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, cannot_write, folder_of};
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{env, io};
use tempfile::TempDir;
use walkdir::WalkDir;

const PREFIX: &str = "ratel-container-";
/// In each such folder once it is locked, so that no folder of the user's is taken for one.
const MARK: &str = "made-by-ratel";
const UNFINISHED: &str = ".unfinished";
/// Beside a manifest with a `container`: the image's files, and the plain and encrypted ones.
const CONTAINERS: &str = "containers";
pub const VOLUMES: &str = "volumes";

/// It is removed when it is dropped, or after a kill by the next run.
pub struct Scratch {
    folder: TempDir,
    pub lock: Option<File>,
}

impl Scratch {
    pub fn new() -> Result<Self, Failure> {
        let parent = env::temp_dir();
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            let is_one = entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
                && entry.file_type().is_ok_and(|it| it.is_dir())
                && entry.path().join(MARK).is_file();
            if is_one && File::open(entry.path()).is_ok_and(|it| it.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let make = || {
            let folder = tempfile::Builder::new()
                .prefix(PREFIX)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(parent.canonicalize()?)?;
            let lock = File::open(&folder)?;
            lock.lock()?;
            File::create(folder.path().join(MARK))?;
            fs::create_dir(folder.path().join("root")).map(|()| Self { folder, lock: Some(lock) })
        };
        make().map_err(cannot_write(&parent))
    }

    pub fn root(&self) -> PathBuf {
        self.folder.path().join("root")
    }

    pub fn give_to(&self, user: u32) {
        let _ = chown(&self.folder, Some(user), None);
    }

    /// As a container runtime would, so that host names resolve.
    pub fn add_hosts_files(&self) -> Result<(), Failure> {
        let add = |name: &str| {
            let (Ok(bytes), place) =
                (fs::read(name), Top::open(&self.root())?.place(name[1..].as_ref(), true)?)
            else {
                return Ok(());
            };
            place.clear().and_then(|()| fs::write(&place.path, bytes))?;
            fs::set_permissions(&place.path, Permissions::from_mode(0o644))
        };
        ["/etc/hosts", "/etc/resolv.conf"]
            .into_iter()
            .try_for_each(add)
            .map_err(cannot_write(&self.root()))
    }
}

/// As the program sees it, if the path lies in a [`Scratch`].
pub fn inside_scratch(path: &Path) -> Option<PathBuf> {
    let root = path.ancestors().find(|it| it.with_file_name(MARK).is_file())?;
    Some(Path::new("/").join(path.strip_prefix(root).ok()?))
}

/// The image's user must be able to search these, whatever the signer's umask.
pub fn make_searchable(folder: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(folder.ancestors().take_while(|it| !it.exists() && *it != ""));
    fs::create_dir_all(folder)?;
    missing.iter().try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o755)))
}

/// An empty folder in `parent`, for what is to appear there whole or not at all. It takes the place
/// of one that a kill has left, so the caller must hold the lock on `parent`.
pub fn unfinished(parent: &Path) -> io::Result<TempDir> {
    let _ = fs::remove_dir_all(parent.join(UNFINISHED));
    tempfile::Builder::new().prefix(UNFINISHED).rand_bytes(0).tempdir_in(parent)
}

/// From the manifest's base. It is measured, so it follows from the digest alone.
pub fn name_for(digest: &Digest) -> String {
    format!("{CONTAINERS}/{}", &digest.hex()[..16])
}

/// Any change in the folder changes this.
fn stamp(folder: &Path, digest: &Digest) -> io::Result<String> {
    let mut hash = blake3::Hasher::new_keyed(&digest.0);
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let found = entry?.metadata()?;
        hash.update(
            format!("{} {} {} {}\n", found.ino(), found.len(), found.ctime(), found.ctime_nsec())
                .as_bytes(),
        );
    }
    Ok(hash.finalize().to_string())
}

/// Sees to it that the folder beside a manifest holds the pinned image, and nothing else.
pub fn provide(
    base: &Path,
    digest: &Digest,
    fetch: impl FnOnce() -> Result<Container, Failure>,
) -> Result<(), Failure> {
    let folder = base.join(name_for(digest));
    let (parent, note, failure) =
        (folder_of(&folder), folder.with_extension("stamp"), cannot_write(&folder));
    let lock = make_searchable(parent).and_then(|()| File::open(parent)).map_err(&failure)?;
    lock.lock().map_err(&failure)?;
    if stamp(&folder, digest).is_ok_and(|it| fs::read(&note).is_ok_and(|old| old == it.as_bytes()))
    {
        return Ok(());
    }
    let (container, new) = (fetch()?, unfinished(parent).map_err(&failure)?);
    digest.check(&container.digest).map_err(|error| {
        Failure::new(error, "pin the digest of the image for amd64, as `ratel init` does")
    })?;
    container.unpack(new.path(), Owners::Public)?;
    if folder.exists() {
        say(format_args!("{} is not as it was unpacked, so it is replaced", folder.display()));
        fs::remove_dir_all(&folder).map_err(&failure)?;
    }
    fs::rename(new.keep(), &folder).map_err(&failure)?;
    stamp(&folder, digest)
        .and_then(|it| whole_files::replace(&note, it.as_bytes()))
        .map_err(failure)
}
