//! Exceptions, as the simulated CPU raises them.

use libc::{REG_ERR, REG_TRAPNO, siginfo_t};
use ratel_sgx_arch::{EXITINFO_VALID, page_fault, secinfo, vector};

use crate::signals::Context;

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub vector: u8,
    pub error_code: u32,
    pub address: u64,
}

impl Fault {
    pub const GENERAL_PROTECTION: Self = Self { vector: vector::GP, error_code: 0, address: 0 };
    #[cfg(feature = "bare-cpu")]
    pub const SINGLE_STEP: Self = Self { vector: vector::DB, error_code: 0, address: 0 };
    pub const INVALID_OPCODE: Self = Self { vector: vector::UD, error_code: 0, address: 0 };

    /// The exception behind a fault signal.
    pub(crate) fn of_signal(info: &siginfo_t, context: &Context) -> Self {
        let vector = context.registers[REG_TRAPNO as usize] as u8;
        // SAFETY: the information of a fault signal has an address.
        let address = if vector == vector::PF { unsafe { info.si_addr() as u64 } } else { 0 };
        Self { vector, error_code: context.registers[REG_ERR as usize] as u32, address }
    }

    /// `access` is one of the SECINFO rights; `cause` holds further bits of the error code.
    pub fn page(address: u64, access: u64, cause: u32) -> Self {
        let kind = match access {
            secinfo::W => page_fault::WRITE,
            secinfo::X => page_fault::FETCH,
            _ => 0,
        };
        Self { vector: vector::PF, error_code: page_fault::USER | kind | cause, address }
    }

    /// The page tables allowed the access, and the EPCM did not.
    pub fn epcm(address: u64, access: u64) -> Self {
        Self::page(address, access, page_fault::PRESENT | page_fault::EPCM)
    }

    /// The right that a page fault lacked.
    pub fn access(&self) -> u64 {
        if self.error_code & page_fault::FETCH != 0 {
            secinfo::X
        } else if self.error_code & page_fault::WRITE != 0 {
            secinfo::W
        } else {
            secinfo::R
        }
    }

    /// Whether the SSA learns of this fault only if MISCSELECT has EXINFO.
    pub fn needs_exinfo(&self) -> bool {
        matches!(self.vector, vector::GP | vector::PF)
    }

    pub fn exit_info(&self) -> u32 {
        use vector::{AC, BR, DB, DE, GP, MF, PF, UD, XM};
        const HARDWARE_EXCEPTION: u32 = 3 << 8;
        match self.vector {
            DE | DB | BR | UD | GP | PF | MF | AC | XM => {
                EXITINFO_VALID | HARDWARE_EXCEPTION | u32::from(self.vector)
            }
            _ => 0,
        }
    }
}

/// Raises #GP unless `condition` holds.
pub fn require(condition: bool) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(Fault::GENERAL_PROTECTION) }
}

pub fn is_canonical(address: u64) -> bool {
    (address as i64) << 16 >> 16 == address as i64
}
