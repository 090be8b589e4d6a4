//! A stopped thread's registers, as Linux shows them to a debugger and in a core.

use crate::signals::{Boundary, SigAction, frame};
use crate::{Task, ThreadState};
use linux_raw_sys::general::SA_RESTART;
use ratel_abi::debugger::Registers;
use ratel_x86::context::{ExtendedState, XSAVE_MASK};
use zerocopy::{IntoBytes, transmute};

// What RAX holds in a call that may start over.
const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
const ERESTARTNOHAND: i64 = -514;

const XSAVE_LEAF: u32 = 0xd;

pub(super) fn bases(task: Task, local: &ThreadState) -> [u64; 2] {
    local.translator.base_addresses.map(|address| task.memory().load(address).unwrap_or(0))
}

pub(crate) fn get(task: Task, local: &mut ThreadState, boundary: Boundary) -> Registers {
    task.kernel.cpu.save_whole_context(&mut local.context);
    let (mut general, mut orig_rax) = (local.context.registers, -1);
    if let Boundary::Interrupted { number, restarts } = boundary {
        let with_flag = SigAction { flags: SA_RESTART.into(), ..SigAction::DEFAULT };
        let result = match (restarts(&SigAction::DEFAULT), restarts(&with_flag)) {
            (true, _) => ERESTARTNOINTR,
            (_, true) => ERESTARTSYS,
            _ => ERESTARTNOHAND,
        };
        (general.rax, orig_rax) = (result as u64, number as i64);
    }
    let xfrm = task.host.xfrm() & XSAVE_MASK;
    Registers {
        general: transmute!(general),
        bases: bases(task, local),
        orig_rax,
        extended: local.context.extended.as_bytes()[..ExtendedState::size(xfrm)].into(),
        xfrm,
        offsets: [2, 5, 6, 7].map(|component| match xfrm & 1 << component {
            0 => 0,
            _ => task.kernel.cpu.cpuid(XSAVE_LEAF, component)[1],
        }),
    }
}

/// They also say whether a call is to start over.
pub(super) fn set(task: Task, local: &mut ThreadState, new: &Registers, boundary: &mut Boundary) {
    let mut state = ExtendedState::initial();
    state.as_mut_bytes().iter_mut().zip(&new.extended).for_each(|(to, from)| *to = *from);
    task.kernel.cpu.save_whole_context(&mut local.context);
    if frame::load(&mut local.context, transmute!(new.general), state, task.host.xfrm()).is_err() {
        return;
    }
    for (address, base) in local.translator.base_addresses.into_iter().zip(new.bases) {
        let _ = task.memory().store(address, &base);
    }
    *boundary = match (u64::try_from(new.orig_rax), new.general[0] as i64) {
        (Ok(number), ERESTARTNOINTR) => Boundary::not_begun(number),
        (Ok(number), ERESTARTSYS) => Boundary::restartable(number),
        (Ok(number), ERESTARTNOHAND) => Boundary::failed_by_a_handler(number),
        _ if matches!(boundary, Boundary::Fault(..)) => *boundary,
        _ => Boundary::Clean,
    };
}
