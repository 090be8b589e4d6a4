//! The OCALLs that only a run with a policy makes, and what a policy means for the others.

use super::pins::Pin;
use super::{Enforcer, Request, incidents};
use crate::os::call::Outcome;
use crate::os::{errno, ocall_buffer::OcallBuffer, process};
use crate::sandbox::Sandbox;
use crate::services::shared_usage::{Field, Reservation, Total};
use crate::services::{Context, Host, files::Open};
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::{Evidence, Fork, Incident, Memory, Op, RealPath, Times};
use ratel_policy::Topic;
use ratel_policy::calls::FORKING_CLONE;
use rustix::fs::OFlags;
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::time::UNIX_EPOCH;

pub fn serve(sandbox: &Sandbox, cx: &mut Context) -> io::Result<Outcome> {
    let Some(enforcer) = &sandbox.checks.enforcer else { return errno(libc::EINVAL) };
    match cx.op {
        Op::RealPath => cx.call(real_path),
        Op::Incident => cx.call(|cx, Incident { length, kind }| {
            match decode(&cx.buffer.read_service(length)?) {
                Some(about) => Ok(enforcer.report(sandbox, about, kind)),
                None => errno(libc::EINVAL),
            }
        }),
        Op::Evidence => cx.call(|cx, request| add_evidence(enforcer, cx, request)),
        Op::Times => cx.call(times),
        Op::Memory => cx.call(note_memory),
        _ => errno(libc::EINVAL),
    }
}

fn real_path(cx: &mut Context, request: RealPath) -> io::Result<u64> {
    let path = cx.buffer.read_service(request.path_length)?;
    let found =
        encode(&Pin::find(cx.host.hidden, request.directory, &path, request.follows)?.found);
    cx.buffer.leave(&found);
    Ok(found.len() as u64)
}

fn add_evidence(enforcer: &Enforcer, cx: &mut Context, request: Evidence) -> io::Result<()> {
    let Evidence { length, is_for_receipts } = request;
    let Some(file) = &enforcer.evidence[usize::from(is_for_receipts)] else {
        return errno(libc::EINVAL);
    };
    // In one piece, since other processes append too.
    if (&*file).write(cx.buffer.service(length as u64)?)? != length {
        return errno(libc::ENOSPC);
    }
    if let Some(usage) = cx.host.shared_usage.filter(|_| is_for_receipts) {
        usage.own().word(Field::Receipts).fetch_add(1, SeqCst);
    }
    Ok(())
}

fn times(cx: &mut Context, request: Times) -> io::Result<()> {
    let usage = cx.host.shared_usage;
    let cpu_time = usage.map_or_else(|| process::cpu_time(0), |it| it.read_cpu_time(it.own()));
    cx.leave(request, [UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, cpu_time])
}

fn note_memory(cx: &mut Context, Memory { bytes }: Memory) -> io::Result<()> {
    if let Some(usage) = cx.host.shared_usage
        && !usage.note_memory(bytes)
    {
        usage.end_run("memory", |text| cx.host.hidden.say(text));
    }
    Ok(())
}

/// Once this process has its signal handlers, and its jail.
pub fn note_start(sandbox: &Sandbox) {
    let Some(shared_usage) = sandbox.host.shared_usage else { return };
    if sandbox.host.role.is_coordinator() {
        return;
    }
    if let Some(broker) = &sandbox.broker {
        shared_usage.own().word(Field::Jail).store(broker.jail() as u64, SeqCst);
    }
    shared_usage.total(Total::IsReady).store(1, SeqCst);
}

/// Gives the status to end with.
pub fn note_end(host: &Host, wait_status: i32) -> i32 {
    let shared_usage = host.shared_usage.filter(|_| !host.role.is_coordinator());
    let shared_usage = shared_usage.inspect(|shared_usage| {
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
pub fn admit_child(
    sandbox: &Sandbox,
    buffer: &OcallBuffer,
    changes: u32,
) -> io::Result<Option<Reservation>> {
    let Some(enforcer) = &sandbox.checks.enforcer else { return Ok(None) };
    let all = [FORKING_CLONE, libc::SYS_fork as u64, libc::SYS_vfork as u64];
    let refusal =
        all.map(|number| enforcer.matcher.call(number).refusal).into_iter().min().flatten();
    let on_leaving = enforcer.matcher.call(libc::SYS_unshare as u64).refusal;
    let refusal = refusal.max(on_leaving.filter(|_| changes & Fork::LEAVING != 0));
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
