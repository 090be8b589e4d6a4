//! `vfork`. The child's code runs on its parent's thread, in the parent's enclave, and the child's
//! own host process serves the OCALLs that concern it.

use super::dispatch::{self, Step};
use super::process::Process;
use crate::enclave::threads::HostThread;
use crate::os::call::{self, Outcome};
use crate::os::{ocall_buffer::OcallBuffer, relay};
use crate::services::abort;
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::{Op, area, status};
use std::os::fd::OwnedFd;

/// The records on the channel.
const SERVE: &[u8] = &[];
const LEAVE: &[u8] = &[0];

/// In the parent: sees to the request in the child's buffer.
pub fn serve(process: &'static Process, thread: &HostThread, buffer: &mut OcallBuffer) -> Step {
    match Op::from_number(buffer.get(area::OP)) {
        Some(Op::EndVfork) => {
            // The child may have exited.
            let _ = thread.channel.send(LEAVE);
            Step::EndVfork
        }
        Some(op) if op.is_the_childs() => {
            let served = thread.channel.send(SERVE).and_then(|()| thread.channel.receive(&mut []));
            if served.is_err() {
                buffer.post([libc::SIGKILL as u64, 0, 0]);
                Outcome { result: -i64::from(libc::EPERM), status: status::NOT_BEGUN }
                    .leave_in(buffer);
            }
            Step::Continue
        }
        _ => dispatch::serve(process, thread, buffer, true),
    }
}

/// In the child: serves the parent's thread until it is time for an enclave of its own.
pub fn serve_parents_thread(
    parent: &'static Process,
    channel: OwnedFd,
    mut buffer: OcallBuffer,
) -> OwnedFd {
    let (host, thread) = (parent.host(), HostThread::default());
    thread.channel.connect(channel);
    // Public mappings and views are the parent's business.
    host.views.lock().clear();
    if let Err(error) = host.window.clear() {
        abort::end_process(host, RATEL_FAILED, &format!("cannot unmap public memory: {error}"));
    }
    relay::attach_as_it_is(&buffer);
    // Without its parent, the child has nowhere to run.
    let orphaned = |_| call::exit(RATEL_FAILED);
    while thread.channel.receive(&mut [0]).unwrap_or_else(orphaned) == SERVE.len() {
        relay::apply_mask(&buffer);
        if Op::from_number(buffer.get(area::OP)).is_some_and(Op::is_the_childs) {
            dispatch::serve(parent, &thread, &mut buffer, false);
        }
        // A failure shows at the next record.
        let _ = thread.channel.send(SERVE);
    }
    relay::detach();
    thread.channel.take().expect("it was connected above")
}
