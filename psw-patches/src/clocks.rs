//! Samples of the host's clocks, which the enclave follows with the time-stamp counter.

use crate::os::call::timestamp;
use rustix::time::{ClockId, clock_gettime};
use std::io;

/// Of these, the quickest is the least likely to have been interrupted.
const TRIES: usize = 3;

/// See [`ratel_abi::ocall::Op::SampleClock`].
pub fn sample(id: u64) -> io::Result<[u64; 3]> {
    let clock = match id as i32 {
        libc::CLOCK_REALTIME => ClockId::Realtime,
        libc::CLOCK_MONOTONIC => ClockId::Monotonic,
        libc::CLOCK_MONOTONIC_RAW => ClockId::MonotonicRaw,
        libc::CLOCK_REALTIME_COARSE => ClockId::RealtimeCoarse,
        libc::CLOCK_MONOTONIC_COARSE => ClockId::MonotonicCoarse,
        libc::CLOCK_BOOTTIME => ClockId::Boottime,
        libc::CLOCK_TAI => ClockId::Tai,
        _ => return Err(io::Error::from_raw_os_error(libc::EINVAL)),
    };
    let steady = if clock == ClockId::MonotonicRaw { clock } else { ClockId::Monotonic };
    let read = |clock| {
        let time = clock_gettime(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    };
    let tries = [(); TRIES].map(|()| {
        let [before, _] = timestamp();
        let (time, [between, _]) = (read(clock), timestamp());
        let (steady_time, [after, _]) = (read(steady), timestamp());
        (after.wrapping_sub(before), [before.midpoint(between), time, steady_time])
    });
    Ok(tries.into_iter().min().expect("there are some").1)
}
