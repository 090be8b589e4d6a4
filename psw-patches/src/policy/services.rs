//! The OCALLs that only a run with a policy makes, and what a policy means for the others.

use super::ledger::{Field, Reservation, Total};
use super::pins::Pin;
use super::{Request, incidents};
use crate::os::{area::Area, call, process};
use crate::{Host, Role, errno};
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::Op;
use ratel_policy::Topic;
use ratel_policy::calls::FORKING_CLONE;
use rustix::fs::OFlags;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::UNIX_EPOCH;
use zerocopy::IntoBytes;

pub fn serve(
    host: &Host,
    area: &mut Area,
    op: Op,
    [first, second, third, ..]: [u64; 7],
) -> io::Result<u64> {
    let Some(enforcer) = &host.enforcer else { return errno(libc::EINVAL) };
    match (op, host.ledger()) {
        (Op::RealPath, _) => {
            let path = area.service(first)?.to_vec();
            let found = encode(&Pin::find(host.hidden, second as RawFd, &path, third != 0)?.found);
            area.leave(&found);
            return Ok(found.len() as u64);
        }
        (Op::Incident, _) => {
            let Some(about) = decode(&Vec::from(area.service(first)?)) else {
                return errno(libc::EINVAL);
            };
            return Ok(enforcer.hear(host, about, second));
        }
        (Op::Evidence, ledger) => {
            let Some(Some(file)) = enforcer.evidence.get(second as usize) else {
                return errno(libc::EINVAL);
            };
            // In one piece, since other processes append too.
            if (&*file).write(area.service(first)?)? as u64 != first {
                return errno(libc::ENOSPC);
            }
            ledger.map(|ledger| ledger.own().word(Field::Receipts).fetch_add(second, SeqCst));
        }
        (Op::Times, ledger) => {
            let cpu_time =
                ledger.map_or_else(|| process::cpu_time(0), |it| it.read_cpu_time(it.own()));
            area.leave(
                [UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, cpu_time].as_bytes(),
            );
        }
        (Op::Memory, Some(ledger)) if !ledger.note_memory(first) => {
            ledger.end_run("memory", |text| host.hidden.say(text));
        }
        _ => {}
    }
    Ok(0)
}

/// Once this process has its signal handlers, and its jail.
pub fn note_start(host: &Host) {
    let Some(ledger) = host.ledger() else { return };
    if let Role::Broker(broker) = &host.role {
        ledger.own().word(Field::Jail).store(broker.jail() as u64, SeqCst);
    }
    ledger.total(Total::IsReady).store(1, SeqCst);
}

/// Gives the status to end with.
pub fn note_end(host: &Host, wait_status: i32) -> i32 {
    let ledger = host.ledger().inspect(|ledger| {
        ledger.read_cpu_time(ledger.own());
        ledger.own().note_end();
    });
    if ledger.is_some_and(|ledger| ledger.is_over()) && wait_status == libc::SIGKILL {
        return libc::SIGSYS;
    }
    wait_status
}

/// The host cannot tell which call has asked for a child, so it refuses one only if all would be.
pub fn admit_child(host: &Host, area: &Area) -> io::Result<Option<Reservation>> {
    let Some(enforcer) = &host.enforcer else { return Ok(None) };
    let all = [FORKING_CLONE, libc::SYS_fork as u64, libc::SYS_vfork as u64];
    let refusal = all.map(|number| enforcer.judge.call(number).refusal).into_iter().min().flatten();
    let request = Request::new(host, area, libc::SYS_fork as u64, None);
    enforcer.enforce(&request, refusal.into_iter().collect(), || Topic::Call(None))?;
    incidents::forget_consent();
    host.ledger().map(|ledger| ledger.add_process()).transpose()
}

/// For [`Op::OpenHidden`]: gives what is to take the place of the path's first `root_length` bytes, or
/// of all of it.
pub fn pin_hidden(
    host: &Host,
    area: &Area,
    path: &[u8],
    root_length: usize,
    flags: OFlags,
) -> io::Result<Option<Pin>> {
    let Some(enforcer) = host.enforcer.as_ref().filter(|_| !path.is_empty()) else {
        return Ok(None);
    };
    let split = path.split_at_checked(if root_length == 0 { path.len() } else { root_length });
    let Some((root, rest)) = split else { return errno(libc::EINVAL) };
    let request =
        Request { judged: [0; 4], ..Request::new(host, area, libc::SYS_open as u64, None) };
    enforcer.pin_hidden(&request, root, rest, flags)
}

/// For what is written by other means than a forwarded call.
pub fn charge(host: &Host, bytes: u64) -> io::Result<()> {
    host.ledger().map_or(Ok(()), |ledger| ledger.charge(bytes, bytes).map(drop))
}

/// A shared mapping of a file that is open for writing counts as written whole.
pub fn charge_mapping(host: &Host, fd: RawFd, size: u64) -> io::Result<()> {
    let is_limited = host.ledger().is_some_and(|ledger| ledger.limits.written.is_some());
    if is_limited && call::identify(fd)?.2 { charge(host, size) } else { Ok(()) }
}
