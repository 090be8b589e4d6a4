//! Starts the process of a run's coordinator. It is nobody's child, and has a session of its own,
//! so that the program neither waits for it nor signals it with a group.

use super::fork::{self, ChildStart, Forked};
use crate::enclave::threads::HostThread;
use crate::os::{call, errno, lock, process, requests};
use crate::sandbox::Sandbox;
use crate::services::coordinator::{Member, Role, Server};
use crate::services::{Host, abort};
use ratel_abi::exit_status::RATEL_FAILED;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

const NAME: &CStr = c"ratel-coord";
/// The enclave asks again only if the last coordinator could not start.
const MOST_ATTEMPTS: u32 = 4;

pub fn start(
    sandbox: &Sandbox,
    thread: &HostThread,
    member: u64,
    kept: &[RawFd],
) -> io::Result<Forked> {
    let (host, mut stats) = (sandbox.host, lock(&abort::ENDING));
    // An enclave must not get processes that no limit counts.
    if host.role.is_coordinator()
        || host.coordinators_started.fetch_add(1, Relaxed) >= MOST_ATTEMPTS
    {
        return errno(libc::EAGAIN);
    }
    let ([ours, theirs], [requests, servers]) =
        (fork::channel(host)?, requests::pair(host.hidden)?);
    let [members_end] = host.hidden.open(|| Ok([&requests]))?;
    let member = Member::connect(host.hidden, Arc::new(requests), member)?;
    let Some(child) = fork::fork_host(sandbox, &mut stats, process::fork_orphan)? else {
        let own =
            [&[theirs.as_raw_fd(), servers.as_raw_fd(), members_end.as_raw_fd()], kept].concat();
        std::mem::forget((ours, member));
        if let Err(error) = set_up(host, &own, servers, members_end) {
            host.hidden.say(&format!("cannot start the run's coordinator: {error}"));
            call::exit(RATEL_FAILED);
        }
        return Ok(Forked::Child(ChildStart::alone(theirs)));
    };
    *host.role.lock() = Role::Member(member);
    thread.channel.connect(ours);
    Ok(Forked::Parent { child, vfork_buffer: None })
}

/// It keeps none of the program's files open, nor their locks.
fn set_up(host: &Host, own: &[RawFd], requests: OwnedFd, members_end: OwnedFd) -> io::Result<()> {
    let lasting = host.hidden.limit() + 1..host.first_free_descriptor;
    let mut kept =
        Vec::from_iter(own.iter().copied().chain(lasting).chain(host.device_opener.socket()));
    kept.sort();
    process::close_all_but(&kept, 0..RawFd::MAX);
    host.views.lock().clear();
    host.window.clear()?;
    rustix::process::setsid()?;
    for resource in [Resource::Nofile, Resource::Fsize, Resource::Cpu] {
        let limits = getrlimit(resource);
        setrlimit(resource, Rlimit { current: limits.maximum, ..limits })?;
    }
    // It can do its work without any of these.
    let _ = (rustix::process::chdir(c"/"), rustix::thread::set_name(NAME));
    let _ =
        crate::os::cmdline::show(NAME.to_bytes_with_nul().into(), NAME.count_bytes() as u64 + 1);
    *host.role.lock() =
        Role::Coordinator(Arc::new(Mutex::new(Server::new(requests, members_end)?)));
    Ok(())
}
