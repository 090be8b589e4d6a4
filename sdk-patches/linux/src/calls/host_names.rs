//! The host name and the domain name that a signed image has set for itself. It believes no other
//! change of them.

use linux_raw_sys::general::*;
use ratel_coordinator::objects::{Get, Put, Slot};
use ratel_fs::system_names;
use ratel_platform::SysResult;
use ratel_syscalls::{Call, ProgramMemory};
use ratel_task::Task;
use ratel_vfs::HostCall;

/// The fields of `struct utsname`.
const HOST: u8 = 1;
const DOMAIN: u8 = 5;

fn slot(task: Task, field: u8) -> Slot {
    (task.process().kept.lock(task.host).uts_namespace | 1, field)
}

/// Empty unless it has been set. Otherwise it ends with a NUL.
fn get(task: Task, field: u8) -> ratel_coordinator::Bytes {
    task.link().get(Get { slot: slot(task, field), locks: false })
}

pub fn uname(task: Task, address: u64) -> SysResult {
    let mut names = system_names(&task.caller())?;
    for (field, name) in [HOST, DOMAIN].map(|it| (it, get(task, it))) {
        if !name.is_empty() {
            names[usize::from(field)] =
                core::array::from_fn(|at| name.get(at).copied().unwrap_or(0));
        }
    }
    Ok(task.memory().write_value(address, &names).map(|()| 0)?)
}

/// `sethostname` or `setdomainname`. The host says whether the process may.
pub fn set(task: Task, host_call: &mut HostCall, call: &Call) -> SysResult {
    let (result, length) = (host_call.forward(call)?, (call.args[1] as u32).min(64) as usize);
    let mut name = alloc::vec![0; length + 1];
    task.memory().read(call.args[0], &mut name[..length])?;
    let field = if call.number == __NR_sethostname.into() { HOST } else { DOMAIN };
    task.link().get(Put { slot: slot(task, field), value: name.into() });
    Ok(result)
}

/// For a process that has just left its namespace, if `flags` say so.
pub fn note_namespace(task: Task, flags: u32) {
    if flags & CLONE_NEWUTS != 0 && task.kernel.run.is_signed() {
        let old = [HOST, DOMAIN].map(|field| (field, get(task, field)));
        task.process().kept.lock(task.host).uts_namespace = task.host.random_id();
        old.into_iter()
            .for_each(|(field, value)| task.link().tell(Put { slot: slot(task, field), value }));
    }
}
