//! The translator stops every thread now and then, and a call that it cuts short starts over. Its
//! timeout must not, or a sleep might never end.

use super::link::{OWN, own_call};
use crate::memory::GuestMemory;
use crate::threads::{Local, current};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_syscalls::{Call, ProgramMemory};
use zerocopy::IntoBytes;

const SECOND: u64 = 1_000_000_000;
const MILLISECOND: u64 = 1_000_000;

/// The most by which the coarse clock lags. No wait may end early.
const TICK: u64 = 10 * MILLISECOND;

/// A thread's record of its current call.
#[derive(Default)]
pub struct CallClock {
    /// When the call first waited, or 0.
    began: AtomicU64,
    /// The address of its `timespec`, or 0, and the nanoseconds that are left of that.
    address: AtomicU64,
    left: AtomicU64,
}

impl CallClock {
    pub fn note_wait(&self, began: u64) {
        let _ = self.began.compare_exchange(0, began, Relaxed, Relaxed);
    }

    /// Shortens the timeout, if that is what has just been read.
    pub fn correct(&self, address: u64, bytes: &mut [u8]) {
        if bytes.len() == size_of::<timespec>() && address == self.address.load(Relaxed) {
            let left = self.left.load(Relaxed);
            bytes.copy_from_slice([left / SECOND, left % SECOND].as_bytes());
        }
    }
}

/// The argument that holds a relative timeout. Linux itself updates those of `select` and `ppoll`.
enum Timeout {
    Milliseconds(usize),
    Timespec(usize),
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
        _ => return None,
    })
}

fn nanoseconds([seconds, rest]: [u64; 2]) -> u64 {
    seconds.saturating_mul(SECOND).saturating_add(rest)
}

/// Runs `make` on the call, less any time that it has waited already.
pub fn with_time_left<T>(
    local: &mut Local,
    call: &Call,
    make: impl FnOnce(&mut Local, &Call) -> T,
) -> T {
    let (clock, mut call) = (&current().clock, *call);
    let is_same = local.last_call.replace(call) == Some(call);
    let is_again = core::mem::take(&mut local.is_rewound) && is_same;
    let began = if is_again { clock.began.load(Relaxed) } else { 0 };
    clock.began.store(began, Relaxed);
    if let Some(timeout) = timeout_of(&call).filter(|_| began != 0) {
        let mut now = [0u64; 2];
        let _ = own_call(__NR_clock_gettime, &[CLOCK_MONOTONIC.into(), OWN], now.as_mut_bytes());
        let waited = nanoseconds(now).saturating_sub(began).saturating_sub(TICK);
        match timeout {
            Timeout::Milliseconds(at) if call.args[at] as i32 > 0 => {
                call.args[at] =
                    u64::from(call.args[at] as u32).saturating_sub(waited / MILLISECOND);
            }
            Timeout::Milliseconds(_) => {}
            Timeout::Timespec(at) => {
                if let Ok(asked) = GuestMemory::Program.read_value(call.args[at]) {
                    clock.left.store(nanoseconds(asked).saturating_sub(waited), Relaxed);
                    clock.address.store(call.args[at], Relaxed);
                }
            }
        }
    }
    let outcome = make(local, &call);
    clock.address.store(0, Relaxed);
    outcome
}
