//! Takes each forwarded call through the policies.
#![allow(non_upper_case_globals, reason = "the C library names them so")]

use super::paths::Remaining;
use super::{Enforcer, incidents, other_processes};
use crate::os::call::Outcome;
use crate::os::ocall_buffer::OcallBuffer;
use crate::sandbox::Sandbox;
use crate::services::shared_usage::SharedUsage;
use libc::*;
use ratel_abi::ocall::{area, status};
use ratel_policy::{Effects, Topic};
use ratel_syscalls::files::FileCall;
use ratel_syscalls::host::{Descriptor, Resolved};
use ratel_syscalls::{Call, row};
use std::io;
use std::sync::atomic::AtomicU64;

/// The runtime makes these for its own ends too, so only the enclave can apply a rule on their names.
const RUNTIMES: &[i64] = &[
    SYS_close,
    SYS_clock_gettime,
    SYS_faccessat2,
    SYS_fcntl,
    SYS_fstat,
    SYS_getegid,
    SYS_geteuid,
    SYS_getgid,
    SYS_getpgid,
    SYS_getppid,
    SYS_getsockname,
    SYS_getuid,
    SYS_lseek,
    SYS_memfd_create,
    SYS_nanosleep,
    SYS_poll,
    SYS_prctl,
    SYS_pread64,
    SYS_prlimit64,
    SYS_readlink,
    SYS_readlinkat,
    SYS_semctl,
    SYS_shmctl,
    SYS_shutdown,
    SYS_uname,
    SYS_stat,
    SYS_lstat,
    SYS_statfs,
    SYS_access,
    SYS_pidfd_open,
];
/// The same, under a manifest. The rules on paths still hold.
const RUNTIMES_FOR_FILES: &[i64] = &[
    SYS_chmod,
    SYS_dup3,
    SYS_fdatasync,
    SYS_getdents64,
    SYS_linkat,
    SYS_openat,
    SYS_read,
    SYS_rename,
    SYS_renameat2,
    SYS_unlink,
    SYS_unlinkat,
    SYS_utimensat,
];

/// A call that waits keeps no more than this of the limit from other threads.
const LARGEST_CHARGE: u64 = 1 << 20;

pub struct Request<'a> {
    pub sandbox: &'a Sandbox,
    pub buffer: &'a OcallBuffer,
    pub name: &'static str,
    /// See [`area::JUDGED_PATHS`].
    pub checked_paths: [u64; 4],
    pub work_pending: Option<&'a AtomicU64>,
}

impl<'a> Request<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        buffer: &'a OcallBuffer,
        number: u64,
        work_pending: Option<&'a AtomicU64>,
    ) -> Self {
        let checked_paths = [0, 8, 16, 24].map(|at| buffer.get(area::JUDGED_PATHS + at));
        Self {
            sandbox,
            buffer,
            name: row(number).map_or("", |row| row.name),
            checked_paths,
            work_pending,
        }
    }
}

enum Written {
    /// By the place of the count among the arguments. It can be made smaller.
    UpTo(usize),
    Exactly(u64),
}

fn written_by(resolved: &Resolved) -> Option<Written> {
    let Call { number, args } = resolved.call();
    Some(match number as i64 {
        SYS_write | SYS_pwrite64 | SYS_sendto | SYS_mq_timedsend | SYS_msgsnd => {
            Written::Exactly(args[2])
        }
        SYS_writev | SYS_pwritev | SYS_pwritev2 | SYS_vmsplice | SYS_sendmsg | SYS_sendmmsg => {
            Written::Exactly(resolved.piece_bytes())
        }
        SYS_fallocate if args[1] as i32 & FALLOC_FL_PUNCH_HOLE == 0 => Written::Exactly(args[3]),
        SYS_tee => Written::UpTo(2),
        SYS_sendfile => Written::UpTo(3),
        SYS_splice | SYS_copy_file_range => Written::UpTo(4),
        _ => return None,
    })
}

fn make_within_limit(
    shared_usage: &SharedUsage,
    resolved: &mut Resolved,
    make: impl FnOnce(&Resolved) -> Outcome,
) -> io::Result<Outcome> {
    let charged = match written_by(resolved).filter(|_| shared_usage.limits.written.is_some()) {
        None => return Ok(make(resolved)),
        Some(Written::Exactly(bytes)) => shared_usage.charge(bytes, bytes)?,
        Some(Written::UpTo(at)) => {
            let granted = shared_usage.charge(0, resolved.call().args[at].min(LARGEST_CHARGE))?;
            resolved.lower(at, granted);
            granted
        }
    };
    let outcome = make(resolved);
    shared_usage.refund(match resolved.call().number as i64 {
        _ if !outcome.has_succeeded() => charged,
        SYS_mq_timedsend | SYS_msgsnd | SYS_sendmmsg | SYS_fallocate => 0,
        _ => charged.saturating_sub(outcome.result as u64),
    });
    Ok(outcome)
}

impl Enforcer {
    fn effects_of(&self, resolved: &Resolved) -> Effects {
        let (number, effects) = (resolved.call().number, self.matcher.call(resolved.call().number));
        let is_hidden =
            |it: &Descriptor| matches!(it, Descriptor::Used(fd) if *fd >= self.hidden.limit());
        let is_exempt = || {
            RUNTIMES.contains(&(number as i64))
                || self.has_manifest && RUNTIMES_FOR_FILES.contains(&(number as i64))
                || matches!(resolved.descriptors(), [only] if is_hidden(only))
        };
        if effects.are_none() || is_exempt() { Effects::default() } else { effects }
    }

    pub fn has_no_rule_on(&self, number: u64) -> bool {
        self.matcher.call(number).are_none()
    }

    /// Whether a helper may make the call with no check.
    pub fn ignores(&self, resolved: &Resolved) -> bool {
        let is_limited =
            || self.shared_usage.as_ref().is_some_and(|it| it.limits.written.is_some());
        let call = resolved.call();
        self.effects_of(resolved).are_none()
            && resolved.addresses().next().is_none()
            && !matches!(call.number as i64, SYS_socket | SYS_listen | SYS_fcntl | SYS_ioctl)
            && FileCall::of(&call).is_none_or(|file| {
                !file.op.alters_open_file()
                    && file.subject.path.is_none_or(|at| resolved.path(at) == Some(b""))
            })
            && !(is_limited() && written_by(resolved).is_some())
    }

    pub fn pass(
        &self,
        request: &Request,
        resolved: &mut Resolved,
        make: impl FnOnce(&Resolved) -> Outcome,
    ) -> Outcome {
        let outcome = self
            .try_to_pass(request, resolved, make)
            .unwrap_or_else(|error| Outcome::of(Err(error)));
        if self.traps
            && outcome.status == status::DONE
            && !RUNTIMES.contains(&(resolved.call().number as i64))
        {
            incidents::forget_handlers_answer();
        }
        outcome
    }

    fn try_to_pass(
        &self,
        request: &Request,
        resolved: &mut Resolved,
        make: impl FnOnce(&Resolved) -> Outcome,
    ) -> io::Result<Outcome> {
        self.enforce(request, self.effects_of(resolved), || Topic::Call(None))?;
        let _sockets = self.pin_addresses(request, resolved)?;
        let _files = match self.pin_files(request, resolved)? {
            Remaining::Make(pins) => pins,
            Remaining::Nothing(outcome) => return Ok(outcome),
        };
        let Some(shared_usage) = &self.shared_usage else { return Ok(make(resolved)) };
        match other_processes::check(shared_usage, self.evidence[1].is_some(), &resolved.call())? {
            Some(result) => Ok(Outcome::of(Ok(result))),
            None => make_within_limit(shared_usage, resolved, make),
        }
    }
}
