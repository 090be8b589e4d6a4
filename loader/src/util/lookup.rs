//! Finds a program as `execvp` does.

use crate::util::failure::Failure;
use crate::util::root::Root;
use ratel_abi::exit_status::{CANNOT_EXECUTE, NOT_FOUND};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub const USUAL_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What glibc searches if PATH is unset.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// A name with a slash is returned as it is, for the trusted runtime to judge.
pub fn find_program(
    name: &OsStr,
    search_path: Option<&OsStr>,
    root: &Root,
) -> Result<PathBuf, Failure> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let mut denied = None;
    let directories = env::split_paths(search_path.unwrap_or(DEFAULT_PATH.as_ref()));
    for candidate in directories.filter(|_| !name.is_empty()).map(|directory| directory.join(name))
    {
        let on_host = root.locate(&candidate, true);
        match fs::metadata(&on_host) {
            Ok(found) if found.is_file() && may_execute(&on_host) => return Ok(candidate),
            Err(error) if error.kind() != ErrorKind::PermissionDenied => {}
            _ => denied = denied.or(Some(candidate)),
        }
    }
    Err(match denied {
        Some(path) => Failure::new(
            format_args!("cannot run {}: permission denied", path.display()),
            "it must be a regular file that you may execute (chmod +x), in a directory that you may search",
        )
        .with_status(CANNOT_EXECUTE),
        None => Failure::new(
            format_args!("cannot find {name:?}: no such program in PATH"),
            "check the spelling, or give a path with a slash in it",
        )
        .with_status(NOT_FOUND),
    })
}

fn may_execute(path: &Path) -> bool {
    accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn takes_the_first_executable_file() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        fs::create_dir_all(root.join("folder/tool")).unwrap();
        for (directory, mode) in [("plain", 0o644), ("first", 0o755), ("second", 0o755)] {
            let tool = root.join(directory).join("tool");
            fs::create_dir(root.join(directory)).unwrap();
            fs::write(&tool, "").unwrap();
            fs::set_permissions(&tool, fs::Permissions::from_mode(mode)).unwrap();
        }
        let find = |name: &str, directories: &[&str]| {
            let path = env::join_paths(directories.iter().map(|name| root.join(name))).unwrap();
            find_program(name.as_ref(), Some(&path), &Root::default())
                .map_err(|failure| failure.status)
        };

        let all = ["missing", "folder", "plain", "first", "second"];
        assert_eq!(find("tool", &all), Ok(root.join("first/tool")));
        assert_eq!(find("tool", &["missing", "plain"]), Err(126));
        assert_eq!(find("tool", &["folder"]), Err(126));
        assert_eq!(find("tool", &["missing", "plain/tool"]), Err(127));
        assert_eq!(find("", &all), Err(127));
        assert_eq!(find("./other", &all), Ok("./other".into()));
    }

    #[test]
    fn has_a_default_path() {
        assert_eq!(
            find_program("sh".as_ref(), None, &Root::default()).unwrap(),
            Path::new("/bin/sh")
        );
    }
}
