//! What the enclave cannot ask the CPU itself: CPUID, the time-stamp counter, and the clocks that it
//! follows with that counter.

use super::Context;
use crate::os::call;
use ratel_abi::ocall::{Cpuid, SampleClock, Timestamp};
use rustix::time::DynamicClockId::{Known, Tai};
use rustix::time::{ClockId, clock_gettime, clock_gettime_dynamic};
use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

/// Of these, the quickest is the least likely to have been interrupted.
const TRIES: usize = 3;
const MOST_KNOWN: usize = 256;

pub fn cpuid(cx: &mut Context, request: Cpuid) -> io::Result<()> {
    // A hypervisor takes long over each, so children inherit the first answers. A thread may have
    // held the lock at the fork.
    static KNOWN: Mutex<BTreeMap<(u32, u32), CpuidResult>> = Mutex::new(BTreeMap::new());
    let ask = || __cpuid_count(request.leaf, request.subleaf);
    let answer = match KNOWN.try_lock() {
        Ok(mut known) if known.len() < MOST_KNOWN => {
            *known.entry((request.leaf, request.subleaf)).or_insert_with(ask)
        }
        _ => ask(),
    };
    cx.leave(request, [answer.eax, answer.ebx, answer.ecx, answer.edx])
}

pub fn timestamp(cx: &mut Context, request: Timestamp) -> io::Result<()> {
    cx.leave(request, call::timestamp())
}

/// In nanoseconds.
pub fn now(clock: ClockId) -> i64 {
    let now = clock_gettime(clock);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

pub fn sample_clock(cx: &mut Context, request: SampleClock) -> io::Result<()> {
    let id = request.clock;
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
        let [before, _] = call::timestamp();
        let (time, [between, _]) = (read(clock)?, call::timestamp());
        let (steady_time, [after, _]) = (read(steady)?, call::timestamp());
        let sample = [before.midpoint(between), time, steady_time];
        quickest = quickest.min((after.wrapping_sub(before), sample));
    }
    cx.leave(request, quickest.1)
}
