//! The thread's capabilities, which are the host's.

use linux_raw_sys::general::*;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, ProgramMemory};
use ratel_task::Task;
use zerocopy::IntoBytes;

/// For one of the first 32.
pub fn has(task: Task, capability: u32) -> bool {
    let (mut header, mut sets) = ([_LINUX_CAPABILITY_VERSION_3, 0], [[0u32; 3]; 2]);
    syscall!(task.host, __NR_capget, header.as_mut_bytes(), sets.as_mut_bytes()).is_ok()
        && sets[0][0] >> capability & 1 != 0
}

/// `capget` or `capset` with a header of version 1, whose sets have only the lower 32 bits. `None`
/// for another version. The host is given version 3.
pub fn in_version_1(task: Task, call: &Call) -> Option<SysResult> {
    let (memory, [header, address, ..]) = (task.memory(), call.args);
    let [_LINUX_CAPABILITY_VERSION_1, pid] = memory.read_value::<[u32; 2]>(header).ok()? else {
        return None;
    };
    let (mut header, mut sets) = ([_LINUX_CAPABILITY_VERSION_3, pid], [[0u32; 3]; 2]);
    let mut make = || match call.number as u32 {
        __NR_capget if address == 0 => Ok(0),
        __NR_capget => {
            syscall!(task.host, __NR_capget, header.as_mut_bytes(), sets.as_mut_bytes())?;
            memory.write_value(address, &sets[0]).map(|()| 0)
        }
        _ => {
            sets[0] = memory.read_value(address)?;
            syscall!(task.host, __NR_capset, header.as_mut_bytes(), sets.as_bytes())
        }
    };
    Some(make().map_err(Into::into))
}
