//! The part of `arch_prctl` with which a program asks for AMX, and so agrees to larger signal frames.

use crate::signals::frame;
use crate::{Task, ThreadState};
use ratel_platform::SysResult;
use ratel_sgx_arch::xfrm::TILE_DATA;
use ratel_syscalls::{Errno, ProgramMemory};

const ARCH_GET_XCOMP_SUPP: u32 = 0x1021;
const ARCH_GET_XCOMP_PERM: u32 = 0x1022;
const ARCH_REQ_XCOMP_PERM: u32 = 0x1023;
/// XFEATURE_MAX
const COMPONENTS: u64 = 20;

fn has_asked(task: Task) -> bool {
    task.kernel.process.image.lock(task.host).has_asked_for_tiles
}

/// For an alternate signal stack.
pub(crate) fn least_stack_size(task: Task) -> u64 {
    if has_asked(task) { frame::largest_size(task.host.xfrm()) } else { 0 }
}

/// `None` for the other codes.
pub fn arch_prctl(task: Task, local: &ThreadState, code: u32, argument: u64) -> Option<SysResult> {
    let xfrm = task.host.xfrm();
    let outcome = match code {
        ARCH_GET_XCOMP_PERM if !has_asked(task) => {
            task.memory().write_value(argument, &(xfrm & !TILE_DATA))
        }
        ARCH_GET_XCOMP_SUPP | ARCH_GET_XCOMP_PERM => task.memory().write_value(argument, &xfrm),
        ARCH_REQ_XCOMP_PERM if argument >= COMPONENTS => Err(Errno::EINVAL),
        ARCH_REQ_XCOMP_PERM if 1 << argument & xfrm & TILE_DATA == 0 => Err(Errno::EOPNOTSUPP),
        ARCH_REQ_XCOMP_PERM
            if (1..frame::largest_size(xfrm)).contains(&local.signal_stack.size) =>
        {
            Err(Errno::ENOSPC)
        }
        ARCH_REQ_XCOMP_PERM => {
            task.kernel.process.image.lock(task.host).has_asked_for_tiles = true;
            Ok(())
        }
        _ => return None,
    };
    Some(outcome.map(|()| 0).map_err(Into::into))
}
