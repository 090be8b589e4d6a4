//! Serves the OCALLs that start or end a thread or a process, and passes the rest to the sandbox.

use super::fork::{self, ChildStart, Forked};
use super::process::Process;
use super::{exit, threads};
use crate::enclave::threads::HostThread;
use crate::os::{call::Outcome, ocall_buffer::OcallBuffer, relay};
use crate::sandbox::policy;
use crate::services::{self, Ocall, watch};
use ratel_abi::messages;
use ratel_abi::ocall::{Op, area};
use std::io;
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
    services::answer(process.host(), thread, buffer, is_in_vfork, |ocall| {
        let value = match ocall.op {
            Op::ExitThread | Op::BecomeLeader => {
                step = if ocall.op == Op::ExitThread { Step::End } else { Step::BecomeLeader };
                return None;
            }
            Op::Fork => match serve_fork(process, ocall) {
                Ok(Forked::Child(child_start)) => {
                    step = Step::InChild(child_start);
                    return None;
                }
                Ok(Forked::Parent { child, vfork_buffer }) => {
                    step = vfork_buffer.map_or(Step::Continue, Step::BeginVfork);
                    Ok(child.as_raw_pid() as u64)
                }
                Err(error) => Err(error),
            },
            Op::Exit | Op::Spawn | Op::Send | Op::Receive | Op::HangUp => {
                serve_plain(process, ocall)
            }
            _ => return Some(process.sandbox.serve(ocall)),
        };
        Some(Ok(Outcome::of(value)))
    });
    step
}

fn serve_fork(process: &Process, ocall: &mut Ocall) -> io::Result<Forked> {
    let Ocall { host, thread, ref mut buffer, args: [is_vfork, count, ..], .. } = *ocall;
    let kept = buffer.descriptors(count).map(|kept| kept.to_vec());
    let parents_buffer = Some(&**buffer).filter(|_| is_vfork == 1);
    let reservation = policy::ocalls::admit_child(&process.sandbox, buffer);
    let forked = kept
        .and_then(|kept| fork::fork(&process.sandbox, thread, parents_buffer, &kept, reservation?));
    match &forked {
        Ok(Forked::Child(_)) => {}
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

/// Those after which the thread goes on as before, if at all.
fn serve_plain(process: &'static Process, ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { thread, ref mut buffer, op, args: [first, second, ..], .. } = *ocall;
    match op {
        Op::Exit => {
            let report = buffer.call_buffer().get(..second as usize).map(<[u8]>::to_vec);
            let report = report.and_then(|report| messages::decode(&report));
            exit::finish(&process.sandbox, first as i32, &report.unwrap_or_default())
        }
        Op::Spawn => {
            let (tid, extent) = threads::spawn(process, first, buffer.get(area::BLOCKED))?;
            buffer.leave(extent.as_bytes());
            Ok(tid as u64)
        }
        Op::Send => thread.channel.send(buffer.service(first)?).map(|()| 0),
        Op::Receive => Ok(thread.channel.receive(buffer.service(area::SERVICE_SIZE)?)? as u64),
        _ => {
            fork::hang_up(thread, first == 1);
            Ok(0)
        }
    }
}
