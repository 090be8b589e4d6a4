//! The children whose end sends another signal than SIGCHLD. Ratel's own helpers are such children
//! too, so a wait may look for them only while the program has one.

use super::executed::Executed;
use crate::os::{errno, lock, process};
use ratel_syscalls::Call;
use std::io;
use std::sync::{Mutex, MutexGuard};

const ALL: u64 = libc::__WALL as u32 as u64;
const ONLY_CLONES: u64 = libc::__WCLONE as u32 as u64;

#[derive(Default)]
pub struct CloneChildren(Mutex<Vec<i32>>);

impl CloneChildren {
    pub fn lock(&self) -> MutexGuard<'_, Vec<i32>> {
        lock(&self.0)
    }

    /// `changes` is as in [`ratel_abi::ocall::Fork`].
    pub fn note(&self, pid: i32, changes: u32) {
        let mut all = self.lock();
        all.retain(|other| *other != pid);
        all.extend((changes as i32 & libc::CSIGNAL != 0).then_some(pid));
    }

    pub fn adjust_wait(&self, executed: &Executed, call: &mut Call) -> io::Result<()> {
        let [first, second, ..] = call.args.map(|it| it as i32);
        let (only, options) = match call.number as i64 {
            libc::SYS_wait4 => (first, &mut call.args[2]),
            libc::SYS_waitid if first == libc::P_PID as i32 => (second, &mut call.args[3]),
            libc::SYS_waitid => (0, &mut call.args[3]),
            _ => return Ok(()),
        };
        let mut all = self.lock();
        all.retain(|pid| process::is_child(*pid));
        let meant = || all.iter().copied().filter(|pid| only <= 0 || *pid == only);
        // For Linux, `execve` makes it an ordinary child. The host's kernel has not seen that.
        if meant().any(|pid| !executed.has(pid)) {
            return Ok(());
        } else if *options & (ALL | ONLY_CLONES) == ONLY_CLONES {
            return errno(libc::ECHILD);
        }
        *options = *options & !(ALL | ONLY_CLONES) | meant().next().map_or(0, |_| ALL);
        Ok(())
    }
}
