//! The files that a key server's rules were read from, and whether they still say the same.

use crate::config::settings_file::LARGEST_MIB;
use crate::util::failure::Failure;
use crate::util::whole_files::{self, Secret};
use std::collections::BTreeMap;
use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// It keeps the contents, since a quick edit may change neither the size nor the time.
#[derive(Default)]
pub struct Sources {
    files: BTreeMap<PathBuf, Secret>,
    /// Pipes can be read only once, at the start.
    piped: BTreeMap<PathBuf, Secret>,
    has_started: bool,
}

impl Sources {
    /// To read the rules again with.
    pub fn for_reload(&self) -> Self {
        Self { files: BTreeMap::new(), piped: self.piped.clone(), has_started: true }
    }

    pub fn read(&mut self, path: &Path, what: &str) -> Result<Secret, Failure> {
        let odd = path.metadata().ok().map(|it| it.file_type()).filter(|kind| !kind.is_file());
        let kept = if odd.is_some() { &mut self.piped } else { &mut self.files };
        if let Some(bytes) = kept.get(path) {
            return Ok(bytes.clone());
        } else if let Some(kind) = odd.filter(|_| self.has_started) {
            // Opening a FIFO could hold up every request for ever.
            return Err(Failure::new(
                format_args!("{} is {}", path.display(), whole_files::kind_name(kind)),
                "name an ordinary file; a pipe is read only when the server starts",
            ));
        }
        let bytes = whole_files::read_secret(path, what, LARGEST_MIB)?;
        kept.insert(path.into(), bytes.clone());
        Ok(bytes)
    }

    pub fn are_current(&self) -> bool {
        let mut now = self.for_reload();
        self.files.iter().all(|(path, bytes)| now.read(path, "").is_ok_and(|it| it == *bytes))
    }

    pub fn changed_since(&self, earlier: &Self) -> Vec<&Path> {
        let changed = self.files.iter().filter(|(path, it)| earlier.files.get(*path) != Some(it));
        changed.map(|(path, _)| path.as_path()).collect()
    }
}

/// Whether a process has it open for writing, among those that `/proc` shows to this user.
pub fn is_being_written(path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return false };
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let writes_it = |descriptor: DirEntry| {
        fs::read_link(descriptor.path()).is_ok_and(|target| target == real)
            && descriptor.metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0)
    };
    entries("/proc".into()).flat_map(|process| entries(process.path().join("fd"))).any(writes_it)
}
