//! A process that cleans up if `ratel init` is killed, once the watched run has died with it.

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, WaitOptions, getpid, setsid, waitpid};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::{io, process};
use tempfile::TempDir;

/// Dropping it sends that process away with nothing done.
pub struct AfterKill {
    // In this order, the FIFO has lost its name by the time that its lock is free.
    directory: TempDir,
    _writer: File,
}

const NAME: &str = "pipe";

impl AfterKill {
    /// The caller must have only one thread. Process 1 gets `None`, since no other outlives it.
    pub fn start(clean_up: impl FnOnce()) -> io::Result<Option<Self>> {
        if getpid() == Pid::INIT {
            return Ok(None);
        }
        let private = Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("ratel-").permissions(private).tempdir()?;
        let path = directory.path().join(NAME);
        mkfifoat(CWD, &path, Mode::empty())?;
        // A process of the run may become another user's.
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        let writer = File::options().read(true).write(true).open(&path)?;
        writer.lock_shared()?;
        let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
        if let Some(child) = ratel_host::fork()? {
            waitpid(Some(child), WaitOptions::empty())?;
            return Ok(Some(Self { directory, _writer: writer }));
        }
        drop(writer);
        // So no signal to the group reaches it, and `init` does not wait for it as for its children.
        let _ = setsid();
        if !matches!(ratel_host::fork(), Ok(Some(_)) | Err(_))
            && reader.lock().is_ok()
            && path.exists()
        {
            clean_up();
            drop(directory);
        }
        process::exit(0)
    }

    pub fn pipe(&self) -> PathBuf {
        self.directory.path().join(NAME)
    }
}
