//! `--isolate`: puts the checks that the runtime plans before the program's loads and stores.
//!
//! A check here only lets an access go on. If it fails, DynamoRIO translates the instruction, with
//! the monitors' exact checks. So these may be stricter, and ignore masks and counts.

use crate::code::{JRCXZ, JUMP, R11, RCX, slot};
use crate::emit::Request;
use crate::links::SPECIAL;
use crate::outline::{Bounds, Outline};
use crate::steps::Kind;
use crate::{Cache, Outcome, System};
use ratel_abi::isolation::{
    Action, Check, GS, LOWEST_BASE, Method, NO_REGISTER, Plan, Step, Term, seen,
};
use ratel_skim::Origin;

/// The plans are on DynamoRIO's small stack.
const MOST_ITEMS: usize = 120;
const JUMP_IF_BELOW: [u8; 2] = [0x0f, 0x82];
const JUMP_IF_NOT_ZERO: [u8; 2] = [0x0f, 0x85];

fn is_simple(plan: &Plan) -> bool {
    let is_simple = |check: &Check| {
        let has_sum = check.address_bytes == 8 && i32::try_from(check.displacement).is_ok();
        check.method == Method::None || has_sum && matches!(check.term, Term::None | Term::Segment)
    };
    plan.action != Action::Refuse && plan.checks.iter().all(is_simple)
}

impl<S: System> Cache<S> {
    #[inline(never)]
    pub(crate) fn emit_isolated(
        &mut self,
        request: Request,
        outline: &mut Outline,
    ) -> Result<u32, Outcome> {
        let (mut steps, mut plans) = ([Step::default(); MOST_ITEMS], [Plan::default(); MOST_ITEMS]);
        let mut bounds =
            Bounds { limit: request.limit, most_items: MOST_ITEMS, is_one_block: request.compares };
        loop {
            outline.fill(&request.source[..request.length], bounds, &self.options);
            outline.mark_stretches(request.source, request.compares);
            let items = outline.items();
            for (index, (step, item)) in steps.iter_mut().zip(items).enumerate() {
                let (skimmed, is_branch) = (
                    item.skimmed,
                    !matches!(
                        item.skimmed.kind,
                        ratel_skim::Kind::Plain | ratel_skim::Kind::Timestamp
                    ),
                );
                let marks = [
                    (seen::BRANCH, is_branch),
                    (seen::VIRTUAL_SEGMENT, matches!(skimmed.origin, Origin::Fs | Origin::Gs)),
                    (seen::ENTRY, item.is_entry),
                    (
                        seen::LAST,
                        item.runs_off
                            || is_branch
                                && !matches!(
                                    skimmed.kind,
                                    ratel_skim::Kind::Branch | ratel_skim::Kind::ShortBranch
                                ),
                    ),
                ];
                *step = Step {
                    ip: request.pc + u64::from(item.offset),
                    length: skimmed.length,
                    seen: marks.iter().filter(|it| it.1).map(|it| it.0).sum(),
                    ahead: outline
                        .target_of(item, request.source)
                        .map_or(0, |it| it.saturating_sub(index) as u8),
                    ..Step::default()
                };
                step.code[..skimmed.length.into()]
                    .copy_from_slice(&request.source[item.offset.into()..item.end()]);
            }
            let plans = &mut plans[..items.len()];
            self.system.plan_checks(&steps[..items.len()], plans);
            match plans.iter().position(|plan| !is_simple(plan)) {
                Some(first) => bounds.limit = items[first].offset.into(),
                None => return self.emit_outline(request, outline, plans),
            }
        }
    }

    pub(crate) fn put_checks(&mut self, plan: &Plan, pc: u64) {
        for check in &plan.checks {
            match check.method {
                Method::None => {}
                Method::Base | Method::HighBase => self.test_base(check, pc),
                Method::Sum => self.test_sum(check, pc),
                _ => self.extract_keeping_flags(check, pc),
            }
        }
        if matches!(
            plan.action,
            Action::Repeat | Action::RepeatWhileEqual | Action::RepeatWhileUnequal
        ) {
            self.step(Kind::BorrowingBoth, 0, |cache| {
                cache.code.put_save_both();
                cache.code.put32(&[0x41, 0xbb], plan.count_bits.into()); // mov r11d
                cache.code.extend(&[0xc4, 0xe2, 0xa3, 0xf7, 0xc9]); // shrx rcx, rcx, r11
                cache.leave_unless_zero(pc, true);
            });
        }
    }

    /// `test [mask], register`
    fn put_test(&mut self, register: u8) {
        self.code.put_slot_access(0x85, register, self.options.mask.expect("it isolates"));
    }

    fn test_base(&mut self, check: &Check, pc: u64) {
        self.step(Kind::Simple, 0, |cache| {
            if check.method == Method::HighBase {
                cache
                    .code
                    .put32(&[0x48 | check.base >> 3, 0x81, 0xf8 | check.base & 7], LOWEST_BASE); // cmp
                cache.put_link(&JUMP_IF_BELOW, pc | SPECIAL);
            }
            cache.put_test(check.base);
            cache.put_link(&JUMP_IF_NOT_ZERO, pc | SPECIAL);
        });
    }

    fn test_sum(&mut self, check: &Check, pc: u64) {
        self.step(Kind::Borrowing, 0, |cache| {
            cache.code.put_save(check.scratch, slot::RCX);
            cache.put_sum(check.scratch, check);
            cache.put_test(check.scratch);
            cache.code.put_load(check.scratch, slot::RCX);
        });
        self.step(Kind::Simple, 0, |cache| cache.put_link(&JUMP_IF_NOT_ZERO, pc | SPECIAL));
    }

    /// PEXT and JRCXZ test an address without touching the flags.
    fn extract_keeping_flags(&mut self, check: &Check, pc: u64) {
        let has_segment = check.term == Term::Segment;
        self.step(if has_segment { Kind::BorrowingBoth } else { Kind::Borrowing }, 0, |cache| {
            let mut address = RCX;
            cache.code.put_save(RCX, slot::RCX);
            if has_segment {
                cache.code.put_save(R11, slot::R11);
                cache.put_sum(RCX, check);
                cache.code.put_load(
                    R11,
                    cache.setup.segment_bases[usize::from(check.term_register == GS)],
                );
                cache.code.extend(&[0x4a, 0x8d, 0x0c, 0x19]); // lea rcx, [rcx + r11]
            } else if check.method == Method::BaseKeepingFlags {
                address = check.base;
            } else {
                cache.put_sum(RCX, check);
            }
            let pext = [0x65, 0xc4, 0xe2, 0x82 | (!address & 0xf) << 3, 0xf5, 0x0c, 0x25];
            cache.code.put32(&pext, cache.options.mask.expect("it isolates"));
            cache.leave_unless_zero(pc, has_segment);
        });
    }

    /// Tests RCX, and loads what was saved.
    fn leave_unless_zero(&mut self, pc: u64, has_both: bool) {
        let load = |cache: &mut Self| match has_both {
            true => cache.code.put_load_both(),
            false => cache.code.put_load(RCX, slot::RCX),
        };
        self.code.extend(&[JRCXZ, 0]);
        let skipped = self.code.len();
        load(self);
        self.put_link(&[JUMP], pc | SPECIAL);
        self.end_short(skipped);
        load(self);
    }

    /// `lea register, [base + index * scale + displacement]`
    fn put_sum(&mut self, register: u8, check: &Check) {
        let (mode, base) = if check.base == NO_REGISTER { (0, 5) } else { (2, check.base) };
        let (scale, index) = match check.index {
            NO_REGISTER => (0, 4),
            index => (check.scale.ilog2() as u8, index),
        };
        let rex = 0x48 | register >> 3 << 2 | index >> 3 << 1 | base >> 3;
        let (modrm, sib) =
            (mode << 6 | (register & 7) << 3 | 4, scale << 6 | (index & 7) << 3 | base & 7);
        self.code.put32(&[rex, 0x8d, modrm, sib], check.displacement as u32);
    }
}
