//! The notes of an ELF core, in the order and the layouts that Linux uses.

use super::xsave;
use ratel_abi::core_dump::{Mapping, Process};
use ratel_abi::debugger::Registers;
use ratel_sgx_arch::PAGE_SIZE;
use zerocopy::IntoBytes;

const NT_PRSTATUS: u32 = 1;
const NT_PRFPREG: u32 = 2;
const NT_PRPSINFO: u32 = 3;
const NT_AUXV: u32 = 6;
const NT_X86_XSTATE: u32 = 0x202;
const NT_SIGINFO: u32 = 0x5349_4749;
const NT_FILE: u32 = 0x4649_4c45;

pub const USER_CODE: u64 = 0x33;
pub const USER_DATA: u64 = 0x2b;

#[derive(Default)]
pub struct Notes(pub Vec<u8>);

/// A structure of this size, with bytes at these offsets.
fn structure(size: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut all = vec![0; size];
    fields.iter().for_each(|(at, bytes)| all[*at..][..bytes.len()].copy_from_slice(bytes));
    all
}

/// `struct user_regs_struct`
fn general(registers: &Registers) -> [u64; 27] {
    let [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, flags, rip] =
        registers.general;
    let ([fs_base, gs_base], orig_rax) = (registers.bases, registers.orig_rax as u64);
    [
        r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, orig_rax, rip,
        USER_CODE, flags, rsp, USER_DATA, fs_base, gs_base, 0, 0, 0, 0,
    ]
}

impl Notes {
    fn add(&mut self, kind: u32, contents: &[u8]) {
        let owner: &[u8] = if kind == NT_X86_XSTATE { b"LINUX\0" } else { b"CORE\0" };
        self.0.extend([owner.len() as u32, contents.len() as u32, kind].as_bytes());
        for part in [owner, contents] {
            self.0.extend(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }

    pub fn add_thread(&mut self, process: &Process, tid: i32, blocked: u64, registers: &Registers) {
        let (signal, image) = (process.signal[0] as u16, xsave::unpack(registers));
        let (general, has_fpu) = (general(registers), 1u32);
        let status = [
            (0, signal.as_bytes()),
            (12, signal.as_bytes()),
            (24, blocked.as_bytes()),
            (32, tid.as_bytes()),
            (112, general.as_bytes()),
            (328, has_fpu.as_bytes()),
        ];
        let is_first = self.0.is_empty();
        self.add(NT_PRSTATUS, &structure(336, &status));
        if is_first {
            self.add_process(process);
        }
        self.add(NT_PRFPREG, &image[..512]);
        self.add(NT_X86_XSTATE, &image[..xsave::size(registers)]);
    }

    fn add_process(&mut self, process: &Process) {
        let name = process.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        let line =
            process.arguments.iter().take(79).map(|byte| if *byte == 0 { b' ' } else { *byte });
        let line = Vec::from_iter(line);
        let fields = [
            (1, &b"R"[..]),
            (16, process.uid.as_bytes()),
            (24, process.pid.as_bytes()),
            (40, &name[..name.len().min(15)]),
            (56, &line),
        ];
        self.add(NT_PRPSINFO, &structure(136, &fields));
        self.add(NT_SIGINFO, process.signal.as_bytes());
        self.add(NT_AUXV, process.auxiliary.as_bytes());
    }

    pub fn add_files(&mut self, mappings: &[Mapping]) {
        let (mut words, mut names) = (vec![0, PAGE_SIZE], Vec::new());
        for Mapping { start, size, file, .. } in mappings {
            if let Some((path, offset)) = file {
                words[0] += 1;
                words.extend([*start, start.wrapping_add(*size), offset / PAGE_SIZE]);
                names.extend([&path[..], b"\0"].concat());
            }
        }
        self.add(NT_FILE, &[words.as_bytes(), &names].concat());
    }
}
