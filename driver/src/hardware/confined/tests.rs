//! The hardware backend's stub and handlers, on a CPU that need not have SGX. There ENCLU raises #UD,
//! and `sigreturn` can give a thread the registers that an EEXIT or an AEX would.

use std::arch::naked_asm;
use std::cell::Cell;

use libc::{REG_EFL, REG_RAX, REG_RBP, REG_RBX, REG_RDI, REG_RIP, REG_RSP};
use ratel_sgx_arch::{leaf, vector};

use super::*;
use crate::confine::stub::{AtEnclu, aep, exit_target};
use crate::confine::{Confined, keys};
use crate::signals::AfterSignal;
use crate::{BadExit, Confinement, Exit, Leaf, Platform};

const STAGE: i32 = 50;
const INTERRUPTING: i32 = 51;
const HARMLESS: i32 = 52;
/// TF, and DF and AC as an enclave may leave them.
const FLAGS: u64 = 0x4_0702;

thread_local! {
    /// The registers to go on with, and a signal to find them.
    static SCRIPTED_EXIT: Cell<([i64; 23], Option<i32>)> = const { Cell::new(([0; 23], None)) };
    static HANDLED: Cell<u32> = const { Cell::new(0) };
}

/// One instruction that ends as EEXIT does.
#[unsafe(naked)]
extern "C" fn eexit() {
    naked_asm!("jmp rbx")
}

fn enter_with(leaf: Leaf, emulation: Option<Emulation>) -> Result<Exit, BadExit> {
    let platform = Platform::pretend_hardware();
    catch_faults().unwrap();
    let install = |signal, handler| signals::install(&platform, signal, handler).unwrap();
    install(STAGE, |_, _, context| {
        let (registers, signal) = SCRIPTED_EXIT.get();
        let count = REG_EFL as usize + 1;
        context.uc_mcontext.gregs[..count].copy_from_slice(&registers[..count]);
        signal.inspect(|&signal| signals::raise(signal));
        AfterSignal::Resume
    });
    install(INTERRUPTING, |_, _, _| AfterSignal::Interrupt);
    for signal in [HARMLESS, libc::SIGTRAP] {
        install(signal, |_, _, _| {
            HANDLED.set(HANDLED.get() + 1);
            AfterSignal::Resume
        });
    }
    let confinement = Confinement::new(&platform).unwrap_or(Confinement::without_keys());
    let confined = Confined::new(confinement).unwrap();
    let key = confined.thread_key();
    confined.enter(&key, 0x1000, leaf, [0; 5], |request| enter(request, emulation))
}

/// Enters, and leaves with the stack of the entry, zeros, and `changes`.
fn enter_and_exit(changes: &[(i32, u64)], signal: Option<i32>) -> Result<Exit, BadExit> {
    let mut cpu = |found: &AtEnclu| {
        let mut registers = [0; 23];
        let kept = [(REG_RSP, found.gprs[4]), (REG_RBP, found.gprs[5]), (REG_EFL, FLAGS)];
        for &(slot, value) in kept.iter().chain(changes) {
            registers[slot as usize] = value as i64;
        }
        SCRIPTED_EXIT.set((registers, signal));
        signals::raise(STAGE);
        unreachable!("the handler leaves the stub")
    };
    let mask = signals::swap_mask(0);
    let exit = enter_with(Leaf::Enter, Some(&mut cpu));
    assert_eq!(signals::swap_mask(mask), 0);
    exit
}

fn exit_to(target: u64) -> Vec<(i32, u64)> {
    let rip = eexit as *const () as u64;
    vec![(REG_RAX, 0xbad << 32 | u64::from(leaf::EEXIT)), (REG_RBX, target), (REG_RIP, rip)]
}

fn aex() -> Vec<(i32, u64)> {
    vec![(REG_RAX, leaf::ERESUME.into()), (REG_RIP, aep())]
}

fn and(mut changes: Vec<(i32, u64)>, more: &[(i32, u64)]) -> Vec<(i32, u64)> {
    changes.extend(more);
    changes
}

/// What the real ENCLU raises without an enclave: #UD, or #GP or #PF on a CPU with SGX.
fn is_enclus(fault: u8) -> bool {
    matches!(fault, vector::UD | vector::GP | vector::PF)
}

#[test]
fn a_fault_of_the_real_enclu_comes_back_with_the_hosts_keys() {
    for leaf in [Leaf::Enter, Leaf::Resume] {
        let exit = enter_with(leaf, None);
        assert!(
            matches!(exit, Ok(Exit::EntryFault { vector, .. }) if is_enclus(vector)),
            "{exit:?}"
        );
    }
    if let Some(taken) = keys::Keys::taken() {
        // SAFETY: there are keys.
        assert_eq!(unsafe { keys::read_pkru() } & taken.common.bits(), 0);
    }
}

#[test]
fn the_trap_checks_an_eexit() {
    let right = exit_to(exit_target());
    assert_eq!(
        enter_and_exit(&and(right.clone(), &[(REG_RDI, 9)]), None),
        Ok(Exit::Exited([9, 0, 0, 0, 0]))
    );
    for target in [0, aep(), libc::abort as *const () as u64] {
        assert_eq!(enter_and_exit(&exit_to(target), None), Err(BadExit::Target { target }));
    }
    let forged = and(right, &[(REG_RSP, 8), (REG_RBP, 16)]);
    assert_eq!(enter_and_exit(&forged, None), Err(BadExit::Stack { rsp: 8, rbp: 16 }));
}

#[test]
fn a_sent_signal_may_take_the_place_of_the_trap() {
    let at = |target| and(exit_to(target), &[(REG_RIP, target)]);
    assert_eq!(enter_and_exit(&at(exit_target()), Some(libc::SIGTRAP)), Ok(Exit::Exited([0; 5])));
    for target in [aep(), libc::abort as *const () as u64] {
        assert_eq!(
            enter_and_exit(&at(target), Some(libc::SIGTRAP)),
            Err(BadExit::Target { target })
        );
    }
    assert_eq!(HANDLED.get(), 3);
}

#[test]
fn an_aex_is_an_exception_or_an_interruption_or_is_resumed() {
    for signal in [None, Some(HARMLESS), Some(libc::SIGTRAP)] {
        let exit = enter_and_exit(&aex(), signal);
        assert!(
            matches!(exit, Ok(Exit::Exception { vector, .. }) if is_enclus(vector)),
            "{exit:?}"
        );
    }
    assert_eq!(HANDLED.get(), 2);
    assert_eq!(enter_and_exit(&aex(), Some(INTERRUPTING)), Ok(Exit::Interrupted));
}

#[test]
fn a_forged_stack_is_caught_at_an_aex() {
    for signal in [None, Some(HARMLESS), Some(INTERRUPTING)] {
        let forged = and(aex(), &[(REG_RSP, 8), (REG_RBP, 16)]);
        assert_eq!(enter_and_exit(&forged, signal), Err(BadExit::AexStack { rsp: 8, rbp: 16 }));
    }
}

#[test]
fn a_signal_just_before_eenter_interrupts_nothing() {
    let exit = enter_and_exit(&and(aex(), &[(REG_RAX, leaf::EENTER.into())]), Some(INTERRUPTING));
    assert!(matches!(exit, Ok(Exit::EntryFault { .. })), "{exit:?}");
}
