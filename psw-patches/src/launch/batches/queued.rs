//! Makes the calls that wait in the queue.

use crate::enclave::{profile, threads::HostThread};
use crate::launch::process::Process;
use crate::os::{call, errno, lock, ocall_buffer::OcallBuffer, process, tcp};
use libc::*;
use ratel_abi::ocall::batch::{Entry, action};
use ratel_abi::ocall::{Op, area, turn};
use rustix::net::{SendFlags, Shutdown};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// How long a queued send may wait for room. The kernel takes room back only when it lacks memory.
const PATIENCE_NANOSECONDS: i64 = 5_000_000_000;
const CROWDED_NANOSECONDS: u64 = 10_000_000;

const SENDS: [i64; 4] = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg];
const READS: [i64; 4] = [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg];

/// Whether nothing could refuse a send, or see that it had been put off.
pub fn may_send(process: &Process) -> bool {
    !process.host().shares_writable_pages.load(SeqCst) && !limits_writing(process)
}

fn limits_writing(process: &Process) -> bool {
    process.host().shared_usage.is_some_and(|usage| usage.limits.written.is_some())
}

/// Whether the policies say nothing of a call, which is one of these.
fn is_free(process: &Process, number: u32, among: &[i64]) -> bool {
    let enforcer = process.sandbox.checks.enforcer.as_ref();
    among.contains(&number.into()) && enforcer.is_none_or(|it| it.has_no_rule_on(number.into()))
}

/// Says whether any of them was on a socket.
pub fn make_all(process: &Process, thread: &HostThread, buffer: &OcallBuffer) -> bool {
    let (batches, host) = (&process.batches, process.host());
    let Some(queue) = batches.waiting_queue() else { return false };
    // With cores to spare, threads that send side by side do better than those that take turns.
    if batches.waiting_threads.fetch_add(1, Relaxed) >= 2 && process.helpers.most > 1 {
        batches.crowded_until.store(host.recording.now() + CROWDED_NANOSECONDS, Relaxed);
    }
    let (_working, mut count, mut has_socket) = (lock(&batches.working), 0, false);
    // A helper that has this thread's offer may be about to write to its ring.
    let records = host.recording.rings.is_some() && buffer.get(area::TURN) != turn::OFFERED;
    thread.track.wait_for_helper();
    queue.work_through(|entry, bytes| {
        let start = records.then(|| host.recording.now());
        let is_socket = matches!(entry.action, action::TAKE | action::SEND | action::SEND_MORE);
        if let (Err(error), true) = (make(process, entry, bytes), is_socket) {
            batches.errors.hold(entry.fd, &error);
        }
        (count, has_socket) = (count + 1, has_socket || is_socket);
        if let Some(start) = start {
            let call = thread.track.begin_call(buffer, Op::Syscall, entry.number.into(), start);
            let (place, cause) = ((entry.cause >> 32) as u32, entry.cause as u32);
            let result = i64::from(entry.length as i32);
            let (end, bytes) = (host.recording.now(), result.max(0) as u64);
            let call = profile::Call { place, cause, end, result, bytes, is_exitless: 1, ..call };
            thread.track.add_call(host.recording, call);
        }
    });
    batches.waiting_threads.fetch_sub(1, Relaxed);
    host.counters.exitless.fetch_add(count, Relaxed);
    has_socket
}

/// A hostile enclave's entry gets the checks that its call would.
fn make(process: &Process, entry: Entry, bytes: &[u8]) -> io::Result<()> {
    let (Entry { fd, number, length, .. }, guard) = (entry, process.sandbox.checks.guard.as_ref());
    match entry.action {
        action::RECORD => return Ok(()),
        _ if !(0..process.host().hidden.limit()).contains(&fd) => return errno(EBADF),
        action::CLOSE => {
            let _closing = process.helpers.begin_change(fd);
            return guard.map_or_else(|| process::close(fd), |it| it.close(fd));
        }
        _ => {}
    }
    let _held = guard.map(|guard| guard.hold(fd)).transpose()?;
    let may_send = || is_free(process, number, &SENDS) && !limits_writing(process);
    match entry.action {
        action::TAKE if is_free(process, number, &READS) => {
            lock(&process.batches.sockets).note_taken(fd);
            tcp::discard(fd, length as usize).map(drop)
        }
        action::SEND if may_send() => send(fd, bytes, SendFlags::empty()),
        action::SEND_MORE if may_send() => send(fd, bytes, SendFlags::MORE),
        action::SKIP => call::examine(fd, |fd| {
            Ok(rustix::fs::seek(fd, rustix::fs::SeekFrom::Current(length.into())).map(drop)?)
        }),
        _ => errno(EPERM),
    }
}

fn send(fd: i32, mut bytes: &[u8], flags: SendFlags) -> io::Result<()> {
    let flags = flags | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    while !bytes.is_empty() {
        match call::examine(fd, |fd| rustix::net::send(fd, bytes, flags)) {
            Ok(count) => bytes = &bytes[count..],
            Err(rustix::io::Errno::AGAIN) => {
                if call::poll(fd, POLLOUT, Some(PATIENCE_NANOSECONDS), None).result == 0 {
                    // Later bytes must not follow a gap.
                    call::examine(fd, |fd| rustix::net::shutdown(fd, Shutdown::Both))?;
                    return errno(ETIMEDOUT);
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
