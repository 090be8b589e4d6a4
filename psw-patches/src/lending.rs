//! `vfork`. The child's code runs on its parent's thread, in the parent's enclave, and the child's
//! own host process serves the OCALLs that concern it.

use crate::ocalls::{self, Step};
use crate::os::area::Area;
use crate::os::call::{self, Outcome};
use crate::os::relay;
use crate::threads::HostThread;
use crate::{Host, ending};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::ocall::{Op, area, status};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// A signal for the child cannot end a sleep in the parent, so the enclave looks this often.
pub const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// The records on the channel.
const SERVE: &[u8] = &[];
const LEAVE: &[u8] = &[0];

/// In the parent: sees to the request in the lent area.
pub fn serve(host: &'static Host, thread: &HostThread, area: &mut Area) -> Step {
    match Op::from_number(area.get(area::OP)) {
        Some(Op::EndVfork) => {
            // The child may have exited.
            let _ = thread.channel.send(LEAVE);
            Step::Reclaim
        }
        Some(op) if op.is_the_childs() => {
            let served = thread.channel.send(SERVE).and_then(|()| thread.channel.receive(&mut []));
            if served.is_err() {
                area.post([libc::SIGKILL as u64, 0, 0]);
                Outcome { result: -i64::from(libc::EPERM), status: status::NOT_BEGUN }
                    .leave_in(area);
            }
            Step::Continue
        }
        _ => ocalls::serve(host, thread, area, Some(LONGEST_SLEEP)),
    }
}

/// In the child: serves the parent's thread until it is time for an enclave of its own.
pub fn borrow(parent: &'static Host, channel: OwnedFd, mut area: Area) -> OwnedFd {
    let thread = HostThread::default();
    thread.channel.connect(channel);
    // Public mappings and views are the parent's business.
    parent.views.lock().clear();
    if let Err(error) = parent.window.clear() {
        ending::abort(parent, RATEL_FAILED, &format!("cannot unmap public memory: {error}"));
    }
    relay::attach_as_it_is(&area);
    // Without its parent, the child has nowhere to run.
    let orphaned = |_| call::exit(RATEL_FAILED);
    while thread.channel.receive(&mut [0]).unwrap_or_else(orphaned) == SERVE.len() {
        relay::apply_mask(&area);
        if Op::from_number(area.get(area::OP)).is_some_and(Op::is_the_childs) {
            ocalls::serve(parent, &thread, &mut area, None);
        }
        // A failure shows at the next record.
        let _ = thread.channel.send(SERVE);
    }
    relay::detach();
    thread.channel.take().expect("it was connected above")
}
