//! CPUID and RDTSC, which the translator rewrites into calls, and what happens if one slips by.

use crate::arch::cpu;
use alloc::collections::BTreeMap;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::config::defence;
use ratel_abi::ocall;
use ratel_platform::{Host, Mutex};
use ratel_sgx_arch::vector;
use ratel_x86::context::Registers;
use ratel_x86::cpuid::{self, Answer, Features};

/// More than any CPU has. Answers past these are not kept.
const MAX_CACHED_LEAVES: usize = 1024;

static EMULATED: AtomicU64 = AtomicU64::new(0);

/// How many the translator has left for [`emulate`].
pub fn emulated_so_far() -> u64 {
    EMULATED.load(Relaxed)
}

pub fn cpuid(host: &Host, leaf: u32, ecx: u32) -> Answer {
    static ANSWERS: Mutex<BTreeMap<(u32, u32), Answer>> = Mutex::new(BTreeMap::new());
    let subleaf = cpuid::subleaf(leaf, ecx);
    let mut answers = ANSWERS.lock(host);
    if let Some(answer) = answers.get(&(leaf, subleaf)) {
        return *answer;
    }
    let mut answer = host.ask(ocall::Cpuid { leaf, subleaf });
    if host.defends(defence::CPUID_CHECK) {
        let features = Features { xfrm: host.xfrm(), xcr0: cpu::xcr0() };
        answer = cpuid::sanitize(leaf, subleaf, answer, features)
            .unwrap_or_else(|| host.lied(format_args!("CPUID leaf {leaf:#x}")));
    }
    if answers.len() < MAX_CACHED_LEAVES {
        answers.insert((leaf, subleaf), answer);
    }
    answer
}

/// The counter and TSC_AUX. Like every clock, they are the host's word.
pub fn timestamp(host: &Host) -> (u64, u32) {
    if host.is_sgx2() {
        return cpu::timestamp();
    }
    let [counter, aux] = host.ask(ocall::Timestamp {});
    (counter, aux as u32)
}

/// Deals with a #UD at `code`. Gives the exception that the instruction raises outside an enclave,
/// or `None` if it has been emulated.
pub fn emulate(host: &Host, code: &[u8], registers: &mut Registers) -> Option<u8> {
    let set_counter = |registers: &mut Registers| {
        let (counter, aux) = timestamp(host);
        (registers.rax, registers.rdx) = (counter & 0xffff_ffff, counter >> 32);
        u64::from(aux)
    };
    registers.rip += match code {
        [0x0f, 0xa2, ..] => {
            let answer = cpuid(host, registers.rax as u32, registers.rcx as u32).map(u64::from);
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
            host.abort(format_args!("the enclave stopped at a SYSCALL that was not rewritten"))
        }
        [0xcc, ..] => {
            registers.rip += 1;
            return Some(vector::BP);
        }
        _ => return Some(vector::UD),
    };
    EMULATED.fetch_add(1, Relaxed);
    None
}
