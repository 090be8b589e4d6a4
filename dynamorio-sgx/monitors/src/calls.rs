//! Shows each of the program's system calls to the runtime before DynamoRIO acts on it.
#![forbid(unsafe_code)]

use crate::dr::{Register, Thread};
use crate::gate;
use linux_raw_sys::errno::{EFAULT, EPERM};
use linux_raw_sys::general::__NR_arch_prctl;
use ratel_abi::gate::{ProgramCall, verdict};

const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;
const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

/// Linux's `TASK_SIZE_MAX`.
const USER_SPACE_END: u64 = (1 << 47) - 4096;

/// Returns whether DynamoRIO goes on with the call. If not, [`after`] does not run.
pub fn before(thread: Thread, number: u32) -> bool {
    let mut call =
        ProgramCall { number: number.into(), args: thread.call_args(), pc: thread.pc(), result: 0 };
    let verdict = gate::announce(&mut call);
    let wants_result = verdict & verdict::WANTS_RESULT != 0;

    let answer = if verdict & verdict::ANSWERED != 0 {
        Some(call.result)
    } else if number == __NR_arch_prctl {
        arch_prctl(thread, call.args[0] as u32, call.args[1])
    } else {
        None
    };
    let Some(result) = answer else {
        thread.set_owes_result(wants_result);
        return true;
    };
    thread.set_call_result(result);
    if wants_result {
        gate::report_result(result);
    }
    false
}

pub fn after(thread: Thread) {
    if thread.owes_result() {
        thread.set_owes_result(false);
        gate::report_result(thread.call_result());
    }
}

/// The real bases are the runtime's and DynamoRIO's. Other codes are left to the runtime.
fn arch_prctl(thread: Thread, code: u32, address: u64) -> Option<i64> {
    let set = |segment| {
        if address >= USER_SPACE_END {
            return -i64::from(EPERM);
        }
        thread.set_selector(segment, 0);
        thread.set_base(segment, address);
        0
    };
    let get = |segment| {
        if thread.try_write(address, thread.base(segment)) { 0 } else { -i64::from(EFAULT) }
    };
    match code {
        ARCH_SET_FS => Some(set(Register::FS)),
        ARCH_SET_GS => Some(set(Register::GS)),
        ARCH_GET_FS => Some(get(Register::FS)),
        ARCH_GET_GS => Some(get(Register::GS)),
        _ => None,
    }
}
