//! Which of the run's processes have called `execve`. The kernel does not know, since the enclave stays.

use crate::os::{errno, process, shared};
use ratel_syscalls::Call;
use rustix::process::{Pid, getsid};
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

    pub fn has(&self, pid: i32) -> bool {
        self.0.get(pid as usize / 64).is_some_and(|word| word.load(SeqCst) >> (pid % 64) & 1 != 0)
    }

    /// `setpgid` cannot move such a child.
    pub fn check(&self, call: &Call) -> io::Result<()> {
        let [pid, group, ..] = call.args.map(|it| it as i32);
        let is_refused = call.number == libc::SYS_setpgid as u64
            && pid > 0
            && group >= 0
            && self.has(pid)
            && process::is_child(pid)
            && getsid(Pid::from_raw(pid)) == getsid(None);
        if is_refused { errno(libc::EACCES) } else { Ok(()) }
    }
}
