//! Names and creates the files for cores.

use crate::os::descriptors::HiddenFds;
use crate::os::{core_flag, errno, helper_process, passing};
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::OpenCore;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{DumpableBehavior, Resource, getgid, getrlimit, getuid};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

/// Linux writes no core under a lower limit.
const LEAST_LIMIT: u64 = 4096;

/// Replaces each `%` and its letter by what `value` gives, and `%%` by `%`.
fn expand(pattern: &[u8], mut value: impl FnMut(u8) -> Vec<u8>) -> PathBuf {
    let (mut name, mut bytes) = (Vec::new(), pattern.iter().copied());
    while let Some(byte) = bytes.next() {
        match (byte == b'%').then(|| bytes.next()) {
            None | Some(Some(b'%')) => name.push(byte),
            Some(letter) => name.extend(letter.map(&mut value).unwrap_or_default()),
        }
    }
    OsString::from_vec(name).into()
}

/// A core holds all that the program knew, so only its owner may read it.
fn create(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// With its name, and the limit on its size.
pub fn create_as_on_linux(hidden: &HiddenFds, core: OpenCore) -> io::Result<(PathBuf, File, u64)> {
    let limit = getrlimit(Resource::Core).current.unwrap_or(u64::MAX);
    if limit < LEAST_LIMIT || rustix::process::dumpable_behavior()? != DumpableBehavior::Dumpable {
        return errno(libc::EPERM);
    }
    let mut path = PathBuf::new();
    let [file] = hidden.open(|| {
        path = name_as_on_linux(core, limit);
        Ok([create(&path)?])
    })?;
    Ok((path, file.into(), limit))
}

fn name_as_on_linux(OpenCore { signal, tid, .. }: OpenCore, limit: u64) -> PathBuf {
    let setting = |path: &str| Vec::from(fs::read(path).unwrap_or_default().trim_ascii_end());
    // The program or socket that takes the machine's cores gets them from the kernel alone.
    let pattern =
        Some(setting(core_flag::PATTERN)).filter(|it| !matches!(it[..], [] | [b'|' | b'@', ..]));
    let (pid, mut has_pid) = (std::process::id(), false);
    let name = expand(&pattern.unwrap_or(b"core".into()), |letter| {
        has_pid |= letter == b'p';
        let text = match letter {
            b'p' | b'P' => pid.to_string(),
            b'i' | b'I' => tid.to_string(),
            b'u' => getuid().as_raw().to_string(),
            b'g' => getgid().as_raw().to_string(),
            b's' => signal.to_string(),
            b'c' => limit.to_string(),
            b't' => UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string(),
            b'h' => rustix::system::uname().nodename().to_string_lossy().into(),
            b'e' | b'f' | b'E' => {
                String::from_utf8_lossy(&setting("/proc/thread-self/comm")).into()
            }
            _ => String::new(),
        };
        // As on Linux, the program's own name cannot lead to another directory.
        if matches!(&text[..], "." | "..") { "!".into() } else { text.replace('/', "!").into() }
    });
    match !has_pid && setting("/proc/sys/kernel/core_uses_pid") == b"1" {
        true => name.with_added_extension(pid.to_string()),
        false => name,
    }
}

/// With whether the name has the process's id.
fn name_for(pattern: &Path, pid: u32) -> (PathBuf, bool) {
    let mut has_pid = false;
    let name = expand(pattern.as_os_str().as_bytes(), |letter| {
        has_pid |= letter == b'p';
        if letter == b'p' { pid.to_string().into() } else { vec![b'%', letter] }
    });
    (name, has_pid)
}

/// Only an earlier core is ever replaced.
fn check_replaceable(path: &Path) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    let mut start = [0; 18];
    let is_core = found.is_file()
        && (found.len() == 0 || File::open(path)?.read_exact(&mut start).is_ok())
        && (start.starts_with(ratel_abi::core_dump::MAGIC)
            || start.starts_with(b"\x7fELF") && start.ends_with(&[4, 0])
            || found.len() == 0);
    match is_core {
        true => Ok(()),
        false => Err(io::Error::other("it is there already, and is no core")),
    }
}

/// So that a wrong name shows before the crash, and not after it.
pub fn check_name(pattern: &Path) -> io::Result<()> {
    let (name, _) = name_for(pattern, std::process::id());
    let folder = name.parent().filter(|it| *it != Path::new("")).unwrap_or(".".as_ref());
    tempfile::tempfile_in(folder)?;
    check_replaceable(&name)
}

#[derive(PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Content {
    Core,
    Denials { is_first_process: bool },
}

/// The helper creates the files, and the run's processes write them.
pub fn start_helper(pattern: &Path) -> io::Result<OwnedFd> {
    helper_process::start(c"ratel-cores", &[], |socket| {
        let mut is_taken = false;
        while let Some(process) = helper_process::accept(socket.as_fd()) {
            let request: Option<(u32, Content)> = decode(&helper_process::receive(process.as_fd()));
            let Some((pid, content)) = request else { continue };
            let (mut name, has_pid) = name_for(pattern, pid);
            // No core of a run replaces another of the same run.
            let needs_pid = match content {
                Content::Core => std::mem::replace(&mut is_taken, true),
                Content::Denials { is_first_process } => !is_first_process,
            };
            (needs_pid && !has_pid).then(|| name.add_extension(pid.to_string()));
            // Nor does a mere list replace the core of an earlier run.
            (content != Content::Core).then(|| name.add_extension("denied"));
            let file = check_replaceable(&name).and_then(|()| create(&name));
            let (file, answer) = match file {
                Ok(file) => (Some(file), name.into_os_string().into_vec()),
                Err(error) => (None, format!("{}: {error}", name.display()).into()),
            };
            // The process may have been killed.
            let _ =
                passing::send(process.as_fd(), file.as_ref().map(AsFd::as_fd), SendFlags::empty());
            let _ = helper_process::send(process.as_fd(), &answer);
        }
    })
}

pub fn ask_helper(
    hidden: &HiddenFds,
    helper: &OwnedFd,
    content: Content,
) -> io::Result<(PathBuf, File)> {
    let request = encode(&(std::process::id(), content));
    let (connection, mut path) =
        (helper_process::connect(hidden, helper.as_fd(), &request)?, PathBuf::new());
    let [file] = hidden.open(|| {
        let file = passing::receive(connection.as_fd(), RecvFlags::CMSG_CLOEXEC)?;
        path = OsString::from_vec(helper_process::receive(connection.as_fd())).into();
        Ok([file.ok_or_else(|| io::Error::other(path.display().to_string()))?])
    })?;
    Ok((path, file.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pid_and_the_percent_sign_are_expanded() {
        let cases = [("c.%p", "c.7", true), ("%%p", "%p", false), ("%e-%p%p", "%e-77", true)];
        for (pattern, name, has_pid) in cases {
            assert_eq!(name_for(pattern.as_ref(), 7), (name.into(), has_pid));
        }
    }
}
