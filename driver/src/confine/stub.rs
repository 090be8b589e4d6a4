//! Confined entry: an ENCLU that runs with key 0 closed and the trap flag set.
//!
//! The enclave can neither see nor clear that flag, and every exit restores it. So the host regains
//! control only by a signal whose context has the flag: a trap at EEXIT's target, before any
//! instruction there has run, or an exception or other signal after an AEX. The handler runs on the
//! signal stack, keeps that context as data, and returns from [`run`] on the host's own stack.
//!
//! A signal before the flag is set finds ordinary host code, and returns to it.

use std::arch::global_asm;
use std::cell::Cell;
use std::mem::offset_of;
use std::{io, ptr};

use libc::{REG_EFL, REG_RAX, siginfo_t};
use ratel_sgx_arch::{PAGE_SIZE, leaf, xfrm};

use super::keys::{self, Key};
use crate::mapping::Buffer;
use crate::signals::{self, Context, ENCLU};
use crate::sim::Fault;

const TRAP_FLAG: u64 = 0x100;

/// The stack of an entry, which the enclave can read but not write. It holds the flags to enter
/// with, and an XSAVE image that clears the host's vector registers.
pub struct EntryPage(u64, #[expect(dead_code, reason = "it keeps the page mapped")] Buffer);

impl EntryPage {
    const FLAGS: u64 = PAGE_SIZE - 32;
    const MXCSR: usize = 24;

    pub fn new(key: Option<Key>) -> io::Result<Self> {
        let mut page = Buffer::new(PAGE_SIZE)?;
        let bytes = page.bytes();
        bytes[Self::MXCSR..][..4].copy_from_slice(&0x1f80_u32.to_le_bytes());
        bytes[Self::FLAGS as usize..][..8].copy_from_slice(&TRAP_FLAG.to_le_bytes());
        let start = bytes.as_ptr() as u64;
        // SAFETY: the page is never written again.
        unsafe { keys::assign(key, &(start..start + PAGE_SIZE), libc::PROT_READ) }?;
        Ok(Self(start, page))
    }

    /// RSP and RBP at the ENCLU. They tell nothing of the host's real stack.
    pub fn stack(&self) -> (u64, u64) {
        (self.0 + Self::FLAGS + 8, self.0 + Self::FLAGS + 16)
    }
}

pub struct Request<'a> {
    pub function: u32,
    pub tcs: u64,
    pub registers: [u64; 5],
    /// Only present if the kernel has enabled protection keys.
    pub pkru: Option<u32>,
    pub page: &'a EntryPage,
}

/// What the host is given at an exit. None of it is trusted.
#[derive(Clone, Copy)]
pub struct ExitState {
    pub registers: [i64; 23],
    pub fault: Option<Fault>,
}

/// The registers with which the stub would have run ENCLU.
#[repr(C)]
pub struct AtEnclu {
    /// In the order of their encoding. R8 and R9 are the last that are not zero.
    pub gprs: [u64; 10],
    pub rflags: u64,
    pub pkru: u64,
}

/// Takes the place of the ENCLU instruction. It may leave by a trap, so its frames must then hold
/// nothing to drop.
pub type Emulation<'a> = &'a mut dyn FnMut(&AtEnclu) -> ExitState;

/// One entry. It lives under key 0, out of the enclave's reach.
#[repr(C)]
struct ConfinedEntry<'a> {
    function: u32,
    has_keys: u32,
    pkru: u32,
    host_pkru: u32,
    tcs: u64,
    registers: [u64; 5],
    page: u64,
    host_rsp: Cell<u64>,
    is_emulated: u64,
    emulation: Cell<Option<Emulation<'a>>>,
    exit_state: Cell<Option<ExitState>>,
}

thread_local! {
    static ENTRY: Cell<*const ConfinedEntry<'static>> = const { Cell::new(ptr::null()) };
}

unsafe extern "C" {
    fn ratel_stub_enter(entry: *const u8);
    fn ratel_stub_aep();
    fn ratel_stub_leave(entry: *const u8) -> !;
}

global_asm!(
    ".pushsection .text",
    ".irp name, enter, aep, leave",
    ".globl ratel_stub_\\name",
    ".hidden ratel_stub_\\name",
    ".endr",
    "ratel_stub_enter:",
    ".irp register, rbx, rbp, r12, r13, r14, r15",
    "push \\register",
    ".endr",
    "mov r15, rdi",
    "mov [r15 + {host_rsp}], rsp",
    "mov rbp, [r15 + {page}]",
    "mov eax, {vector_state}",
    "xor edx, edx",
    "xrstor64 [rbp]",
    "lea rsp, [rbp + {flags}]",
    "lea rbp, [rsp + 16]",
    "mov rbx, [r15 + {tcs}]",
    "mov rdi, [r15 + {registers}]",
    "mov rsi, [r15 + {registers} + 8]",
    "mov r10, [r15 + {registers} + 16]",
    "mov r8, [r15 + {registers} + 24]",
    "mov r9, [r15 + {registers} + 32]",
    "mov r11d, [r15 + {function}]",
    "mov r13d, [r15 + {has_keys}]",
    "mov r14, [r15 + {is_emulated}]",
    "mov eax, [r15 + {pkru}]",
    "xor ecx, ecx",
    "test r13d, r13d",
    "jz 2f",
    "wrpkru",
    "2: mov eax, r11d",
    "mov rdx, r10",
    "lea rcx, [rip + ratel_stub_aep]",
    "test r14, r14",
    "jnz 3f",
    ".irp number, 10, 11, 12, 13, 14, 15",
    "xor r\\number, r\\number",
    ".endr",
    // The flag takes effect one instruction late. After a silent AEX the ENCLU runs again, with it.
    "popfq",
    "ratel_stub_aep:",
    "enclu",
    // EEXIT's target, which never runs.
    "ud2",
    // Without SGX: gather what ENCLU would have found, on the host's stack.
    "3: pop r14",
    "mov r12, rcx",
    "test r13d, r13d",
    "jz 4f",
    "xor ecx, ecx",
    "rdpkru",
    "mov r13d, eax",
    "xor eax, eax",
    "wrpkru",
    "mov eax, [r15 + {host_pkru}]",
    "wrpkru",
    "4: mov rax, rsp",
    "mov rsp, [r15 + {host_rsp}]",
    ".irp register, rax, r13, r14, r9, r8, rdi, rsi, rbp, rax, rbx, r10, r12, r11",
    "push \\register",
    ".endr",
    "mov rdi, r15",
    "mov rsi, rsp",
    "call {emulate}",
    "mov rdi, r15",
    "ratel_stub_leave:",
    "mov rsp, [rdi + {host_rsp}]",
    ".irp register, r15, r14, r13, r12, rbp, rbx",
    "pop \\register",
    ".endr",
    "ret",
    ".popsection",
    function = const offset_of!(ConfinedEntry, function),
    has_keys = const offset_of!(ConfinedEntry, has_keys),
    pkru = const offset_of!(ConfinedEntry, pkru),
    host_pkru = const offset_of!(ConfinedEntry, host_pkru),
    tcs = const offset_of!(ConfinedEntry, tcs),
    registers = const offset_of!(ConfinedEntry, registers),
    page = const offset_of!(ConfinedEntry, page),
    host_rsp = const offset_of!(ConfinedEntry, host_rsp),
    is_emulated = const offset_of!(ConfinedEntry, is_emulated),
    flags = const EntryPage::FLAGS,
    vector_state = const xfrm::X87_SSE | xfrm::AVX | xfrm::AVX512,
    emulate = sym emulate,
);

extern "C" fn emulate(entry: &ConfinedEntry, registers: &AtEnclu) {
    entry.exit_state.set(entry.emulation.take().map(|enclu| enclu(registers)));
}

pub fn aep() -> u64 {
    ratel_stub_aep as *const () as u64
}

pub fn exit_target() -> u64 {
    aep() + ENCLU.len() as u64
}

/// Enters, and comes back at the next exit that the host gets to see.
///
/// # Safety
/// This thread must have a `SignalStack`, and the fault signals' handlers must call [`intercept`].
pub unsafe fn run(request: &Request, emulation: Option<Emulation>) -> ExitState {
    // SAFETY: a request has a PKRU only if the CPU has.
    let host_pkru = request.pkru.map(|_| unsafe { keys::read_pkru() });
    let entry = ConfinedEntry {
        function: request.function,
        has_keys: request.pkru.is_some().into(),
        pkru: request.pkru.unwrap_or(0),
        host_pkru: host_pkru.unwrap_or(0),
        tcs: request.tcs,
        registers: request.registers,
        page: request.page.0,
        host_rsp: Cell::new(0),
        is_emulated: emulation.is_some().into(),
        emulation: Cell::new(emulation),
        exit_state: Cell::new(None),
    };
    ENTRY.set(ptr::from_ref(&entry).cast());
    // SAFETY: the stub comes back with the callee-saved registers, and with the clean flags and
    // floating-point state of a signal handler. PKRU is then that handler's.
    unsafe {
        ratel_stub_enter(ptr::from_ref(&entry).cast());
        host_pkru.inspect(|&pkru| keys::write_pkru(pkru));
    }
    ENTRY.set(ptr::null());
    entry.exit_state.get().expect("every way out of the stub leaves a landing")
}

/// Takes a signal that came with the stub's trap flag, and says whether this was one. It returns
/// from such a signal only to the stub's ENCLU, never to an address that the enclave chose.
pub fn intercept(signal: i32, info: &siginfo_t, context: &mut Context) -> bool {
    // SAFETY: `run` clears the pointer before its entry ends.
    let entry = unsafe { ENTRY.get().as_ref() };
    let has_trap_flag = context.registers[REG_EFL as usize] as u64 & TRAP_FLAG != 0;
    let Some(entry) = entry.filter(|_| has_trap_flag) else { return false };

    let fault = signals::is_fault(signal, info).then(|| Fault::of_signal(info, context));
    if fault.is_none() {
        // The kernel drops the trap if a SIGTRAP is pending already, so this too may be an EEXIT.
        let has_exited = context.registers[REG_RAX as usize] as u32 == leaf::EEXIT;
        signals::block_all(signal, context);
        signals::deliver(signal, info, &mut context.registers.clone(), &mut context.mask);
        if !has_exited && !signals::is_interrupted() {
            return true;
        }
        signals::swap_mask(context.mask);
    }
    entry.exit_state.set(Some(ExitState { registers: context.registers, fault }));
    // SAFETY: `run` is in progress, and no frame that this abandons has anything to drop. The
    // handlers of the fault signals block nothing, so no `sigreturn` is needed.
    unsafe { ratel_stub_leave(ptr::from_ref(entry).cast()) }
}
