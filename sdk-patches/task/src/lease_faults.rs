//! Sees to it that an instruction which needs two pages of shared memory gets both at once.
//!
//! If another process keeps taking the first away, this one holds its pages for longer and longer.
//! If the two are one page under two addresses, the instruction runs alone, with a copy at the second.
//! It also runs alone if it writes to its own page through another mapping, since translating it
//! again would take that page back.

use crate::{Task, code_changes};
use core::ops::Range;
use ratel_mm::Alias;
use ratel_mm::map::{Access, Prot, Violation, Zone, page_floor};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_x86::context::Registers;

/// In ticks of the time-stamp counter. Each further fault doubles it, up to about 10 ms.
const FIRST_HOLD: u64 = 20_000;
const MOST_DOUBLINGS: u32 = 10;
const UD2: [u8; 2] = [0x0f, 0x0b];

struct Step {
    alias: Option<Alias>,
    /// Where the instruction is, and where its copy runs.
    pc: u64,
    copy: u64,
}

/// A thread's own.
#[derive(Default)]
pub struct LeaseFaults {
    /// The registers at the last one, and its page.
    last: Option<(Registers, u64, Access)>,
    /// How many have followed it with no progress, each on another page.
    stalls: u32,
    /// The pc, the page that is written, and that page's other address.
    aliased: Option<[u64; 3]>,
    /// The registers at the last write that made code stale, without the pc, and its page.
    last_patch: Option<(Registers, u64)>,
    /// The pc of a write that must be made before that code is discarded.
    pub(crate) stalled_patch: Option<u64>,
    step: Option<Step>,
    /// What the map has said of those at the last fault in public memory.
    pub public_reopenings: u64,
}

impl LeaseFaults {
    /// Gets the first page of `range`. A signal may come first, and then the instruction faults again.
    pub fn resolve(
        &mut self,
        task: Task,
        registers: &Registers,
        range: Range<u64>,
        access: Access,
    ) -> Result<(), Violation> {
        let (space, page) = (task.kernel.space, page_floor(range.start));
        let last = self.last.replace((*registers, page, access));
        let stalled = last.filter(|(before, other, _)| before == registers && *other != page);
        self.stalls = stalled.map_or(0, |_| self.stalls + 1);
        if let Some((_, other, others_access)) = stalled
            && [access, others_access].contains(&Access::Write)
            && space.lock().is_same_page(other, page)
        {
            self.aliased = Some(if access == Access::Write {
                [registers.rip, page, other]
            } else {
                [registers.rip, other, page]
            });
            return Ok(());
        }
        // The fault itself has noted work. A signal keeps the host from waiting all the same.
        task.thread.host.take_work();
        let outcome = space.lock_ready(range, access, true).map(drop);
        task.thread.host.note_work();
        if access == Access::Write && outcome.is_ok() && code_changes::is_any_stale(task) {
            let patch = (Registers { rip: 0, rflags: 0, ..*registers }, page);
            let is_repeat = self.last_patch.replace(patch) == Some(patch);
            self.stalled_patch = is_repeat.then_some(registers.rip);
        }
        if self.stalls > 1 {
            space.hold_for(
                task.host.random_word() % (FIRST_HOLD << self.stalls.min(MOST_DOUBLINGS)),
            );
        }
        outcome.or_else(
            |violation| if violation == Violation::NeedsLease { Ok(()) } else { Err(violation) },
        )
    }

    /// Comes last before the thread goes back. `instruction` gives the bytes of the one at the pc,
    /// if it can run elsewhere.
    pub fn begin_step(
        &mut self,
        task: Task,
        pc: &mut u64,
        instruction: impl FnOnce() -> Option<alloc::vec::Vec<u8>>,
    ) {
        let is_patch = self.stalled_patch.take() == Some(*pc);
        let aliased = self.aliased.take().filter(|[at, ..]| at == pc);
        let Some(code) = (is_patch || aliased.is_some()).then(instruction).flatten() else {
            return;
        };
        let alias =
            aliased.and_then(|[_, written, other]| task.kernel.space.begin_alias(written, other));
        if is_patch || alias.is_some() {
            let (code, prot) = ([&code[..], &UD2].concat(), Prot::READ | Prot::EXEC);
            let copy = task.translator_memory().share(&code, prot).0;
            self.step = Some(Step { alias, pc: core::mem::replace(pc, copy), copy });
        }
    }

    /// Comes first when the thread is back in the runtime. Says whether the instruction has run.
    pub fn end_step(&mut self, task: Task, now: &mut u64) -> bool {
        let Some(Step { alias, pc, copy }) = self.step.take() else { return false };
        alias.into_iter().for_each(|alias| task.kernel.space.end_alias(alias));
        task.kernel.space.lock().unmap(Zone::Translator, copy..copy + PAGE_SIZE);
        *now = pc + (*now - copy);
        *now != pc
    }
}
