//! The checks of a confined exit.

use libc::{REG_R8, REG_R9, REG_RAX, REG_RBP, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};
use ratel_sgx_arch::{PAGE_SIZE, leaf};

use super::stub::{self, ExitState, Request};
use crate::Exit;

/// An exit that would have taken control of the host. No instruction has run at its target, and
/// nothing has used its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadExit {
    #[error("EEXIT goes to {target:#x}, not to the address that entered the enclave")]
    Target { target: u64 },
    #[error("EEXIT leaves RSP {rsp:#x} and RBP {rbp:#x}, not those that entered the enclave")]
    Stack { rsp: u64, rbp: u64 },
    /// The enclave has changed URSP or URBP in its SSA frame.
    #[error("an AEX leaves RSP {rsp:#x} and RBP {rbp:#x}, not those that entered the enclave")]
    AexStack { rsp: u64, rbp: u64 },
}

pub fn check(request: &Request, exit_state: &ExitState) -> Result<Exit, BadExit> {
    let register = |slot: i32| exit_state.registers[slot as usize] as u64;
    let (target, rsp, rbp) = (register(REG_RIP), register(REG_RSP), register(REG_RBP));
    let is_forged = (rsp, rbp) != request.page.stack();
    // The CPU decides EAX: it holds the leaf that ran, or is about to.
    let leaf = register(REG_RAX) as u32;
    if leaf == leaf::EEXIT {
        return if target != stub::exit_target() {
            Err(BadExit::Target { target })
        } else if is_forged {
            Err(BadExit::Stack { rsp, rbp })
        } else {
            Ok(Exit::Exited([REG_RDI, REG_RSI, REG_RDX, REG_R8, REG_R9].map(register)))
        };
    }
    if is_forged {
        return Err(BadExit::AexStack { rsp, rbp });
    }
    Ok(exit_state.fault.map_or(Exit::Interrupted, |fault| {
        let address = fault.address & !(PAGE_SIZE - 1);
        Exit::of_fault(leaf, register(REG_R8), fault.vector, fault.error_code as u16, address)
    }))
}
