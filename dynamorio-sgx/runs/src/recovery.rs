//! Works out the program's state from that of a thread that was stopped anywhere in the cache.

use crate::code::{LOOKUP_SIZE, R11, RCX, SHORT_JUMP, SLOT_ACCESS_SIZE, STUB_SIZE, slot};
use crate::steps::{Kind, Step};
use crate::{Cache, System, count};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Registers {
    /// By their numbers.
    pub general: [u64; 16],
    pub flags: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recovered {
    pub pc: u64,
    /// What must be added to the count of instructions, if they are counted. It may wrap.
    pub uncounted: u64,
}

const ONE_ACCESS: u64 = SLOT_ACCESS_SIZE as u64;

fn load_both(registers: &mut Registers, slots: &dyn Fn(u32) -> u64) {
    registers.general[usize::from(RCX)] = slots(slot::RCX);
    registers.general[usize::from(R11)] = slots(slot::R11);
}

impl<S: System> Cache<S> {
    /// Undoes or completes what the thread was doing at `at`. `slots` reads the thread's own words.
    pub fn recover(
        &self,
        at: u64,
        registers: &mut Registers,
        slots: &dyn Fn(u32) -> u64,
    ) -> Recovered {
        if at >= self.stubs.start {
            let link = (at - self.stubs.start) as usize / STUB_SIZE;
            return Recovered {
                pc: self.links[link].target(),
                uncounted: self.uncounted_at(link as u32),
            };
        } else if at >= self.routines.end {
            return self.recover_in_run(at, registers, slots);
        }
        let target = registers.general[usize::from(R11)];
        let (pc, uncounted) = match slots(slot::MISS) as u32 {
            _ if at >= self.routines.chain_end => {
                load_both(registers, slots);
                (target, 0)
            }
            miss if at < self.routines.after_stub || miss == slot::ENTRY => (slots(slot::NEXT), 0),
            link => (self.links[link as usize].target(), self.uncounted_at(link)),
        };
        Recovered { pc, uncounted }
    }

    fn recover_in_run(
        &self,
        at: u64,
        registers: &mut Registers,
        slots: &dyn Fn(u32) -> u64,
    ) -> Recovered {
        let (Step { kind, pc, length, code, size }, uncounted) = self.step_at(at);
        let (done, left, target) =
            (at - code, code + size - at, registers.general[usize::from(R11)]);
        let bytes = &self.code[(code - self.code.start) as usize..][..size as usize];
        let (pc, has_run) = match kind {
            Kind::Copy | Kind::Simple | Kind::Syscall | Kind::Gap | Kind::Entry => (pc, false),
            Kind::Onward => {
                let onward = match *bytes {
                    [SHORT_JUMP, distance] => code + size + u64::from(distance),
                    _ => self.code.destination(code + size - 4),
                };
                return self.recover(onward, registers, slots);
            }
            Kind::Count => {
                count::recover(done, registers, slots(slot::RCX));
                (pc, false)
            }
            Kind::Borrowing => {
                if done > 0 {
                    let register = (bytes[1] & 4) << 1 | bytes[3] >> 3 & 7;
                    registers.general[usize::from(register)] = slots(slot::RCX);
                }
                if left == ONE_ACCESS { (pc + length, length != 0) } else { (pc, false) }
            }
            Kind::Indirect | Kind::BorrowingBoth if done < 2 * ONE_ACCESS => (pc, false),
            Kind::Indirect | Kind::BorrowingBoth | Kind::Landing => {
                load_both(registers, slots);
                match kind {
                    Kind::Indirect if left <= LOOKUP_SIZE as u64 => (target, true),
                    Kind::Landing if left > 2 * ONE_ACCESS => (target, false),
                    _ => (pc, false),
                }
            }
        };
        Recovered { pc, uncounted: uncounted.wrapping_add(has_run.into()) }
    }

    fn steps_around(&self, at: u64) -> impl Iterator<Item = Step> {
        let next = self.runs.partition_point(|run| self.code.start + u64::from(run.code) <= at);
        self.steps_of(next as u32 - 1)
    }

    /// Also gives how many more instructions have run before it than have been counted.
    fn step_at(&self, at: u64) -> (Step, u64) {
        let mut uncounted = 0u64;
        for step in self.steps_around(at) {
            if step.kind == Kind::Count {
                uncounted = uncounted.wrapping_sub(self.counted(&step, at - step.code));
            }
            if at < step.code + step.size {
                return (step, uncounted);
            }
            uncounted = uncounted
                .wrapping_add((step.is_instruction() && step.kind != Kind::Syscall).into());
        }
        unreachable!("only a step's code ever runs")
    }

    /// As [`Recovered::uncounted`], for a thread that has taken a link. A failed check is the only
    /// one in the middle of a stretch.
    pub fn uncounted_at(&self, link: u32) -> u64 {
        let is_check = self.options.counter.is_some() && self.links[link as usize].is_special();
        if is_check { self.step_at(self.site(link)).1 } else { 0 }
    }

    /// The pc of the branch that a link stands for, for a monitor's report.
    pub fn source_of(&self, link: u32) -> u64 {
        let before =
            self.steps_around(self.site(link)).take_while(|step| step.code <= self.site(link));
        before.filter(Step::is_instruction).last().map_or(0, |step| step.pc)
    }
}
