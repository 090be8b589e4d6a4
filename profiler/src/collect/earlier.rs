//! Keeps the profile that a run replaces until the run's program has started.

use std::path::{Path, PathBuf};
use std::{fs, io, process};

/// When it is dropped, the path is as it was before, unless it has been given up.
pub struct Earlier<'a> {
    path: &'a Path,
    /// `None` if there was no file.
    aside: Option<PathBuf>,
    is_given_up: bool,
}

impl<'a> Earlier<'a> {
    pub fn set_aside(path: &'a Path) -> io::Result<Self> {
        let name = path.with_file_name(format!(".earlier-profile-{}.db", process::id()));
        let aside = match fs::rename(path, &name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            renamed => renamed.map(|()| Some(name))?,
        };
        Ok(Self { path, aside, is_given_up: false })
    }

    pub fn give_up(&mut self) {
        self.is_given_up = true;
        let _ = self.aside.take().map(fs::remove_file);
    }
}

impl Drop for Earlier<'_> {
    fn drop(&mut self) {
        if !self.is_given_up {
            let _ = match &self.aside {
                Some(aside) => fs::rename(aside, self.path),
                None => fs::remove_file(self.path),
            };
        }
    }
}
