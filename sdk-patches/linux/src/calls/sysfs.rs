//! The call `sysfs`, which lists the kernel's kinds of file system.

use alloc::vec::Vec;
use linux_raw_sys::general::{O_RDONLY, PATH_MAX};
use ratel_platform::{HostFd, SysResult};
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_task::Task;

/// The call takes no size, and Linux has no name that is nearly as long.
const LONGEST_NAME: usize = 31;

pub fn sysfs(task: Task, option: i32, first: u64, second: u64) -> SysResult {
    let file = HostFd::open(task.host, b"/proc/filesystems", O_RDONLY, 0)?;
    let text = task.host.read_text(file.number())?;
    let lines =
        text.split(|byte| *byte == b'\n').filter_map(|it| it.split(|it| *it == b'\t').nth(1));
    let names = Vec::from_iter(lines.filter(|name| name.len() <= LONGEST_NAME));
    match option {
        1 => {
            let name = task.memory().read_c_string(first, PATH_MAX as usize - 1)?;
            Ok(names.iter().position(|it| *it == name).ok_or(Errno::EINVAL)? as u64)
        }
        2 => {
            let name = names.get(first as u32 as usize).ok_or(Errno::EINVAL)?;
            Ok(task.memory().write(second, &[name, &[0][..]].concat()).map(|()| 0)?)
        }
        3 => Ok(names.len() as u64),
        _ => Err(Errno::EINVAL.into()),
    }
}
