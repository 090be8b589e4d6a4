//! Calls that reach into a process. Another process of the run can be asked for its memory. Its
//! descriptors were opened under rules that this one cannot see, and so stay its own.

use super::{SyscallContext, dispatch};
use alloc::{format, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_mm::calls::madvise;
use ratel_platform::{HostFd, SysResult, call_of, syscall};
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use ratel_task::{Task, remote_memory, signals};
use zerocopy::IntoBytes;

/// PIDFD_SELF_THREAD and PIDFD_SELF_THREAD_GROUP, which stand for a pidfd.
const SELF: [i32; 2] = [-10000, -10001];

#[derive(Clone, Copy)]
pub enum Direction {
    FromRemote,
    ToRemote,
}

pub fn check_own(task: Task, pid: i32, name: &str) -> Result<(), Failure> {
    if signals::is_own_id(task, pid) {
        return Ok(());
    }
    if pid <= 0 || syscall!(task.host, __NR_getpgid, pid) == Err(Errno::ESRCH) {
        return Err(Errno::ESRCH.into());
    }
    Err(Failure::unsupported(Errno::EPERM, format!("{name} on another process")))
}

/// The process that a pidfd stands for, or -1 once it is gone.
fn process_of(task: Task, pidfd: i32) -> Result<i32, Errno> {
    if !task.caller().is_open(pidfd) {
        return Err(Errno::EBADF);
    }
    let path = format!("/proc/thread-self/fdinfo/{pidfd}");
    let file = HostFd::open(task.host, path.as_bytes(), O_RDONLY, 0)?;
    let text = task.host.read_text(file.number())?;
    let mut lines = text.split(|byte| *byte == b'\n');
    let pid = lines.find_map(|line| str::from_utf8(line.strip_prefix(b"Pid:\t")?).ok());
    pid.and_then(|pid| pid.parse().ok()).ok_or(Errno::EBADF)
}

/// The start and length of each piece of a vector that is not empty.
fn read_pieces(task: Task, address: u64, count: u64) -> Result<Vec<[u64; 2]>, Errno> {
    if count > UIO_MAXIOV.into() {
        return Err(Errno::EINVAL);
    }
    let mut pieces = vec![[0u64; 2]; count as usize];
    task.memory().read(address, pieces.as_mut_bytes())?;
    pieces.retain(|[_, len]| *len != 0);
    if pieces.iter().any(|[_, len]| (*len as i64) < 0) { Err(Errno::EINVAL) } else { Ok(pieces) }
}

/// `process_vm_readv` and `process_vm_writev`
pub fn copy_memory(task: Task, args: [u64; 6], direction: Direction) -> SysResult {
    let [pid, local, local_count, remote, remote_count, flags] = args;
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let local = read_pieces(task, local, local_count)?;
    let remote =
        if local.is_empty() { Vec::new() } else { read_pieces(task, remote, remote_count)? };
    if remote.is_empty() {
        return Ok(0);
    }
    let ([from, to], mut sources, mut targets) = match direction {
        Direction::FromRemote => ([pid as i32, task.pid()], remote, local),
        Direction::ToRemote => ([task.pid(), pid as i32], local, remote),
    };
    sources.reverse();
    targets.reverse();
    let mut copied = 0;
    while let (Some(source), Some(target)) = (sources.last_mut(), targets.last_mut()) {
        let wanted = source[1].min(target[1]).min(remote_memory::CHUNK);
        let moved = remote_memory::read(task, from, source[0], wanted)
            .and_then(|bytes| remote_memory::write(task, to, target[0], bytes));
        let len = match moved {
            Ok(0) | Err(_) if copied != 0 => break,
            Ok(0) => return Err(Errno::EFAULT.into()),
            outcome => outcome?,
        };
        copied += len;
        for piece in [source, target] {
            *piece = [piece[0] + len, piece[1] - len];
        }
        sources.pop_if(|[_, len]| *len == 0);
        targets.pop_if(|[_, len]| *len == 0);
    }
    Ok(copied)
}

/// `process_madvise`
pub fn advise(task: Task, [pidfd, ranges, count, advice, flags, _]: [u64; 6]) -> SysResult {
    if flags as u32 != 0 {
        return Err(Errno::EINVAL.into());
    }
    let ranges = read_pieces(task, ranges, count)?;
    if !SELF.contains(&(pidfd as i32)) {
        check_own(task, process_of(task, pidfd as i32)?, "process_madvise")?;
    }
    let mut advised = 0;
    for [start, len] in ranges {
        match madvise(task.memory(), start, len, advice) {
            Ok(_) => advised += len,
            Err(failure) if advised == 0 => return Err(failure),
            Err(_) => break,
        }
    }
    Ok(advised)
}

/// `pidfd_getfd`
pub fn copy_descriptor(cx: &mut SyscallContext, [pidfd, fd, flags, ..]: [u64; 6]) -> SysResult {
    if flags as u32 != 0 {
        return Err(Errno::EINVAL.into());
    }
    check_own(cx.task, process_of(cx.task, pidfd as i32)?, "pidfd_getfd")?;
    dispatch(cx, &call_of(__NR_fcntl, &[fd, F_DUPFD_CLOEXEC.into(), 0]))
}
