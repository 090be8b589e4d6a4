//! Host signal handlers that may interrupt an enclave.

use std::arch::{asm, naked_asm};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use libc::{siginfo_t, ucontext_t};
use ratel_sgx_arch::{PAGE_SIZE, leaf};

use crate::confine::{keys, stub};
use crate::device::{check, errno};
use crate::mapping::Stack;
use crate::{Backend, Platform, sim};

/// The signals by which the simulator and confined entries regain control. A thread that has entered
/// an enclave, or was started by one that has, must never block or ignore them.
pub const FAULT_SIGNALS: [i32; 6] =
    [libc::SIGILL, libc::SIGTRAP, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV, libc::SIGSYS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterSignal {
    Resume,
    /// If the enclave was running, make `enter` return `Exit::Interrupted`.
    Interrupt,
}

/// Runs as host code with every signal blocked, so it must not use CPUID or RDTSC (which
/// `clock_gettime` does): the simulator could not emulate them. Edits to the general registers and
/// the signal mask take effect; the context has no floating-point state.
pub type Handler = fn(i32, &siginfo_t, &mut ucontext_t) -> AfterSignal;

type Code = unsafe extern "C" fn();

pub(crate) const ENCLU: [u8; 3] = [0x0f, 0x01, 0xd7];
const SA_RESTORER: i32 = 0x0400_0000;
const RED_ZONE: u64 = 128;

static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; 65];

thread_local! {
    static ENTERED: AtomicBool = const { AtomicBool::new(false) };
    pub(crate) static INTERRUPTED: AtomicBool = const { AtomicBool::new(false) };
}

/// Installs `handler` with SA_RESTART. For the [`FAULT_SIGNALS`] it sees only those sent by a
/// process: a real fault of host code kills by the default action.
pub fn install(platform: &Platform, signal: i32, handler: Handler) -> io::Result<()> {
    set_handler(signal, handler).and_then(|()| catch(platform.backend, signal))
}

pub(crate) fn set_handler(signal: i32, handler: Handler) -> io::Result<()> {
    let Some(slot) = HANDLERS.get(signal as usize) else { return errno(libc::EINVAL) };
    slot.store(handler as usize, SeqCst);
    Ok(())
}

pub(crate) fn has_handler(signal: i32) -> bool {
    HANDLERS[signal as usize].load(SeqCst) != 0
}

pub(crate) fn catch(backend: Backend, signal: i32) -> io::Result<()> {
    match backend {
        Backend::Sim => sim::catch_signal(signal),
        Backend::Sgx => route(signal, hardware_entry, sigreturn),
    }
}

/// The handlers of the fault signals block nothing, so they can leave without a system call.
pub(crate) fn route(signal: i32, entry: Code, restorer: Code) -> io::Result<()> {
    let (flags, mask) =
        if FAULT_SIGNALS.contains(&signal) { (libc::SA_NODEFER, 0) } else { (0, !0) };
    #[cfg(feature = "bare-cpu")]
    let mask = mask | sim::bare::mask_for_faults();
    Action::new(entry, restorer, flags | libc::SA_ONSTACK, mask).set(signal)
}

/// Blocks what [`route`] has not.
pub(crate) fn block_all(signal: i32, context: &mut Context) {
    if FAULT_SIGNALS.contains(&signal) {
        // Another handler may have changed the mask since the frame was made.
        context.mask = swap_mask(!0);
    }
}

/// Blocks every signal, and calls `relay` on a stack with room for the host's handler.
pub(crate) fn with_room<T>(
    relay: extern "C" fn(i32, &siginfo_t, &mut Context, Option<&T>),
    signal: i32,
    info: &siginfo_t,
    context: &mut Context,
    extra: Option<&T>,
) {
    block_all(signal, context);
    let (bottom, size) = (context.stack.ss_sp as u64, context.stack.ss_size as u64);
    let rsp = context.registers[libc::REG_RSP as usize] as u64;
    if size == SignalStack::SIZE || size == 0 || (bottom..bottom + size).contains(&rsp) {
        return relay(signal, info, context, extra);
    }
    // The thread has never entered an enclave, and is on the tiny signal stack that Rust gave it.
    // SAFETY: the interrupted stack is free below its red zone, and with all signals blocked nothing
    // reuses the signal stack. R12 survives the call.
    unsafe {
        asm!(
            "xchg rsp, r12", "call {}", "mov rsp, r12", in(reg) relay, clobber_abi("C"),
            inout("r12") (rsp - RED_ZONE) & !15 => _,
            in("rdi") signal, in("rsi") info, in("rdx") context,
            in("rcx") extra.map_or(ptr::null(), ptr::from_ref),
        );
    }
}

/// A thread's alternate stack, with a spare page above that no signal frame can reach.
pub(crate) struct SignalStack(Stack);

impl SignalStack {
    /// An odd size, by which a handler knows the stack.
    pub const SIZE: u64 = 0x4_1000;

    pub fn new() -> io::Result<Self> {
        Stack::new(Self::SIZE + PAGE_SIZE).map(Self)
    }

    pub fn spare_page(&self) -> u64 {
        self.0.bottom() + Self::SIZE
    }

    /// The thread must [`uninstall`](Self::uninstall) the stack before it is dropped.
    pub fn install(&self) -> io::Result<()> {
        let (ss_sp, ss_size) = (self.0.bottom() as _, Self::SIZE as usize);
        // SAFETY: the stack's owner takes it back before it is freed.
        check(unsafe {
            libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: 0, ss_size }, ptr::null_mut())
        })
    }

    pub fn uninstall(&self) {
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: this names no memory.
        unsafe { libc::sigaltstack(&none, ptr::null_mut()) };
    }
}

pub(crate) fn is_interrupted() -> bool {
    INTERRUPTED.with(|interrupted| interrupted.load(SeqCst))
}

/// Runs an entry, and tells whether a handler cut it short.
pub(crate) fn interruptible<T>(enter: impl FnOnce() -> T) -> (T, bool) {
    let nested = ENTERED.with(|entered| entered.swap(true, SeqCst));
    assert!(!nested, "a signal handler must not enter an enclave");
    let result = enter();
    ENTERED.with(|entered| entered.store(false, SeqCst));
    (result, INTERRUPTED.with(|interrupted| interrupted.swap(false, SeqCst)))
}

/// The kernel's `struct ucontext`, which is shorter than the C library's.
#[repr(C)]
pub(crate) struct Context {
    flags: u64,
    link: u64,
    pub stack: libc::stack_t,
    pub registers: [i64; 23],
    pub xsave: *const u8,
    reserved: [u64; 8],
    pub mask: u64,
}

pub(crate) fn is_fault(signal: i32, info: &siginfo_t) -> bool {
    FAULT_SIGNALS.contains(&signal) && info.si_code > 0
}

/// Calls the host's handler for `signal`. All signals must be blocked.
pub(crate) fn deliver(signal: i32, info: &siginfo_t, registers: &mut [i64; 23], mask: &mut u64) {
    let handler = HANDLERS[signal as usize].load(SeqCst);
    if handler == 0 || is_fault(signal, info) {
        // The signal arrives again once the handler's mask is lifted.
        Action::default().set(signal).expect("the signal was caught, so it can be reset");
        return raise(signal);
    }
    // SAFETY: only `set_handler` fills the table. All zeros are a valid `ucontext_t`.
    let (handler, mut context) =
        unsafe { (mem::transmute::<usize, Handler>(handler), mem::zeroed::<ucontext_t>()) };
    context.uc_mcontext.gregs = *registers;
    // SAFETY: a `sigset_t` starts with the kernel's 64 bits. `errno` is this thread's own.
    let after = unsafe {
        ptr::write_unaligned((&raw mut context.uc_sigmask).cast(), *mask);
        let errno = *libc::__errno_location();
        let after = handler(signal, info, &mut context);
        *libc::__errno_location() = errno;
        *mask = ptr::read_unaligned((&raw const context.uc_sigmask).cast());
        after
    };
    let resuming = is_about_to_resume(registers);
    *registers = context.uc_mcontext.gregs;
    if after == AfterSignal::Interrupt && resuming {
        // The vDSO takes this for an EEXIT.
        registers[libc::REG_RIP as usize] += ENCLU.len() as i64;
        INTERRUPTED.with(|interrupted| interrupted.store(true, SeqCst));
    }
}

fn is_about_to_resume(registers: &[i64; 23]) -> bool {
    ENTERED.with(|entered| entered.load(SeqCst))
        && registers[libc::REG_RAX as usize] == i64::from(leaf::ERESUME)
        && is_at(registers, &ENCLU)
}

/// Whether interrupted host code is about to run `instruction`.
pub(crate) fn is_at(registers: &[i64; 23], instruction: &[u8]) -> bool {
    let rip = registers[libc::REG_RIP as usize] as *const u8;
    // SAFETY: host code is readable, and a byte is read only if those before it began the
    // instruction, so it belongs to the one at RIP.
    instruction.iter().enumerate().all(|(at, &byte)| unsafe { rip.add(at).read() } == byte)
}

/// Sends `signal` to this thread.
pub(crate) fn raise(signal: i32) {
    // SAFETY: these calls take no pointers.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), libc::gettid(), signal) };
}

/// Sets this thread's signal mask, and returns the old one.
pub(crate) fn swap_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both pointers are to live 8-byte masks.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &raw mut old, 8) };
    old
}

/// The kernel's `struct sigaction`: the C library's function refuses signals 32 and 33.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

impl Action {
    pub fn new(entry: Code, restorer: Code, flags: i32, mask: u64) -> Self {
        let flags = (flags | libc::SA_SIGINFO | libc::SA_RESTART | SA_RESTORER) as u64;
        Self { handler: entry as usize, flags, restorer: restorer as usize, mask }
    }

    pub fn set(&self, signal: i32) -> io::Result<()> {
        // SAFETY: `self` has the kernel's layout, and names this crate's entry code or none.
        check(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, self, 0usize, 8) })
    }
}

/// Clears RFLAGS.AC, which an AEX and signal delivery both leave as the enclave had it.
#[unsafe(naked)]
unsafe extern "C" fn hardware_entry() {
    extern "C" fn relay(signal: i32, info: &siginfo_t, context: &mut Context, _: Option<&()>) {
        deliver(signal, info, &mut context.registers, &mut context.mask);
    }
    extern "C" fn on_signal(signal: i32, info: &siginfo_t, context: &mut Context) {
        if !stub::intercept(signal, info, context) {
            with_room(relay, signal, info, context, None);
        }
    }
    naked_asm!(
        "push 2",
        "popfq",
        keys::open_taken_keys!(),
        "jmp {on_signal}",
        on_signal = sym on_signal,
        taken_bits = sym keys::TAKEN_BITS,
    )
}

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn sigreturn() {
    naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn)
}
