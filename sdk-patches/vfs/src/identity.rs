//! What the enclave's own file systems must know of a process: its user, and its limit on a file's
//! size. The host has them, and is asked again only after the program has changed one.

use crate::Caller;
use alloc::{sync::Arc, vec};
use linux_raw_sys::general::*;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno};
use ratel_volume::{Actor, User};
use zerocopy::IntoBytes;

#[derive(Clone)]
pub(crate) struct Identity {
    user: Arc<User>,
    size_limit: u64,
}

/// The id that Linux shows for a user or a group that it cannot name.
const NOBODY: u32 = 65534;

impl Caller {
    fn effective_ids(&self) -> [u32; 2] {
        [__NR_geteuid, __NR_getegid].map(|call| syscall!(self.host, call).unwrap_or(0) as u32)
    }

    fn identity(&self) -> Identity {
        let (host, mut known) = (self.host, self.files.identity.lock(self.host));
        let ask = || {
            let [id, group] = self.effective_ids();
            let count = syscall!(host, __NR_getgroups, 0, 0).unwrap_or(0).min(NGROUPS_MAX.into());
            let (mut groups, mut limits) = (vec![0u32; count as usize], [u64::MAX; 2]);
            if count != 0
                && syscall!(host, __NR_getgroups, count, groups.as_mut_bytes()) != Ok(count)
            {
                groups.clear();
            }
            let _ = syscall!(host, __NR_prlimit64, 0, RLIMIT_FSIZE, 0, limits.as_mut_bytes());
            let outer = self.files.outer_user.lock(host).clone();
            let user = outer.unwrap_or_else(|| Arc::new(User { id, group, groups }));
            Identity { user, size_limit: limits[0] }
        };
        known.get_or_insert_with(ask).clone()
    }

    /// For a call that may change the process's ids. Those of a user namespace give no right to the
    /// run's files, so a process stays who it was outside, and is nobody once it has changed them.
    pub fn changing_ids(&self, call: &Call, make: impl FnOnce() -> SysResult) -> SysResult {
        let flags = match call.number as u32 {
            __NR_unshare => call.args[0] as u32,
            __NR_setns if call.args[1] as u32 != 0 => call.args[1] as u32,
            __NR_setns => CLONE_NEWUSER,
            _ => 0,
        };
        let enters = flags & CLONE_NEWUSER != 0;
        if !enters && self.files.outer_user.lock(self.host).is_none() {
            return make();
        }
        let (old, before, result) = (self.user(), self.effective_ids(), make()?);
        let after = if enters { before } else { self.effective_ids() };
        let kept = |at: usize, id| if before[at] == after[at] { id } else { NOBODY };
        let groups = if call.number == __NR_setgroups.into() { vec![] } else { old.groups.clone() };
        let new = User { id: kept(0, old.id), group: kept(1, old.group), groups };
        *self.files.outer_user.lock(self.host) = Some(Arc::new(new));
        Ok(result)
    }

    pub fn forget_identity(&self) {
        *self.files.identity.lock(self.host) = None;
    }

    pub fn user(&self) -> Arc<User> {
        self.identity().user
    }

    pub fn actor(&self) -> Actor {
        Actor { user: self.user(), now: self.task.now(), umask: 0 }
    }

    /// The same, for a change that makes a file.
    pub fn creator(&self) -> Actor {
        Actor { umask: self.umask(), ..self.actor() }
    }

    /// RLIMIT_FSIZE
    pub fn size_limit(&self) -> u64 {
        self.identity().size_limit
    }

    /// For a file that would grow past that.
    pub fn too_large(&self) -> Errno {
        self.task.raise(SIGXFSZ);
        Errno::EFBIG
    }
}
