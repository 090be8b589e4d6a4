//! Time without an exit, on SGX2: the clocks that the runtime follows, and the program's vDSO.
//!
//! A line that has ended sends the vDSO to the ordinary call, which takes a new sample. So nothing
//! happens while the program does not ask. On SGX1 no line ever begins, and the host answers.

pub mod follower;

use crate::{Task, lifecycle};
use follower::{CLOCKS, COARSE_LAG, FOLLOWED, Follower, Line, NEVER_SET_BACK, SECOND};
use linux_raw_sys::general::*;
use ratel_abi::ocall;
use ratel_mm::ProgramAddress;
use ratel_mm::map::{Backing, Label, Placement, Prot, Region, Request, Zone};
use ratel_platform::{Guard, SysResult};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};

/// The page before the vDSO's image has a slot for each clock: a count that is odd while the slot
/// changes, and a [`Line`].
pub const SLOT_SIZE: u64 = 64;
pub const LINE_OFFSET: u64 = 8;

pub(crate) struct Followers([Follower; CLOCKS]);

impl Default for Followers {
    fn default() -> Self {
        Self([Follower::NEW; CLOCKS])
    }
}

fn followers(task: Task) -> Guard<'static, Followers> {
    task.kernel.process.transient.clocks.lock(task.host)
}

/// For a new program. Gives the address of the image.
pub fn map_vdso(task: Task) -> Option<ProgramAddress> {
    let request =
        Request { zone: Zone::Program, placement: Placement::Near(0), size: 2 * PAGE_SIZE };
    let mut memory = task.kernel.space.lock();
    let pages = memory.place(request).ok()?;
    let (image, labelled) = (pages.start + PAGE_SIZE, |label| Backing::Zeros(Some(label)));
    // The runtime has no more rights to a page than the program, which can only deceive itself.
    memory.map(pages.start..image, Region::new(Prot::READ_WRITE, labelled(Label::Vvar)));
    let code = Region::new(Prot::READ | Prot::EXEC, labelled(Label::Vdso));
    memory.map_holding(image, code, task.kernel.cpu.vdso());
    Some(ProgramAddress(image))
}

/// Shows the vDSO the line that `change` gives. Until that returns, it uses none.
fn publish(task: Task, clock: u32, change: impl FnOnce() -> Line) {
    let is_still_there = |page: &u64| {
        let vvar = Backing::Zeros(Some(Label::Vvar));
        task.kernel.space.lock().region(*page).is_some_and(|(_, region)| region.backing == vvar)
    };
    let page = task.program().vdso.map(|image| image.0 - PAGE_SIZE).filter(is_still_there);
    let slot = page.map(|page| page + u64::from(clock) * SLOT_SIZE);
    let slot =
        slot.filter(|slot| task.memory().update_word(*slot, |count| Some(count | 1)).is_ok());
    let line = change();
    if let Some(slot) = slot {
        let written = task.memory().write_value(slot + LINE_OFFSET, &line);
        let _ =
            written.and_then(|()| task.memory().update_word(slot, |it| Some(it.wrapping_add(1))));
    }
}

fn ticks(task: Task) -> u64 {
    task.host.hardware.timestamp().0
}

/// Seconds and nanoseconds.
fn now(task: Task, clock: u32) -> Result<[u64; 2], Errno> {
    let follower = &mut followers(task).0[clock as usize];
    let mut moment = ticks(task);
    if !follower.line.covers(moment) {
        let (_, sample) = task.host.fetch(ocall::SampleClock { clock })?;
        follower.follow(clock, zerocopy::transmute!(sample));
        publish(task, clock, || follower.line);
        moment = ticks(task);
    }
    let time = follower.line.time_at(moment);
    Ok([time / SECOND, time % SECOND])
}

/// For the times of files.
pub(crate) fn coarse_time(task: Task) -> [u64; 2] {
    let is_followed = task.host.is_sgx2() && task.loaded_program().is_some();
    is_followed
        .then(|| now(task, CLOCK_REALTIME_COARSE).ok())
        .flatten()
        .unwrap_or_else(|| task.host.coarse_time())
}

/// The calls that the vDSO stands in for must agree with it. `None` leaves a call to the host.
pub fn answer(task: Task, call: &Call) -> Option<SysResult> {
    let [first, second, ..] = call.args;
    let is_followed = |clock: u32| FOLLOWED.checked_shr(clock).is_some_and(|bits| bits & 1 != 0);
    let written = match call.number as u32 {
        _ if !task.host.is_sgx2() => return None,
        __NR_clock_gettime if is_followed(first as u32) => {
            task.memory().write_value(second, &now(task, first as u32).ok()?).map(|()| 0)
        }
        __NR_gettimeofday if first != 0 && second == 0 => {
            let [seconds, rest] = now(task, CLOCK_REALTIME).ok()?;
            task.memory().write_value(first, &[seconds, rest / 1000]).map(|()| 0)
        }
        __NR_time => {
            let fine = now(task, CLOCK_REALTIME).ok().filter(|[_, rest]| *rest >= COARSE_LAG);
            let [seconds, _] = fine.or_else(|| now(task, CLOCK_REALTIME_COARSE).ok())?;
            if first == 0 { Ok(()) } else { task.memory().write_value(first, &seconds) }
                .map(|()| seconds)
        }
        _ => return None,
    };
    Some(written.map_err(Failure::from))
}

/// After a call that has changed a clock, or shown that a time has come, the host is asked again.
pub fn note(task: Task, call: &Call, outcome: &SysResult) {
    match (call.number as u32, outcome) {
        (__NR_clock_settime | __NR_settimeofday | __NR_adjtimex | __NR_clock_adjtime, Ok(_))
        | (__NR_nanosleep | __NR_clock_nanosleep, Ok(_))
        | (_, Err(Failure::Errno(Errno::ETIMEDOUT))) => end_lines(task),
        (__NR_clock_gettime, Ok(_)) => _ = keep_from_going_back(task, call),
        // Only a lone thread can enter another time namespace.
        (__NR_setns, Ok(_)) if !lifecycle::has_siblings(task) => forget(task),
        _ => {}
    }
}

/// For a time that the host has given without a sample, as it always does on SGX1.
fn keep_from_going_back(task: Task, call: &Call) -> Result<(), Errno> {
    let (clock, address) = (call.args[0] as u32, call.args[1]);
    if NEVER_SET_BACK.unbounded_shr(clock) & 1 == 0 {
        return Ok(());
    }
    let [seconds, rest]: [u64; 2] = task.memory().read_value(address)?;
    let given = seconds.saturating_mul(SECOND).saturating_add(rest);
    let time = {
        let line = &mut followers(task).0[clock as usize].line;
        line.floor = given.max(line.time_at(u64::MAX));
        line.floor
    };
    task.memory().write_value(address, &[time / SECOND, time % SECOND])
}

fn end_lines(task: Task) {
    for (clock, follower) in (0..).zip(followers(task).0.iter_mut()) {
        if follower.line.span != 0 && follower.line.covers(ticks(task)) {
            publish(task, clock, || {
                follower.end_line_at(ticks(task));
                follower.line
            });
        }
    }
}

/// For a process that may be in another time namespace, as a forked child may.
pub fn forget(task: Task) {
    for (clock, follower) in (0..).zip(followers(task).0.iter_mut()) {
        *follower = Follower::NEW;
        publish(task, clock, || follower.line);
    }
}
