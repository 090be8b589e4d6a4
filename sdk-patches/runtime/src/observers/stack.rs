//! Follows the program's stack in a debug enclave. The host reads the unwinding tables: a wrong
//! answer can only give a wrong stack.

use crate::translator::log_with_place;
use alloc::{collections::BTreeMap, format};
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::ocall::DescribeFrame;
use ratel_abi::profile::{DEEPEST_STACK, Frame, base};
use ratel_mm::map::Prot;
use ratel_platform::Mutex;
use ratel_syscalls::ProgramMemory;
use ratel_task::signals::{Signal, frame::UserContext};
use ratel_task::{Observer, Task};
use ratel_x86::context::Registers;

const MOST_KNOWN: usize = 50_000;

/// How far above a call a function of the perf map's is looked for.
const DEEPEST_CALLER: usize = 32;
const DEEPEST_BACKTRACE: usize = 64;
/// `add rsp, 8` and `ret`: the end of CPython's trampolines, which keep no frame pointer.
const POP_AND_RETURN: [u8; 5] = [0x48, 0x83, 0xc4, 0x08, 0xc3];

/// Those in generated code have the count of [`MAP_WRITES`] for which they hold.
static KNOWN: Mutex<BTreeMap<u64, (Frame, Option<u64>)>> = Mutex::new(BTreeMap::new());
static MAP_WRITES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
struct Position {
    pc: u64,
    rsp: u64,
    rbp: u64,
    /// Otherwise `pc` is a return address, which may lie past the end of its function.
    is_exact: bool,
}

/// These addresses now hold other code.
pub fn forget(task: Task, range: Range<u64>) {
    KNOWN.lock(task.host).extract_if(range, |_, _| true).for_each(drop);
}

/// The program has written to a perf map, so an address may now belong to another function.
pub fn forget_generated() {
    MAP_WRITES.fetch_add(1, Relaxed);
}

/// Also says whether the code is generated.
fn frame_at(task: Task, address: u64) -> (Frame, bool) {
    let writes = MAP_WRITES.load(Relaxed);
    if let Some((frame, since)) = KNOWN.lock(task.host).get(&address)
        && since.is_none_or(|since| since == writes)
    {
        return (*frame, since.is_some());
    }
    let file = task
        .kernel
        .space
        .lock()
        .region(address)
        .and_then(|(_, region)| region.backing.file().cloned())
        .filter(|it| !it.file.identity().path.starts_with(b"/memfd:"));
    let (path, offset) = file
        .as_ref()
        .map_or((&[][..], address), |it| (&it.file.identity().path, it.offset_of(address)));
    let described = task.host.fetch(DescribeFrame { path_length: task.host.put(path), offset });
    let frame = described.map(|(_, frame)| frame).unwrap_or_default();
    let mut known = KNOWN.lock(task.host);
    if known.len() >= MOST_KNOWN {
        known.clear();
    }
    known.insert(address, (frame, file.is_none().then_some(writes)));
    (frame, file.is_none())
}

pub fn place_at(task: Task, address: u64) -> u32 {
    frame_at(task, address).0.place
}

/// The place to which a call is charged: the first above the C library, or in a program that writes
/// a perf map, the first in generated code.
pub fn caller(task: Task, registers: &Registers) -> u32 {
    let (mut native, mut last, has_map) = (None, 0, MAP_WRITES.load(Relaxed) != 0);
    for (depth, (address, frame)) in walk(task, registers).enumerate() {
        // The vDSO is in no file either.
        if has_map && depth > 0 && frame.base == base::UNKNOWN && frame_at(task, address).1 {
            return frame.place;
        }
        (native, last) = (native.or((frame.is_in_libc == 0).then_some(frame.place)), frame.place);
        if native.is_some() && (!has_map || depth >= DEEPEST_CALLER) {
            break;
        }
    }
    native.unwrap_or(last)
}

impl Position {
    fn of(registers: &Registers) -> Self {
        Self { pc: registers.rip, rsp: registers.rsp, rbp: registers.rbp, is_exact: true }
    }

    fn above(self, task: Task, base: u64, size: i32, saved_rbp: i32) -> Option<Self> {
        let rsp = base.checked_add_signed(size.into()).filter(|rsp| *rsp > self.rsp)?;
        let word =
            |offset: i32| task.memory().read_value(rsp.wrapping_add_signed(offset.into())).ok();
        let rbp = if saved_rbp == 0 { self.rbp } else { word(saved_rbp)? };
        Some(Self { pc: word(-8).filter(|pc| *pc != 0)?, rsp, rbp, is_exact: false })
    }

    fn caller(self, task: Task, frame: Frame) -> Option<Self> {
        let is_code = |it: &Self| {
            task.kernel
                .space
                .lock()
                .region(it.pc)
                .is_some_and(|(_, region)| region.prot.contains(Prot::EXEC))
        };
        match frame.base {
            base::RSP => self.above(task, self.rsp, frame.size, frame.saved_rbp),
            base::RBP => self.above(task, self.rbp, frame.size, frame.saved_rbp),
            base::SIGNAL => {
                Some(Self::of(&task.memory().read_value::<UserContext>(self.rsp).ok()?.registers()))
            }
            base::UNKNOWN if task.memory().read_value(self.pc) == Ok(POP_AND_RETURN) => {
                self.above(task, self.rsp, 16, 0)
            }
            // With no table, it is a leaf or keeps a frame pointer, or else the stack ends here.
            base::UNKNOWN => {
                (self.above(task, self.rsp, 8, 0).filter(|it| self.is_exact && is_code(it)))
                    .or_else(|| self.above(task, self.rbp, 16, -16).filter(is_code))
            }
            _ => None,
        }
    }
}

/// From the innermost: an address within each call, and what is known of it.
pub fn walk(task: Task, registers: &Registers) -> impl Iterator<Item = (u64, Frame)> {
    let (mut position, mut last) = (Position::of(registers), None);
    let next = move || {
        position = last.map_or(Some(position), |frame| position.caller(task, frame))?;
        let address = position.pc - u64::from(!position.is_exact);
        Some((address, *last.insert(frame_at(task, address).0)))
    };
    core::iter::from_fn(next).take(DEEPEST_STACK)
}

/// Shows where a program crashed.
pub struct Backtrace;

impl Observer for Backtrace {
    fn wants_fatal_signal(&self, signal: Signal) -> bool {
        use linux_raw_sys::general::*;
        matches!(
            signal.number(),
            SIGQUIT | SIGILL | SIGTRAP | SIGABRT | SIGBUS | SIGFPE | SIGSEGV | SIGSYS
        )
    }

    fn on_fatal_signal(&self, task: Task, signal: Signal, registers: &Registers) {
        let name = ratel_abi::manifest::SIGNAL_NAMES[signal.index()];
        task.host.log(
            format!("{name} in thread {} of process {}, at:", task.tid(), task.pid()).as_bytes(),
        );
        for (depth, (address, _)) in walk(task, registers).take(DEEPEST_BACKTRACE).enumerate() {
            log_with_place(task, format!("  #{depth} "), address);
        }
    }
}
