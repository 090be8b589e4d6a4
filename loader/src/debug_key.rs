//! The key that signs a plain run. It vouches for nothing, but EINIT needs a signature.

use crate::failure::Failure;
use crate::signing::SigningKey;
use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// In the user's XDG state directory.
pub fn path() -> Option<PathBuf> {
    let directory =
        |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let state =
        directory("XDG_STATE_HOME").or_else(|| Some(directory("HOME")?.join(".local/state")))?;
    Some(state.join("ratel/debug-key.pem"))
}

/// A user who has nowhere to keep a key gets a new one for each run.
pub fn load_or_create(path: Option<&Path>) -> Result<SigningKey, Failure> {
    let Some(path) = path else { return Ok(SigningKey::generate()) };
    load(path).unwrap_or_else(|| {
        let key = SigningKey::generate();
        match store(&key, path) {
            Ok(()) => Ok(key),
            // Of several first runs at once, all use the key that was stored first.
            Err(_) => load(path).unwrap_or(Ok(key)),
        }
    })
}

fn load(path: &Path) -> Option<Result<SigningKey, Failure>> {
    let pem = fs::read(path).ok()?;
    Some(SigningKey::from_pem(&String::from_utf8_lossy(&pem)).map_err(|cause| {
        Failure::new(
            format_args!("cannot use the debug key {}: {cause}", path.display()),
            "delete the file, and Ratel makes a new one",
        )
    }))
}

/// The file appears whole or not at all, with mode 0600, and never replaces another.
fn store(key: &SigningKey, path: &Path) -> io::Result<()> {
    let directory = path.parent().expect("the key is in a directory");
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(key.to_pem().as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;
    use std::thread;

    #[test]
    fn racing_first_runs_agree_on_one_private_file() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("new/key.pem");
        let first_run = || load_or_create(Some(&path)).unwrap().to_pem();
        let keys = thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(first_run)).map(|run| run.join().unwrap())
        });

        let stored = fs::read_to_string(&path).unwrap();
        assert!(keys.iter().all(|key| *key == stored));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }
}
