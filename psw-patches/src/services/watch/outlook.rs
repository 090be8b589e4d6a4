//! What `ratel init` must know of the files before a call has changed them.

use super::{Attempt, Use, Watcher};
use crate::os::{call::Outcome, errno};
use crate::services::{Host, abort};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_syscalls::Call;
use ratel_syscalls::files::{FileCall, FileOp};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// What is to be told after each outcome.
#[derive(Default)]
pub struct Outlook {
    if_done: Attempt,
    if_there: Attempt,
    if_missing: Attempt,
}

/// Closing a file drops the process's locks on it, so only one of the right size is opened.
fn is_encrypted(path: &Path) -> io::Result<bool> {
    let (found, mut start) = (path.metadata()?, [0; ratel_vault::MAGIC.len()]);
    if found.is_file() && ratel_vault::is_usual_size(found.len()) {
        File::open(path)?.read_exact(&mut start)?;
    }
    Ok(start == ratel_vault::MAGIC)
}

impl Outlook {
    /// An error is the call's result.
    pub fn of(host: &Host, watcher: &Watcher, call: &Call, attempt: &Attempt) -> io::Result<Self> {
        let (act, mut outlook) = (FileCall::of(call).map(|file| file.act), Self::default());
        if matches!(act, Some(FileOp::Open { flags, .. }) if flags as i32 & libc::O_TMPFILE == libc::O_TMPFILE)
        {
            // So the program makes a file with a name, as it must in a signed image.
            return errno(libc::EOPNOTSUPP);
        }
        let makes_node =
            matches!(act, Some(FileOp::MakeNode(_))) || call.number == libc::SYS_bind as u64;
        for (kind, path) in attempt {
            if !matches!(kind, Use::Write | Use::Rename) {
                outlook.if_missing.push((Use::Miss, path.clone()));
            } else if !path.exists() && !path.is_symlink() {
                outlook.if_done.push((Use::Make, path.clone()));
                outlook
                    .if_missing
                    .extend((*kind == Use::Rename).then(|| (Use::Clear, path.clone())));
                outlook.if_done.extend(makes_node.then(|| (Use::MakeNode, path.clone())));
            } else if act == Some(FileOp::MakeDirectory) {
                outlook.if_there.push((Use::Ensure, path.clone()));
            } else if host.hidden.lifted(|| is_encrypted(path)).unwrap_or(false) {
                watcher.send(Use::Overwrite, path.clone());
                abort::end_process(host, RATEL_FAILED, "");
            }
        }
        if let [(_, old), (_, new)] = &attempt[..] {
            outlook
                .if_done
                .push((Use::Move, [old.as_os_str(), new.as_os_str()].join("\0".as_ref()).into()));
        }
        Ok(outlook)
    }

    pub fn after(self, outcome: &Outcome) -> Attempt {
        match -outcome.result as i32 {
            _ if outcome.has_succeeded() => self.if_done,
            libc::EEXIST => self.if_there,
            libc::ENOENT => self.if_missing,
            _ => Attempt::new(),
        }
    }
}
