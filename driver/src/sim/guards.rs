//! The kernel's per-thread switches that make a thread as restricted as an enclave.

use std::arch::x86_64::{__cpuid_count, __rdtscp};
use std::ops::Range;
use std::sync::OnceLock;

use libc::{REG_RAX, REG_RBX, REG_RCX, REG_RDX, REG_RIP};

use crate::confine::keys::{self, Key};
use crate::processor::has_protection_keys;
use crate::signals::is_at;

const ARCH_SET_CPUID: u64 = 0x1012;
const PR_SET_SYSCALL_USER_DISPATCH: u64 = 59;

/// Which of the switches work here.
pub struct Support {
    /// The one protection key of all simulated enclaves.
    pub key: Option<Key>,
    pub pkru: bool,
    pub syscall_dispatch: bool,
    pub cpuid_faulting: bool,
    pub tsc_faulting: bool,
}

impl Support {
    /// The probes turn each switch off, so they must run before any thread turns one on.
    pub fn get() -> &'static Self {
        static SUPPORT: OnceLock<Support> = OnceLock::new();
        SUPPORT.get_or_init(|| Self {
            key: Key::allocate(),
            pkru: has_protection_keys(),
            syscall_dispatch: stop_syscall_dispatch(),
            cpuid_faulting: set_cpuid_faulting(false),
            tsc_faulting: set_tsc_faulting(false),
        })
    }
}

/// For before confinement takes all the keys that are left.
pub fn take_enclave_key() {
    Support::get();
}

pub fn set_cpuid_faulting(on: bool) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, u64::from(!on)) == 0 }
}

pub fn set_tsc_faulting(on: bool) -> bool {
    let mode = if on { libc::PR_TSC_SIGSEGV } else { libc::PR_TSC_ENABLE };
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_TSC, mode as u64) == 0 }
}

/// Makes system calls from outside `exempt` raise SIGSYS while `selector` is 1.
///
/// # Safety
/// `selector` must stay valid until [`stop_syscall_dispatch`].
pub unsafe fn start_syscall_dispatch(exempt: Range<u64>, selector: *const u8) -> bool {
    let (start, length) = (exempt.start, exempt.end - exempt.start);
    // SAFETY: the caller keeps `selector` alive.
    unsafe {
        libc::syscall(libc::SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, 1u64, start, length, selector)
            == 0
    }
}

pub fn stop_syscall_dispatch() -> bool {
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::syscall(libc::SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, 0u64, 0u64, 0u64, 0u64) == 0
    }
}

/// Runs a CPUID, RDTSC or RDTSCP on which host code faulted. Returns whether it was one.
pub fn emulate_for_host(registers: &mut [i64; 23]) -> bool {
    let mut results = [None; 4];
    let length = if is_at(registers, &[0x0f, 0xa2]) && set_cpuid_faulting(false) {
        let (leaf, subleaf) = (registers[REG_RAX as usize], registers[REG_RCX as usize]);
        let answer = __cpuid_count(leaf as u32, subleaf as u32);
        set_cpuid_faulting(true);
        results = [answer.eax, answer.ebx, answer.ecx, answer.edx].map(Some);
        2
    } else {
        let with_processor = is_at(registers, &[0x0f, 0x01, 0xf9]);
        if !((with_processor || is_at(registers, &[0x0f, 0x31])) && set_tsc_faulting(false)) {
            return false;
        }
        let mut processor = 0;
        // SAFETY: every CPU with FSGSBASE has RDTSCP, and the pointer is to a local.
        let time = unsafe { __rdtscp(&mut processor) };
        set_tsc_faulting(true);
        results[0] = Some(time as u32);
        results[2] = with_processor.then_some(processor);
        results[3] = Some((time >> 32) as u32);
        2 + i64::from(with_processor)
    };
    for (register, result) in [REG_RAX, REG_RBX, REG_RCX, REG_RDX].into_iter().zip(results) {
        if let Some(value) = result {
            registers[register as usize] = value.into();
        }
    }
    registers[REG_RIP as usize] += length;
    true
}

/// Lets this thread reach enclave memory until dropped.
pub struct OpenKey {
    host_pkru: u32,
}

impl OpenKey {
    pub fn new() -> Self {
        // SAFETY: the kernel has enabled protection keys.
        let host_pkru = if Support::get().pkru { unsafe { keys::read_pkru() } } else { 0 };
        let open = Self { host_pkru };
        open.reopen();
        open
    }

    pub fn host_pkru(&self) -> u32 {
        self.host_pkru
    }

    /// Loads the host's PKRU, with the enclave's key open too.
    pub fn reopen(&self) {
        write_pkru(self.host_pkru & !enclave_key_bits());
    }
}

/// The bits of PKRU that close enclave memory.
pub fn enclave_key_bits() -> u32 {
    Support::get().key.map_or(0, Key::bits)
}

impl Drop for OpenKey {
    fn drop(&mut self) {
        write_pkru(self.host_pkru);
    }
}

fn write_pkru(pkru: u32) {
    if Support::get().pkru {
        // SAFETY: the kernel has enabled protection keys, and callers leave key 0 open.
        unsafe { keys::write_pkru(pkru) };
    }
}
