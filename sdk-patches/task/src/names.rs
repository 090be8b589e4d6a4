//! The names of threads. A program may put anything into one, so a release image keeps them from the
//! host. Elsewhere they are the host's, and `ps` shows them.

use crate::{Task, Thread};
use alloc::vec::Vec;
use linux_raw_sys::prctl::{PR_GET_NAME, PR_SET_NAME};
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Errno, ProgramMemory};

/// TASK_COMM_LEN, less the NUL.
pub const LONGEST: usize = 15;

pub fn are_private(task: Task) -> bool {
    !task.host.allows_diagnostics()
}

/// `None` if the host has it.
pub fn of(task: Task, thread: &Thread) -> Option<Vec<u8>> {
    task.process().kept.lock(task.host).names.0.get(&thread.index).cloned()
}

pub fn set(task: Task, thread: &Thread, name: &[u8]) {
    let name = name.iter().copied().take_while(|byte| *byte != 0).take(LONGEST).collect();
    task.process().kept.lock(task.host).names.0.insert(thread.index, name);
}

/// For a thread that the caller is starting.
pub(crate) fn inherit(task: Task, thread: &Thread) {
    of(task, task.thread).inspect(|name| set(task, thread, name));
}

/// `None` for a call that the host is to answer.
pub fn prctl(task: Task, call: &Call) -> Option<SysResult> {
    let ([option, address, ..], memory) = (call.args, task.memory());
    let outcome = match option as u32 {
        PR_GET_NAME => {
            let mut name = of(task, task.thread)?;
            name.resize(LONGEST + 1, 0);
            memory.write(address, &name)
        }
        PR_SET_NAME if are_private(task) => match memory.read_c_string(address, LONGEST - 1) {
            Err(Errno::ENAMETOOLONG) => memory.read_value::<[u8; LONGEST]>(address).map(Vec::from),
            name => name,
        }
        .map(|name| set(task, task.thread, &name)),
        _ => return None,
    };
    Some(outcome.map(|()| 0).map_err(Into::into))
}
