//! Which of the run's processes have called `execve`. The kernel does not know, since the enclave stays.

use crate::os::{errno, shared};
use ratel_syscalls::Call;
use rustix::process::{Pid, WaitId, WaitIdOptions, getsid, waitid};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// PID_MAX_LIMIT
const MOST_IDS: usize = 1 << 22;

/// A bit for each id.
pub struct Executed(shared::Words);

impl Executed {
    pub fn new() -> io::Result<Self> {
        shared::zeros(MOST_IDS / 64).map(Self)
    }

    pub fn keep_from_jail(&self) -> io::Result<()> {
        shared::leave(self.0)
    }

    pub fn set(&self, pid: u32, has_executed: bool) {
        let (word, bit) = (&self.0[pid as usize / 64], 1 << (pid % 64));
        // A read leaves most pages untouched.
        if (word.load(SeqCst) & bit != 0) != has_executed {
            word.fetch_xor(bit, SeqCst);
        }
    }

    /// `setpgid` cannot move such a child.
    pub fn check(&self, call: &Call) -> io::Result<()> {
        let [pid, group, ..] = call.args.map(|it| it as i32);
        let is_set = |word: &std::sync::atomic::AtomicU64| word.load(SeqCst) >> (pid % 64) & 1 != 0;
        let is_child = |pid| {
            let only_looks = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), only_looks).is_ok() && getsid(Some(pid)) == getsid(None)
        };
        let is_refused = call.number == libc::SYS_setpgid as u64
            && pid > 0
            && group >= 0
            && self.0.get(pid as usize / 64).is_some_and(is_set)
            && Pid::from_raw(pid).is_some_and(is_child);
        if is_refused { errno(libc::EACCES) } else { Ok(()) }
    }
}
