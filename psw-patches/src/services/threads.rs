//! Puts the enclave's threads to sleep, and wakes or interrupts them.

use super::{Context, cpu::now};
use crate::os::call;
use ratel_abi::ocall::{AwaitUnlock, Interrupt, Sleep, Unlocked, Wake, Yield, timeout};
use rustix::time::ClockId;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A signal for a `vfork` child cannot end a sleep in the parent, so the enclave looks this often.
pub const LONGEST_VFORK_SLEEP: Duration = Duration::from_millis(10);

pub fn wake(cx: &mut Context, Wake { thread, others }: Wake) -> io::Result<()> {
    let others = cx.buffer.service((others as u64).saturating_mul(2))?.as_chunks().0.iter();
    // A thread may have ended since, woken by something else.
    let all =
        [thread as u64].into_iter().chain(others.map(|index| u16::from_ne_bytes(*index).into()));
    for sleeper in all.filter_map(|index| cx.host.threads.get(index).ok()) {
        sleeper.track.note_wake_by(cx.host.recording, &cx.thread.track);
        sleeper.wake();
    }
    Ok(())
}

pub fn yield_now(_: &mut Context, _: Yield) -> io::Result<()> {
    std::thread::yield_now();
    Ok(())
}

pub fn await_unlock(cx: &mut Context, request: AwaitUnlock) -> io::Result<()> {
    let is_woken =
        cx.host.threads.locks.sleep(request.lock, Duration::from_nanos(request.nanoseconds));
    if is_woken { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)) }
}

pub fn unlocked(cx: &mut Context, Unlocked { lock }: Unlocked) -> io::Result<()> {
    cx.host.threads.locks.wake_one(lock);
    Ok(())
}

pub fn interrupt(cx: &mut Context, Interrupt { thread }: Interrupt) -> io::Result<()> {
    cx.host.threads.get(thread as u64).map(|thread| thread.interrupt())
}

pub fn sleep(cx: &mut Context, Sleep { clock, nanoseconds }: Sleep) -> io::Result<u64> {
    let Context { thread, buffer, .. } = cx;
    let longest = cx.is_in_vfork.then_some(LONGEST_VFORK_SLEEP);
    let realtime = clock == timeout::REALTIME;
    let measure = if realtime { ClockId::Realtime } else { ClockId::Monotonic };
    let from_now = |nanoseconds: i64| nanoseconds.saturating_add(now(measure));
    let deadline = match clock {
        timeout::NONE => None,
        timeout::RELATIVE => Some(from_now(nanoseconds)),
        _ => Some(nanoseconds),
    };
    let end =
        longest.map(|time| from_now(time.as_nanos() as i64)).into_iter().chain(deadline).min();
    let outcome = call::sleep(&thread.event, end, realtime, buffer.work_pending());
    let timed_out = outcome.result == -i64::from(libc::ETIMEDOUT) && end == deadline;
    if thread.event.swap(0, SeqCst) == 0 && timed_out {
        return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
    }
    Ok(deadline.unwrap_or(0) as u64)
}
