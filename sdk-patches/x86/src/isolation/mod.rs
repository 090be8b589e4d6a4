//! Plans the checks that keep a run's, a block's or a trace's accesses to the program's memory.
//!
//! It starts knowing nothing at the first step and at each entry, so nothing that happens elsewhere
//! can mislead it. It decodes the bytes itself, and trusts no description of the translator's.

mod access;
#[cfg(test)]
mod tests;
mod values;

use crate::opaque::ARITHMETIC_FLAGS;
use access::Description;
use alloc::vec::Vec;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory,
    Mnemonic, OpAccess, OpKind,
};
use ratel_abi::config::{Config, Mode, flags};
use ratel_abi::isolation::{
    Action, Check, Condition, LOWEST_BASE, Method, NO_REGISTER, Plan, Shortcut, Step, Term, seen,
};
use values::{EDGE, Value, Values, changed_registers};

const RCX: u8 = 1;
const RSP: u8 = 4;

/// No access is longer, not even XSAVE's.
const LONGEST_ACCESS: i64 = 0x8000;

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// An address with none of these bits is in a zone.
    pub mask: u64,
    /// The end of the program's zone.
    end: i64,
    /// An access may start this far past the end of a zone, where all belongs to nobody.
    reach: i64,
    allows_wrpkru: bool,
}

impl Bounds {
    pub fn new(config: &Config) -> Self {
        let end = config.enclave_size / 2;
        let has_public = config.flags & flags::ANY_PUBLIC_MEMORY != 0;
        Self {
            mask: !(end - 1) & !if has_public { config.enclave_size } else { 0 },
            end: end as i64,
            reach: (config.code_cache.start - end) as i64 - LONGEST_ACCESS,
            allows_wrpkru: Mode::of_wrpkru(config.flags) != Mode::Stop,
        }
    }

    fn holds(&self, address: Value) -> bool {
        match address {
            Value::Number(low, high) => low >= 0 && high < self.end + self.reach,
            Value::Pointer(low, high) => low >= 0 && high <= self.reach,
            Value::Unknown => false,
        }
    }
}

/// What is left alone by the code that follows a point.
#[derive(Clone, Copy)]
struct Future {
    live_flags: u32,
    /// How many instructions on each register is read, at most.
    next_read: [u8; 16],
}

impl Future {
    const UNKNOWN: Self = Self { live_flags: ARITHMETIC_FLAGS, next_read: [0; 16] };

    fn before(mut self, instruction: &Instruction, info: &InstructionInfo) -> Self {
        // Inside a trace, a direct jump or call is no exit.
        let goes_on = instruction.flow_control() == FlowControl::Next
            || instruction.is_jmp_short_or_near()
            || instruction.is_call_near();
        // A count of 0 leaves the flags as they were.
        let has_count = access::repeats(instruction)
            || instruction.op_kinds().any(|kind| kind == OpKind::Register)
                && instruction.op_register(instruction.op_count() - 1) == iced_x86::Register::CL
                && !matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test);
        if !goes_on || instruction.is_privileged() {
            self.live_flags = ARITHMETIC_FLAGS;
        } else if !has_count {
            self.live_flags &= !instruction.rflags_modified();
        }
        self.live_flags |= instruction.rflags_read() & ARITHMETIC_FLAGS;

        self.next_read = self.next_read.map(|distance| distance.saturating_add(1));
        for used in info.used_registers().iter().filter(|used| used.register().is_gpr()) {
            if used.access() != OpAccess::Write {
                self.next_read[usize::from(access::number(used.register()))] = 0;
            }
        }
        self
    }
}

struct Planner {
    bounds: Bounds,
    values: Values,
    /// Whose values the two slots hold: RCX's own, and that of any other borrowed register.
    saved: [Option<u8>; 2],
}

pub fn plan(steps: &[Step], bounds: Bounds) -> Vec<Plan> {
    let mut factory = InstructionInfoFactory::new();
    let instructions: Vec<_> = steps.iter().map(decode).collect();
    let mut future = Future::UNKNOWN;
    let mut futures: Vec<_> = (steps.iter().zip(&instructions).rev())
        .map(|(step, instruction)| {
            if step.seen & seen::LAST != 0 {
                future = Future::UNKNOWN;
            }
            future =
                instruction.map_or(Future::UNKNOWN, |it| future.before(&it, factory.info(&it)));
            future
        })
        .collect();

    let mut planner = Planner::new(bounds);
    // What is known on each branch that leads to a later step, and on the way from the last step.
    let (mut branches, mut falls_through) = (Vec::<(usize, Values)>::new(), true);
    let plan_step = |(index, (step, instruction)): (usize, (&Step, Option<Instruction>))| {
        let future = futures.pop().expect("there is one for each step");
        let arriving = branches.extract_if(.., |(target, _)| *target == index).map(|it| it.1);
        let joined = arriving.reduce(Values::join);
        if joined.is_some() || !falls_through || step.seen & seen::ENTRY != 0 {
            let before = core::mem::replace(&mut planner, Planner::new(bounds)).values;
            let all = joined.into_iter().chain(falls_through.then_some(before));
            let known = all.reduce(Values::join).filter(|_| step.seen & seen::ENTRY == 0);
            planner.values = known.unwrap_or_default();
        }
        falls_through = step.seen & seen::LAST == 0;
        let Some(instruction) = instruction else {
            planner = Planner::new(bounds);
            return Plan::default();
        };
        let info = factory.info(&instruction);
        let is_allowed = bounds.allows_wrpkru || instruction.mnemonic() != Mnemonic::Wrpkru;
        let plan = match access::describe(&instruction, info, step.seen).filter(|_| is_allowed) {
            Some(description) => planner.plan(&instruction, info, description, future),
            None => Plan { action: Action::Refuse, ..Plan::default() },
        };
        if step.ahead != 0 {
            branches.push((index + usize::from(step.ahead), planner.values.clone()));
        }
        plan
    };
    steps.iter().zip(instructions).enumerate().map(plan_step).collect()
}

/// Invalid unless the step is exactly one instruction.
fn decode(step: &Step) -> Option<Instruction> {
    let instruction = Decoder::with_ip(64, &step.code, step.ip, DecoderOptions::NONE).decode();
    let is_whole = instruction.len() == usize::from(step.length);
    (step.length != 0).then(|| if is_whole { instruction } else { Instruction::default() })
}

impl Planner {
    fn new(bounds: Bounds) -> Self {
        Self { bounds, values: Values::default(), saved: [None; 2] }
    }

    fn plan(
        &mut self,
        instruction: &Instruction,
        info: &InstructionInfo,
        Description { action, accesses }: Description,
        future: Future,
    ) -> Plan {
        let mut plan = Plan { action, ..Plan::default() };
        if action == Action::Drop {
            if accesses.first().is_some_and(|hint| self.proof(hint).is_some()) {
                plan.action = Action::Run;
            }
            return plan;
        }
        if action != Action::Run {
            *self = Self::new(self.bounds);
            let element_bytes = instruction.memory_size().size().max(1) as i64;
            plan.count_bits = (self.bounds.reach / element_bytes).ilog2().min(31) as u8;
        }
        for (check, access) in plan.checks.iter_mut().zip(&accesses) {
            if self.proof(access).is_none() {
                *check = self.check(*access, future);
            }
        }
        if always_accesses(instruction) {
            for access in &accesses {
                // It has not faulted, so it is past the start of its zone.
                if let Some(Value::Pointer(low, high)) = self.proof(access) {
                    let low = low.max(LOWEST_BASE.into());
                    self.values.learn_address(access, Value::Pointer(low, high));
                }
            }
        }

        self.values.run(instruction, info);
        for register in changed_registers(info) {
            self.saved = self.saved.map(|saved| saved.filter(|saved| *saved != register));
        }
        // Whatever serves these may change any register, or a virtual base.
        let is_served = matches!(instruction.mnemonic(), Mnemonic::Syscall | Mnemonic::Xbegin)
            || instruction.flow_control() == FlowControl::Interrupt;
        if is_served || action != Action::Run {
            *self = Self::new(self.bounds);
        }
        plan
    }

    fn proof(&self, access: &Check) -> Option<Value> {
        self.values.address(access).into_iter().find(|address| self.bounds.holds(*address))
    }

    fn check(&mut self, mut check: Check, future: Future) -> Check {
        let is_general = check.term != Term::None
            || check.condition != Condition::Always
            || (check.base, check.index) == (NO_REGISTER, NO_REGISTER);
        let keeps_flags = future.live_flags != 0;
        // Nothing is mapped near the edge of a zone. So if the rest of the address is small, a
        // base that fails means an access that must fault.
        let lowest_offset = match self.values.offset(&check) {
            _ if check.base == NO_REGISTER || check.address_bytes != 8 => None,
            Value::Number(low, ..EDGE) if low >= -i64::from(LOWEST_BASE) => Some(low),
            _ => None,
        };
        check.method = match (lowest_offset, keeps_flags) {
            _ if is_general => Method::General,
            (Some(0..), false) => Method::Base,
            (Some(0..), true) => Method::BaseKeepingFlags,
            (Some(_), false) => Method::HighBase,
            (None, false) => Method::Sum,
            (_, true) => Method::SumKeepingFlags,
        };
        if check.method == Method::Sum
            && let Some((shortcut, address)) = self.shortcut(&check)
        {
            self.values.learn_address(&check, address);
            // The sum may or may not be worked out.
            let scratch = self.saved[1].unwrap_or(RCX);
            return Check { shortcut, scratch, ..check };
        }
        match check.method {
            Method::Base | Method::BaseKeepingFlags => {
                self.values.learn_base(check.base, Value::CHECKED);
            }
            Method::HighBase => {
                self.values.learn_base(check.base, Value::Pointer(LOWEST_BASE.into(), 0));
            }
            _ if check.condition == Condition::Always => {
                self.values.learn_address(&check, Value::CHECKED);
            }
            _ => {}
        }
        check.scratch = match check.method {
            Method::Base | Method::HighBase => return check,
            Method::Sum => self.idle_register(future),
            _ => RCX,
        };
        let slot = &mut self.saved[usize::from(check.scratch != RCX)];
        check.is_saved = slot.replace(check.scratch) == Some(check.scratch);
        check
    }

    /// For a pointer plus a small index, which is the usual case. Also gives what is then known of
    /// the address.
    fn shortcut(&self, check: &Check) -> Option<(Shortcut, Value)> {
        let (base, index) = (self.values.register(check.base), self.values.register(check.index));
        let tests_base = !self.bounds.holds(base);
        // Without a scale, the two may be the other way round.
        let may_be_swapped = check.scale == 1 && tests_base && !matches!(index, Value::Number(..));
        if check.address_bytes != 8 || may_be_swapped || matches!(index, Value::Pointer(..)) {
            return None;
        }
        let bits = (self.bounds.reach / 2 / i64::from(check.scale)).ilog2().min(30);
        let small = Value::Number(0, (1 << bits) - 1);
        let index_bits = if index.within(small).is_some() { 0 } else { bits as u8 };
        let address = (if tests_base { Value::CHECKED } else { base })
            .plus(index.within(small).unwrap_or(small).times(check.scale.into()))
            .plus(Value::exactly(check.displacement));
        let beyond = match address {
            _ if !self.bounds.holds(address) => return None,
            Value::Number(_, high) => high + 1 - self.bounds.end,
            Value::Pointer(_, high) => high,
            Value::Unknown => return None,
        };
        Some((Shortcut { tests_base, index_bits }, Value::Pointer(0, beyond.max(0))))
    }

    /// Whoever reads it next waits for it to come back from memory.
    fn idle_register(&self, future: Future) -> u8 {
        let merit = |register: &u8| {
            let is_saved = self.saved.contains(&Some(*register));
            let distance = future.next_read[usize::from(*register)];
            (is_saved && distance > 8, distance)
        };
        (0..16).filter(|register| *register != RSP).max_by_key(merit).unwrap_or(RCX)
    }
}

/// Whether it is sure to fault if the first byte of an operand cannot be accessed.
fn always_accesses(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_arithmetic = matches!(instruction.mnemonic(), Add | Sub | And | Or | Xor | Cmp | Test);
    let is_move = matches!(
        instruction.mnemonic(),
        Mov | Movzx | Movsx | Movsxd | Movups | Movaps | Movdqu | Movdqa | Movq | Push | Pop
    );
    is_arithmetic
        || is_move
        || instruction.is_call_near()
        || instruction.code() == iced_x86::Code::Retnq
}
