//! Child processes. The host forks itself, which passes on descriptors, credentials and public
//! memory, but no enclave: the child builds its own.

use super::{batches, process::Process, vfork};
use crate::enclave::threads::HostThread;
use crate::os::{call, errno, lock, ocall_buffer::OcallBuffer, process, relay, timers};
use crate::sandbox::{Sandbox, jail};
use crate::services::coordinator::{Member, Role};
use crate::services::{Host, abort, shared_usage::Reservation};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::Fork;
use rustix::process::{Pid, Signal, kill_process};
use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

/// What a new child starts with.
pub struct ChildStart {
    channel: OwnedFd,
    /// The buffer through which it runs on its parent's thread.
    vfork_buffer: Option<OcallBuffer>,
    pub batches: batches::Inherited,
}

impl ChildStart {
    pub fn alone(channel: OwnedFd) -> Self {
        Self { channel, vfork_buffer: None, batches: Default::default() }
    }
}

pub enum Forked {
    Parent { child: Pid, vfork_buffer: Option<OcallBuffer> },
    Child(ChildStart),
}

/// The parent's end, and the child's.
pub fn channel(host: &Host) -> io::Result<[OwnedFd; 2]> {
    host.hidden.open(|| UnixStream::pair().map(<[_; 2]>::from))
}

/// `parents_buffer` is the thread's own buffer, if the child is to run on this thread, as after
/// `vfork`.
pub fn fork(
    sandbox @ Sandbox { host, broker, .. }: &Sandbox,
    thread: &HostThread,
    parents_buffer: Option<&OcallBuffer>,
    (kept, Fork { member, changes, .. }): (&[RawFd], Fork),
    reservation: Option<Reservation>,
) -> io::Result<Forked> {
    if changes & !(Fork::FLAGS | libc::CSIGNAL as u32) != 0 {
        return errno(libc::EINVAL);
    } else if changes & Fork::LEAVING != 0 {
        host.keep_access_to_device();
    }
    // One at a time, so that no other child inherits this one's channel, sockets or buffer.
    let mut stats = lock(&abort::ENDING);
    let connect = || Member::connect(host.hidden, host.role.member()?.requests.clone(), member);
    let sockets = channel(host).and_then(|it| Ok((it, (member != 0).then(connect).transpose()?)));
    let ([ours, theirs], member) = match sockets {
        Err(_) if host.threads.all().iter().any(|other| other.channel.is_open()) => {
            return Err(io::Error::from_raw_os_error(libc::EBUSY));
        }
        outcome => outcome?,
    };
    let new_buffer = |own: &OcallBuffer| match broker {
        Some(broker) => broker.new_buffer(thread.index).inspect(OcallBuffer::share_with_children),
        None => OcallBuffer::shared()?.open_to(own.key().cloned()),
    };
    let buffer = parents_buffer.map(new_buffer).transpose()?;
    host.idle_enclaves.as_ref().inspect(|idle| idle.open(host.hidden));
    let fork = || match changes {
        0 => process::fork(),
        _ => process::clone(changes ^ libc::SIGCHLD as u32),
    };
    let Some(child) = fork_host(sandbox, &mut stats, fork)? else {
        host.shared_usage
            .zip(reservation)
            .into_iter()
            .for_each(|(shared_usage, reservation)| shared_usage.enter(reservation));
        *host.role.lock() = member.map_or(Role::None, Role::Member);
        // Another thread may just have opened one that the enclave has not heard of.
        process::close_all_but(kept, 0..host.hidden.limit());
        return Ok(Forked::Child(ChildStart {
            vfork_buffer: buffer.map(OcallBuffer::inherited),
            ..ChildStart::alone(theirs)
        }));
    };
    reservation.into_iter().for_each(|reservation| reservation.give_to(child.as_raw_pid()));
    // The child runs none of the program before it has heard from this thread.
    host.executed.set(child.as_raw_pid() as u32, false);
    host.clone_children.note(child.as_raw_pid(), changes);
    thread.channel.connect(ours);
    thread.child.store(child.as_raw_pid(), SeqCst);
    Ok(Forked::Parent { child, vfork_buffer: buffer.inspect(OcallBuffer::keep_from_children) })
}

/// Calls `fork` under the host's locks. The child lets go of all that is its parent's alone.
pub fn fork_host(
    Sandbox { host, checks, .. }: &Sandbox,
    stats: &mut Option<File>,
    fork: impl FnOnce() -> io::Result<Option<Pid>>,
) -> io::Result<Option<Pid>> {
    // The run's first child is its coordinator, which talks to the key server from now on.
    host.key_servers.lock().hang_up();
    let (_views, threads, mut hidden) =
        (host.views.lock(), host.threads.all(), host.hidden.freeze());
    let mut guarded = checks.guard.as_ref().map(|guard| (guard, guard.lock()));
    let mut clone_children = host.clone_children.lock();
    let (mut role, mut unheard) = (host.role.lock(), host.silent_connections.lock());
    // The next OCALL lets them in again.
    relay::hold_signals();
    if let Some(child) = fork()? {
        return Ok(Some(child));
    }
    relay::detach();
    timers::PROFILE.forget();
    *stats = None;
    if !host.is_traced && host.image.config.clients.size() == 0 {
        hidden.release_stderr(host.run_config.run.as_ref().map(|run| &run.stderr));
    }
    threads.iter().for_each(|thread| thread.channel.close());
    if let Role::Member(parent) = std::mem::take(&mut *role) {
        parent.leave_to_parent();
    }
    unheard.clear();
    clone_children.clear();
    match &host.runner {
        Some(runner) => runner.enclave.leave_to_parent(),
        None => jail::leave_to_parent(),
    }
    if let Some((guard, table)) = &mut guarded {
        guard.forget_users(table);
    }
    Ok(None)
}

pub fn hang_up(thread: &HostThread, kill: bool) {
    if let Some(child) = Pid::from_raw(thread.child.swap(0, SeqCst)).filter(|_| kill) {
        // It may be gone already.
        let _ = kill_process(child, Signal::KILL);
        relay::with_all_blocked(|| process::wait_for_hidden(child));
    }
    thread.channel.close();
}

/// Gives the child's own state, its first buffer, and its channel.
pub fn start_child(
    parent: &'static Process,
    child_start: ChildStart,
) -> (&'static Process, OcallBuffer, OwnedFd) {
    let run_config = parent.host().run_config;
    run_config.run.as_ref().inspect(|run| run.join(run_config.hidden));
    run_config.debugger.as_ref().inspect(|debugger| debugger.join(run_config.hidden));
    if let Some(pipe) = &run_config.watcher_pipe {
        // Without that, the clean-up waits until this process has ended by itself.
        let _ = run_config.hidden.with_limit_raised(|| pipe.listen_in_child());
    }
    let channel = match child_start.vfork_buffer {
        Some(buffer) => vfork::serve_parents_thread(parent, child_start.channel, buffer),
        None => child_start.channel,
    };
    let begun = Process::begin(run_config, parent.sandbox.checks, parent.helpers.most, None);
    let (process, buffer) = begun.unwrap_or_else(|error| {
        run_config.hidden.say(&error.to_string());
        call::exit(RATEL_FAILED)
    });
    process.batches.inherit(child_start.batches);
    (process, buffer, channel)
}
