//! The keys that Ratel makes for a user: one that signs images, and a debug key for plain runs, which
//! vouches for nothing. EINIT needs a signature all the same.

use crate::keys::signing::SigningKey;
use crate::util::failure::Failure;
use crate::util::whole_files;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};
use zeroize::Zeroizing;

pub fn xdg_directory(variable: &str, usual: &str) -> Option<PathBuf> {
    let directory =
        |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    directory(variable).or_else(|| Some(directory("HOME")?.join(usual)))
}

pub fn debug_key_path() -> Option<PathBuf> {
    Some(xdg_directory("XDG_STATE_HOME", ".local/state")?.join("ratel/debug-key.pem"))
}

pub fn signing_key_path() -> Option<PathBuf> {
    Some(xdg_directory("XDG_CONFIG_HOME", ".config")?.join("ratel/signing-key.pem"))
}

/// Says whether the key is new. Sealed data depends on it, so it must be kept.
pub fn signing_key(path: &Path) -> Result<(SigningKey, bool), Failure> {
    let outcome = (!path.exists()).then(|| store(&SigningKey::generate(), path));
    match outcome {
        Some(Err(error)) if !path.exists() => Err(Failure::new(
            format_args!("cannot keep a new signing key in {}: {error}", path.display()),
            "give --key FILE; `openssl genrsa -3 -out FILE 3072` makes one",
        )),
        _ => Ok((SigningKey::read(path)?, matches!(outcome, Some(Ok(()))))),
    }
}

/// A user who has nowhere to keep a key gets a new one for each run.
pub fn debug_key(path: Option<&Path>) -> Result<SigningKey, Failure> {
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
    let pem = Zeroizing::new(fs::read(path).ok()?);
    Some(SigningKey::from_pem(&pem).map_err(|cause| {
        Failure::new(
            format_args!("cannot use the debug key {}: {cause}", path.display()),
            "delete the file, and Ratel makes a new one",
        )
    }))
}

fn store(key: &SigningKey, path: &Path) -> io::Result<()> {
    let directory = path.parent().expect("the key is in a directory");
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    whole_files::create(path, whole_files::SECRET, key.to_pem().as_bytes())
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
        let first_run = || debug_key(Some(&path)).unwrap().to_pem();
        let keys = thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(first_run)).map(|run| run.join().unwrap())
        });

        let stored = fs::read_to_string(&path).unwrap();
        assert!(keys.iter().all(|key| **key == stored));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }
}
