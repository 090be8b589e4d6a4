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

/// The enclave may build on the entry stack, below the RSP that it was entered with.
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

#[cfg(test)]
mod tests {
    use std::arch::asm;

    use ratel_sgx_arch::leaf;

    use super::*;

    /// Adds to each register, reports its stack, and spoils all that an enclave may spoil.
    #[unsafe(naked)]
    unsafe extern "C" fn clobbering_vdso() {
        naked_asm!(
            "mov rax, [rsp + 8]",
            "mov [rax + 8], ecx",
            "mov [rax + 32], rsp",
            "add rdi, 10; add rsi, 20; add rdx, 30; add r8, 40; add r9, 50",
            "xor r12d, r12d; xor r13d, r13d; xor r14d, r14d; xor r15d, r15d",
            "push 0x7f80; ldmxcsr [rsp]; fldcw [rsp]; pop rax",
            "push 0x40402; popfq",
            "mov eax, -22",
            "ret",
        )
    }

    fn clobbering() -> Entry {
        Entry(clobbering_vdso as *const () as u64)
    }

    #[test]
    fn registers_and_run_pass_through() {
        let (mut registers, mut run) = ([1, 2, 3, 4, 5], Run::new(0));
        assert_eq!(clobbering().call(leaf::ERESUME, &mut registers, &mut run), -22);
        assert_eq!((registers, run.function), ([11, 22, 33, 44, 55], leaf::ERESUME));
    }

    #[test]
    fn the_calling_convention_is_kept() {
        extern "C" fn call() {
            clobbering().call(leaf::EENTER, &mut [0; 5], &mut Run::new(0));
        }
        let (mut saved, mut controls) = ([12u64, 13, 14, 15], [0u32; 2]);
        let flags: u64;
        // SAFETY: this calls a C function, and stores to a local.
        unsafe {
            asm!(
                "call {}", "pushfq", "pop rax", sym call, clobber_abi("C"), out("rax") flags,
                inout("r12") saved[0], inout("r13") saved[1],
                inout("r14") saved[2], inout("r15") saved[3],
            );
            asm!("stmxcsr [{0}]", "fnstcw [{0} + 4]", in(reg) &raw mut controls);
        }
        assert_eq!(saved, [12, 13, 14, 15]);
        assert_eq!((flags & 0x40400, controls[0] & !0x3f, controls[1]), (0, 0x1f80, 0x37f));
    }

    #[test]
    fn every_entry_is_made_from_the_same_depth() {
        fn stack_at(depth: u32) -> u64 {
            if depth > 0 {
                return std::hint::black_box(stack_at(depth - 1));
            }
            let mut run = Run::new(0);
            clobbering().call(leaf::EENTER, &mut [0; 5], &mut run);
            run.user_data
        }
        assert_eq!(stack_at(0), stack_at(10));
        assert_eq!(stack_at(0) % 16, 8);
    }

    #[test]
    fn symbols_of_the_vdso_are_found() {
        let address = find_symbol(b"__vdso_time").unwrap();
        // SAFETY: this is the signature of `time`.
        let time = unsafe { std::mem::transmute::<u64, extern "C" fn(usize) -> i64>(address) };
        assert!(time(0) > 1_000_000_000);
        assert_eq!(find_symbol(b"__vdso_nothing"), None);
    }
}
