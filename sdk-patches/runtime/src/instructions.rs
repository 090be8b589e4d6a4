//! CPUID and RDTSC, which the translator rewrites into calls, and what happens if one slips by.

use crate::arch::cpu;
use crate::arch::lock::Mutex;
use crate::host::{self, Area};
use crate::{enclave, report};
use alloc::collections::BTreeMap;
use ratel_abi::config::defence;
use ratel_abi::ocall::{Op, area};
use ratel_core::context::Registers;
use ratel_core::cpuid::{self, Answer, Features};
use ratel_sgx_arch::vector;

/// More than any CPU has. Answers past these are not kept.
const MAX_CACHED_LEAVES: usize = 1024;

pub fn cpuid(leaf: u32, ecx: u32) -> Answer {
    static ANSWERS: Mutex<BTreeMap<(u32, u32), Answer>> = Mutex::new(BTreeMap::new());
    let subleaf = cpuid::subleaf(leaf, ecx);
    let mut answers = ANSWERS.lock();
    if let Some(answer) = answers.get(&(leaf, subleaf)) {
        return *answer;
    }
    host::request(Op::Cpuid, &[leaf.into(), subleaf.into()]);
    let mut answer = Area::current().value(area::SERVICE);
    if enclave::defends(defence::CPUID_CHECK) {
        let features = Features { xfrm: enclave::xfrm(), xcr0: cpu::xcr0() };
        answer = cpuid::sanitize(leaf, subleaf, answer, features)
            .unwrap_or_else(|| host::lied(format_args!("CPUID leaf {leaf:#x}")));
    }
    if answers.len() < MAX_CACHED_LEAVES {
        answers.insert((leaf, subleaf), answer);
    }
    answer
}

/// The counter and TSC_AUX. Like every clock, they are the host's word.
pub fn timestamp() -> (u64, u32) {
    if enclave::is_sgx2() {
        return cpu::timestamp();
    }
    host::request(Op::Timestamp, &[]);
    let [counter, aux]: [u64; 2] = Area::current().value(area::SERVICE);
    (counter, aux as u32)
}

/// Deals with a #UD at `code`. Gives the exception that the instruction raises outside an enclave,
/// or `None` if it has been emulated.
pub fn emulate(code: &[u8], registers: &mut Registers) -> Option<u8> {
    let set_counter = |registers: &mut Registers| {
        let (counter, aux) = timestamp();
        (registers.rax, registers.rdx) = (counter & 0xffff_ffff, counter >> 32);
        u64::from(aux)
    };
    registers.rip += match code {
        [0x0f, 0xa2, ..] => {
            let answer = cpuid(registers.rax as u32, registers.rcx as u32).map(u64::from);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer;
            2
        }
        [0x0f, 0x31, ..] => {
            set_counter(registers);
            2
        }
        [0x0f, 0x01, 0xf9, ..] => {
            registers.rcx = set_counter(registers);
            3
        }
        [0x0f, 0x05, ..] => {
            host::abort(format_args!("the enclave stopped at a SYSCALL that was not rewritten"))
        }
        [0xcc, ..] => {
            registers.rip += 1;
            return Some(vector::BP);
        }
        _ => return Some(vector::UD),
    };
    report::count_stray_instruction();
    None
}
