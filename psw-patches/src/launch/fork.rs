//! Child processes. The host forks itself, which passes on descriptors, credentials and public
//! memory, but no enclave: the child builds its own.

use super::{process::Process, vfork};
use crate::enclave::threads::HostThread;
use crate::os::{area::Area, call, lock, process, relay, timers};
use crate::sandbox::{Sandbox, jail};
use crate::services::{abort, ledger::Reservation};
use ratel_abi::exit_status::RATEL_FAILED;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

/// What a new child starts with.
pub struct Birth {
    channel: OwnedFd,
    /// The area through which it borrows its parent's thread.
    borrowed: Option<Area>,
}

pub enum Forked {
    Parent { child: Pid, lent: Option<Area> },
    Child(Birth),
}

/// `lender` is the thread's own area, if the child is to borrow the thread.
pub fn fork(
    Sandbox { host, checks, broker, .. }: &Sandbox,
    thread: &HostThread,
    lender: Option<&Area>,
    kept: &[RawFd],
    place: Option<Reservation>,
) -> io::Result<Forked> {
    // One at a time, so that no other child inherits this one's channel or area.
    let mut stats = lock(&abort::ENDING);
    let [ours, theirs] = match host.hidden.open(|| UnixStream::pair().map(<[_; 2]>::from)) {
        Err(_) if host.threads.all().iter().any(|other| other.channel.is_open()) => {
            return Err(io::Error::from_raw_os_error(libc::EBUSY));
        }
        outcome => outcome?,
    };
    let new_area = |own: &Area| match broker {
        Some(broker) => broker.new_area(thread.index).inspect(Area::share_with_children),
        None => Area::shared()?.open_to(own.key().cloned()),
    };
    let area = lender.map(new_area).transpose()?;
    let (_views, threads, mut hidden) =
        (host.views.lock(), host.threads.all(), host.hidden.freeze());
    let mut guarded = checks.guard.as_ref().map(|guard| (guard, guard.lock()));
    // The next OCALL lets them in again.
    relay::hold_signals();
    let Some(child) = process::fork()? else {
        relay::detach();
        host.ledger.zip(place).into_iter().for_each(|(ledger, place)| ledger.enter(place));
        timers::PROFILE.forget();
        *stats = None;
        if !host.is_traced && host.image.config.clients.size() == 0 {
            hidden.let_go_of_stderr(host.lineage.run.as_ref().map(|run| &run.stderr));
        }
        threads.iter().for_each(|thread| thread.channel.close());
        match &host.runner {
            Some(runner) => runner.enclave.leave_to_parent(),
            None => jail::leave_to_parent(),
        }
        if let Some((guard, table)) = &mut guarded {
            guard.forget_users(table);
        }
        // Another thread may just have opened one that the enclave has not heard of.
        process::close_all_but(kept, 0..host.hidden.limit());
        return Ok(Forked::Child(Birth { channel: theirs, borrowed: area.map(Area::inherited) }));
    };
    place.into_iter().for_each(|place| place.give_to(child.as_raw_pid()));
    thread.channel.connect(ours);
    thread.child.store(child.as_raw_pid(), SeqCst);
    Ok(Forked::Parent { child, lent: area.inspect(Area::keep_from_children) })
}

pub fn hang_up(thread: &HostThread, kill: bool) {
    if let Some(child) = Pid::from_raw(thread.child.swap(0, SeqCst)).filter(|_| kill) {
        // It may be gone already.
        let _ = kill_process(child, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    }
    thread.channel.close();
}

/// Gives the child's own state, its first area, and its channel.
pub fn grow_up(parent: &'static Process, birth: Birth) -> (&'static Process, Area, OwnedFd) {
    let lineage = parent.host().lineage;
    lineage.run.as_ref().inspect(|run| run.join(lineage.hidden));
    let channel = match birth.borrowed {
        Some(area) => vfork::borrow(parent, birth.channel, area),
        None => birth.channel,
    };
    let begun = Process::begin(lineage, parent.sandbox.checks, parent.helpers.most, None);
    let (process, area) = begun.unwrap_or_else(|error| {
        lineage.hidden.say(&error.to_string());
        call::exit(RATEL_FAILED)
    });
    (process, area, channel)
}
