//! Samples of the host's clocks, which the enclave follows with the time-stamp counter.

use crate::os::call::timestamp;
use rustix::time::DynamicClockId::{Known, Tai};
use rustix::time::{ClockId, clock_gettime_dynamic};
use std::io;

/// Of these, the quickest is the least likely to have been interrupted.
const TRIES: usize = 3;

/// See [`ratel_abi::ocall::Op::SampleClock`].
pub fn sample(id: u64) -> io::Result<[u64; 3]> {
    let clock = match id as i32 {
        libc::CLOCK_REALTIME => Known(ClockId::Realtime),
        libc::CLOCK_MONOTONIC => Known(ClockId::Monotonic),
        libc::CLOCK_MONOTONIC_RAW => Known(ClockId::MonotonicRaw),
        libc::CLOCK_REALTIME_COARSE => Known(ClockId::RealtimeCoarse),
        libc::CLOCK_MONOTONIC_COARSE => Known(ClockId::MonotonicCoarse),
        libc::CLOCK_BOOTTIME => Known(ClockId::Boottime),
        libc::CLOCK_TAI => Tai,
        _ => return Err(io::Error::from_raw_os_error(libc::EINVAL)),
    };
    let is_raw = id as i32 == libc::CLOCK_MONOTONIC_RAW;
    let steady = if is_raw { clock } else { Known(ClockId::Monotonic) };
    let read = |clock| {
        clock_gettime_dynamic(clock).map(|it| it.tv_sec as u64 * 1_000_000_000 + it.tv_nsec as u64)
    };
    let mut quickest = (u64::MAX, [0; 3]);
    for _ in 0..TRIES {
        let [before, _] = timestamp();
        let (time, [between, _]) = (read(clock)?, timestamp());
        let (steady_time, [after, _]) = (read(steady)?, timestamp());
        let sample = [before.midpoint(between), time, steady_time];
        quickest = quickest.min((after.wrapping_sub(before), sample));
    }
    Ok(quickest.1)
}
