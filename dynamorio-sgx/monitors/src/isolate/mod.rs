//! `--isolate`: puts the checks that the runtime plans before the program's loads and stores.
#![forbid(unsafe_code)]

mod checks;

use crate::dr::{self, Array, Block, Instruction, Note, Slot, Thread, api};
use crate::gate;
use ratel_abi::isolation::{Action, Plan, Step};

pub fn require_features() {
    let [_, features, ..] = gate::cpuid(7, 0);
    if features & 1 << 8 == 0 {
        dr::abort(c"--isolate needs a CPU with BMI2\nhelp: use one, or leave out --isolate\n");
    }
}

pub extern "C" fn begin_thread(thread: Thread) {
    Slot::Mask.set(thread, gate::plan_checks(&[], &mut []));
}

pub fn block(block: Block) {
    guard(block, None);
}

/// A trace is hot, and needs fewer checks than its blocks did. What seldom runs goes out of line.
pub fn trace(trace: Block) {
    trace.instructions().filter(|it| it.has(Note::Check)).for_each(|it| trace.remove(it));
    let Some(first) = trace.instructions().next() else { return };
    let entry = trace.before(first);
    let start = entry.label();
    entry.add_meta(start);
    guard(trace, Some(start));
    if let Some(trap) = trace.instructions().next().filter(|it| *it != start) {
        trace.before(trap).marking(Note::Detours).jump(api::OP_jmp, start);
    }
}

fn guard(block: Block, traps_end: Option<Instruction>) {
    let count = block.instructions().count();
    if count == 0 {
        return;
    }
    let (mut steps, mut plans) = (Array::<Step>::new(count), Array::<Plan>::new(count));
    let mut instructions = Array::<Option<Instruction>>::new(count);
    for (at, instruction) in block.instructions().enumerate() {
        let is_label = instruction.opcode() == api::OP_LABEL;
        if instruction.is_programs() && !is_label && !instruction.has(Note::Guarded) {
            (instructions[at], steps[at]) = (Some(instruction), block.pin(instruction));
        }
    }
    gate::plan_checks(&steps, &mut plans);

    for ((instruction, step), plan) in instructions.iter().zip(&*steps).zip(&*plans) {
        let Some(instruction) = *instruction else { continue };
        let before = block.before(instruction);
        match plan.action {
            Action::Refuse => block.replace(instruction, |_, out| out.bare(api::OP_ud2)),
            Action::Drop => block.replace(instruction, |_, out| out.bare(api::OP_nop)),
            Action::Run => checks::add(&before.marking(Note::Check), plan, traps_end),
            Action::RunAlone => {
                checks::add(&before, plan, None);
                instruction.mark(Note::Guarded);
            }
            Action::Repeat | Action::RepeatWhileEqual | Action::RepeatWhileUnequal => {
                checks::add_loop(&before, &block.after(instruction), step, plan);
                instruction.mark(Note::Guarded);
            }
        }
    }
}
