//! Puts the enclave's threads to sleep, and wakes or interrupts them.

use super::{Ocall, cpu::now};
use crate::enclave::threads::HostThread;
use crate::os::{call, errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::{Op, timeout};
use rustix::time::ClockId;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A signal for a `vfork` child cannot end a sleep in the parent, so the enclave looks this often.
const LONGEST_VFORK_SLEEP: Duration = Duration::from_millis(10);

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, thread, ref mut buffer, op, args: [first, second, ..], is_in_vfork } = *ocall;
    match op {
        Op::Sleep => {
            let longest = is_in_vfork.then_some(LONGEST_VFORK_SLEEP);
            return sleep(thread, buffer, first, second as i64, longest);
        }
        Op::Wake => {
            let others = buffer.service(second.saturating_mul(2))?.as_chunks().0.iter();
            // A thread may have ended since, woken by something else.
            let all =
                [first].into_iter().chain(others.map(|index| u16::from_ne_bytes(*index).into()));
            all.filter_map(|index| host.threads.get(index).ok()).for_each(|sleeper| {
                sleeper.track.note_wake_by(host.recording, &thread.track);
                sleeper.wake();
            });
        }
        Op::Yield => std::thread::yield_now(),
        Op::Interrupt => host.threads.get(first)?.interrupt(),
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

fn sleep(
    thread: &HostThread,
    buffer: &OcallBuffer,
    clock: u64,
    nanoseconds: i64,
    longest: Option<Duration>,
) -> io::Result<u64> {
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
