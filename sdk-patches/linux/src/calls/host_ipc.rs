//! Message queues, System V semaphores and keyrings. The host's kernel keeps them in the clear, so a
//! signed image has only those that its manifest lists.

use linux_raw_sys::general::*;
use ratel_abi::manifest::host_ipc;
use ratel_syscalls::{Call, Errno};
use ratel_task::Task;

/// A kernel that was built without them gives ENOSYS too.
pub fn check(task: Task, call: &Call) -> Result<(), Errno> {
    let kind = match call.number as u32 {
        __NR_msgget..=__NR_msgctl | __NR_mq_open..=__NR_mq_getsetattr => host_ipc::MESSAGE_QUEUES,
        __NR_semget..=__NR_semctl | __NR_semtimedop => host_ipc::SEMAPHORES,
        __NR_add_key..=__NR_keyctl => host_ipc::KEYRINGS,
        _ => return Ok(()),
    };
    if task.kernel.run.signed().is_none_or(|manifest| manifest.host_ipc & kind != 0) {
        return Ok(());
    }
    let (name, _) = host_ipc::NAMES.iter().find(|(_, bit)| *bit == kind).expect("each has a name");
    task.host.log_once(format_args!(
        "the manifest denies the host's {}, which the host can read and change\n\
         help: this line would allow them: host_ipc = [\"{name}\"]",
        name.replace('_', " ")
    ));
    Err(Errno::ENOSYS)
}
