//! Describes every access of one instruction, or declines to.

use alloc::vec::Vec;
use iced_x86::{
    CodeSize, FlowControl, Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind, Register,
    UsedMemory,
};
use ratel_abi::isolation::{Action, Check, Condition, FS, GS, NO_REGISTER, Term, seen};

/// The words that ENTER, IRET or a far branch move lie within this many bytes.
const LARGEST_FRAME: u64 = 512;

pub struct Description {
    pub action: Action,
    /// Checks without a method, at most two.
    pub accesses: Vec<Check>,
}

/// `None` if the instruction could reach memory in some other way.
pub fn describe(
    instruction: &Instruction,
    info: &InstructionInfo,
    seen: u8,
) -> Option<Description> {
    use Mnemonic::*;
    if escapes(instruction, info, seen) {
        return None;
    }
    let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let without_accesses = |action| Some(Description { action, accesses: Vec::new() });
    match instruction.mnemonic() {
        Lea | Nop => return without_accesses(Action::Run),
        _ if instruction.is_privileged() && instruction.mnemonic() != Monitor => {
            return without_accesses(Action::Run);
        }
        // Where MPX is on, some of these are its loads and stores.
        Reservednop if has_operand => return without_accesses(Action::Drop),
        Prefetch | Prefetchw | Prefetchwt1 | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2
        | Prefetchit0 | Prefetchit1 | Cldemote => {
            let Some(hint) = hinted(instruction) else { return without_accesses(Action::Drop) };
            return Some(Description { action: Action::Drop, accesses: Vec::from([hint]) });
        }
        _ if has_operand && info.used_memory().is_empty() => return None,
        _ => {}
    }

    let mut accesses: Vec<Check> = Vec::new();
    for memory in info.used_memory() {
        if is_mistranslated(instruction, info, memory, seen) {
            return None;
        }
        let access = access_of(instruction, memory)?;
        let neighbour = accesses.iter_mut().find(|other| {
            Check { displacement: access.displacement, ..**other } == access
                && other.displacement.abs_diff(access.displacement) <= LARGEST_FRAME
        });
        match neighbour {
            Some(other) => other.displacement = other.displacement.min(access.displacement),
            None => accesses.push(access),
        }
    }
    // A copy reads before it writes.
    accesses.sort_by_key(|access| access.writes);
    let compares = instruction.rflags_modified() != 0;
    let action = match instruction.mnemonic() {
        // The monitors borrow its registers after the check.
        Xrstor | Xrstor64 => Action::RunAlone,
        _ if !repeats(instruction) => Action::Run,
        _ if !compares => Action::Repeat,
        _ if instruction.has_repne_prefix() => Action::RepeatWhileUnequal,
        _ => Action::RepeatWhileEqual,
    };
    (accesses.len() <= 2).then_some(Description { action, accesses })
}

pub fn repeats(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

pub fn changes(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

pub fn number(register: Register) -> u8 {
    if register == Register::None { NO_REGISTER } else { register.full_register().number() as u8 }
}

/// Whether it could get round the checks. The translator removes most of these, but only if it
/// decodes them as the CPU does.
fn escapes(instruction: &Instruction, info: &InstructionInfo, seen: u8) -> bool {
    use Mnemonic::*;
    let branches = match instruction.flow_control() {
        FlowControl::Next | FlowControl::Exception | FlowControl::Interrupt => false,
        _ => !matches!(instruction.mnemonic(), Xabort | Xend),
    };
    let loads_segment = (info.used_registers().iter())
        .any(|used| used.register().is_segment_register() && changes(used.access()));
    seen & seen::BRANCH == 0 && (branches || loads_segment)
        || instruction.is_invalid()
        || matches!(
            instruction.mnemonic(),
            Rdfsbase | Rdgsbase | Wrfsbase | Wrgsbase
            // The runtime would take it for a failed check.
            | Ud1
            // These reach memory that their operands do not bound.
            | Enclu | Clzero | Llwpcb | Slwpcb | Lwpins | Lwpval | Senduipi | Uiret | Enqcmd
            | Tileloadd | Tileloaddt1 | Tilestored
        )
}

/// The operand of a hint, if it is of the plainest kind.
fn hinted(instruction: &Instruction) -> Option<Check> {
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let is_plain = base.is_gpr64() && !has_base(instruction.memory_segment());
    is_plain.then(|| Check {
        displacement: instruction.memory_displacement64() as i64,
        base: number(base),
        index: number(index),
        scale: instruction.memory_index_scale() as u8,
        address_bytes: 8,
        ..Check::default()
    })
}

fn has_base(segment: Register) -> bool {
    matches!(segment, Register::FS | Register::GS)
}

/// Whether the code that the translator makes of it would use some other address.
fn is_mistranslated(
    instruction: &Instruction,
    info: &InstructionInfo,
    memory: &UsedMemory,
    seen: u8,
) -> bool {
    use Mnemonic::*;
    // It stores the x87 pc afterwards, through the same operand with a larger displacement.
    let saves_pc = matches!(instruction.mnemonic(), Fxsave | Fxsave64 | Fnsave | Fnstenv);
    if !has_base(memory.segment()) {
        return saves_pc
            && (memory.displacement() as i32).checked_add(LARGEST_FRAME as i32).is_none();
    }
    // The virtual base goes in the first of these that is free, or for a branch always in RCX.
    let uses =
        |register| info.used_registers().iter().any(|it| it.register().full_register() == register);
    let lacks_register =
        [Register::RAX, Register::RCX, Register::RDX, Register::RBX].into_iter().all(uses)
            || seen & seen::BRANCH != 0 && uses(Register::RCX);
    seen & seen::VIRTUAL_SEGMENT == 0
        || !instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        || memory.address_size() == CodeSize::Code32
        || instruction.mnemonic() == Pop && memory.base() == Register::RSP
        || saves_pc
        || lacks_register
}

fn access_of(instruction: &Instruction, memory: &UsedMemory) -> Option<Check> {
    use Mnemonic::*;
    let is_sized = memory.memory_size().size() != 0 || instruction.is_string_instruction();
    if !is_sized && !instruction.is_save_restore_instruction() {
        return None;
    }
    let (base, index) = (memory.base(), memory.index());
    let is_narrow = memory.address_size() == CodeSize::Code32;
    let mut check = Check {
        displacement: match memory.displacement() {
            low if is_narrow && (base, index) != (Register::None, Register::None) => {
                (low as i32).into()
            }
            whole => whole as i64,
        },
        base: number(base),
        index: number(index),
        scale: memory.scale() as u8,
        address_bytes: if is_narrow { 4 } else { 8 },
        writes: changes(memory.access()),
        ..Check::default()
    };

    let register = |operand| instruction.op_register(operand);
    match instruction.mnemonic() {
        Xlatb => (check.term, check.index) = (Term::LowByte, NO_REGISTER),
        Bt | Bts | Btr | Btc if instruction.op1_kind() == OpKind::Register => {
            (check.term, check.term_register) = (Term::BitOffset, number(register(1)));
            check.term_bytes = register(1).size() as u8;
        }
        _ if index.is_vector_register() => {
            let data = register(u32::from(check.writes)).size() / memory.memory_size().size();
            (check.term, check.term_register) = (Term::Lanes, check.index);
            (check.index, check.term_bytes) = (NO_REGISTER, memory.vsib_size() as u8);
            check.lanes = data.min(index.size() / usize::from(check.term_bytes)) as u8;
        }
        _ => {}
    }
    let signs = match instruction.mnemonic() {
        Vmaskmovps | Vpmaskmovd => Some((register(1), 4)),
        Vmaskmovpd | Vpmaskmovq => Some((register(1), 8)),
        _ => (check.term == Term::Lanes).then(|| (register(2), memory.memory_size().size())),
    };
    if instruction.op_mask() != Register::None {
        (check.condition, check.condition_register) =
            (Condition::Mask, number(instruction.op_mask()));
    } else if let Some((vector, element_bytes)) = signs {
        (check.condition, check.condition_register) = (Condition::Signs, number(vector));
        (check.vector_bytes, check.element_bytes) = (vector.size() as u8, element_bytes as u8);
    } else if repeats(instruction) {
        check.condition = Condition::Count;
    }

    if has_base(memory.segment()) {
        if check.term != Term::None {
            return None;
        }
        check.term = Term::Segment;
        check.term_register = if memory.segment() == Register::FS { FS } else { GS };
    }
    Some(check)
}
