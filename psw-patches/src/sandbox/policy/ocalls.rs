//! The OCALLs that only a run with a policy makes, and what a policy means for the others.

use super::pins::Pin;
use super::{Request, incidents};
use crate::os::{errno, ocall_buffer::OcallBuffer, process};
use crate::sandbox::Sandbox;
use crate::services::shared_usage::{Field, Reservation, Total};
use crate::services::{Host, Ocall, files::Open};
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

pub fn serve(sandbox: &Sandbox, ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut buffer, op, args: [first, second, third, ..], .. } = *ocall;
    let Some(enforcer) = &sandbox.checks.enforcer else { return errno(libc::EINVAL) };
    match (op, host.shared_usage) {
        (Op::RealPath, _) => {
            let path = buffer.service(first)?.to_vec();
            let found = encode(&Pin::find(host.hidden, second as RawFd, &path, third != 0)?.found);
            buffer.leave(&found);
            return Ok(found.len() as u64);
        }
        (Op::Incident, _) => {
            let Some(about) = decode(&Vec::from(buffer.service(first)?)) else {
                return errno(libc::EINVAL);
            };
            return Ok(enforcer.report(sandbox, about, second));
        }
        (Op::Evidence, shared_usage) => {
            let Some(Some(file)) = enforcer.evidence.get(second as usize) else {
                return errno(libc::EINVAL);
            };
            // In one piece, since other processes append too.
            if (&*file).write(buffer.service(first)?)? as u64 != first {
                return errno(libc::ENOSPC);
            }
            shared_usage.map(|shared_usage| {
                shared_usage.own().word(Field::Receipts).fetch_add(second, SeqCst)
            });
        }
        (Op::Times, shared_usage) => {
            let cpu_time =
                shared_usage.map_or_else(|| process::cpu_time(0), |it| it.read_cpu_time(it.own()));
            buffer.leave(
                [UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, cpu_time].as_bytes(),
            );
        }
        (Op::Memory, Some(shared_usage)) if !shared_usage.note_memory(first) => {
            shared_usage.end_run("memory", |text| host.hidden.say(text));
        }
        _ => {}
    }
    Ok(0)
}

/// Once this process has its signal handlers, and its jail.
pub fn note_start(sandbox: &Sandbox) {
    let Some(shared_usage) = sandbox.host.shared_usage else { return };
    if let Some(broker) = &sandbox.broker {
        shared_usage.own().word(Field::Jail).store(broker.jail() as u64, SeqCst);
    }
    shared_usage.total(Total::IsReady).store(1, SeqCst);
}

/// Gives the status to end with.
pub fn note_end(host: &Host, wait_status: i32) -> i32 {
    let shared_usage = host.shared_usage.inspect(|shared_usage| {
        shared_usage.read_cpu_time(shared_usage.own());
        shared_usage.own().note_end();
    });
    if shared_usage.is_some_and(|shared_usage| shared_usage.is_over())
        && wait_status == libc::SIGKILL
    {
        return libc::SIGSYS;
    }
    wait_status
}

/// The host cannot tell which call has asked for a child, so it refuses one only if all would be.
pub fn admit_child(sandbox: &Sandbox, buffer: &OcallBuffer) -> io::Result<Option<Reservation>> {
    let Some(enforcer) = &sandbox.checks.enforcer else { return Ok(None) };
    let all = [FORKING_CLONE, libc::SYS_fork as u64, libc::SYS_vfork as u64];
    let refusal =
        all.map(|number| enforcer.matcher.call(number).refusal).into_iter().min().flatten();
    let request = Request::new(sandbox, buffer, libc::SYS_fork as u64, None);
    enforcer.enforce(&request, refusal.into_iter().collect(), || Topic::Call(None))?;
    incidents::forget_handlers_answer();
    sandbox.host.shared_usage.map(|shared_usage| shared_usage.add_process()).transpose()
}

/// Checks an [`Op::OpenHidden`], and makes it lead through the pin, which must outlive it.
pub fn pin_hidden(
    sandbox: &Sandbox,
    buffer: &OcallBuffer,
    open: &mut Open,
) -> io::Result<Option<Pin>> {
    let Some(enforcer) = sandbox.checks.enforcer.as_ref().filter(|_| !open.path.is_empty()) else {
        return Ok(None);
    };
    let has_root = open.root_length != 0;
    let split =
        open.path.split_at_checked(if has_root { open.root_length } else { open.path.len() });
    let Some((root, rest)) = split else { return errno(libc::EINVAL) };
    let request = Request {
        checked_paths: [0; 4],
        ..Request::new(sandbox, buffer, libc::SYS_open as u64, None)
    };
    let Some(pin) = enforcer.pin_hidden(&request, root, rest, open.flags)? else { return Ok(None) };
    open.path = [&pin.path(), rest].concat();
    if has_root {
        open.root_length = pin.path().len();
    } else if pin.name.is_some() {
        open.flags |= OFlags::NOFOLLOW;
    }
    Ok(Some(pin))
}
