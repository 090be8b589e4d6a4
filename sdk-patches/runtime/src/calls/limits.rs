//! Resource limits. Most are the host's; those on descriptors and memory also bear on Ratel.

use super::link::{self, OWN};
use crate::memory::{self, GuestMemory};
use crate::{files, launch, process};
use linux_raw_sys::general::{__NR_prlimit64, RLIMIT_AS, RLIMIT_DATA, RLIMIT_NOFILE, RLIMIT_STACK};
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
    address_space: Option<Limit>,
}

impl Kept {
    pub const NOTHING: Self = Self { descriptors_hard: u64::MAX, address_space: None };
}

/// A `vfork` child's limit holds once it has an address space of its own.
pub fn apply_to_memory() {
    let limit = process::own().limits.lock().address_space;
    memory::lock().address_space_limit = limit.map_or(u64::MAX, |limit| limit.soft);
}

pub fn stack_limit() -> u64 {
    host_limit(RLIMIT_STACK, None).map_or(u64::MAX, |limit| limit.soft)
}

/// `prlimit64` on this process. Either address may be null.
pub fn exchange(resource: u32, new_address: u64, old_address: u64) -> Result<u64, Failure> {
    let new = (new_address != 0).then(|| MEMORY.read_value::<Limit>(new_address)).transpose()?;
    if new.is_some_and(|new| new.soft > new.hard) {
        return Err(Errno::EINVAL.into());
    }
    let mut kept = process::current().limits.lock();
    let on_host = host_limit(resource, None)?;
    let old = match resource {
        RLIMIT_NOFILE => {
            let hard = kept.descriptors_hard.min(files::descriptor_limit() as u64);
            Limit { soft: on_host.soft.min(hard), hard }
        }
        RLIMIT_AS => kept.address_space.unwrap_or(on_host),
        _ => on_host,
    };
    match (resource, new.filter(|new| *new != old)) {
        (_, None) => {}
        (RLIMIT_NOFILE | RLIMIT_AS, Some(new)) if new.hard > old.hard => {
            return Err(Errno::EPERM.into());
        }
        (RLIMIT_NOFILE, Some(new)) => {
            host_limit(resource, Some(Limit { soft: new.soft, hard: on_host.hard }))?;
            kept.descriptors_hard = new.hard;
        }
        (RLIMIT_AS, Some(new)) => kept.address_space = Some(new),
        (RLIMIT_DATA, Some(new)) if new.soft < old.soft => {
            return Err(Failure::Unsupported {
                errno: Errno::EPERM,
                what: "lowering RLIMIT_DATA".into(),
            });
        }
        (_, Some(new)) => {
            host_limit(resource, Some(new))?;
        }
    }
    drop(kept);
    match (resource, new) {
        (RLIMIT_AS, Some(_)) => apply_to_memory(),
        (RLIMIT_STACK, Some(new)) => launch::grow_stack(new.soft),
        _ => {}
    }
    if old_address != 0 {
        MEMORY.write_value(old_address, &old)?;
    }
    Ok(0)
}

fn host_limit(resource: u32, new: Option<Limit>) -> Result<Limit, Errno> {
    let mut limit = new.unwrap_or_default();
    let (new, old) = if new.is_some() { (OWN, 0) } else { (0, OWN) };
    link::own_call(__NR_prlimit64, &[0, resource.into(), new, old], limit.as_mut_bytes())?;
    Ok(limit)
}
