//! The gate, through which the translator calls the runtime with the Linux syscall ABI:
//!
//! ```text
//! again:  lea rcx, [rip + after]
//!         jmp qword ptr fs:[0]
//!         jmp short again         ; at after - 2, so that rewinding by 2 restarts the call
//! after:
//! ```
//!
//! It uses no stack and changes only RAX, RCX and R11. The numbers below are calls of its own,
//! which the program cannot make.

const BASE: u64 = 0x5241_0000;

/// `(leaf, subleaf, out: *mut [u32; 4])`: EAX, EBX, ECX and EDX.
pub const CPUID: u64 = BASE;

/// `(name: *const c_char)`: the value of one of the translator's own variables, or null.
pub const GETENV: u64 = BASE + 1;

/// `(aux: *mut u32)`: the time-stamp counter. RDTSCP's ECX goes to `aux` unless that is null.
pub const TIMESTAMP: u64 = BASE + 2;

/// `(call: *mut ProgramCall)`: the program is about to make this call. Returns [`verdict`] bits.
pub const PROGRAM_CALL: u64 = BASE + 3;

/// `(result)`: what the program got for the call last announced.
pub const PROGRAM_RESULT: u64 = BASE + 4;

/// `(name: *const c_char)`: the program used something that Ratel refuses, such as `int 0x80`.
pub const UNSUPPORTED: u64 = BASE + 5;

/// `(pc: *mut u64, fs_base: *mut u64, gs_base: *mut u64)`: this thread is ready for the program's
/// signals. During a call that the translator takes no part in, `*pc` is where the program goes on,
/// and the runtime may change it and every register. During other calls it is 0.
pub const THREAD_READY: u64 = BASE + 6;

/// `(context: *mut ucontext_t, info: *const siginfo_t)`: the translator has worked out the
/// program's state after a fault or a [`STOP_REQUEST`]. Nonzero if the runtime has changed the
/// context.
pub const PROGRAM_STATE: u64 = BASE + 7;

/// The translator has emptied its queue of signals, and may have dropped a [`STOP_REQUEST`]
/// meanwhile.
pub const SIGNALS_DRAINED: u64 = BASE + 8;

/// The call through which a redirected program brings all its registers to the runtime.
pub const TAKE_SIGNALS: u64 = BASE + 9;

/// Nonzero if the `clone` or exit last announced begins or ends a thread that the translator knows
/// of. It takes no part in those that begin or end a child process.
pub const CHANGES_THREADS: u64 = BASE + 10;

/// `(range: *mut [u64; 2])`: the next range whose code or rights have changed without the
/// translator. Returns 0 if there is none. The runtime says that there are some by setting the
/// byte after the word of [`THREAD_READY`].
pub const CHANGED_MEMORY: u64 = BASE + 11;

/// `(monitor: *const c_char, what: *const c_char, pc, stops)`: the program's instruction at `pc`
/// breaks a monitor's rule. If `stops` is nonzero, the process dies of SIGSYS, and the call does
/// not return. Otherwise the same report is made only once.
pub const VIOLATION: u64 = BASE + 12;

/// `(target, kind, block, rsp)`: the program is about to run code above its own area, after a
/// [`transfer`] from the block that starts at `block`, or 0. Nonzero if it is to fault instead.
pub const FOREIGN_TARGET: u64 = CHANGED_MEMORY + 2;

/// `(steps: *const Step, plans: *mut Plan, count)`: fills in a plan for each step, and returns the
/// mask. See [`crate::isolation`].
pub const PLAN_CHECKS: u64 = BASE + 14;

/// The address of the code that makes [`TAKE_SIGNALS`], or 0 if the [`short`] gate is not to be
/// used.
pub const SIGNAL_TRAMPOLINE: u64 = BASE + 15;

/// Nonzero if RDTSC and RDTSCP are legal in this enclave.
pub const HAS_TIMESTAMP: u64 = BASE + 16;

/// Nonzero if translated code is to add the instructions that it runs to the word at
/// `fs:[INSTRUCTIONS_OFFSET]`.
pub const COUNTS_INSTRUCTIONS: u64 = BASE + 17;
pub const INSTRUCTIONS_OFFSET: u64 = 64;

/// `(code, pc, out: *mut Opaque)`: describes an instruction that the translator cannot decode.
/// Returns 0 if it is not [an opaque one](crate::opaque) either.
pub const DESCRIBE_OPAQUE: u64 = BASE + 18;

/// `(address, out: *mut [u64; 3])`: the start, end and `PROT_` bits of the mapping there, or the
/// bounds of free memory from there on, and [`UNMAPPED`]. Returns 0 if only the list of maps can
/// tell.
pub const MEMORY_AT: u64 = BASE + 32;
pub const UNMAPPED: u64 = u64::MAX;

/// Nonzero if the run has a debugger.
pub const IS_DEBUGGED: u64 = BASE + 33;

/// `(registers: *const Registers, has_stepped)`, with the registers in DynamoRIO's order: the
/// program is about to enter the code cache. The translator asks only while the second byte after
/// the word of [`THREAD_READY`] is set. Gives 0, [`STEP`], or an address to go to instead.
pub const NEXT_INSTRUCTION: u64 = BASE + 34;
/// The translator is to run one instruction, and to ask again.
pub const STEP: u64 = 1;

/// `(pc)`: the first breakpoint from there on, or [`NO_BREAKPOINT`].
pub const NEXT_BREAKPOINT: u64 = BASE + 35;
pub const NO_BREAKPOINT: u64 = 1 << 62;

/// `(index, out: *mut Watchpoint)`: returns 0 if there are not so many.
pub const WATCHPOINT: u64 = BASE + 36;

/// `(registers: *const Registers)`: the next instruction may be at a breakpoint, or touch a
/// watchpoint. If the result is nonzero, the thread must leave the code cache before it.
pub const CHECK_POINTS: u64 = BASE + 37;

/// `(pc)`: the code there has changed since it was translated. Returns 0 if nobody wants to know.
pub const CODE_CHANGED: u64 = BASE + 38;

/// The short gate, through which translated code brings the program's calls without the translator:
///
/// ```text
///         mov r11, PC_AFTER_THE_CALL
///         lea rcx, [rip + made]
///         jmp qword ptr fs:[OFFSET]
///         jmp short diverted      ; goes on at the address that SIGNAL_TRAMPOLINE gives
///         jmp short declined      ; makes the call through the translator
/// made:
/// ```
pub mod short {
    pub const OFFSET: u64 = 56;

    // How far before `made` the runtime returns.
    pub const MADE: u64 = 0;
    pub const DECLINED: u64 = 2;
    pub const DIVERTED: u64 = 4;
}

pub mod transfer {
    /// A direct branch, or none.
    pub const OTHER: u64 = 0;
    pub const RETURN: u64 = 1;
    pub const INDIRECT_CALL: u64 = 2;
    pub const INDIRECT_JUMP: u64 = 3;
}

/// The signal with which the runtime asks the translator for [`PROGRAM_STATE`]: SIGURG.
pub const STOP_REQUEST: u64 = 23;

#[repr(C)]
pub struct ProgramCall {
    pub number: u64,
    pub args: [u64; 6],
    pub pc: u64,
    pub result: i64,
}

pub mod verdict {
    /// The translator must not act on the call: the program gets `result`.
    pub const ANSWERED: u64 = 1;
    /// The runtime wants [`super::PROGRAM_RESULT`], whoever answers the call.
    pub const WANTS_RESULT: u64 = 2;
}
