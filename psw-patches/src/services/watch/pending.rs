//! What `ratel init` must know of the files before a call has changed them.

use super::{Use, Uses, Watcher};
use crate::os::{call::Outcome, errno};
use crate::services::{Host, abort};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_syscalls::Call;
use ratel_syscalls::files::{FileCall, FileOp};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// What is to be told after each outcome.
#[derive(Default)]
pub struct PendingUses {
    if_done: Uses,
    if_there: Uses,
    if_missing: Uses,
}

/// Closing a file drops the process's locks on it, so only one of the right size is opened.
fn is_encrypted(path: &Path) -> io::Result<bool> {
    let (found, mut start) = (path.metadata()?, [0; ratel_volume::MAGIC.len()]);
    if found.is_file() && ratel_volume::format1::is_usual_size(found.len()) {
        File::open(path)?.read_exact(&mut start)?;
    }
    Ok(start == ratel_volume::MAGIC)
}

impl PendingUses {
    /// An error is the call's result.
    pub fn of(
        host: &Host,
        watcher: &Watcher,
        call: &Call,
        intended_uses: &Uses,
    ) -> io::Result<Self> {
        let (op, mut pending) = (FileCall::of(call).map(|file| file.op), Self::default());
        let is_in_volume =
            |(_, path): &(Use, PathBuf)| watcher.volumes.iter().any(|top| path.starts_with(top));
        if let Some(FileOp::Open { flags, .. }) = op
            && flags as i32 & libc::O_TMPFILE == libc::O_TMPFILE
            && !intended_uses.iter().any(is_in_volume)
        {
            // So the program makes a file with a name, which the manifest can list.
            return errno(libc::EOPNOTSUPP);
        }
        let makes_node =
            matches!(op, Some(FileOp::MakeNode(_))) || call.number == libc::SYS_bind as u64;
        for (kind, path) in intended_uses {
            if path.symlink_metadata().is_err()
                && path.ancestors().skip(1).any(|top| top.join(ratel_volume::ROOT_NAME).is_file())
            {
                // The volume may have this name, and a new file would lie beside it in the clear.
                watcher.send(Use::Overwrite, path.clone());
                abort::end_process(host, RATEL_FAILED, "");
            } else if !matches!(kind, Use::Write | Use::Rename) {
                pending.if_missing.push((Use::Miss, path.clone()));
            } else if !path.exists() && !path.is_symlink() {
                pending.if_done.push((Use::Make, path.clone()));
                pending
                    .if_missing
                    .extend((*kind == Use::Rename).then(|| (Use::Clear, path.clone())));
                pending.if_done.extend(makes_node.then(|| (Use::MakeNode, path.clone())));
            } else if op == Some(FileOp::MakeDirectory) {
                pending.if_there.push((Use::Ensure, path.clone()));
            } else if host.hidden.with_limit_raised(|| is_encrypted(path)).unwrap_or(false) {
                watcher.send(Use::Overwrite, path.clone());
                abort::end_process(host, RATEL_FAILED, "");
            }
        }
        if let [(_, old), (_, new)] = &intended_uses[..] {
            pending
                .if_done
                .push((Use::Move, [old.as_os_str(), new.as_os_str()].join("\0".as_ref()).into()));
        }
        Ok(pending)
    }

    pub fn after(self, outcome: &Outcome) -> Uses {
        match -outcome.result as i32 {
            _ if outcome.has_succeeded() => self.if_done,
            libc::EEXIST => self.if_there,
            libc::ENOENT => self.if_missing,
            _ => Uses::new(),
        }
    }
}
