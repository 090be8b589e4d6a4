//! The directory that holds the ciphertext of a run's private files.
//!
//! The run's processes share one lock on it. The last of them to end removes it, and if that one is
//! killed, the next run does.

use crate::os::{descriptors::HiddenFds, lock};
use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;
use std::{env, io};

const PREFIX: &str = "ratel-private-";
/// So that no other run removes it before it is locked.
const NEW_PREFIX: &str = "new-ratel-private-";
/// For a container whose root is read-only.
const SECOND_CHOICE: &str = "/dev/shm";

pub struct PrivateFiles {
    pub path: PathBuf,
    lock: Mutex<Option<OwnedFd>>,
}

impl PrivateFiles {
    pub fn create(hidden: &HiddenFds, folders: u32) -> io::Result<Self> {
        let create_in = |parent: &Path| Self::create_in(hidden, &path::absolute(parent)?, folders);
        create_in(&env::temp_dir())
            .or_else(|error| create_in(SECOND_CHOICE.as_ref()).or(Err(error)))
    }

    fn create_in(hidden: &HiddenFds, parent: &Path, folders: u32) -> io::Result<Self> {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
                let _ = remove_if_unused(&entry.path());
            }
        }
        let new = tempfile::Builder::new().prefix(NEW_PREFIX).rand_bytes(16).tempdir_in(parent)?;
        // A server's workers may run as another user.
        fs::set_permissions(&new, Permissions::from_mode(0o711))?;
        for folder in (0..folders).map(|number| new.path().join(number.to_string())) {
            fs::create_dir(&folder)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o1777))?;
        }
        let file = File::open(&new)?;
        file.lock_shared()?;
        let name = new.path().file_name().unwrap_or_default().to_string_lossy();
        let path = parent.join(name.replace(NEW_PREFIX, PREFIX));
        fs::rename(&new, &path)?;
        let [held] = hidden.open(|| Ok([file]))?;
        Ok(Self { path, lock: Mutex::new(Some(held)) })
    }

    /// When the run's other processes have been killed.
    pub fn remove(&self, hidden: &HiddenFds) {
        let _ = hidden.with_limit_raised(|| fs::remove_dir_all(&self.path));
    }

    /// As this process ends.
    pub fn release(&self, hidden: &HiddenFds) {
        *lock(&self.lock) = None;
        let _ = hidden.with_limit_raised(|| remove_if_unused(&self.path));
    }
}

fn remove_if_unused(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    let directory =
        options.read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    if directory.metadata()?.uid() == rustix::process::geteuid().as_raw() {
        directory.try_lock()?;
        fs::remove_dir_all(path)?;
    }
    Ok(())
}
