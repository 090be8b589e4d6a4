//! Keeps a program that has the wrong key from starting afresh over the files that it cannot read.

use super::contents::Contents;
use super::{EncryptedFs, entries};
use crate::host_path::HostPath;
use alloc::collections::VecDeque;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_catalog::walk::ResolvedPath;
use ratel_vault::Error;
use ratel_vfs::Caller;

/// The start must not take longer with the directory's size.
const MOST_PATHS: usize = 1024;

impl EncryptedFs {
    /// As [`Contents::wrong_key`].
    fn wrong_key(&'static self, cx: &Caller, path: &ResolvedPath) -> Result<Option<Error>, Error> {
        let pin = HostPath::of(cx, path)?.pin()?;
        let stat = pin.stat()?;
        if stat.kind() != S_IFREG {
            return Err(Error::NotEncrypted);
        }
        let fd = self.open_lock_fd(pin.number(), stat.key(), false)?;
        Contents::new(self, path, stat.key()).wrong_key(fd.number())
    }

    /// For a file that is about to be replaced. One that is only damaged may be.
    pub(super) fn check_key(&'static self, cx: &Caller, path: &ResolvedPath) {
        if let Ok(Some(error)) = self.wrong_key(cx, path)
            && self.host.defends(defence::DIRECTORY_KEYS)
        {
            Contents::new(self, path, (0, 0)).end_run(error);
        }
    }

    /// Before the program starts. A directory passes if one of its first files opens, or it has
    /// none.
    pub fn check_keys(&'static self, cx: &Caller) {
        for directory in &self.run.manifest().encrypted_directories {
            if let Ok(top) = cx.resolve_directory(directory)
                && let Some(foreign) = self.first_if_all_are_foreign(cx, top.resolved)
            {
                self.check_key(cx, &foreign);
            }
        }
    }

    fn first_if_all_are_foreign(
        &'static self,
        cx: &Caller,
        top: ResolvedPath,
    ) -> Option<ResolvedPath> {
        let (mut pending, mut room, mut first) = (VecDeque::from([top]), MOST_PATHS, None);
        while let Some(path) = pending.pop_front() {
            match self.wrong_key(cx, &path) {
                Ok(None) => return None,
                Ok(Some(_)) => first = first.or(Some(path)),
                Err(_) => {
                    let opened = HostPath::of(cx, &path).and_then(|it| it.open(O_DIRECTORY));
                    let mut listed =
                        opened.and_then(|it| entries(cx, it.number(), &path)).unwrap_or_default();
                    listed.sort_by_key(|entry| entry.kind == DT_DIR);
                    // Half of the room stays for what lies deeper.
                    listed.truncate(room.div_ceil(2));
                    room -= listed.len();
                    let children = listed.iter().map(|it| cx.vfs.catalog.step(&path, &it.name));
                    pending.extend(children.filter(|child| child.shares_mount_with(&path)));
                }
            }
        }
        first
    }
}
