//! Finding and calling `__vdso_sgx_enter_enclave`.

use std::arch::naked_asm;
use std::cell::OnceCell;
use std::slice;

use object::elf::FileHeader64;
use object::read::elf::{ElfFile64, FileHeader};
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol};

use crate::device::Run;
use crate::mapping::Stack;
use crate::processor::auxiliary_value;

/// Signal handlers that interrupt the enclave run on the entry stack too.
const STACK_SIZE: u64 = 256 << 10;

thread_local! {
    /// After ERESUME, the enclave leaves with the RSP and RBP of an earlier EENTER. So all entries
    /// by one thread are made from the top of this stack.
    static ENTRY_STACK: OnceCell<Stack> = const { OnceCell::new() };
}

/// The address of a function with the contract of `__vdso_sgx_enter_enclave`.
#[derive(Clone, Copy)]
pub struct Entry(u64);

impl Entry {
    pub fn find() -> Option<Self> {
        find_symbol(b"__vdso_sgx_enter_enclave").map(Self)
    }

    pub fn call(self, function: u32, registers: &mut [u64; 5], run: &mut Run) -> i32 {
        let new_stack = || Stack::new(STACK_SIZE).expect("no memory for the enclave entry stack");
        let top = ENTRY_STACK.with(|stack| stack.get_or_init(new_stack).top());
        // SAFETY: `self` is the vDSO's function, and the stack is this thread's and idle, since
        // entries do not nest.
        unsafe { call_on_stack(registers, function, run, self.0, top) }
    }
}

fn find_symbol(name: &[u8]) -> Option<u64> {
    let base = auxiliary_value(libc::AT_SYSINFO_EHDR);
    if base == 0 {
        return None;
    }
    // SAFETY: the kernel maps the vDSO's whole file for good; it ends with its section headers.
    let image = |size: u64| unsafe { slice::from_raw_parts(base as *const u8, size as usize) };
    let header = FileHeader64::<LittleEndian>::parse(image(64)).ok()?;
    let sections = u64::from(header.e_shnum.get(LittleEndian));
    let size =
        header.e_shoff(LittleEndian) + sections * u64::from(header.e_shentsize(LittleEndian));
    let file = ElfFile64::<LittleEndian>::parse(image(size)).ok()?;
    let symbol = file.dynamic_symbols().find(|symbol| symbol.name_bytes() == Ok(name))?;
    Some(base + symbol.address() - file.segments().next()?.address())
}

/// The vDSO keeps only RBX and RBP. This keeps the rest of the C calling convention: R12 to R15,
/// the flags, MXCSR and the x87 state.
#[unsafe(naked)]
unsafe extern "C" fn call_on_stack(
    registers: &mut [u64; 5],
    function: u32,
    run: &mut Run,
    entry: u64,
    stack_top: u64,
) -> i32 {
    naked_asm!(
        ".irp register, rbp, rbx, r12, r13, r14, r15, rdi",
        "push \\register",
        ".endr",
        "sub rsp, 8",
        "stmxcsr [rsp]",
        "fnstcw [rsp + 4]",
        // What belongs to this call lives in its stack slots: a resumed enclave leaves with the
        // registers of an earlier one.
        "mov [r8 - 8], rsp",
        "lea rsp, [r8 - 16]",
        "mov [rsp], rdx",
        "mov rax, rcx",
        "mov ecx, esi",
        "mov rsi, [rdi + 8]",
        "mov rdx, [rdi + 16]",
        "mov r8, [rdi + 24]",
        "mov r9, [rdi + 32]",
        "mov rdi, [rdi]",
        "call rax",
        "mov rsp, [rsp + 8]",
        "push 2",
        "popfq",
        "fninit",
        "fldcw [rsp + 4]",
        "ldmxcsr [rsp]",
        "add rsp, 8",
        "pop rcx",
        "mov [rcx], rdi",
        "mov [rcx + 8], rsi",
        "mov [rcx + 16], rdx",
        "mov [rcx + 24], r8",
        "mov [rcx + 32], r9",
        ".irp register, r15, r14, r13, r12, rbx, rbp",
        "pop \\register",
        ".endr",
        "ret",
    )
}
