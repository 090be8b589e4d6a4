//! Resource limits. Most are the host's; those on descriptors and memory also bear on Ratel.

use super::link::{self, OWN};
use crate::memory::{self, GuestMemory};
use crate::{files, launch, process, signals};
use linux_raw_sys::general::*;
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MEMORY: GuestMemory = GuestMemory::Program;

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
pub struct Kept {
    descriptors_hard: u64,
    /// As it was at the start, or as the program has set it. The host cannot lower it later.
    descriptors_soft: u64,
    address_space: Option<Limit>,
    data: Option<Limit>,
}

impl Kept {
    pub const NOTHING: Self = Self {
        descriptors_hard: u64::MAX,
        descriptors_soft: u64::MAX,
        address_space: None,
        data: None,
    };

    fn shown(&self, resource: u32, on_host: Limit) -> Limit {
        match resource {
            RLIMIT_NOFILE => {
                let hard = self.descriptors_hard.min(files::descriptor_limit() as u64);
                Limit { soft: on_host.soft.min(hard), hard }
            }
            RLIMIT_AS => self.address_space.unwrap_or(on_host),
            RLIMIT_DATA => self.data.unwrap_or(on_host),
            _ => on_host,
        }
    }
}

/// A `vfork` child's limits hold once it has an address space of its own.
pub fn apply_to_memory() {
    let Kept { address_space, data, .. } = process::own().limits.lock().clone();
    let mut memory = memory::lock();
    memory.address_space_limit = address_space.map_or(u64::MAX, |limit| limit.soft);
    // Linux lets mappings go up to the hard limit if the soft one is 0.
    memory.data_limit = data.map_or(u64::MAX, |it| if it.soft == 0 { it.hard } else { it.soft });
}

pub fn note_descriptor_limit() {
    if let Ok([soft, _]) = soft_and_hard(RLIMIT_NOFILE) {
        process::own().limits.lock().descriptors_soft = soft;
    }
}

/// Whether Linux could give EMFILE now. Each other thread may be opening or closing a descriptor.
pub fn may_lack_descriptors() -> bool {
    let soft = process::current().limits.lock().descriptors_soft;
    let others = signals::thread_count().saturating_sub(1);
    (files::table().numbers().count() as u64).saturating_add(2 * others as u64) >= soft
}

pub fn stack_limit() -> u64 {
    host_limit(RLIMIT_STACK, None).map_or(u64::MAX, |limit| limit.soft)
}

/// What `getrlimit` gives.
pub fn soft_and_hard(resource: u32) -> Result<[u64; 2], Errno> {
    let kept = process::current().limits.lock();
    let Limit { soft, hard } = kept.shown(resource, host_limit(resource, None)?);
    Ok([soft, hard])
}

/// `prlimit64` on this process. Either address may be null.
pub fn exchange(resource: u32, new_address: u64, old_address: u64) -> Result<u64, Failure> {
    let new = (new_address != 0).then(|| MEMORY.read_value::<Limit>(new_address)).transpose()?;
    if new.is_some_and(|new| new.soft > new.hard) {
        return Err(Errno::EINVAL.into());
    }
    let mut kept = process::current().limits.lock();
    let on_host = host_limit(resource, None)?;
    let old = kept.shown(resource, on_host);
    match (resource, new.filter(|new| *new != old)) {
        (_, None) => {}
        (RLIMIT_NOFILE | RLIMIT_AS | RLIMIT_DATA, Some(new))
            if new.hard > old.hard && !may_raise_limits() =>
        {
            return Err(Errno::EPERM.into());
        }
        // As above fs.nr_open on Linux.
        (RLIMIT_NOFILE, Some(new)) if new.hard > files::descriptor_limit() as u64 => {
            return Err(Errno::EPERM.into());
        }
        (RLIMIT_NOFILE, Some(new)) => {
            host_limit(resource, Some(Limit { soft: new.soft, hard: on_host.hard }))?;
            (kept.descriptors_soft, kept.descriptors_hard) = (new.soft, new.hard);
        }
        (RLIMIT_AS | RLIMIT_DATA, Some(new)) => {
            let wider =
                Limit { soft: on_host.soft.max(new.soft), hard: on_host.hard.max(new.hard) };
            host_limit(resource, Some(wider))?;
            *(if resource == RLIMIT_AS { &mut kept.address_space } else { &mut kept.data }) =
                Some(new);
        }
        (_, Some(new)) => {
            host_limit(resource, Some(new))?;
        }
    }
    drop(kept);
    match (resource, new) {
        (RLIMIT_AS | RLIMIT_DATA, Some(_)) => apply_to_memory(),
        (RLIMIT_STACK, Some(new)) => launch::grow_stack(new.soft),
        _ => {}
    }
    if old_address != 0 {
        MEMORY.write_value(old_address, &old)?;
    }
    Ok(0)
}

/// Only trying tells: CAP_SYS_RESOURCE in a user namespace is not enough.
fn may_raise_limits() -> bool {
    let try_raising = |resource| {
        let old = host_limit(resource, None).ok()?;
        let raised = host_limit(resource, Some(Limit { hard: old.hard.checked_add(1)?, ..old }));
        Some(raised.and_then(|_| host_limit(resource, Some(old))).is_ok())
    };
    [RLIMIT_NICE, RLIMIT_RTPRIO, RLIMIT_MSGQUEUE].into_iter().find_map(try_raising) == Some(true)
}

fn host_limit(resource: u32, new: Option<Limit>) -> Result<Limit, Errno> {
    let mut limit = new.unwrap_or_default();
    let (new, old) = if new.is_some() { (OWN, 0) } else { (0, OWN) };
    link::own_call(__NR_prlimit64, &[0, resource.into(), new, old], limit.as_mut_bytes())?;
    Ok(limit)
}
