//! Message queues, System V semaphores and keyrings. The host's kernel keeps them in the clear, so a
//! signed image uses only those of the host's that its manifest lists. Otherwise it has queues and
//! semaphores of its own, and no keyrings.

use linux_raw_sys::general::*;
use ratel_abi::manifest::host_ipc;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_task::Task;

/// Whether the call is one of those, and must not reach the host.
pub fn is_private(task: Task, call: &Call) -> bool {
    let kind = match call.number as u32 {
        __NR_msgget..=__NR_msgctl | __NR_mq_open..=__NR_mq_getsetattr => host_ipc::MESSAGE_QUEUES,
        __NR_semget..=__NR_semctl | __NR_semtimedop => host_ipc::SEMAPHORES,
        __NR_add_key..=__NR_keyctl => host_ipc::KEYRINGS,
        _ => return false,
    };
    task.kernel.run.signed().is_some_and(|manifest| manifest.host_ipc & kind == 0)
}

/// A kernel that was built without keyrings gives ENOSYS too.
pub fn check(task: Task, call: &Call) -> Result<(), Failure> {
    let wants_thread =
        || task.memory().read_value(call.args[1].wrapping_add(12)) == Ok(SIGEV_THREAD);
    match call.number as u32 {
        __NR_add_key..=__NR_keyctl if is_private(task, call) => {
            task.host.log_once(format_args!(
                "the manifest denies the host's keyrings, which the host can read and change\n\
                 help: this line would allow them: host_ipc = [\"keyrings\"]"
            ));
            Err(Errno::ENOSYS.into())
        }
        __NR_mq_notify
            if task.kernel.run.is_signed() && !is_private(task, call) && wants_thread() =>
        {
            let what =
                "SIGEV_THREAD on a queue of the host's, which could then choose the function";
            Err(Failure::unsupported(Errno::EINVAL, what))
        }
        _ => Ok(()),
    }
}
