//! What a debug enclave adds to the host's profile: why it makes each OCALL, and what it was running.

use crate::arch::enclu;
use crate::host::{self, Area};
use crate::signals::translator as handover;
use crate::threads::{self, Local};
use crate::{process, stack, translator};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Op, area};
use ratel_abi::profile::note;
use ratel_core::context::Registers;
use ratel_syscalls::{Action, Call, Emulated, row};
use zerocopy::IntoBytes;

static IS_ON: AtomicBool = AtomicBool::new(false);
static USED: [AtomicBool; 512] = [const { AtomicBool::new(false) }; 512];

#[derive(Default)]
pub struct LocalProfile {
    wants_sample: bool,
    /// See [`ratel_abi::gate::PROGRAM_PC`].
    pub pc: u64,
}

/// Once the settings are there.
pub fn begin() {
    IS_ON.store(process::settings().is_profiled, Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

fn tell(what: u64, argument: u64) {
    if is_on() {
        host::request(Op::Note, &[what, argument]);
    }
}

pub fn note_phase(is_working: bool) {
    tell(note::PHASE, is_working.into());
}

pub fn note_use(call: &Call) {
    if is_on()
        && USED
            .get(call.number as usize)
            .is_some_and(|it| !it.load(Relaxed) && !it.swap(true, Relaxed))
    {
        tell(note::FIRST_USE, call.number);
    }
}

/// Before each OCALL but the last.
pub fn publish() {
    if !is_on() {
        return;
    }
    let (area, cause) = (Area::current(), threads::current().cause.load(Relaxed));
    for (offset, word) in [(area::CAUSE, cause), (area::PAGES_ACCEPTED, enclu::pages_accepted())] {
        // A store would take the cache line from the helper, and in a loop these stay the same.
        if area.word(offset) != word {
            area.set_word(offset, word);
        }
    }
}

/// `make` does the call, at which the program had these registers.
pub fn around<T>(local: &mut Local, pc: u64, call: &Call, make: impl FnOnce(&mut Local) -> T) -> T {
    use Emulated::*;
    let never_exits = || {
        matches!(
            row(call.number).map(|row| row.action),
            Some(Action::Emulate(getpid | gettid | getrandom))
        )
    };
    if !is_on() || never_exits() {
        return make(local);
    }
    let mut place = 0;
    for (_, frame) in stack::walk(&Registers { rip: pc, ..local.context.registers }) {
        place = frame.place;
        if frame.is_in_libc == 0 {
            break;
        }
    }
    let cause = u64::from(place) << 32 | (u64::from(call.number as u16) + 1);
    threads::current().cause.store(cause, Relaxed);
    let outcome = make(local);
    threads::current().cause.store(0, Relaxed);
    outcome
}

/// After an interruption of the translator, or of translated code.
pub fn take_tick(local: &mut Local) {
    let ticks = if is_on() { Area::current().word(area::TICKS) } else { 0 };
    if ticks == 0 {
        return;
    }
    Area::current().set_word(area::TICKS, ticks - 1);
    if translator::holds_code_at(local.context.registers.rip) || !handover::is_ready(local) {
        return tell(note::TRANSLATOR_SAMPLE, 0);
    }
    // Only the translator knows which of the program's instructions this is.
    local.profile.wants_sample = true;
    handover::summon(local);
}

/// The context is exactly the program's.
pub fn sample_if_wanted(local: &mut Local) {
    if core::mem::take(&mut local.profile.wants_sample) {
        let places =
            Vec::from_iter(stack::walk(&local.context.registers).map(|(_, frame)| frame.place));
        Area::current().put(area::SERVICE, places.as_bytes());
        tell(note::PROGRAM_SAMPLE, places.len() as u64);
    }
}

/// For one that has succeeded.
pub fn note_call(call: &Call, result: u64) {
    if call.number == __NR_mmap.into() && call.args[2] & u64::from(PROT_EXEC) != 0 {
        stack::forget(result..result.saturating_add(call.args[1]));
    }
}
