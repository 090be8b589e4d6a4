//! Time without an exit, on SGX2: the clocks that the runtime follows, and the program's vDSO.
//!
//! A line that has ended sends the vDSO to the ordinary call, which takes a new sample. So nothing
//! happens while the program does not ask. On SGX1 no line ever begins, and the host answers.

use crate::arch::{cpu, lock::Mutex, vdso};
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::threads::lifecycle;
use crate::{enclave, launch};
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Op, area};
use ratel_core::clock::{CLOCKS, COARSE_LAG, FOLLOWED, Follower, Line, SECOND};
use ratel_core::memory::{self as map, Backing, Label, Placement, Prot, Region, Request};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};

const MEMORY: GuestMemory = GuestMemory::Program;

/// Locked before the memory.
static FOLLOWERS: Mutex<[Follower; CLOCKS]> = Mutex::new([Follower::NEW; CLOCKS]);

/// For a new program. Gives the address of the image.
pub fn map_vdso() -> Option<u64> {
    *FOLLOWERS.lock() = [Follower::NEW; CLOCKS];
    let request =
        Request { area: map::Area::Program, placement: Placement::Near(0), size: 2 * PAGE_SIZE };
    let mut memory = memory::lock();
    let pages = memory.place(request).ok()?;
    let (image, labelled) = (pages.start + PAGE_SIZE, |label| Backing::Zeros(Some(label)));
    // The runtime has no more rights to a page than the program, which can only deceive itself.
    memory.map(pages.start..image, Region::new(Prot::READ_WRITE, labelled(Label::Vvar)));
    let code = Region::new(Prot::READ | Prot::EXEC, labelled(Label::Vdso));
    memory.map_holding(image, code, vdso::image());
    Some(image)
}

/// Shows the vDSO the line that `change` gives. Until that returns, it uses none.
fn publish(clock: u32, change: impl FnOnce() -> Line) {
    let is_still_there = |page: &u64| {
        let vvar = Backing::Zeros(Some(Label::Vvar));
        memory::lock().region(*page).is_some_and(|(_, region)| region.backing == vvar)
    };
    let page = launch::running().vdso.map(|image| image - PAGE_SIZE).filter(is_still_there);
    let slot = page.map(|page| page + u64::from(clock) * vdso::SLOT_SIZE);
    let slot = slot.filter(|slot| MEMORY.update_word(*slot, |count| Some(count | 1)).is_ok());
    let line = change();
    if let Some(slot) = slot {
        let written = MEMORY.write_value(slot + vdso::LINE_OFFSET, &line);
        let _ = written.and_then(|()| MEMORY.update_word(slot, |it| Some(it.wrapping_add(1))));
    }
}

fn ticks() -> u64 {
    cpu::timestamp().0
}

/// Seconds and nanoseconds.
fn now(clock: u32) -> Result<[u64; 2], Errno> {
    let follower = &mut FOLLOWERS.lock()[clock as usize];
    let mut moment = ticks();
    if !follower.line.covers(moment) {
        host::try_request(Op::SampleClock, &[clock.into()])?;
        follower.follow(clock, Area::current().value(area::SERVICE));
        publish(clock, || follower.line);
        moment = ticks();
    }
    let time = follower.line.time_at(moment);
    Ok([time / SECOND, time % SECOND])
}

/// The calls that the vDSO stands in for must agree with it. `None` leaves a call to the host.
pub fn answer(call: &Call) -> Option<Result<u64, Failure>> {
    let [first, second, ..] = call.args;
    let is_followed = |clock: u32| FOLLOWED.checked_shr(clock).is_some_and(|bits| bits & 1 != 0);
    let written = match call.number as u32 {
        _ if !enclave::is_sgx2() => return None,
        __NR_clock_gettime if is_followed(first as u32) => {
            MEMORY.write_value(second, &now(first as u32).ok()?).map(|()| 0)
        }
        __NR_gettimeofday if first != 0 && second == 0 => {
            let [seconds, rest] = now(CLOCK_REALTIME).ok()?;
            MEMORY.write_value(first, &[seconds, rest / 1000]).map(|()| 0)
        }
        __NR_time => {
            let fine = now(CLOCK_REALTIME).ok().filter(|[_, rest]| *rest >= COARSE_LAG);
            let [seconds, _] = fine.or_else(|| now(CLOCK_REALTIME_COARSE).ok())?;
            if first == 0 { Ok(()) } else { MEMORY.write_value(first, &seconds) }.map(|()| seconds)
        }
        _ => return None,
    };
    Some(written.map_err(Failure::from))
}

/// After a call that has changed a clock, or shown that a time has come, the host is asked again.
pub fn note(call: &Call, outcome: &Result<u64, Failure>) {
    match (call.number as u32, outcome) {
        (__NR_clock_settime | __NR_settimeofday | __NR_adjtimex | __NR_clock_adjtime, Ok(_))
        | (__NR_nanosleep | __NR_clock_nanosleep, Ok(_))
        | (_, Err(Failure::Errno(Errno::ETIMEDOUT))) => end_lines(),
        // Only a lone thread can enter another time namespace.
        (__NR_setns, Ok(_)) if !lifecycle::has_siblings() => forget(),
        _ => {}
    }
}

fn end_lines() {
    for (clock, follower) in (0..).zip(FOLLOWERS.lock().iter_mut()) {
        if follower.line.span != 0 && follower.line.covers(ticks()) {
            publish(clock, || {
                follower.end_line_at(ticks());
                follower.line
            });
        }
    }
}

/// For a process that may be in another time namespace, as a forked child may.
pub fn forget() {
    for (clock, follower) in (0..).zip(FOLLOWERS.lock().iter_mut()) {
        *follower = Follower::NEW;
        publish(clock, || follower.line);
    }
}
