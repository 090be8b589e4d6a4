//! Switching a thread between the simulator and enclave code.
//!
//! [`Session::run`] loads a [`Cpu`] and jumps in. The next signal stores the registers back and
//! returns from `run` straight out of its handler. The handlers of the fault signals block nothing,
//! so no `sigreturn` or other system call is needed in either direction.
//!
//! In exchange, a host signal can arrive anywhere in here. The selector of Syscall User Dispatch
//! keeps order: whenever it is clear, FS and GS are the host's; whenever it is set and RIP lies
//! outside the assembly below, enclave code is running.

use std::arch::{asm, global_asm};
use std::cell::{Cell, UnsafeCell};
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, ptr, slice};

use libc::{REG_EFL, REG_RIP, REG_TRAPNO, siginfo_t};
use ratel_sgx_arch::{PAGE_SIZE, leaf, vector};

use super::fault::Fault;
use super::guards::{self, OpenKey, Support};
use super::registers::{CONTEXT_SLOTS, Caller, Cpu, RBP, RCX, RSP, as_context, flag};
use super::xsave::{self, ExtendedState};
use crate::confine::keys::{self, Key, Keys};
use crate::confine::stub;
use crate::device::Run;
use crate::mapping::Mapping;
use crate::signals::{self, Context, ENCLU, SignalStack};

const STACK_MAGIC: u64 = u64::from_le_bytes(*b"RatelSim");
/// The offset of `xstate_size` in a signal frame's image.
const XSTATE_SIZE: usize = 480;

/// This lies just above a simulated thread's signal stack. It is how a handler finds its thread
/// while FS is the enclave's.
#[repr(C)]
pub struct StackLabel {
    magic: u64,
    switch: *const Switch,
}

/// Why enclave code stopped.
#[derive(Clone, Copy)]
pub enum Trap {
    /// A host signal, whose handler has run.
    Signal,
    /// RIP is past the instruction.
    Syscall,
    Step,
    Exception(Fault),
}

#[repr(C)]
pub struct Switch {
    /// Owned by the caller of `run`, and during `run` by the handler that ends it.
    cpu: UnsafeCell<Cpu>,
    trap: Cell<Trap>,
    /// A launch ends with this page as its stack, and its last byte is the selector. Both are read
    /// under the enclave's PKRU, so once there is confinement, the page has its read-only key.
    launch_page: Mapping,
    launch_page_key: Cell<Key>,
    selector: *mut u8,
    /// What a launch sets: the selector, the flags for its last instruction, and PKRU.
    is_guarded: Cell<bool>,
    last_flags: Cell<u64>,
    pkru: Cell<u32>,
    has_pkru: bool,
    has_returned: Cell<bool>,
    host_rsp: Cell<u64>,
    host_fs: Cell<u64>,
    host_gs: Cell<u64>,
    interrupted: Cell<*const AtomicBool>,
    /// What XRSTOR loads or initialises.
    components: u64,
    /// The RBP that the host seems to enter with; RSP is 8 less, as in the vDSO.
    pub entry_rbp: u64,
    /// Changes only while the thread is not inside.
    pub caller: Cell<Caller>,
    /// Whether the thread counts as inside an enclave, emulation included.
    pub inside: AtomicBool,
}

unsafe extern "C" {
    fn ratel_sim_run(switch: *const u8);
    fn ratel_sim_launch();
    fn ratel_sim_leave(switch: *const u8) -> !;
    fn ratel_sim_signal();
    fn ratel_sim_sigreturn();
    fn ratel_sim_aep();
    fn ratel_sim_returned();
}

global_asm!(
    ".pushsection .text",
    ".irp name, run, launch, leave, signal, sigreturn, aep, returned",
    ".globl ratel_sim_\\name",
    ".hidden ratel_sim_\\name",
    ".endr",
    "ratel_sim_run:",
    ".irp register, rbx, rbp, r12, r13, r14, r15",
    "push \\register",
    ".endr",
    "mov [rdi + {host_rsp}], rsp",
    "mov rsi, [rdi + {selector}]",
    "lea rsp, [rsi - 15]",
    "mov eax, ss",
    "push rax",
    "push qword ptr [rdi + {gprs} + 32]",
    "push qword ptr [rdi + {rflags}]",
    "mov eax, cs",
    "push rax",
    "push qword ptr [rdi + {rip}]",
    "push qword ptr [rdi + {last_flags}]",
    ".irp offset, 16, 8, 0",
    "push qword ptr [rdi + {gprs} + \\offset]",
    ".endr",
    // A signal from here on ends the run by itself.
    "ratel_sim_launch:",
    "mov rax, [rdi + {interrupted}]",
    "cmp byte ptr [rax], 0",
    "jne ratel_sim_leave",
    "mov al, [rdi + {is_guarded}]",
    "mov [rsi], al",
    "mov rax, [rdi + {fs_base}]",
    "wrfsbase rax",
    "mov rax, [rdi + {gs_base}]",
    "wrgsbase rax",
    "mov eax, [rdi + {components}]",
    "xor edx, edx",
    "xrstor64 [rdi + {extended}]",
    "mov rbx, [rdi + {gprs} + 24]",
    "mov rbp, [rdi + {gprs} + 40]",
    "mov rsi, [rdi + {gprs} + 48]",
    ".irp number, 8, 9, 10, 11, 12, 13, 14, 15",
    "mov r\\number, [rdi + {gprs} + 8 * \\number]",
    ".endr",
    "mov eax, [rdi + {pkru}]",
    "xor ecx, ecx",
    "cmp [rdi + {has_pkru}], cl",
    "mov rdi, [rdi + {gprs} + 56]",
    "je 2f",
    "wrpkru",
    "2: pop rax",
    "pop rcx",
    "pop rdx",
    // If this sets TF, the trap comes after IRETQ and before the instruction that it goes to.
    "popfq",
    "iretq",
    "ratel_sim_leave:",
    "mov rsp, [rdi + {host_rsp}]",
    ".irp register, r15, r14, r13, r12, rbp, rbx",
    "pop \\register",
    ".endr",
    "ret",
    // RDI is the signal, RSI its information and RDX the context. `sigreturn` restores the rest.
    "ratel_sim_signal:",
    "push 2",
    "popfq",
    keys::open_taken_keys!(),
    "xor ecx, ecx",
    "cmp qword ptr [rdx + {stack_size}], {signal_stack_size}",
    "jne {on_host_signal}",
    "mov rax, [rdx + {stack_bottom}]",
    "add rax, {signal_stack_size}",
    "movabs r8, {magic}",
    "cmp [rax], r8",
    "jne {on_host_signal}",
    "mov rcx, [rax + 8]",
    "mov r10, [rcx + {selector}]",
    "cmp byte ptr [r10], 0",
    "je {on_unguarded_signal}",
    "rdfsbase r8",
    "rdgsbase r9",
    "mov rax, [rcx + {host_fs}]",
    "wrfsbase rax",
    "mov rax, [rcx + {host_gs}]",
    "wrgsbase rax",
    "mov byte ptr [r10], 0",
    "push r10",
    "push r8",
    "push r9",
    "call {on_guarded_signal}",
    "pop r9",
    "pop r8",
    "pop r10",
    "mov byte ptr [r10], 1",
    "wrfsbase r8",
    "wrgsbase r9",
    "ret",
    "ratel_sim_sigreturn:",
    "mov rax, {rt_sigreturn}",
    "syscall",
    "ud2",
    // This stands for the vDSO's ENCLU and the way back from it. Only a wild exit runs it.
    "ratel_sim_aep:",
    "enclu",
    "mov rbx, [rbp + 16]",
    "mov dword ptr [rbx + {function}], {eexit}",
    "pop rbx",
    "leave",
    "ret",
    "ratel_sim_returned:",
    "mov rax, [rsp + 8]",
    "mov [rax + {gprs} + 16], rdx",
    "mov [rax + {gprs} + 48], rsi",
    "mov [rax + {gprs} + 56], rdi",
    "mov [rax + {gprs} + 64], r8",
    "mov [rax + {gprs} + 72], r9",
    "mov byte ptr [rax + {has_returned}], 1",
    "push 2",
    "popfq",
    "fninit",
    "push 0x1f80",
    "ldmxcsr [rsp]",
    "mov rdi, rax",
    "jmp ratel_sim_leave",
    ".popsection",
    extended = const offset_of!(Switch, cpu) + offset_of!(Cpu, extended),
    gprs = const offset_of!(Switch, cpu) + offset_of!(Cpu, gprs),
    rflags = const offset_of!(Switch, cpu) + offset_of!(Cpu, rflags),
    rip = const offset_of!(Switch, cpu) + offset_of!(Cpu, rip),
    fs_base = const offset_of!(Switch, cpu) + offset_of!(Cpu, fs_base),
    gs_base = const offset_of!(Switch, cpu) + offset_of!(Cpu, gs_base),
    selector = const offset_of!(Switch, selector),
    is_guarded = const offset_of!(Switch, is_guarded),
    last_flags = const offset_of!(Switch, last_flags),
    pkru = const offset_of!(Switch, pkru),
    has_pkru = const offset_of!(Switch, has_pkru),
    has_returned = const offset_of!(Switch, has_returned),
    function = const offset_of!(Run, function),
    eexit = const leaf::EEXIT,
    host_rsp = const offset_of!(Switch, host_rsp),
    host_fs = const offset_of!(Switch, host_fs),
    host_gs = const offset_of!(Switch, host_gs),
    interrupted = const offset_of!(Switch, interrupted),
    components = const offset_of!(Switch, components),
    stack_bottom = const offset_of!(Context, stack.ss_sp),
    stack_size = const offset_of!(Context, stack.ss_size),
    signal_stack_size = const SignalStack::SIZE,
    magic = const STACK_MAGIC,
    rt_sigreturn = const libc::SYS_rt_sigreturn,
    taken_bits = sym keys::TAKEN_BITS,
    on_unguarded_signal = sym on_unguarded_signal,
    on_host_signal = sym on_host_signal,
    on_guarded_signal = sym on_guarded_signal,
);

pub fn aep() -> u64 {
    ratel_sim_aep as *const () as u64
}

/// Where EEXIT must go.
pub fn exit_target() -> u64 {
    aep() + ENCLU.len() as u64
}

/// The code that may make a system call while the selector is set.
pub fn sigreturn_code() -> Range<u64> {
    ratel_sim_sigreturn as *const () as u64..aep()
}

/// Routes `signal` through the simulator.
pub fn catch_signal(signal: i32) -> io::Result<()> {
    signals::route(signal, ratel_sim_signal, ratel_sim_sigreturn)
}

/// A [`Switch`] in use by its thread.
pub struct Session<'a> {
    pub switch: &'a Switch,
    pub key: OpenKey,
}

impl<'a> Session<'a> {
    /// # Safety
    /// `switch` must label this thread's signal stack, and have no other session.
    pub unsafe fn new(switch: &'a Switch, interrupted: &'a AtomicBool) -> Self {
        let (fs, gs): (u64, u64);
        // SAFETY: no simulator is opened without FSGSBASE.
        unsafe { asm!("rdfsbase {}", "rdgsbase {}", out(reg) fs, out(reg) gs, options(nostack)) };
        switch.host_fs.set(fs);
        switch.host_gs.set(gs);
        switch.interrupted.set(interrupted);
        Self { switch, key: OpenKey::new() }
    }

    pub fn parts(&mut self) -> (&mut Cpu, &OpenKey) {
        // SAFETY: there is one session, and handlers write the registers only during `run`.
        (unsafe { &mut *self.switch.cpu.get() }, &self.key)
    }

    /// Runs enclave code until it traps. RIP and both bases must be canonical. The enclave's pages
    /// have a key of the simulator's, which follows the `host_key` that they would have.
    pub fn run(&mut self, host_key: Key) -> Trap {
        let (pkru, own) = (self.parts().0.extended.pkru, guards::enclave_key_bits());
        // Without confinement, the simulator's own pages share key 0 with the enclave's.
        let pkru = if host_key == Key::HOST { pkru & !Key::HOST.bits() } else { pkru };
        let rights = (pkru & host_key.bits()) >> host_key.bits().trailing_zeros();
        self.launch(true, 0, pkru & !own | rights.wrapping_mul(own / 3));
        self.switch.trap.get()
    }

    /// Goes on after an EEXIT that restores TF: the trap comes before the instruction at RIP.
    pub fn trap_at_exit(&mut self) -> ! {
        self.parts().0.rflags |= flag::TRAP;
        loop {
            self.launch_as_host(flag::TRAP);
        }
    }

    /// Goes on after an exit with the registers as they are. That comes back only by the way that
    /// the vDSO would take, if at all.
    pub fn run_wild(&mut self) {
        let (switch, mut run) = (self.switch, Run::default());
        let returned = ratel_sim_returned as *const () as u64;
        let frame = [0, returned, &raw mut run as u64, ptr::from_ref(switch) as u64];
        // SAFETY: these are the top words of this thread's entry stack.
        unsafe { (switch.entry_rbp as *mut [u64; 4]).write(frame) };
        while !switch.has_returned.take() {
            self.launch_as_host(0);
        }
    }

    /// This returns at once if a signal abandons the launch.
    fn launch_as_host(&mut self, last_flags: u64) {
        static NEVER: AtomicBool = AtomicBool::new(false);
        let switch = self.switch;
        let cpu = self.parts().0;
        (cpu.fs_base, cpu.gs_base) = (switch.host_fs.get(), switch.host_gs.get());
        let pkru = cpu.extended.pkru | guards::enclave_key_bits();
        switch.interrupted.set(&NEVER);
        self.launch(false, last_flags, pkru);
    }

    fn launch(&mut self, is_guarded: bool, last_flags: u64, pkru: u32) {
        self.switch.is_guarded.set(is_guarded);
        self.switch.last_flags.set(last_flags);
        self.switch.pkru.set(pkru & !self.switch.launch_page_key.get().access_bit());
        self.switch.trap.set(Trap::Signal);
        // SAFETY: the signal stack carries the label, so the next signal comes back here with the
        // host's FS, GS and callee-saved registers, and fresh floating-point state.
        unsafe { ratel_sim_run(ptr::from_ref(self.switch).cast()) };
        self.key.reopen();
    }
}

impl Switch {
    pub fn new(entry_rbp: u64) -> io::Result<Self> {
        let launch_page = Mapping::new(PAGE_SIZE, libc::PROT_READ | libc::PROT_WRITE)?;
        let extended = ExtendedState::new();
        let cpu = Cpu { extended, gprs: [0; 16], rflags: 0, rip: 0, fs_base: 0, gs_base: 0 };
        Ok(Self {
            cpu: UnsafeCell::new(cpu),
            trap: Cell::new(Trap::Signal),
            selector: (launch_page.end() - 1) as *mut u8,
            launch_page,
            launch_page_key: Cell::new(Key::HOST),
            is_guarded: Cell::new(false),
            last_flags: Cell::new(0),
            pkru: Cell::new(0),
            has_pkru: Support::get().pkru,
            has_returned: Cell::new(false),
            host_rsp: Cell::new(0),
            host_fs: Cell::new(0),
            host_gs: Cell::new(0),
            interrupted: Cell::new(ptr::null()),
            components: xsave::enabled() & xsave::REGISTERS,
            entry_rbp,
            caller: Cell::default(),
            inside: AtomicBool::new(false),
        })
    }

    pub fn key_launch_page(&self) -> io::Result<()> {
        let Some(key) = Keys::taken().map(|keys| keys.read_only) else { return Ok(()) };
        if self.launch_page_key.replace(key) == key {
            return Ok(());
        }
        keys::open_to_host();
        let prot = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the key is open to this thread from now on, and to its handlers.
        unsafe {
            keys::assign(Some(key), &(self.launch_page.start()..self.launch_page.end()), prot)
        }
    }

    pub fn label(&self) -> StackLabel {
        StackLabel { magic: STACK_MAGIC, switch: self }
    }

    pub fn selector(&self) -> *const u8 {
        (self.launch_page.end() - 1) as *const u8
    }

    /// What the host sees after an AEX, if the thread is inside an enclave.
    fn synthetic_context(&self) -> Option<[i64; 23]> {
        self.inside.load(SeqCst).then(|| {
            let caller = self.caller.get();
            let gprs = caller.after_aex(caller.gprs[RSP], caller.gprs[RBP]);
            as_context(&gprs, gprs[RCX], flag::ALWAYS | caller.trap_flag)
        })
    }
}

fn is_launching(context: &Context) -> bool {
    let launch = ratel_sim_launch as *const () as i64..ratel_sim_leave as *const () as i64;
    launch.contains(&context.registers[REG_RIP as usize])
}

/// Handles a signal that found the selector clear.
extern "C" fn on_unguarded_signal(
    signal: i32,
    info: &siginfo_t,
    context: &mut Context,
    switch: &Switch,
) {
    // TF is set one instruction before the exit is complete.
    let is_early = is_launching(context) && !signals::is_fault(signal, info);
    if is_early || !stub::intercept(signal, info, context) {
        on_host_signal(signal, info, context, Some(switch));
    }
}

/// Handles a signal that is no fault of enclave code.
extern "C" fn on_host_signal(
    signal: i32,
    info: &siginfo_t,
    context: &mut Context,
    switch: Option<&Switch>,
) {
    #[cfg(feature = "bare-cpu")]
    if switch.is_none() && super::bare::pass_on(signal, info, context) {
        return;
    }
    signals::with_room(relay, signal, info, context, switch);
}

extern "C" fn relay(signal: i32, info: &siginfo_t, context: &mut Context, switch: Option<&Switch>) {
    if signals::is_fault(signal, info)
        && context.registers[REG_TRAPNO as usize] == i64::from(vector::GP)
        && guards::emulate_for_host(&mut context.registers)
    {
        return;
    }
    let mut synthetic = switch.and_then(Switch::synthetic_context);
    let registers = synthetic.as_mut().unwrap_or(&mut context.registers);
    signals::deliver(signal, info, registers, &mut context.mask);

    // A launch that is under way may have missed an interruption, so it is abandoned.
    if let Some(switch) = switch.filter(|_| is_launching(context)) {
        signals::swap_mask(context.mask);
        // SAFETY: `run` is in progress, and no frame that this abandons has anything to drop.
        unsafe { ratel_sim_leave(ptr::from_ref(switch).cast()) }
    }
}

/// Handles a signal that found the selector set.
extern "C" fn on_guarded_signal(
    signal: i32,
    info: &siginfo_t,
    context: &mut Context,
    switch: &Switch,
    fs_base: u64,
    gs_base: u64,
) {
    let rip = context.registers[REG_RIP as usize] as u64;
    if (ratel_sim_run as *const () as u64..aep()).contains(&rip) {
        return on_host_signal(signal, info, context, Some(switch));
    }
    // SAFETY: enclave code was running, so `run` has lent out the registers. The kernel's frame
    // states its own size, which grows once the thread has used a tile.
    let (cpu, image) = unsafe {
        let size = context.xsave.add(XSTATE_SIZE).cast::<u32>().read_unaligned();
        (&mut *switch.cpu.get(), slice::from_raw_parts(context.xsave, size as usize))
    };
    cpu.gprs = CONTEXT_SLOTS.map(|slot| context.registers[slot as usize] as u64);
    cpu.rflags = context.registers[REG_EFL as usize] as u64 & !flag::TRAP;
    (cpu.rip, cpu.fs_base, cpu.gs_base) = (rip, fs_base, gs_base);
    cpu.extended.capture(image);
    if signals::is_fault(signal, info) {
        switch.trap.set(decode_trap(signal, info, context));
        #[cfg(feature = "bare-cpu")]
        if super::bare::mask_for_faults() != 0 {
            signals::swap_mask(context.mask);
        }
    } else {
        on_host_signal(signal, info, context, Some(switch));
        signals::swap_mask(context.mask);
    }
    // SAFETY: `run` is in progress, and no frame that this abandons has anything to drop.
    unsafe { ratel_sim_leave(ptr::from_ref(switch).cast()) }
}

fn decode_trap(signal: i32, info: &siginfo_t, context: &Context) -> Trap {
    match signal {
        libc::SIGSYS => Trap::Syscall,
        libc::SIGTRAP if info.si_code == libc::TRAP_TRACE => Trap::Step,
        _ => Trap::Exception(Fault::of_signal(info, context)),
    }
}
