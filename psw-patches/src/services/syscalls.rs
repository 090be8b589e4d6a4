//! Makes the system calls that the enclave forwards.

use super::Ocall;
use super::watch::{self, Outlook};
use crate::os::call::{self, Outcome};
use crate::os::{area::Area, errno};
use ratel_abi::ocall::{Op, area};
use ratel_syscalls::{Call, Errno, host::Resolved};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;

impl Ocall<'_> {
    /// For [`Op::Syscall`] and [`Op::WholeSyscall`].
    pub fn syscall(&self) -> Call {
        let [number, args @ ..] = self.args;
        Call { number, args }
    }
}

/// The word that cuts a forwarded call short, if a signal may do that.
pub fn interruption(op: Op, area: &Area) -> Option<&AtomicU64> {
    (op == Op::Syscall).then(|| area.attention())
}

/// `check` is given the call once its pointers are the host's, and a function that makes it.
pub fn serve(
    ocall: &mut Ocall,
    check: impl FnOnce(&Area, &mut Resolved, &dyn Fn(&Resolved) -> Outcome) -> io::Result<Outcome>,
) -> io::Result<Outcome> {
    let request = ocall.syscall();
    let Ocall { host, thread, ref mut area, op, .. } = *ocall;
    let mut resolved = ratel_syscalls::host::resolve(&request, area.call_buffer())
        .or_else(|Errno(code)| errno(code.into()))?;
    let extent = resolved.extent();
    let attempt = host.is_watched().then(|| watch::attempt(&request, area.call_buffer()));
    let survey = host.watcher.as_ref().filter(|watcher| watcher.is_for_init).zip(attempt.as_ref());
    let outlook =
        survey.map(|(it, attempt)| Outlook::of(host, it, &request, attempt)).transpose()?;
    area.shrink_towards(extent);

    let attention = interruption(op, area);
    let make = |resolved: &Resolved| {
        #[cfg(feature = "test-hooks")]
        if let Some(outcome) = super::hostile::dawdles(area, &request) {
            return outcome;
        }
        call::make_resolved(resolved, attention)
    };
    let outcome = check(area, &mut resolved, &make)?;

    if let Some(outlook) = outlook {
        host.tell_of(thread, outlook.after(&outcome));
    }
    if let Some(attempt) = attempt {
        host.tell_of(thread, watch::after_call(attempt, &outcome));
    }
    if let Some(watcher) = host.watcher.as_ref().filter(|_| watch::passes_a_pipe(&resolved)) {
        watcher.send(watch::Use::PassPipe, PathBuf::new());
    }
    if host.recording.rings.is_some() {
        area.set(area::COPIED, resolved.bytes_copied(&request, outcome.result));
    }
    resolved.finish(area.call_buffer());
    if request.number == libc::SYS_vmsplice as u64 && outcome.result > 0 {
        // The pipe holds these very pages, which the next call must not write.
        area.give_up(0..extent);
    }
    Ok(outcome)
}
