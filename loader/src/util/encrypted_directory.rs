//! What can be told of an encrypted directory without its key.

use crate::util::failure::Failure;
use crate::util::file_kinds::{is_ciphertext, starts_with};
use ratel_volume::{MAGIC, Part, ROOT_NAME, format1};
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

pub fn is_volume(top: &Path) -> bool {
    let root = top.join(ROOT_NAME);
    root.metadata().is_ok_and(|found| found.is_file() && found.len() != 0) && !is_in_format_1(&root)
}

pub fn is_in_format_1(path: &Path) -> bool {
    starts_with(path, &[&MAGIC[..], &1u32.to_le_bytes()].concat())
}

/// Why the program cannot see a file that [`strays`] has given, and the remedy.
pub fn explain_stray(path: &Path) -> [&'static str; 2] {
    match is_in_format_1(path)
        || File::open(path).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
    {
        true => [
            "lies in an encrypted directory, and has not been migrated to its new format",
            "leave it where it is until a run has finished the migration. If it is still there then, the program cannot see it",
        ],
        false => [
            "lies in an encrypted directory and is no part of it, so the program cannot see it",
            "move it away, and let the program or `ratel crypt encrypt` copy it in",
        ],
    }
}

/// The files and links there that the program cannot see. `is_listed` says whether a path belongs
/// to something else.
pub fn strays(top: &Path, is_listed: impl Fn(&Path) -> bool) -> impl Iterator<Item = PathBuf> {
    let has_volume = is_volume(top);
    let is_foreign = move |it: &DirEntry| {
        let name = it.file_name().as_bytes();
        let is_own = it.depth() == 1 && (Part::is_own_name(name) || name == b"lost+found");
        it.depth() == 0
            || !is_own
                && !format1::is_unfinished(name)
                && !is_listed(it.path())
                && !is_volume(it.path())
    };
    let all = WalkDir::new(top).sort_by_file_name().into_iter().filter_entry(is_foreign).flatten();
    let files = all
        .filter(|it| it.depth() != 0 && (it.file_type().is_file() || it.file_type().is_symlink()));
    files
        .filter(move |it| has_volume || it.path_is_symlink() || !is_ciphertext(it.path()))
        .map(DirEntry::into_path)
}

/// A process other than this one that has a file in format 1 open there.
fn process_using(top: &Path) -> Option<String> {
    let (top, own) = (top.canonicalize().ok()?, std::process::id().to_string());
    let uses_it = |process: &fs::DirEntry| {
        let open = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
        let mut paths = open.filter_map(|fd| fs::read_link(fd.path()).ok());
        paths.any(|path| {
            path.starts_with(&top) && !path.ancestors().any(is_volume) && is_ciphertext(&path)
        })
    };
    let all = fs::read_dir("/proc").ok()?.flatten().filter(uses_it);
    all.map(|it| it.file_name().to_string_lossy().into())
        .find(|id: &String| *id != own && id.parse::<u32>().is_ok())
}

/// Before a directory that has no volume gets one. An image that reads or writes format 1 holds a
/// lock if this Ratel runs it, and otherwise shows only by the files that it has open.
pub fn check_migration(top: &Path) -> Result<(), Failure> {
    if is_volume(top) {
        return Ok(());
    }
    let is_taken = |it: &PathBuf| {
        it.file_name().is_some_and(|name| Part::is_own_name(name.as_bytes()))
            && (it.is_dir() || is_in_format_1(it))
    };
    if let Some(path) =
        fs::read_dir(top).into_iter().flatten().flatten().map(|it| it.path()).find(is_taken)
    {
        return Err(Failure::new(
            format_args!(
                "cannot move the encrypted directory {} to its new format, which needs the name {path:?} for itself",
                top.display()
            ),
            "have the image that wrote it give it another name",
        ));
    }
    let has_files = || fs::read_dir(top).is_ok_and(|mut all| all.next().is_some());
    let is_locked =
        || File::open(top).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)));
    // Another run may be making this same check.
    let stays_locked = (0..20).all(|attempt| {
        std::thread::sleep(std::time::Duration::from_millis(attempt));
        is_locked()
    });
    let user = match stays_locked {
        true => "another run".into(),
        false
            if has_files()
                && let Some(id) = process_using(top) =>
        {
            format!("process {id}")
        }
        false => return Ok(()),
    };
    Err(Failure::new(
        format_args!(
            "cannot move the encrypted directory {} to its new format, since {user} has it open in the old one",
            top.display()
        ),
        "end that first",
    ))
}
