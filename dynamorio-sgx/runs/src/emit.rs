//! Writes the code of a run, and its steps.

use crate::code::{JUMP, R11, RCX, SHORT_JUMP, STUB_SIZE, fits_32_bits, slot};
use crate::links::SPECIAL;
use crate::outline::{Bounds, Item, LINE, MOST_ITEMS, Outline, SOURCE_SIZE};
use crate::steps::Kind as Step;
use crate::{Cache, Outcome, PAGE_SIZE, System, operand};
use ratel_abi::isolation::{Action, Plan};
use ratel_skim::{ADDRESS_PREFIX, Kind, LONGEST_INSTRUCTION, Origin};

/// How far a short branch can lead from the start of its own item's bound.
const SHORT_REACH: u16 = i8::MAX as u16 + 9;

/// What is to be translated.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub page: usize,
    pub pc: u64,
    /// So many of its bytes are the program's, and instructions start only below `limit`.
    pub source: &'a [u8; SOURCE_SIZE],
    pub length: usize,
    pub limit: usize,
    /// It starts with a landing.
    pub lands: bool,
    /// Its page may change at any time.
    pub compares: bool,
}

/// A run that is being written.
struct Draft<'a> {
    request: Request<'a>,
    outline: &'a Outline,
    /// By item: where its code starts.
    starts: [u32; MOST_ITEMS],
    /// By item: the most code that those before it can take.
    bounds: [u16; MOST_ITEMS],
    /// The branches that wait for their targets: where each ends, whether it is short, and the item.
    forward: [(u32, bool, u8); MOST_ITEMS],
    forward_count: usize,
}

/// For choosing between short and long branches.
fn most_code(item: &Item) -> u16 {
    let (length, tail) = (u16::from(item.skimmed.length), if item.runs_off { 8 } else { 0 });
    tail + match (item.skimmed.kind, item.skimmed.origin) {
        (Kind::Plain | Kind::Timestamp, Origin::None) => length,
        (Kind::Plain, _) => length + 33,
        (Kind::Branch | Kind::Jump, _) => 9,
        (Kind::Return, _) => 52,
        (Kind::Call, _) => 80,
        _ => 128,
    }
}

impl<S: System> Cache<S> {
    fn reserve(&mut self, items: usize, is_open: bool) -> Result<(), Outcome> {
        // For any one instruction, at most.
        let (system, [code, steps, links]) =
            (&self.system, if is_open { [136, 14, 3] } else { [600, 40, 8] });
        self.code.reserve(system, items * code + 64)?;
        self.steps.reserve(system, items * steps + 16)?;
        self.links.reserve(system, items * links)?;
        self.stubs.reserve(system, items * links * STUB_SIZE)?;
        self.constants.reserve(system, items)?;
        self.runs.reserve(system, 1)
    }

    /// Records what `put` adds.
    #[inline]
    pub(crate) fn step<T>(
        &mut self,
        kind: Step,
        length: u8,
        put: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (start, result) = (self.code.len(), put(self));
        self.steps.put_step(kind, length, self.code.len() - start);
        result
    }

    pub(crate) fn emit_run(&mut self, request: Request) -> Result<u32, Outcome> {
        let mut outline = Outline::new();
        if self.options.mask.is_some() {
            return self.emit_isolated(request, &mut outline);
        }
        let bounds =
            Bounds { limit: request.limit, most_items: MOST_ITEMS, is_one_block: request.compares };
        outline.fill(&request.source[..request.length], bounds, &self.options);
        if request.compares || self.options.counter.is_some() {
            outline.mark_stretches(request.source, request.compares);
        }
        self.emit_outline(request, &outline, &[])
    }

    /// A run that only leads to DynamoRIO, so that a loop need not find that out each time round.
    fn emit_special(&mut self, request: Request) -> Result<u32, Outcome> {
        self.reserve(1, false)?;
        let room = (PAGE_SIZE - request.pc % PAGE_SIZE) as usize;
        let run = self.begin_run(request, false, room.min(LONGEST_INSTRUCTION));
        self.steps.put_step(Step::Entry, 0, 0);
        self.step(Step::Simple, 0, |cache| cache.put_link(&[JUMP], request.pc | SPECIAL));
        Ok(run)
    }

    fn begin_run(
        &mut self,
        Request { pc, lands, .. }: Request,
        is_open: bool,
        length: usize,
    ) -> u32 {
        if lands {
            self.align_landing(pc);
        }
        let run = self.add_run(pc, is_open);
        self.runs[run as usize].length = length as u16;
        if lands {
            self.step(Step::Landing, 0, |cache| cache.put_landing(pc));
        }
        run
    }

    /// `plans` has one for each item, or none.
    pub(crate) fn emit_outline(
        &mut self,
        request: Request,
        outline: &Outline,
        plans: &[Plan],
    ) -> Result<u32, Outcome> {
        let (Request { pc, compares, .. }, items) = (request, outline.items());
        let Some(last) = items.last() else { return self.emit_special(request) };
        let is_open = !items[0].is_entry;
        self.reserve(items.len(), is_open)?;
        let (starts, bounds, forward) = ([0; _], [0; _], [(0, false, 0); _]);
        let draft = &mut Draft { request, outline, starts, bounds, forward, forward_count: 0 };
        let loops = if is_open { outline.small_loops(request.source) } else { [0; _] };
        for (index, item) in items[..items.len() - 1].iter().enumerate() {
            let added = if is_open { loops[index + 1].into() } else { SHORT_REACH };
            draft.bounds[index + 1] = draft.bounds[index] + most_code(item) + added;
        }

        let run = self.begin_run(request, is_open, last.end());
        let (mut offset, mut compared, mut count) = (0, 0, None);
        for (index, item) in items.iter().enumerate() {
            while offset < usize::from(item.offset) {
                let gap = (usize::from(item.offset) - offset).min(u8::MAX.into());
                self.steps.put_step(Step::Gap, 0, gap);
                offset += gap;
            }
            // A small loop can take nearly twice as long if it lies across two lines.
            let room = (LINE - self.code.end() % LINE) as usize;
            if room < loops[index].into() {
                self.step(Step::Simple, 0, |cache| cache.code.put_nops(room));
            }
            draft.starts[index] = self.code.len() as u32;
            let mut is_dropped = false;
            if !is_open {
                if item.is_entry {
                    self.steps.put_step(Step::Entry, 0, 0);
                }
                if compares && offset == compared {
                    compared = self.put_comparison(request, &items[index..]);
                }
                if let Some(plan) = plans.get(index) {
                    self.put_checks(plan, pc + u64::from(item.offset));
                    is_dropped = plan.action == Action::Drop;
                }
                self.put_count(request.source, &items[index..], &mut count);
            }
            match is_dropped {
                true => self.step(Step::Simple, item.skimmed.length, |it| it.code.put_nops(1)),
                false => self.put_item(draft, index, item),
            }
            offset = item.end();
            if item.runs_off {
                self.step(Step::Simple, 0, |cache| cache.put_link(&[JUMP], pc + offset as u64));
            }
        }
        for &(end, is_short, item) in &draft.forward[..draft.forward_count] {
            let (distance, end) = (draft.starts[usize::from(item)] - end, end as usize);
            match is_short {
                true => self.code[end - 1] = i8::try_from(distance).expect("it was bounded") as u8,
                false => self.code[end - 4..end].copy_from_slice(&distance.to_le_bytes()),
            }
        }
        Ok(run)
    }

    #[inline]
    fn put_item(&mut self, draft: &mut Draft, index: usize, item: &Item) {
        let (skimmed, offset) = (&item.skimmed, usize::from(item.offset));
        let bytes: &[u8; 16] =
            draft.request.source[offset..].first_chunk().expect("the source has room");
        let (pc, length) = (draft.request.pc + offset as u64, skimmed.length);
        let next = pc + u64::from(length);
        let target = || draft.request.pc.wrapping_add_signed(item.target(draft.request.source));
        match skimmed.kind {
            Kind::Plain | Kind::Timestamp if skimmed.origin == Origin::None => {
                self.code.extend_with_start(bytes, length.into());
                self.steps.push(length);
            }
            Kind::Plain | Kind::Timestamp => {
                let (start, bases) = (self.code.len(), self.setup.segment_bases);
                match operand::put_moved(&mut self.code, skimmed, bytes, pc, bases) {
                    Step::Copy => _ = self.steps.push(length),
                    kind => self.steps.put_step(kind, length, self.code.len() - start),
                }
            }
            Kind::Branch | Kind::Jump => {
                let condition = bytes[usize::from(skimmed.opcode_end) - 1] & 0xf;
                let condition = (skimmed.kind == Kind::Branch).then_some(condition);
                self.step(Step::Simple, length, |it| it.put_branch(draft, index, item, condition));
            }
            Kind::ShortBranch => {
                let opcode = bytes[usize::from(skimmed.opcode_end) - 1];
                self.step(Step::Simple, length, |cache| {
                    if bytes[..skimmed.prefixes_end.into()].contains(&ADDRESS_PREFIX) {
                        cache.code.push(ADDRESS_PREFIX);
                    }
                    cache.code.extend(&[opcode, 2]);
                });
                let skip = self.put_onward_short();
                self.put_onward(target());
                self.end_short(skip);
            }
            Kind::Call => {
                self.step(Step::Simple, length, |cache| cache.put_push(next));
                self.put_onward(target());
                self.put_return_site(next);
            }
            Kind::Return | Kind::IndirectJump | Kind::IndirectCall => {
                self.step(Step::Indirect, length, |cache| {
                    cache.code.put_save_both();
                    match skimmed.kind {
                        Kind::Return => {
                            cache.put_pop(&bytes[skimmed.opcode_end.into()..length.into()])
                        }
                        _ => operand::put_load_target(&mut cache.code, skimmed, bytes, pc),
                    }
                    if skimmed.kind == Kind::IndirectCall {
                        cache.code.put_save(R11, slot::CALLED);
                        cache.put_push(next);
                    }
                    cache.put_lookup();
                });
                if skimmed.kind == Kind::IndirectCall {
                    self.put_return_site(next);
                }
            }
            Kind::Syscall => self.put_syscall(pc, length),
        }
    }

    /// A branch that could close a loop is a link, so that a change of the page can cut it.
    #[inline]
    fn put_branch(&mut self, draft: &mut Draft, index: usize, item: &Item, condition: Option<u8>) {
        let long: &[u8] = match condition {
            Some(condition) => &[0x0f, 0x80 | condition],
            None => &[JUMP],
        };
        let offset = item.target(draft.request.source);
        let inside =
            draft.outline.target_of(item, draft.request.source).filter(|_| !draft.request.compares);
        let Some(ahead) = inside.filter(|it| *it > index) else {
            let link = self.put_link(long, draft.request.pc.wrapping_add_signed(offset));
            if let Some(behind) = inside {
                self.link(
                    link,
                    draft.request.page,
                    self.code.start + u64::from(draft.starts[behind]),
                );
            }
            return;
        };
        let is_short = draft.bounds[ahead] - draft.bounds[index] <= SHORT_REACH;
        match is_short {
            true => self.code.extend(&[condition.map_or(SHORT_JUMP, |it| 0x70 | it), 0]),
            false => self.code.put32(long, 0),
        }
        draft.forward[draft.forward_count] = (self.code.len() as u32, is_short, ahead as u8);
        draft.forward_count += 1;
    }

    fn put_onward(&mut self, target: u64) {
        self.step(Step::Onward, 0, |cache| cache.put_link(&[JUMP], target));
    }

    /// Gives what [`Self::end_short`] takes.
    fn put_onward_short(&mut self) -> usize {
        self.step(Step::Onward, 0, |cache| cache.code.extend(&[SHORT_JUMP, 0]));
        self.code.len()
    }

    pub(crate) fn end_short(&mut self, end: usize) {
        self.code[end - 1] = (self.code.len() - end) as u8;
    }

    /// In one store, or else the return's load would have to wait for both halves.
    fn put_push(&mut self, value: u64) {
        if fits_32_bits(value) {
            return self.code.put32(&[0x68], value as u32);
        }
        self.code.put_relative(&[0xff, 0x35], self.constants.end());
        self.constants.push(value);
    }

    /// Pops R11, and as many more bytes as the return's immediate says.
    fn put_pop(&mut self, immediate: &[u8]) {
        let [low, high] = *immediate else { return self.code.extend(&[0x41, 0x5b]) };
        self.code.extend(&[0x4c, 0x8b, 0x1c, 0x24]); // mov r11, [rsp]
        let size = 8 + u32::from(u16::from_le_bytes([low, high]));
        self.code.put32(&[0x48, 0x8d, 0xa4, 0x24], size); // lea rsp, [rsp + size]
    }

    fn put_return_site(&mut self, pc: u64) {
        let start = self.code.len();
        self.align_landing(pc);
        if self.code.len() != start {
            self.steps.put_step(Step::Simple, 0, self.code.len() - start);
        }
        let entry = self.code.end() + self.landing_entry();
        self.step(Step::Landing, 0, |cache| cache.put_landing(pc));
        // That saves a miss, and one that is never used then stands in no other's way.
        if self.is_bucket_empty(pc) {
            self.chain(pc, entry);
        }
    }

    /// The sequence that `ratel_abi::gate::short` describes.
    fn put_syscall(&mut self, pc: u64, length: u8) {
        let (gate, trampoline) = self.options.short_gate.expect("it was found translatable");
        let next = pc + u64::from(length);
        self.step(Step::Syscall, length, |Self { code, .. }| {
            code.put_set(R11, next);
            code.put32(&[0x48, 0x8d, 0x05 | RCX << 3], 8 + 2 + 2); // lea rcx, [rip + made]
            code.put32(&[0x64, 0xff, 0x24, 0x25], gate);
        });
        let [diverted, declined] = [(); 2].map(|()| self.put_onward_short());
        self.put_onward(next);
        self.end_short(diverted);
        self.put_onward(trampoline);
        self.end_short(declined);
        self.put_onward(pc | SPECIAL);
    }
}
