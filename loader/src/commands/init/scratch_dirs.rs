//! What the watched run needs beforehand, and what it must not leave behind: it has no encryption.

use super::changes::is_bytecode;
use super::entry::Paths;
use super::history::History;
use super::plan::Plan;
use crate::keys::key_file;
use crate::util::failure::{Failure, say};
use crate::util::file_kinds::is_ciphertext;
use crate::util::whole_files::{self, cannot_write};
use ratel_secrets::{certificate, new_key};
use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use walkdir::{DirEntry, WalkDir};

pub struct ScratchDirs<'a> {
    plan: &'a Plan<'a>,
    /// Since 1970.
    pub started: Duration,
    /// Each on the host, with the paths that it had before.
    encrypted: Vec<(PathBuf, Paths)>,
    /// Files and directories that stand in for the enclave's own, the innermost first.
    placeholders: Vec<PathBuf>,
}

fn contents(top: &Path) -> io::Result<Paths> {
    WalkDir::new(top).min_depth(1).into_iter().map(|entry| Ok(entry?.into_path())).collect()
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|_| fs::remove_dir(path))
}

impl<'a> ScratchDirs<'a> {
    pub fn set(plan: &'a Plan) -> Result<Self, Failure> {
        let mut scratch_dirs =
            Self { plan, started: Duration::ZERO, encrypted: Vec::new(), placeholders: Vec::new() };
        for top in plan.encrypted.paths.iter().map(|path| plan.root.on_host(path)) {
            let refuse = |cause: &dyn std::fmt::Display, help| {
                Failure::new(format_args!("cannot encrypt {}: {cause}", top.display()), help)
            };
            let before = fs::create_dir_all(&top).and_then(|()| contents(&top));
            let before = before.map_err(|error| refuse(&error, "give --encrypt a directory"))?;
            if before.iter().any(|path| is_ciphertext(path)) {
                return Err(refuse(
                    &"it holds encrypted files, which the watched run could not read, and might overwrite",
                    "move the directory away for the length of this run",
                ));
            }
            scratch_dirs.encrypted.push((top, before));
        }
        if let Some(directory) = &plan.ra_tls.as_ref().map(|path| plan.root.on_host(path)) {
            let missing = directory.ancestors().filter(|it| !it.exists() && it.parent().is_some());
            scratch_dirs.placeholders.extend(missing.map(Path::to_owned));
            fs::create_dir_all(directory).map_err(cannot_write(directory))?;
            let key = new_key(key_file::random);
            let names = crate::keys::certificate::alternative_names(&plan.options.ra_tls_name);
            let texts =
                [certificate::key_file(&key), certificate::certificate_file(&key, &names, &[])];
            for (path, text) in plan.tls_files().map(|path| plan.root.on_host(&path)).zip(texts) {
                if let Err(error) = whole_files::create(&path, whole_files::SECRET, &text) {
                    scratch_dirs.remove_placeholders();
                    return Err(cannot_write(&path)(error));
                }
                scratch_dirs.placeholders.insert(0, path);
            }
        }
        scratch_dirs.started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(scratch_dirs)
    }

    fn remove_placeholders(&self) {
        self.placeholders.iter().for_each(|path| _ = remove(path));
    }

    pub fn clear(self, history: Option<&History>) {
        self.remove_placeholders();
        let none = History::default();
        let history = history.unwrap_or(&none);
        // Another checkout would lack these, and so have another measurement.
        let made = history.those(|usage| usage.is_new);
        for path in made.iter().rev().filter(|path| is_bytecode(path)) {
            let _ = remove(&self.plan.root.on_host(path));
        }
        self.remove_plaintext(&self.files_of_the_user(history));
    }

    /// The history has died with `init`, so a file is kept unless it was born during the run.
    pub fn clear_after_kill(&self) {
        self.remove_placeholders();
        let is_older = |entry: &DirEntry| {
            let born = entry.metadata().ok().and_then(|found| found.created().ok());
            !entry.file_type().is_dir() && born.is_none_or(|it| it <= UNIX_EPOCH + self.started)
        };
        let all = self.encrypted.iter().flat_map(|(top, _)| WalkDir::new(top)).flatten();
        self.remove_plaintext(&all.filter(is_older).map(DirEntry::into_path).collect());
    }

    /// All that is new in the directories, but for `users` and what lies under them.
    fn remove_plaintext(&self, users: &HashSet<PathBuf>) {
        for (top, before) in &self.encrypted {
            // A directory may lie too deep to be listed by its path. It goes with one above it.
            let listed = WalkDir::new(top).min_depth(1).contents_first(true).into_iter().flatten();
            let new = listed.map(|entry| entry.into_path());
            let new = new
                .filter(|it| !before.contains(it) && !it.ancestors().any(|it| users.contains(it)));
            let has_users_file = |path: &Path| users.iter().any(|it| it.starts_with(path));
            let is_removed = |path: &PathBuf| {
                remove(path).is_ok() || !has_users_file(path) && fs::remove_dir_all(path).is_ok()
            };
            let removed = new.filter(is_removed).count();
            if removed > 0 {
                say(format_args!(
                    "what the watched run made in {} was not encrypted, so it has been removed",
                    top.display()
                ));
            }
            let is_file = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| !it.is_dir());
            let has_files = contents(top).map_or(top.exists(), |left| left.iter().any(is_file));
            if has_files && let Some(inside) = crate::container::folder::inside_scratch(top) {
                say(format_args!(
                    "warning: the container image has files in {}, which a signed run cannot see\n  \
                     help: have the program copy them in from another folder, or use `ratel crypt encrypt`",
                    inside.display()
                ));
            } else if has_files {
                say(format_args!(
                    "warning: {} holds files that are not encrypted, and that a signed run cannot see\n  \
                     help: move them away, and let the enclave copy them in, or use `ratel crypt`",
                    top.display()
                ));
            }
        }
    }

    /// Where the run has moved what was there before it. That may be the only copy.
    fn files_of_the_user(&self, history: &History) -> HashSet<PathBuf> {
        let mut moved = HashSet::<PathBuf>::new();
        for (old, new) in &history.moves {
            let is_made = old.ancestors().any(|it| history.usage(it).is_new);
            if !is_made || old.ancestors().any(|it| moved.contains(it)) {
                moved.insert(new.clone());
            } else {
                let inside = moved.iter().filter_map(|it| it.strip_prefix(old).ok());
                moved.extend(Vec::from_iter(inside.map(|rest| new.join(rest))));
            }
        }
        moved.into_iter().map(|path| self.plan.root.on_host(&path)).collect()
    }
}
