//! Whether this machine can confine an enclave.

use std::arch::naked_asm;
use std::io;
use std::mem::offset_of;
use std::sync::OnceLock;

use super::keys::Keys;
use super::rseq;
use crate::Finding;
use crate::processor::has_protection_keys;
use crate::signals::{self, Action, Context, SignalStack};

#[derive(Clone, Copy)]
pub struct Missing {
    pub cause: &'static str,
    pub help: &'static str,
}

const SWITCHED_OFF: Missing = Missing {
    cause: "RATEL_SIM asks for a machine without protection keys",
    help: "take `no-pkeys` out of RATEL_SIM",
};
const NO_KEYS: Missing = Missing {
    cause: "this machine lacks protection keys",
    help: "use a CPU and kernel with protection keys (`ospke` in /proc/cpuinfo), and let a virtual \
           machine see them",
};
const OLD_KERNEL: Missing = Missing {
    cause: "this kernel cannot deliver a signal to a thread whose protection key 0 is closed",
    help: "use a current release of Linux 6.12 or later",
};
const RSEQ_STAYS: Missing = Missing {
    cause: "the thread's restartable sequence cannot be unregistered",
    help: "set GLIBC_TUNABLES=glibc.pthread.rseq=0, and let a sandbox allow the `rseq` call",
};
const NO_PROBE: Missing = Missing {
    cause: "the process that tests the kernel for it cannot be started",
    help: "raise `ulimit -u`, and let a sandbox allow `clone` and `wait4`",
};
const KEYS_REFUSED: Missing = Missing {
    cause: "Linux gives this process fewer than three protection keys",
    help: "let a sandbox allow `pkey_alloc`, and preload no library that takes keys",
};

/// The exit statuses of the probe.
const WORKS: i32 = 0;
const CANNOT_LEAVE_RSEQ: i32 = 2;

pub fn check(switched_off: bool) -> Result<(), Missing> {
    static KERNEL: OnceLock<Result<(), Missing>> = OnceLock::new();
    if switched_off {
        Err(SWITCHED_OFF)
    } else if !has_protection_keys() {
        Err(NO_KEYS)
    } else {
        *KERNEL.get_or_init(|| match try_in_child() {
            Ok(Some(WORKS)) => Ok(()),
            Ok(Some(CANNOT_LEAVE_RSEQ)) => Err(RSEQ_STAYS),
            Ok(_) => Err(OLD_KERNEL),
            Err(_) => Err(NO_PROBE),
        })
    }
}

pub fn take_keys() -> Result<&'static Keys, Missing> {
    Keys::take().ok_or(KEYS_REFUSED)
}

pub fn finding(switched_off: bool) -> Finding {
    let remedy =
        check(switched_off).err().map(|missing| format!("{}: {}", missing.cause, missing.help));
    let description = "--confine can close the host's memory to the enclave";
    Finding { name: "confinement", description, ok: remedy.is_none(), remedy }
}

/// A kernel that cannot write the signal frame kills the process, so a child takes the risk. Gives
/// its exit status, if it exits.
fn try_in_child() -> io::Result<Option<i32>> {
    let stack = SignalStack::new()?;
    let mask = signals::swap_mask(!0);
    // SAFETY: this is a `fork` that sends no SIGCHLD, and the child makes only system calls.
    let child = unsafe { libc::syscall(libc::SYS_clone, 0u64, 0u64, 0u64, 0u64, 0u64) };
    if child == 0 {
        let status = take_a_signal(&stack);
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(status) }
    }
    let mut status = 0;
    let waited = crate::device::check(child).and_then(|()| {
        // SAFETY: the pointer is to a local.
        crate::device::check(unsafe { libc::waitpid(child as i32, &mut status, libc::__WCLONE) })
    });
    signals::swap_mask(mask);
    waited.map(|()| libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status)))
}

fn take_a_signal(stack: &SignalStack) -> i32 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0u64) };
    if !rseq::leave() {
        return CANNOT_LEAVE_RSEQ;
    }
    let action = Action::new(skip_ud2, signals::sigreturn, libc::SA_ONSTACK, !0);
    let is_ready = stack.install().and_then(|()| action.set(libc::SIGILL)).is_ok();
    signals::swap_mask(!(1 << (libc::SIGILL - 1)));
    // SAFETY: `check` found protection keys, and the handler skips the fault.
    if is_ready && unsafe { fault_with_all_keys_closed() } == u32::MAX { WORKS } else { 1 }
}

/// Gives PKRU as it is after the handler: some kernels deliver the signal but lose that.
#[unsafe(naked)]
unsafe extern "C" fn fault_with_all_keys_closed() -> u32 {
    naked_asm!(
        "xor ecx, ecx; xor edx, edx; mov eax, -1; wrpkru",
        "ud2",
        "rdpkru; mov esi, eax; xor eax, eax; wrpkru; mov eax, esi",
        "ret",
    )
}

#[unsafe(naked)]
unsafe extern "C" fn skip_ud2() {
    naked_asm!(
        "add qword ptr [rdx + {rip}], 2",
        "ret",
        rip = const offset_of!(Context, registers) + 8 * libc::REG_RIP as usize,
    )
}
