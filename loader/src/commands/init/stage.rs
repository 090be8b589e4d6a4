//! What the watched run needs beforehand, and what it must not leave behind: it has no encryption,
//! so a signed run could not read the files that it makes.

use super::Options;
use crate::failure::{Failure, say};
use crate::key_file;
use crate::root::Root;
use crate::whole_files::{self, cannot_write};
use ratel_secrets::{certificate, new_key};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub struct Stage {
    /// Each with the paths that it had before, from its top.
    encrypted: Vec<(PathBuf, BTreeSet<PathBuf>)>,
    /// Files and directories that stand in for the enclave's own, the innermost first.
    stand_ins: Vec<PathBuf>,
}

fn contents(top: &Path) -> io::Result<BTreeSet<PathBuf>> {
    let (mut all, mut pending) = (BTreeSet::new(), vec![PathBuf::new()]);
    while let Some(parent) = pending.pop() {
        for entry in fs::read_dir(top.join(&parent))? {
            let entry = entry?;
            let path = parent.join(entry.file_name());
            pending.extend(entry.file_type()?.is_dir().then(|| path.clone()));
            all.insert(path);
        }
    }
    Ok(all)
}

fn is_encrypted(path: &Path) -> bool {
    let mut start = [0; ratel_vault::MAGIC.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == ratel_vault::MAGIC
}

impl Stage {
    pub fn set(options: &Options, root: &Root) -> Result<Self, Failure> {
        let mut stage = Self { encrypted: Vec::new(), stand_ins: Vec::new() };
        let on_host = |path: &String| root.locate(path.as_ref(), true);
        for top in &Vec::from_iter(options.encrypt.iter().map(on_host)) {
            let refuse = |cause: &dyn std::fmt::Display, help| {
                Failure::new(format_args!("cannot encrypt {}: {cause}", top.display()), help)
            };
            let before = fs::create_dir_all(top).and_then(|()| contents(top));
            let before = before.map_err(|error| refuse(&error, "give --encrypt a directory"))?;
            if before
                .iter()
                .map(|path| top.join(path))
                .any(|path| path.is_file() && is_encrypted(&path))
            {
                return Err(refuse(
                    &"it holds encrypted files, which the watched run could not read, and might overwrite",
                    "move the directory away for the length of this run",
                ));
            }
            stage.encrypted.push((top.into(), before));
        }
        if let Some(directory) = &options.ra_tls.as_ref().map(on_host) {
            let missing = directory.ancestors().filter(|it| !it.exists() && it.parent().is_some());
            stage.stand_ins.extend(missing.map(Path::to_owned));
            fs::create_dir_all(directory).map_err(cannot_write(directory))?;
            let key = new_key(key_file::random);
            let certificate = certificate::certificate_file(&key, None);
            for (name, text) in
                [("key.pem", certificate::key_file(&key)), ("certificate.pem", certificate)]
            {
                let path = directory.join(name);
                if let Err(error) = whole_files::create(&path, whole_files::SECRET, &text) {
                    stage.remove_stand_ins();
                    return Err(cannot_write(&path)(error));
                }
                stage.stand_ins.insert(0, path);
            }
        }
        Ok(stage)
    }

    fn remove_stand_ins(&self) {
        for path in &self.stand_ins {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }

    pub fn clear(self) {
        self.remove_stand_ins();
        for (top, before) in &self.encrypted {
            let moved = move_aside(top, before);
            if let Ok(Some(aside)) = &moved {
                say(format_args!(
                    "the watched run's files in {} are not encrypted, so they are now in {}",
                    top.display(),
                    aside.display()
                ));
            }
            if moved.is_err() || before.iter().any(|path| top.join(path).is_file()) {
                say(format_args!(
                    "warning: {} holds files that are not encrypted, and the enclave will refuse them\n  \
                     help: move them away, and let the enclave copy them in, or use `ratel crypt`",
                    top.display()
                ));
            }
        }
    }
}

/// Says where to, if there was anything new.
fn move_aside(top: &Path, before: &BTreeSet<PathBuf>) -> io::Result<Option<PathBuf>> {
    let is_old = |path: &Path| path.as_os_str().is_empty() || before.contains(path);
    let mut new = contents(top)?;
    new.retain(|path| !is_old(path) && path.parent().is_some_and(is_old));
    if new.is_empty() {
        return Ok(None);
    }
    let top = top.canonicalize()?;
    let mut names = (1..).map(|number| top.with_added_extension(format!("watched-{number}")));
    let aside = names.find(|name| !name.exists()).expect("the numbers never end");
    for path in new {
        fs::create_dir_all(whole_files::folder_of(&aside.join(&path)))?;
        fs::rename(top.join(&path), aside.join(&path))?;
    }
    Ok(Some(aside))
}
