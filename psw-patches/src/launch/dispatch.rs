//! Serves the OCALLs that start or end a thread or a process, and passes the rest to the sandbox.

use super::fork::{self, ChildStart, Forked};
use super::process::Process;
use super::{coordinator, exit, threads};
use crate::enclave::threads::HostThread;
use crate::os::{ocall_buffer::OcallBuffer, relay};
use crate::sandbox::policy;
use crate::services::{self, Context, watch};
use ratel_abi::messages;
use ratel_abi::ocall::{Exit, Fork, HangUp, Op, Receive, Send, Spawn, StartCoordinator, area};
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use zerocopy::IntoBytes;

/// What a host thread does after an OCALL.
pub enum Step {
    Continue,
    End,
    BecomeLeader,
    /// Its requests come through this buffer for now.
    BeginVfork(OcallBuffer),
    EndVfork,
    /// It is now the only thread of a new process, which does not have the buffer.
    InChild(ChildStart),
}

pub fn serve(
    process: &'static Process,
    thread: &HostThread,
    buffer: &mut OcallBuffer,
    is_in_vfork: bool,
) -> Step {
    let mut step = Step::Continue;
    services::answer(process.host(), thread, buffer, is_in_vfork, |cx| {
        Some(match cx.op {
            Op::ExitThread | Op::BecomeLeader => {
                step = if cx.op == Op::ExitThread { Step::End } else { Step::BecomeLeader };
                return None;
            }
            Op::Fork | Op::StartCoordinator => match serve_fork(process, cx) {
                Ok(Forked::Child(child_start)) => {
                    step = Step::InChild(child_start);
                    return None;
                }
                Ok(Forked::Parent { child, vfork_buffer }) => {
                    step = vfork_buffer.map_or(Step::Continue, Step::BeginVfork);
                    Ok((child.as_raw_pid() as u64).into())
                }
                Err(error) => Err(error),
            },
            Op::Exit => serve_exit(process, cx),
            Op::Spawn => cx.call(|cx, request| spawn(process, cx, request)),
            Op::Send => cx.call(send),
            Op::Receive => cx.call(receive),
            Op::HangUp => cx.call(hang_up),
            _ => process.sandbox.serve(cx),
        })
    });
    step
}

fn serve_fork(process: &Process, cx: &mut Context) -> io::Result<Forked> {
    if cx.op == Op::StartCoordinator {
        let StartCoordinator { member, count } = cx.request();
        let kept = cx.buffer.read_service(count.saturating_mul(size_of::<RawFd>()));
        let started = kept.and_then(|kept| {
            let kept = Vec::from_iter(kept.as_chunks().0.iter().copied().map(RawFd::from_ne_bytes));
            coordinator::start(&process.sandbox, cx.thread, member, &kept)
        });
        if !matches!(started, Ok(Forked::Child(_))) {
            relay::apply_mask(cx.buffer);
        }
        return started;
    }
    let request @ Fork { is_vfork, count, changes, .. } = cx.request();
    let Context { host, thread, buffer, .. } = cx;
    let kept = buffer.descriptors(count).map(|kept| kept.to_vec());
    let parents_buffer = Some(&**buffer).filter(|_| is_vfork);
    let reservation = policy::ocalls::admit_child(&process.sandbox, buffer, changes);
    let batches = process.batches.for_child();
    let mut forked = kept.and_then(|kept| {
        fork::fork(&process.sandbox, thread, parents_buffer, (&kept, request), reservation?)
    });
    match &mut forked {
        Ok(Forked::Child(child_start)) => child_start.batches = batches,
        Ok(Forked::Parent { vfork_buffer: Some(vfork_buffer), .. }) => {
            buffer.leave(vfork_buffer.extent().as_bytes())
        }
        Ok(Forked::Parent { vfork_buffer: None, .. }) => {
            relay::apply_mask(buffer);
            host.watcher.as_ref().inspect(|it| it.send(watch::Use::Fork, PathBuf::new()));
        }
        Err(_) => relay::apply_mask(buffer),
    }
    forked
}

fn serve_exit(process: &Process, cx: &mut Context) -> ! {
    let Exit { wait_status, report_length } = cx.request();
    let report = cx.buffer.call_buffer().get(..report_length).map(<[u8]>::to_vec);
    let report = report.and_then(|report| messages::decode(&report));
    exit::finish(&process.sandbox, wait_status as i32, &report.unwrap_or_default())
}

fn spawn(process: &'static Process, cx: &mut Context, request: Spawn) -> io::Result<u64> {
    let blocked = cx.buffer.get(area::BLOCKED);
    let (tid, extent) = threads::spawn(process, request.thread as u64, blocked)?;
    cx.leave(request, extent).map(|()| tid as u64)
}

fn send(cx: &mut Context, Send { length }: Send) -> io::Result<()> {
    cx.thread.channel.send(cx.buffer.service(length as u64)?)
}

fn receive(cx: &mut Context, _: Receive) -> io::Result<u64> {
    Ok(cx.thread.channel.receive(cx.buffer.service(area::SERVICE_SIZE)?)? as u64)
}

fn hang_up(cx: &mut Context, HangUp { kills_child }: HangUp) -> io::Result<()> {
    fork::hang_up(cx.thread, kills_child);
    Ok(())
}
