//! Follows the program's stack in a debug enclave. The host reads the unwinding tables: a wrong answer
//! can only give a wrong stack.

use crate::arch::lock::Mutex;
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::{monitors, process};
use alloc::{collections::BTreeMap, format};
use core::ops::Range;
use ratel_abi::ocall::{Op, area};
use ratel_abi::profile::{DEEPEST_STACK, Frame, base};
use ratel_core::context::Registers;
use ratel_core::memory::Prot;
use ratel_core::signal::Signal;
use ratel_core::signal_frame::UserContext;
use ratel_syscalls::ProgramMemory;

const MEMORY: GuestMemory = GuestMemory::Program;
const MOST_KNOWN: usize = 50_000;

static KNOWN: Mutex<BTreeMap<u64, Frame>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct Position {
    pc: u64,
    rsp: u64,
    rbp: u64,
    /// Otherwise `pc` is a return address, which may lie past the end of its function.
    is_exact: bool,
}

/// These addresses now hold other code.
pub fn forget(range: Range<u64>) {
    KNOWN.lock().extract_if(range, |_, _| true).for_each(drop);
}

fn frame_at(address: u64) -> Frame {
    if let Some(frame) = KNOWN.lock().get(&address) {
        return *frame;
    }
    let file =
        memory::lock().region(address).and_then(|(_, region)| region.backing.file().cloned());
    let (path, offset) = file
        .as_ref()
        .map_or((&[][..], address), |it| (&it.file.identity().path, it.offset_of(address)));
    Area::current().put(area::SERVICE, path);
    let is_known = host::request(Op::DescribeFrame, &[path.len() as u64, offset]) == 0;
    let frame = if is_known { Area::current().value(area::SERVICE) } else { Frame::default() };
    let mut known = KNOWN.lock();
    if known.len() >= MOST_KNOWN {
        known.clear();
    }
    known.insert(address, frame);
    frame
}

impl Position {
    fn of(registers: &Registers) -> Self {
        Self { pc: registers.rip, rsp: registers.rsp, rbp: registers.rbp, is_exact: true }
    }

    fn above(self, base: u64, size: i32, saved_rbp: i32) -> Option<Self> {
        let rsp = base.checked_add_signed(size.into()).filter(|rsp| *rsp > self.rsp)?;
        let word = |offset: i32| MEMORY.read_value(rsp.wrapping_add_signed(offset.into())).ok();
        let rbp = if saved_rbp == 0 { self.rbp } else { word(saved_rbp)? };
        Some(Self { pc: word(-8).filter(|pc| *pc != 0)?, rsp, rbp, is_exact: false })
    }

    fn caller(self, frame: Frame) -> Option<Self> {
        let is_code = |it: &Self| {
            memory::lock().region(it.pc).is_some_and(|(_, region)| region.prot.contains(Prot::EXEC))
        };
        match frame.base {
            base::RSP => self.above(self.rsp, frame.size, frame.saved_rbp),
            base::RBP => self.above(self.rbp, frame.size, frame.saved_rbp),
            base::SIGNAL => {
                Some(Self::of(&MEMORY.read_value::<UserContext>(self.rsp).ok()?.registers()))
            }
            // With no table, it is a leaf or keeps a frame pointer, or else the stack ends here.
            base::UNKNOWN => (self.above(self.rsp, 8, 0).filter(|it| self.is_exact && is_code(it)))
                .or_else(|| self.above(self.rbp, 16, -16).filter(is_code)),
            _ => None,
        }
    }
}

/// From the innermost: an address within each call, and what is known of it.
pub fn walk(registers: &Registers) -> impl Iterator<Item = (u64, Frame)> {
    let (mut position, mut last) = (Position::of(registers), None);
    let next = move || {
        position = last.map_or(Some(position), |frame| position.caller(frame))?;
        let address = position.pc - u64::from(!position.is_exact);
        Some((address, *last.insert(frame_at(address))))
    };
    core::iter::from_fn(next).take(DEEPEST_STACK)
}

pub fn is_shown_at(signal: Signal) -> bool {
    use linux_raw_sys::general::*;
    let is_crash = matches!(
        signal.number(),
        SIGQUIT | SIGILL | SIGTRAP | SIGABRT | SIGBUS | SIGFPE | SIGSEGV | SIGSYS
    );
    is_crash && process::settings().shows_backtrace
}

pub fn show(signal: Signal, registers: &Registers) {
    let name = ratel_abi::manifest::SIGNAL_NAMES[signal.index()];
    host::log(
        format!("{name} in thread {} of process {}, at:", process::tid(), process::pid())
            .as_bytes(),
    );
    for (depth, (address, _)) in walk(registers).enumerate() {
        monitors::log_with_place(format!("  #{depth} "), address);
    }
}
