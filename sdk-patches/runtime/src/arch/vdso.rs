//! The ELF image of the program's vDSO. To the runtime it is only data.

use core::arch::global_asm;
use core::mem::offset_of;
use linux_raw_sys::general::*;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_task::clocks::follower::{self as clock, Line};
use ratel_task::clocks::{LINE_OFFSET, SLOT_SIZE};

global_asm!(
    include_str!("vdso.s"),
    PAGE_SIZE = const PAGE_SIZE,
    SLOT_SIZE = const SLOT_SIZE,
    TICKS = const LINE_OFFSET as usize + offset_of!(Line, ticks),
    SPAN = const LINE_OFFSET as usize + offset_of!(Line, span),
    TIME = const LINE_OFFSET as usize + offset_of!(Line, time),
    RATE = const LINE_OFFSET as usize + offset_of!(Line, rate),
    FLOOR = const LINE_OFFSET as usize + offset_of!(Line, floor),
    CLOCKS = const clock::CLOCKS,
    FOLLOWED = const clock::FOLLOWED,
    SECOND = const clock::SECOND,
    COARSE_LAG = const clock::COARSE_LAG,
    REALTIME = const CLOCK_REALTIME,
    REALTIME_COARSE = const CLOCK_REALTIME_COARSE,
    CLOCK_GETTIME = const __NR_clock_gettime,
    GETTIMEOFDAY = const __NR_gettimeofday,
    TIME_CALL = const __NR_time,
);

unsafe extern "C" {
    static ratel_vdso: u8;
    static ratel_vdso_end: u8;
}

pub fn image() -> &'static [u8] {
    let (start, end) = (&raw const ratel_vdso, &raw const ratel_vdso_end);
    // SAFETY: the two symbols enclose constant bytes.
    unsafe { core::slice::from_raw_parts(start, end.addr() - start.addr()) }
}
