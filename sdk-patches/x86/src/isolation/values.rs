//! What is known of the registers along a straight run of instructions.
//!
//! There are two zones: the program's from address 0, and the public one from just below the end of
//! the enclave. Each starts with [`EDGE`] bytes that always fault, and ends where the mask does.

use super::access::{changes, number};
use alloc::vec::Vec;
use iced_x86::{Code, Instruction, InstructionInfo, Mnemonic, OpKind, Register};
use ratel_abi::config::LOWEST_ADDRESS;
use ratel_abi::isolation::{Check, NO_REGISTER, Term};

pub const EDGE: i64 = LOWEST_ADDRESS as i64;
const RSP: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Value {
    #[default]
    Unknown,
    /// From the first to the second, both included.
    Number(i64, i64),
    /// At least the first past the start of a zone, and less than the second past its end.
    Pointer(i64, i64),
}

impl Value {
    /// One that has passed the mask.
    pub const CHECKED: Self = Self::Pointer(0, 0);
    const WORD: Self = Self::Number(0, u32::MAX as i64);

    pub fn exactly(number: i64) -> Self {
        Self::Number(number, number)
    }

    pub fn plus(self, other: Self) -> Self {
        use Value::*;
        let (make, a, b, c, d): (fn(i64, i64) -> Self, _, _, _, _) = match (self, other) {
            (Number(a, b), Number(c, d)) => (Number, a, b, c, d),
            (Pointer(a, b), Number(c, d)) | (Number(a, b), Pointer(c, d)) => (Pointer, a, b, c, d),
            _ => return Unknown,
        };
        a.checked_add(c).zip(b.checked_add(d)).map_or(Unknown, |(low, high)| make(low, high))
    }

    pub fn times(self, factor: i64) -> Self {
        match self {
            _ if factor == 1 => self,
            Self::Number(low, high) => (low.checked_mul(factor).zip(high.checked_mul(factor)))
                .map_or(Self::Unknown, |(a, b)| Self::Number(a.min(b), a.max(b))),
            _ => Self::Unknown,
        }
    }

    pub fn within(self, bounds: Self) -> Option<Self> {
        match (self, bounds) {
            (Self::Number(a, b), Self::Number(c, d)) if a >= c && b <= d => Some(self),
            _ => None,
        }
    }

    /// Its low `bytes`, which are fewer than 8, extended with zeros or with the sign.
    fn cut(self, bytes: usize, signed: bool) -> Self {
        let count = 1 << (8 * bytes);
        let all = if signed {
            Self::Number(-count / 2, count / 2 - 1)
        } else {
            Self::Number(0, count - 1)
        };
        self.within(all).unwrap_or(all)
    }
}

/// A base, an index and a scale.
type Sum = (u8, u8, u8);

#[derive(Clone, Default)]
pub struct Values {
    registers: [Value; 16],
    /// By the number of the segment register.
    segments: [Value; 6],
    sums: Vec<(Sum, Value)>,
}

impl Values {
    /// What holds wherever either does.
    pub fn join(mut self, other: Self) -> Self {
        let ours = self.registers.iter_mut().chain(&mut self.segments);
        for (ours, theirs) in ours.zip(other.registers.iter().chain(&other.segments)) {
            *ours = match (*ours, *theirs) {
                (Value::Number(a, b), Value::Number(c, d)) => Value::Number(a.min(c), b.max(d)),
                (Value::Pointer(a, b), Value::Pointer(c, d)) => Value::Pointer(a.min(c), b.max(d)),
                _ => Value::Unknown,
            };
        }
        self.sums.retain(|sum| other.sums.contains(sum));
        self
    }

    pub fn register(&self, number: u8) -> Value {
        if number == NO_REGISTER { Value::exactly(0) } else { self.registers[usize::from(number)] }
    }

    /// All of an address but its base.
    pub fn offset(&self, check: &Check) -> Value {
        self.register(check.index)
            .times(check.scale.into())
            .plus(Value::exactly(check.displacement))
    }

    /// What is known of an address: by its parts, and from an earlier check of their sum.
    pub fn address(&self, check: &Check) -> [Value; 2] {
        let parts = self.register(check.base).plus(self.offset(check));
        let sum = self.sums.iter().find(|(sum, _)| *sum == (check.base, check.index, check.scale));
        let sum = sum.map_or(Value::Unknown, |(_, it)| it.plus(Value::exactly(check.displacement)));
        match check.term {
            Term::None if check.address_bytes == 8 => [parts, sum],
            Term::None => [parts.cut(4, false); 2],
            Term::Segment => [self.segments[usize::from(check.term_register)].plus(parts); 2],
            _ => [Value::Unknown; 2],
        }
    }

    pub fn learn_base(&mut self, base: u8, value: Value) {
        self.registers[usize::from(base)] = value;
    }

    pub fn learn_address(&mut self, check: &Check, address: Value) {
        let value = address.plus(Value::exactly(check.displacement).times(-1));
        match (check.term, check.base, check.index) {
            _ if check.address_bytes != 8 => {}
            (Term::Segment, NO_REGISTER, NO_REGISTER) => {
                self.segments[usize::from(check.term_register)] = value;
            }
            (Term::None, NO_REGISTER, NO_REGISTER) => {}
            (Term::None, base, NO_REGISTER) => self.learn_base(base, value),
            (Term::None, base, index) => {
                self.sums.retain(|(sum, _)| *sum != (base, index, check.scale));
                self.sums.push(((base, index, check.scale), value));
            }
            _ => {}
        }
    }

    pub fn run(&mut self, instruction: &Instruction, info: &InstructionInfo) {
        let result = self.result(instruction);
        let stack = self.registers[RSP].plus(stack_change(instruction));
        for register in changed_registers(info) {
            self.registers[usize::from(register)] =
                if usize::from(register) == RSP { stack } else { Value::Unknown };
            self.sums.retain(|((base, index, _), _)| ![*base, *index].contains(&register));
        }
        if let Some((register, value)) = result {
            self.registers[usize::from(number(register))] = value;
        }
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Value {
        let register = instruction.op_register(operand);
        let is_high_byte = (Register::AH..=Register::BH).contains(&register);
        match instruction.try_immediate(operand) {
            Ok(immediate) => Value::exactly(immediate as i64),
            _ if register.is_gpr() && !is_high_byte => self.register(number(register)),
            _ => Value::Unknown,
        }
    }

    /// Only for instructions that always write the whole of their first operand.
    fn result(&self, instruction: &Instruction) -> Option<(Register, Value)> {
        use Mnemonic::*;
        if instruction.mnemonic() == Cdqe {
            return Some((Register::RAX, self.registers[0].cut(4, true)));
        }
        let target = instruction.op0_register();
        if !target.is_gpr32() && !target.is_gpr64() {
            return None;
        }
        let (first, second) = (self.operand(instruction, 0), self.operand(instruction, 1));
        let second_bytes = match instruction.op1_kind() {
            OpKind::Register => instruction.op1_register().size(),
            _ => instruction.memory_size().size(),
        };
        let bits = 8 * target.size() as u32;
        let shift = (instruction.op1_kind() == OpKind::Immediate8)
            .then(|| u32::from(instruction.immediate8()))
            .filter(|count| (1..bits - 1).contains(count));
        let value = match instruction.mnemonic() {
            Mov => second,
            Movzx => second.cut(second_bytes, false),
            Movsx | Movsxd => second.cut(second_bytes, true),
            Lea => self.effective_address(instruction),
            Add => first.plus(second),
            Sub => first.plus(second.times(-1)),
            Inc => first.plus(Value::exactly(1)),
            Dec => first.plus(Value::exactly(-1)),
            Xor if instruction.op1_register() == target => Value::exactly(0),
            And => match second {
                Value::Number(0.., mask) => Value::Number(0, mask),
                _ => Value::Unknown,
            },
            Shl => first.times(1 << shift?),
            Shr => {
                let (shift, first) = (shift?, if bits == 32 { first.cut(4, false) } else { first });
                match first {
                    Value::Number(low @ 0.., high) => Value::Number(low >> shift, high >> shift),
                    _ => Value::Number(0, (u64::MAX >> shift) as i64),
                }
            }
            Xor | Or | Imul if instruction.op_count() > 1 => Value::Unknown,
            Neg | Not | Movd | Vmovd | Pmovmskb | Vpmovmskb => Value::Unknown,
            _ => return None,
        };
        Some((
            target,
            if bits == 32 { value.within(Value::WORD).unwrap_or(Value::WORD) } else { value },
        ))
    }

    fn effective_address(&self, instruction: &Instruction) -> Value {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let displacement = Value::exactly(instruction.memory_displacement64() as i64);
        match base {
            Register::RIP => displacement,
            _ if base.is_gpr64() || index.is_gpr64() => {
                let scale = instruction.memory_index_scale().into();
                let scaled = self.register(number(index)).times(scale);
                self.register(number(base)).plus(scaled).plus(displacement)
            }
            _ => Value::Unknown,
        }
    }
}

pub fn changed_registers(info: &InstructionInfo) -> impl Iterator<Item = u8> {
    let used = info.used_registers().iter();
    used.filter(|it| it.register().is_gpr() && changes(it.access())).map(|it| number(it.register()))
}

/// Only of the forms that the translator is sure to run as the CPU would.
fn stack_change(instruction: &Instruction) -> Value {
    use Code::*;
    match instruction.code() {
        Pop_r64 if instruction.op0_register() == Register::RSP => Value::Unknown,
        Push_r64 | Push_rm64 | Pushq_imm8 | Pushq_imm32 => Value::exactly(-8),
        Pop_r64 => Value::exactly(8),
        // With an operand-size prefix, CPUs differ.
        Call_rel32_64 | Call_rm64 => Value::Number(-8, -2),
        Retnq => Value::Number(2, 8),
        _ => Value::Unknown,
    }
}
