//! What translated code calls in place of an instruction.
//!
//! Those that can refuse their operand take it in RCX, and leave 0 there to accept it.
#![forbid(unsafe_code)]

use crate::dr::{Register, Thread};
use crate::gate;
use linux_raw_sys::errno::ENOSYS;

// Linux's descriptors that user code can load, with the requested privilege at 3.
const USER32_CODE: u16 = 0x23;
const USER_DATA: u16 = 0x2b;
const USER_CODE: u16 = 0x33;
const CPU_NUMBER: u16 = 0x7b;
const NULL_SELECTOR: u16 = 0x03;

pub extern "C" fn cpuid() {
    Thread::current().edit_registers(|registers| {
        let answer = gate::cpuid(registers.rax as u32, registers.rcx as u32);
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
    });
}

pub extern "C" fn rdtsc() {
    Thread::current().edit_registers(|registers| {
        (registers.rdx, registers.rax) = halves(gate::timestamp(None));
    });
}

pub extern "C" fn rdtscp() {
    Thread::current().edit_registers(|registers| {
        let mut aux = 0;
        (registers.rdx, registers.rax) = halves(gate::timestamp(Some(&mut aux)));
        registers.rcx = aux.into();
    });
}

fn halves(value: u64) -> (u64, u64) {
    (value >> 32, value & 0xffff_ffff)
}

pub extern "C" fn int_0x80() {
    gate::report_unsupported(c"int 0x80");
    Thread::current().edit_registers(|registers| registers.rax = u64::from(ENOSYS).wrapping_neg());
}

pub extern "C" fn write_base(segment: Register) {
    let thread = Thread::current();
    thread.edit_registers(|registers| {
        let base = registers.rcx;
        let canonical = matches!(base as i64 >> 47, 0 | -1);
        if canonical {
            thread.set_base(segment, base);
        }
        registers.rcx = u64::from(!canonical);
    });
}

pub extern "C" fn load_selector(segment: Register) {
    let thread = Thread::current();
    thread.edit_registers(|registers| {
        let selector = registers.rcx as u16;
        let valid = if segment == Register::SS {
            selector == USER_DATA
        } else {
            [NULL_SELECTOR, USER32_CODE, USER_DATA, USER_CODE, CPU_NUMBER].contains(&(selector | 3))
        };
        if valid && segment != Register::SS {
            thread.set_selector(segment, selector);
            if segment == Register::FS || segment == Register::GS {
                thread.set_base(segment, 0);
            }
        }
        registers.rcx = u64::from(!valid);
    });
}
