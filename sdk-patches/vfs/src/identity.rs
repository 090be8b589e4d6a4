//! What the enclave's own file systems must know of a process: its user, and its limit on a file's
//! size. The host has them, and is asked again only after the program has changed one.

use crate::Caller;
use alloc::{sync::Arc, vec};
use linux_raw_sys::general::*;
use ratel_platform::syscall;
use ratel_syscalls::Errno;
use ratel_volume::{Actor, User};
use zerocopy::IntoBytes;

#[derive(Clone)]
pub(crate) struct Identity {
    user: Arc<User>,
    size_limit: u64,
}

impl Caller {
    fn identity(&self) -> Identity {
        let (host, mut known) = (self.host, self.files.identity.lock(self.host));
        let ask = || {
            let [id, group] =
                [__NR_geteuid, __NR_getegid].map(|call| syscall!(host, call).unwrap_or(0) as u32);
            let count = syscall!(host, __NR_getgroups, 0, 0).unwrap_or(0).min(NGROUPS_MAX.into());
            let (mut groups, mut limits) = (vec![0u32; count as usize], [u64::MAX; 2]);
            if count != 0
                && syscall!(host, __NR_getgroups, count, groups.as_mut_bytes()) != Ok(count)
            {
                groups.clear();
            }
            let _ = syscall!(host, __NR_prlimit64, 0, RLIMIT_FSIZE, 0, limits.as_mut_bytes());
            Identity { user: Arc::new(User { id, group, groups }), size_limit: limits[0] }
        };
        known.get_or_insert_with(ask).clone()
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
