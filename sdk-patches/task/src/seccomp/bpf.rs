//! Classic BPF, as far as seccomp allows it.

use alloc::{vec, vec::Vec};
use linux_raw_sys::ptrace::*;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

/// `struct seccomp_data`
pub type Input = [u32; 16];
const INPUT_SIZE: u32 = size_of::<Input>() as u32;

/// `struct sock_filter`
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Serialize, Deserialize)]
#[repr(C)]
pub struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    k: u32,
}

/// One that Linux would accept.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Filter(Vec<Instruction>);

impl Instruction {
    /// The class, and the rest of the code.
    fn parts(self) -> (u32, u32) {
        (u32::from(self.code) & 7, u32::from(self.code) & !7)
    }

    /// How many instructions it may skip. `None` if it is not allowed.
    fn skips(self) -> Option<[usize; 2]> {
        let ((class, rest), k) = (self.parts(), self.k);
        let is_allowed = match (class, rest) {
            (BPF_LD, BPF_ABS) => k < INPUT_SIZE && k.is_multiple_of(4),
            (BPF_LD | BPF_LDX, BPF_MEM) | (BPF_ST | BPF_STX, 0) => k < BPF_MEMWORDS,
            (BPF_ALU, BPF_DIV) => k != 0,
            (BPF_ALU, BPF_LSH | BPF_RSH) => k < 32,
            (BPF_LD | BPF_LDX, BPF_IMM | BPF_LEN) | (BPF_ALU, BPF_NEG) => true,
            (BPF_RET, BPF_K | BPF_A) | (BPF_MISC, BPF_TAX | BPF_TXA) => true,
            (BPF_ALU, _) => rest & !BPF_X <= BPF_RSH || rest & !BPF_X == BPF_XOR,
            (BPF_JMP, BPF_JA) => return Some([k as usize; 2]),
            (BPF_JMP, _) if (BPF_JEQ..=BPF_JSET).contains(&(rest & !BPF_X)) => {
                return Some([self.if_true.into(), self.if_false.into()]);
            }
            _ => false,
        };
        is_allowed.then_some([0; 2])
    }
}

impl Filter {
    pub fn new(code: Vec<Instruction>) -> Option<Self> {
        // The words of memory that each way to an instruction has written.
        let mut written = vec![u16::MAX; code.len()];
        *written.first_mut()? = 0;
        let (last, others) = code.split_last()?;
        for (at, instruction) in others.iter().enumerate() {
            let (skips, word) = (instruction.skips()?, 1 << (instruction.k % BPF_MEMWORDS));
            let after = match instruction.parts() {
                (BPF_ST | BPF_STX, _) => written[at] | word,
                (BPF_LD | BPF_LDX, BPF_MEM) if written[at] & word == 0 => return None,
                _ => written[at],
            };
            for skip in skips {
                *written.get_mut(at + 1 + skip)? &= after;
            }
        }
        (last.parts().0 == BPF_RET && last.skips().is_some()).then_some(Self(code))
    }

    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn run(&self, input: &Input) -> u32 {
        let (mut a, mut x, mut memory, mut at) = (0u32, 0, [0; BPF_MEMWORDS as usize], 0);
        loop {
            let instruction @ Instruction { if_true, if_false, k, .. } = self.0[at];
            let (class, rest) = instruction.parts();
            let operand = if rest & BPF_X == 0 { k } else { x };
            let mut branch = |is_true| at += usize::from(if is_true { if_true } else { if_false });
            match (class, rest & !BPF_X) {
                (BPF_LD | BPF_LDX, mode) => {
                    *(if class == BPF_LD { &mut a } else { &mut x }) = match mode {
                        BPF_ABS => input[k as usize / 4],
                        BPF_MEM => memory[k as usize],
                        BPF_LEN => INPUT_SIZE,
                        _ => k,
                    }
                }
                (BPF_ST, _) => memory[k as usize] = a,
                (BPF_STX, _) => memory[k as usize] = x,
                (BPF_ALU, BPF_ADD) => a = a.wrapping_add(operand),
                (BPF_ALU, BPF_SUB) => a = a.wrapping_sub(operand),
                (BPF_ALU, BPF_MUL) => a = a.wrapping_mul(operand),
                (BPF_ALU, BPF_DIV) if operand == 0 => return 0,
                (BPF_ALU, BPF_DIV) => a /= operand,
                (BPF_ALU, BPF_OR) => a |= operand,
                (BPF_ALU, BPF_AND) => a &= operand,
                (BPF_ALU, BPF_XOR) => a ^= operand,
                (BPF_ALU, BPF_LSH) => a = a.wrapping_shl(operand),
                (BPF_ALU, BPF_RSH) => a = a.wrapping_shr(operand),
                (BPF_ALU, _) => a = a.wrapping_neg(),
                (BPF_JMP, BPF_JEQ) => branch(a == operand),
                (BPF_JMP, BPF_JGT) => branch(a > operand),
                (BPF_JMP, BPF_JGE) => branch(a >= operand),
                (BPF_JMP, BPF_JSET) => branch(a & operand != 0),
                (BPF_JMP, _) => at += k as usize,
                (BPF_RET, source) => return if source == BPF_A { a } else { k },
                (_, BPF_TAX) => x = a,
                _ => a = x,
            }
            at += 1;
        }
    }
}
