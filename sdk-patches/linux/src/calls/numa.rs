//! The NUMA calls, as on a machine with one node. An enclave cannot tell or choose where a page is.

use super::own_process::check_own;
use alloc::vec;
use ratel_mm::calls::{check_mapped, pages};
use ratel_mm::map::Access;
use ratel_platform::SysResult;
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_task::Task;
use zerocopy::IntoBytes;

const MPOL_DEFAULT: u32 = 0;
const MPOL_PREFERRED: u32 = 1;
const MPOL_BIND: u32 = 2;
const MPOL_INTERLEAVE: u32 = 3;
const MPOL_LOCAL: u32 = 4;
const MPOL_PREFERRED_MANY: u32 = 5;
const MPOL_WEIGHTED_INTERLEAVE: u32 = 6;
const MPOL_F_NUMA_BALANCING: u32 = 1 << 13;
/// MPOL_F_RELATIVE_NODES and MPOL_F_STATIC_NODES.
const NODE_FLAGS: u32 = 3 << 14;

const MPOL_F_NODE: u64 = 1;
const MPOL_F_ADDR: u64 = 2;
const MPOL_F_MEMS_ALLOWED: u64 = 4;

const MPOL_MF_STRICT: u32 = 1;
/// MPOL_MF_MOVE and MPOL_MF_MOVE_ALL.
const MOVE_FLAGS: u32 = 6;

const MOST_NODES: u64 = 8 * 4096;

/// Gives the mode, with its flags.
fn read_policy(task: Task, given: u32, mask: u64, most_nodes: u64) -> Result<u16, Errno> {
    let (mode, bits) = (given & !(NODE_FLAGS | MPOL_F_NUMA_BALANCING), most_nodes.wrapping_sub(1));
    let bits = if mask == 0 { 0 } else { bits };
    if mode > MPOL_WEIGHTED_INTERLEAVE
        || given & NODE_FLAGS == NODE_FLAGS
        || given & MPOL_F_NUMA_BALANCING != 0 && ![MPOL_BIND, MPOL_PREFERRED_MANY].contains(&mode)
        || bits > MOST_NODES
    {
        return Err(Errno::EINVAL);
    }
    let mut nodes = vec![0u64; bits.div_ceil(64) as usize];
    task.memory().read(mask, nodes.as_mut_bytes())?;
    nodes.last_mut().into_iter().for_each(|last| *last &= u64::MAX >> (bits.wrapping_neg() % 64));
    let is_empty = nodes.iter().all(|word| *word == 0);
    match mode {
        MPOL_DEFAULT if is_empty => Ok(0),
        MPOL_PREFERRED | MPOL_LOCAL if is_empty && given == mode => Ok(MPOL_LOCAL as u16),
        _ if is_empty || nodes[0] & 1 == 0 => Err(Errno::EINVAL),
        MPOL_DEFAULT | MPOL_LOCAL => Err(Errno::EINVAL),
        _ => Ok(given as u16),
    }
}

pub fn set_policy(task: Task, [mode, mask, most_nodes, ..]: [u64; 6]) -> SysResult {
    let policy = read_policy(task, mode as u32, mask, most_nodes)?;
    task.process().kept.lock(task.host).memory_policy = policy;
    Ok(0)
}

pub fn bind(task: Task, [address, length, mode, mask, most_nodes, flags]: [u64; 6]) -> SysResult {
    let policy = read_policy(task, mode as u32, mask, most_nodes)?;
    if flags as u32 & !(MPOL_MF_STRICT | MOVE_FLAGS) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let range = pages(address, length, Errno::EFAULT)?;
    check_mapped(task.memory(), &range).or(Err(Errno::EFAULT))?;
    task.kernel.space.lock().set_memory_policy(range, policy);
    Ok(0)
}

/// Unless it is not the program's.
fn policy_at(task: Task, address: u64) -> Result<u16, Errno> {
    check_mapped(task.memory(), &(address..address.saturating_add(1))).or(Err(Errno::EFAULT))?;
    task.kernel.space.lock().region(address).map(|(_, it)| it.memory_policy).ok_or(Errno::EFAULT)
}

pub fn get_policy(task: Task, [out, mask, most_nodes, address, flags, _]: [u64; 6]) -> SysResult {
    let own = u32::from(task.process().kept.lock(task.host).memory_policy);
    let interleaves = [MPOL_INTERLEAVE, MPOL_WEIGHTED_INTERLEAVE].contains(&(own & 0xff));
    let (mode, policy) = match flags {
        _ if mask != 0 && !(1..=MOST_NODES + 1).contains(&most_nodes) => Err(Errno::EINVAL),
        MPOL_F_MEMS_ALLOWED => Ok((0, MPOL_BIND)),
        MPOL_F_ADDR => policy_at(task, address).map(|it| (it.into(), it.into())),
        _ if flags == MPOL_F_ADDR | MPOL_F_NODE => task
            .memory()
            .read_value::<u8>(address)
            .and(policy_at(task, address))
            .map(|it| (0, it.into())),
        0 if address == 0 => Ok((own, own)),
        MPOL_F_NODE if address == 0 && interleaves => Ok((0, own)),
        _ => Err(Errno::EINVAL),
    }?;
    if out != 0 {
        task.memory().write_value::<u32>(out, &mode)?;
    }
    let mut nodes = vec![0u64; if mask == 0 { 0 } else { (most_nodes - 1).div_ceil(64) as usize }];
    let has_node = ![MPOL_DEFAULT, MPOL_LOCAL].contains(&policy);
    nodes.first_mut().into_iter().for_each(|first| *first = has_node.into());
    Ok(task.memory().write(mask, nodes.as_bytes()).map(|()| 0)?)
}

pub fn move_pages(task: Task, [pid, count, pages, nodes, out, flags]: [u64; 6]) -> SysResult {
    if flags as u32 & !MOVE_FLAGS != 0 {
        return Err(Errno::EINVAL.into());
    } else if pid as i32 != 0 {
        check_own(task, pid as i32, "move_pages")?;
    }
    let memory = task.memory();
    for index in 0..count {
        let address: u64 = memory.read_value(pages.wrapping_add(8 * index))?;
        if nodes != 0 && memory.read_value::<u32>(nodes.wrapping_add(4 * index))? != 0 {
            return Err(Errno::ENODEV.into());
        }
        let is_in = || {
            task.host.is_public(address)
                || task.kernel.space.lock().is_ready(&(address..address + 1), Access::Read)
        };
        let found =
            policy_at(task, address).and_then(|_| is_in().then_some(()).ok_or(Errno::ENOENT));
        let status = found.map_or_else(|errno| errno.to_result() as i32, |()| 0);
        memory.write_value(out.wrapping_add(4 * index), &status)?;
    }
    Ok(0)
}
