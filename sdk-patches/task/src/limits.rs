//! Resource limits. Most are the host's; those on descriptors and memory also bear on Ratel.

use crate::{Program, Task, signals};
use linux_raw_sys::general::*;
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Errno, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(
    Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize,
)]
#[repr(C)]
struct Limit {
    soft: u64,
    hard: u64,
}

/// What the program has set that the host must not: Ratel's own descriptors lie above the
/// program's hard limit, and its own address space is far larger than the program's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Limits {
    descriptors_hard: u64,
    /// As it was at the start, or as the program has set it. The host cannot lower it later.
    descriptors_soft: u64,
    address_space: Option<Limit>,
    data: Option<Limit>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            descriptors_hard: u64::MAX,
            descriptors_soft: u64::MAX,
            address_space: None,
            data: None,
        }
    }
}

impl Limits {
    fn shown(&self, task: Task, resource: u32, on_host: Limit) -> Limit {
        match resource {
            RLIMIT_NOFILE => {
                let hard = self.descriptors_hard.min(task.host.descriptor_limit() as u64);
                Limit { soft: on_host.soft.min(hard), hard }
            }
            RLIMIT_AS => self.address_space.unwrap_or(on_host),
            RLIMIT_DATA => self.data.unwrap_or(on_host),
            _ => on_host,
        }
    }
}

/// A `vfork` child's limits hold once it has an address space of its own.
pub fn apply_to_memory(task: Task) {
    let Limits { address_space, data, .. } =
        task.kernel.process.kept.lock(task.host).limits.clone();
    let mut memory = task.kernel.space.lock();
    memory.address_space_limit = address_space.map_or(u64::MAX, |limit| limit.soft);
    // Linux lets mappings go up to the hard limit if the soft one is 0.
    memory.data_limit = data.map_or(u64::MAX, |it| if it.soft == 0 { it.hard } else { it.soft });
}

pub fn note_descriptor_limit(task: Task) {
    if let Ok([soft, _]) = soft_and_hard(task, RLIMIT_NOFILE) {
        task.kernel.process.kept.lock(task.host).limits.descriptors_soft = soft;
    }
}

/// Whether Linux could give EMFILE now. Each other thread may be opening or closing a descriptor.
pub(crate) fn may_lack_descriptors(task: Task) -> bool {
    let soft = soft_descriptor_limit(task);
    let others = signals::thread_count(task).saturating_sub(1);
    (task.caller().table().count() as u64).saturating_add(2 * others as u64) >= soft
}

pub(crate) fn soft_descriptor_limit(task: Task) -> u64 {
    task.process().kept.lock(task.host).limits.descriptors_soft
}

pub fn stack_limit(task: Task) -> u64 {
    host_limit(task, RLIMIT_STACK, None).map_or(u64::MAX, |limit| limit.soft)
}

/// What `getrlimit` gives.
pub fn soft_and_hard(task: Task, resource: u32) -> Result<[u64; 2], Errno> {
    let kept = task.process().kept.lock(task.host);
    let Limit { soft, hard } = kept.limits.shown(task, resource, host_limit(task, resource, None)?);
    Ok([soft, hard])
}

/// `prlimit64` on this process. Either address may be null.
pub fn exchange(task: Task, resource: u32, new_address: u64, old_address: u64) -> SysResult {
    let new =
        (new_address != 0).then(|| task.memory().read_value::<Limit>(new_address)).transpose()?;
    if new.is_some_and(|new| new.soft > new.hard) {
        return Err(Errno::EINVAL.into());
    }
    let mut kept = task.process().kept.lock(task.host);
    let on_host = host_limit(task, resource, None)?;
    let old = kept.limits.shown(task, resource, on_host);
    match (resource, new.filter(|new| *new != old)) {
        (_, None) => {}
        (RLIMIT_NOFILE | RLIMIT_AS | RLIMIT_DATA, Some(new))
            if new.hard > old.hard && !may_raise_limits(task) =>
        {
            return Err(Errno::EPERM.into());
        }
        // As above fs.nr_open on Linux.
        (RLIMIT_NOFILE, Some(new)) if new.hard > task.host.descriptor_limit() as u64 => {
            return Err(Errno::EPERM.into());
        }
        (RLIMIT_NOFILE, Some(new)) => {
            host_limit(task, resource, Some(Limit { soft: new.soft, hard: on_host.hard }))?;
            (kept.limits.descriptors_soft, kept.limits.descriptors_hard) = (new.soft, new.hard);
        }
        (RLIMIT_AS | RLIMIT_DATA, Some(new)) => {
            let wider =
                Limit { soft: on_host.soft.max(new.soft), hard: on_host.hard.max(new.hard) };
            host_limit(task, resource, Some(wider))?;
            *(if resource == RLIMIT_AS {
                &mut kept.limits.address_space
            } else {
                &mut kept.limits.data
            }) = Some(new);
        }
        (_, Some(new)) => {
            host_limit(task, resource, Some(new))?;
        }
    }
    drop(kept);
    match (resource, new) {
        (RLIMIT_AS | RLIMIT_DATA, Some(_)) => apply_to_memory(task),
        (RLIMIT_FSIZE, Some(_)) => task.caller().forget_identity(),
        (RLIMIT_STACK, Some(new)) => {
            let (top, size) = (task.program().stack_top, Program::stack_size(task, new.soft));
            task.kernel.space.lock().grow_stack(top.0, size);
        }
        _ => {}
    }
    if old_address != 0 {
        task.memory().write_value(old_address, &old)?;
    }
    Ok(0)
}

/// Only trying tells: CAP_SYS_RESOURCE in a user namespace is not enough.
fn may_raise_limits(task: Task) -> bool {
    let try_raising = |resource| {
        let old = host_limit(task, resource, None).ok()?;
        let raised =
            host_limit(task, resource, Some(Limit { hard: old.hard.checked_add(1)?, ..old }));
        Some(raised.and_then(|_| host_limit(task, resource, Some(old))).is_ok())
    };
    [RLIMIT_NICE, RLIMIT_RTPRIO, RLIMIT_MSGQUEUE].into_iter().find_map(try_raising) == Some(true)
}

fn host_limit(task: Task, resource: u32, new: Option<Limit>) -> Result<Limit, Errno> {
    let mut old = Limit::default();
    match new {
        Some(new) => syscall!(task.host, __NR_prlimit64, 0, resource, new.as_bytes()).map(|_| new),
        None => {
            syscall!(task.host, __NR_prlimit64, 0, resource, 0, old.as_mut_bytes()).map(|_| old)
        }
    }
}
