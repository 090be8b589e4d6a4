//! What a manifest keeps the program from, and what the user is told of that.

use crate::{Vfs, path};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::manifest::Manifest;
use ratel_abi::ocall::{Denied, denial};
use ratel_catalog::pattern;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_platform::shown;
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;

/// Libraries search these as they start, and go on without. That says nothing of a later failure.
const SEARCHED: [&str; 7] =
    ["selinux", "locale", "terminfo", ".terminfo", "gconv", "glibc-hwcaps", "nscd"];

const MOST_KEPT: usize = 256;

impl Vfs {
    /// What is not listed is absent, whatever the host has.
    pub fn deny(&self, path: &ResolvedPath, op: FileOp) -> Errno {
        let is_listed = path.node != Node::Unlisted;
        let kind = match op {
            _ if op.creates() => denial::CREATE,
            _ if op.writes() => denial::WRITE,
            _ => denial::READ,
        };
        // Every program looks for the one, and Python does as well without the other.
        let is_routine = path.path == b"/etc/ld.so.preload"
            || path::names(&path.path).any(|name| name == b"__pycache__");
        let is_searched = |name: &[u8]| SEARCHED.iter().any(|it| it.as_bytes() == name);
        let is_search = path::names(&path.path).any(is_searched) && kind == denial::READ;
        if self.run.core_key().is_some() && !is_routine && !is_search {
            self.keep_for_owner((path.name().into(), kind));
        }
        match self.run.signed().filter(|_| !is_routine) {
            Some(manifest) if manifest.explains_denials => {
                self.explain(manifest, path.name(), kind, is_listed)
            }
            Some(_) if is_search => {}
            Some(_) if !self.has_denied.swap(true, Relaxed) => {
                self.host.call_unchecked(Denied { denial: denial::UNNAMED, ..Denied::default() });
            }
            _ => {}
        }
        match kind {
            _ if is_listed => Errno::EROFS,
            denial::CREATE => Errno::EACCES,
            _ => Errno::ENOENT,
        }
    }

    /// The one that makes a program fail is among its last.
    fn keep_for_owner(&self, denial: (Vec<u8>, u64)) {
        let mut denied = self.denied.lock(self.host);
        denied.retain(|other| *other != denial);
        if denied.len() == MOST_KEPT {
            denied.pop_front();
        }
        denied.push_back(denial);
    }

    /// Programs look for many files that no machine has. So the user is told only if the host has
    /// such a file, or the call would have made one.
    fn explain(&self, manifest: &Manifest, path: &[u8], kind: u64, is_listed: bool) {
        let (host, home) = (self.host, &manifest.directory);
        let is_at_home = path.strip_prefix(&home[..]).is_some_and(|rest| rest.starts_with(b"/"));
        let home_length = if is_at_home { home.len() } else { 0 };
        let ask = |denial| {
            host.call_unchecked(Denied { path_length: host.put(path), home_length, denial }) == 1
        };
        if (is_listed || ask(kind | denial::QUIET)) && host.is_news(&[path, &[kind as u8]].concat())
        {
            ask(kind);
        }
    }

    /// Whether to read a plain file of this name counts as running it.
    pub fn is_name_of_code(&self, name: &[u8]) -> bool {
        let mut patterns = self.run.manifest.iter().flat_map(|manifest| &manifest.code_names);
        patterns.any(|pattern| pattern::matches(pattern, name))
    }

    /// For code that the host can change or choose.
    pub fn check_plain_code(&self, path: &[u8]) -> Result<(), Errno> {
        if self.run.manifest.as_ref().is_none_or(|manifest| manifest.runs_plain_code) {
            return Ok(());
        }
        self.host.log_once(format_args!(
            "the manifest denies running {}, which the host can change or choose\n\
             help: list it in `trusted`; or this line would allow it: run_plain_code = true",
            shown(path)
        ));
        Err(Errno::EACCES)
    }
}
