//! gdb's protocol has numbers of its own for signals.

use ratel_abi::debugger::Reason;

const UNKNOWN: u32 = 143;

/// For Linux's signals from 0 on.
#[rustfmt::skip]
const STANDARD: [u32; 32] = [
    0, 1, 2, 3, 4, 5, 6, 10, 8, 9, 30, 11, 31, 13, 14, 15,
    UNKNOWN, 20, 19, 17, 18, 21, 22, 16, 24, 25, 26, 27, 28, 23, 32, 12,
];

pub fn to_gdb(signal: u32) -> u32 {
    match signal {
        0..32 => STANDARD[signal as usize],
        32 => 77,
        33..64 => signal + 12,
        64 => 78,
        _ => UNKNOWN,
    }
}

/// 0 if Linux has no such signal.
pub fn from_gdb(number: u32) -> u32 {
    (1..=64).find(|signal| to_gdb(*signal) == number).unwrap_or(0)
}

/// What Linux has for a thread that has stopped for no signal of the program's.
pub fn info_for(reason: &Reason) -> [i32; 32] {
    let (number, code) = match reason {
        Reason::Interrupted => (libc::SIGINT, libc::SI_KERNEL),
        Reason::Stepped => (libc::SIGTRAP, libc::TRAP_TRACE),
        Reason::Watchpoint(_) => (libc::SIGTRAP, libc::TRAP_HWBKPT),
        _ => (libc::SIGTRAP, libc::SI_KERNEL),
    };
    let mut info = [0; 32];
    (info[0], info[2]) = (number, code);
    info
}
