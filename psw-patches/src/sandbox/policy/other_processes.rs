//! Keeps a run from the processes outside it.
#![allow(non_upper_case_globals, reason = "the C library names them so")]

use crate::os::{errno, process, relay};
use crate::services::shared_usage::{Entry, Field, SharedUsage};
use libc::*;
use ratel_abi::ocall::tick;
use ratel_syscalls::Call;
use rustix::process::{Pid, getpgid};
use std::time::{Duration, Instant};
use std::{io, thread};

const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;
const IOPRIO_WHO_PROCESS: i32 = 1;

/// The kernel carries these out without the enclave.
const UNCATCHABLE: [i32; 5] = [SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];
const RECEIPT_TIMEOUT: Duration = Duration::from_millis(250);

/// Gives the result of a call that it has made itself.
pub fn check(
    shared_usage: &SharedUsage,
    gives_receipts: bool,
    call: &Call,
) -> io::Result<Option<u64>> {
    let [first, second, third, ..] = call.args.map(|argument| argument as i32);
    let member = |id: i32| match shared_usage.find(id) {
        None if process::exists(id) => errno(EPERM),
        None if id > 0 => errno(ESRCH),
        entry => Ok(entry),
    };
    let before_signal = |targets: &[Entry], signal| {
        if gives_receipts && UNCATCHABLE.contains(&signal) {
            collect_receipts(shared_usage, targets);
        }
    };
    match call.number as i64 {
        SYS_kill if first <= 0 => {
            let targets = group(shared_usage, first);
            before_signal(&targets, second);
            let sent = targets.iter().filter_map(|entry| Some(process::kill(entry.pid()?, second)));
            return sent.fold(errno(ESRCH), |any, one| any.or(one)).map(|()| Some(0));
        }
        SYS_kill | SYS_tkill | SYS_rt_sigqueueinfo => {
            before_signal(member(first)?.as_slice(), second)
        }
        SYS_tgkill | SYS_rt_tgsigqueueinfo => before_signal(member(first)?.as_slice(), third),
        // Only with this flag would it reach a group.
        SYS_pidfd_send_signal if call.args[3] as u32 & PIDFD_SIGNAL_PROCESS_GROUP != 0 => {
            return errno(EINVAL);
        }
        SYS_pidfd_send_signal => before_signal(&Vec::from_iter(shared_usage.entries()), second),
        SYS_pidfd_open | SYS_prlimit64 | SYS_sched_setaffinity | SYS_sched_setattr => {
            _ = member(first)?
        }
        SYS_sched_setparam | SYS_sched_setscheduler => _ = member(first)?,
        SYS_kcmp => _ = (member(first)?, member(second)?),
        SYS_setpriority if first == PRIO_PROCESS as i32 => _ = member(second)?,
        SYS_ioprio_set if first == IOPRIO_WHO_PROCESS => _ = member(second)?,
        SYS_fcntl if second == F_SETOWN && third >= 0 => _ = member(third)?,
        SYS_setpriority | SYS_ioprio_set => return errno(EPERM),
        SYS_fcntl if matches!(second, F_SETOWN | F_SETOWN_EX) => return errno(EPERM),
        SYS_ioctl if matches!(u64::from(second as u32), FIOSETOWN | SIOCSPGRP | TIOCSTI) => {
            return errno(EPERM);
        }
        _ => {}
    }
    Ok(None)
}

/// Those of the run whom `kill` means by an id that is not positive. The caller comes last.
fn group(shared_usage: &SharedUsage, id: i32) -> Vec<Entry> {
    let (own, group_of) = (shared_usage.own().pid(), |pid| getpgid(Pid::from_raw(pid)).ok());
    let wanted = if id == 0 { group_of(0) } else { id.checked_neg().and_then(Pid::from_raw) };
    let is_meant =
        |pid| if id == -1 { Some(pid) != own } else { wanted.is_some() && group_of(pid) == wanted };
    let mut members =
        Vec::from_iter(shared_usage.entries().filter(|it| it.pid().is_some_and(is_meant)));
    members.sort_by_key(|entry| entry.pid() == own);
    members
}

/// Otherwise a program could work for free in children that it kills within an interval.
fn collect_receipts(shared_usage: &SharedUsage, targets: &[Entry]) {
    let is_other = |entry: &&Entry| entry.pid() != shared_usage.own().pid();
    let before =
        Vec::from_iter(targets.iter().filter(is_other).map(|it| (it, it.get(Field::Receipts))));
    before
        .iter()
        .filter_map(|(entry, _)| entry.pid())
        .for_each(|pid| relay::send_tick(pid, tick::RECEIPT));
    let is_awaited = |(entry, count): &(&Entry, u64)| {
        entry.get(Field::Threads) > 0 && entry.get(Field::Receipts) == *count
    };
    let began = Instant::now();
    while before.iter().any(is_awaited) && began.elapsed() < RECEIPT_TIMEOUT {
        thread::sleep(Duration::from_micros(200));
    }
}
