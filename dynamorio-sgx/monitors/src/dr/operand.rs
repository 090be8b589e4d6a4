//! Registers and operands.
#![forbid(unsafe_code)]

use super::{Instruction, api, sys};
use ratel_abi::isolation::NO_REGISTER;

const SIZE_OF_LEA: u8 = api::OPSZ_0 as u8;

/// `reg_id_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Register(pub(super) u16);

impl Register {
    pub const NONE: Self = Self(api::DR_REG_NULL as u16);
    pub const RAX: Self = Self(api::DR_REG_RAX as u16);
    pub const RCX: Self = Self(api::DR_REG_RCX as u16);
    pub const RDX: Self = Self(api::DR_REG_RDX as u16);
    pub const RSP: Self = Self(api::DR_REG_RSP as u16);
    pub const R11: Self = Self(api::DR_REG_R11 as u16);
    const ES: Self = Self(api::DR_SEG_ES as u16);
    pub const SS: Self = Self(api::DR_SEG_SS as u16);
    pub const FS: Self = Self(api::DR_SEG_FS as u16);
    pub const GS: Self = Self(api::DR_SEG_GS as u16);

    // These four take the number that encodes the register.
    pub fn general(number: u8) -> Self {
        if number == NO_REGISTER { Self::NONE } else { Self(Self::RAX.0 + u16::from(number)) }
    }

    pub fn segment(number: u8) -> Self {
        Self(Self::ES.0 + u16::from(number))
    }

    pub fn vector(number: u8, bytes: u8) -> Self {
        let first = match bytes {
            16 => api::DR_REG_XMM0,
            32 => api::DR_REG_YMM0,
            _ => api::DR_REG_ZMM0,
        };
        Self(first as u16 + u16::from(number))
    }

    pub fn mask(number: u8) -> Self {
        Self(api::DR_REG_K0 as u16 + u16::from(number))
    }

    pub fn is_segment(self) -> bool {
        (Self::ES.0..=Self::GS.0).contains(&self.0)
    }

    pub fn resized(self, bytes: u8) -> Self {
        if self == Self::NONE { self } else { sys::reg_resize_to_opsz(self, size_code(bytes)) }
    }
}

/// `opnd_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operand([u64; 2]);

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        sys::opnd_create_reg(register)
    }
}

impl Operand {
    /// The low `bytes` bytes of `value`, which are 2 or 4.
    pub fn immediate(value: u32, bytes: u8) -> Self {
        let signed = if bytes == 2 { i64::from(value as i16) } else { i64::from(value as i32) };
        sys::opnd_create_immed_int(signed, size_code(bytes))
    }

    pub fn wide_immediate(value: u64) -> Self {
        sys::opnd_create_immed_int(value as i64, size_code(8))
    }

    /// With 0 bytes, the operand of an LEA.
    pub fn memory(base: Register, displacement: i32, bytes: u8) -> Self {
        Self::indexed(Register::NONE, base, (Register::NONE, 0), displacement).resized(bytes)
    }

    /// The operand of an LEA that gives a label's address in the code cache.
    pub fn address_of(label: Instruction) -> Self {
        sys::opnd_create_mem_instr(label, 0, SIZE_OF_LEA)
    }

    /// The operand of an LEA, until it is resized.
    pub fn indexed(
        segment: Register,
        base: Register,
        (index, scale): (Register, u8),
        displacement: i32,
    ) -> Self {
        sys::opnd_create_far_base_disp(
            segment,
            base,
            index,
            scale.into(),
            displacement,
            SIZE_OF_LEA,
        )
    }

    /// The same kind of memory, at the address in `base`.
    pub fn moved_to(self, base: Register) -> Self {
        let mut moved = Self::memory(base, 0, 0);
        sys::opnd_set_size(&mut moved, sys::opnd_get_size(self));
        moved
    }

    /// FS or GS, if this memory is relative to one of them.
    pub fn segment(self) -> Option<Register> {
        Some(sys::opnd_get_segment(self)).filter(|it| [Register::FS, Register::GS].contains(it))
    }

    /// For memory: its offset in its segment, if no register takes part in that.
    pub fn fixed_address(self) -> Option<u64> {
        (!sys::opnd_is_base_disp(self)).then(|| sys::opnd_get_addr(self))
    }

    /// For memory: its size, unless that is unknown, or an LEA cannot give its address.
    pub fn plain_size(self) -> Option<u32> {
        let index = sys::opnd_is_base_disp(self).then(|| sys::opnd_get_index(self));
        let is_plain = index.is_none_or(|it| it == Register::NONE || sys::reg_is_64bit(it));
        Some(sys::opnd_size_in_bytes(sys::opnd_get_size(self))).filter(|it| is_plain && *it != 0)
    }

    pub fn register(self) -> Option<Register> {
        sys::opnd_is_reg(self).then(|| sys::opnd_get_reg(self))
    }

    pub fn size(self) -> u8 {
        sys::opnd_size_in_bytes(sys::opnd_get_size(self)) as u8
    }

    pub fn resized(mut self, bytes: u8) -> Self {
        if let Some(register) = self.register() {
            return register.resized(bytes).into();
        }
        sys::opnd_set_size(&mut self, size_code(bytes));
        self
    }

    /// The memory that lies `offset` bytes further on.
    pub fn displaced(mut self, offset: i32) -> Self {
        if sys::opnd_is_base_disp(self) {
            let displacement = sys::opnd_get_disp(self).wrapping_add(offset);
            sys::opnd_set_disp(&mut self, displacement);
            return self;
        }
        let address = sys::opnd_get_addr(self).wrapping_add_signed(offset.into());
        sys::opnd_create_far_rel_addr(
            sys::opnd_get_segment(self),
            address,
            sys::opnd_get_size(self),
        )
    }
}

fn size_code(bytes: u8) -> u8 {
    if bytes == 0 { SIZE_OF_LEA } else { sys::opnd_size_from_bytes(bytes.into()) }
}
