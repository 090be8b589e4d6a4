//! The translator stops every thread now and then, and a call that it cuts short starts over. Its
//! timeout must not, or a sleep might never end.

use super::SyscallContext;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD, SOL_SOCKET};
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_task::Task;
use zerocopy::IntoBytes;

const SECOND: u64 = 1_000_000_000;
const MILLISECOND: u64 = 1_000_000;

/// The most by which the coarse clock lags. No wait may end early.
const TICK: u64 = 10 * MILLISECOND;

/// The argument that holds a relative timeout. Linux itself updates those of `select` and `ppoll`.
enum Timeout {
    Milliseconds(usize),
    Timespec(usize),
    /// Or the socket's option that does. Such a wait can last up to twice as long.
    Socket(u32),
}

fn timeout_of(call: &Call) -> Option<Timeout> {
    let [first, second, third, fourth, ..] = call.args;
    let is_wall_clock = matches!(first as u32, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME);
    Some(match call.number as u32 {
        __NR_poll => Timeout::Milliseconds(2),
        __NR_epoll_wait | __NR_epoll_pwait => Timeout::Milliseconds(3),
        // Otherwise the time that is left has been written over the time that was asked for.
        __NR_nanosleep if first != second => Timeout::Timespec(0),
        __NR_clock_nanosleep if third != fourth && is_wall_clock && second as u32 == 0 => {
            Timeout::Timespec(2)
        }
        __NR_rt_sigtimedwait => Timeout::Timespec(2),
        __NR_epoll_pwait2 | __NR_semtimedop => Timeout::Timespec(3),
        __NR_futex if second as u32 & !FUTEX_PRIVATE_FLAG == FUTEX_WAIT => Timeout::Timespec(3),
        __NR_read | __NR_readv | __NR_recvfrom | __NR_recvmsg | __NR_accept | __NR_accept4 => {
            Timeout::Socket(SO_RCVTIMEO_OLD)
        }
        __NR_write | __NR_writev | __NR_sendto | __NR_sendmsg => Timeout::Socket(SO_SNDTIMEO_OLD),
        _ => return None,
    })
}

fn nanoseconds([seconds, rest]: [u64; 2]) -> u64 {
    seconds.saturating_mul(SECOND).saturating_add(rest)
}

fn limit_of(task: Task, fd: u64, option: u32) -> u64 {
    let (mut time, mut size) = ([0u64; 2], 16u32);
    let (value, size) = (time.as_mut_bytes(), size.as_mut_bytes());
    let _ = syscall!(task.host, __NR_getsockopt, fd, SOL_SOCKET, option, value, size);
    if time == [0; 2] { u64::MAX } else { nanoseconds([time[0], time[1].saturating_mul(1000)]) }
}

/// Runs `make` on the call, less any time that it has waited already.
pub fn with_time_left(
    cx: &mut SyscallContext,
    call: &Call,
    make: impl FnOnce(&mut SyscallContext, &Call) -> SysResult,
) -> SysResult {
    let (task, local, mut call) = (cx.task, &mut *cx.local, *call);
    let is_same = local.last_call.replace(call) == Some(call);
    let is_again = core::mem::take(&mut local.is_rewound) && is_same;
    let began = if is_again { task.thread.host.wait_began.load(Relaxed) } else { 0 };
    task.thread.host.wait_began.store(began, Relaxed);
    if let Some(timeout) = (began != 0).then(|| timeout_of(&call)).flatten() {
        let mut now = [0u64; 2];
        let _ = syscall!(task.host, __NR_clock_gettime, CLOCK_MONOTONIC, now.as_mut_bytes());
        let waited = nanoseconds(now).saturating_sub(began).saturating_sub(TICK);
        match timeout {
            Timeout::Milliseconds(at) if call.args[at] as i32 > 0 => {
                call.args[at] =
                    u64::from(call.args[at] as u32).saturating_sub(waited / MILLISECOND);
            }
            Timeout::Socket(option) if limit_of(task, call.args[0], option) <= waited => {
                return Err(Errno::EAGAIN.into());
            }
            Timeout::Milliseconds(_) | Timeout::Socket(_) => {}
            Timeout::Timespec(at) => {
                if let Ok(asked) = task.memory().read_value(call.args[at]) {
                    let left = nanoseconds(asked).saturating_sub(waited);
                    task.thread
                        .memory
                        .substitute_timeout(call.args[at], [left / SECOND, left % SECOND]);
                }
            }
        }
    }
    let outcome = make(cx, &call);
    if began != 0 {
        task.thread.memory.substitute_timeout(0, [0; 2]);
    }
    outcome
}
