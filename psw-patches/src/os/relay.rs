//! Relays signals to the enclave through each thread's mailbox, and keeps the kernel's masks and
//! dispositions in step with the program's.

use super::call::{self, Outcome};
use super::ocall_buffer::{Header, OcallBuffer};
use super::timers::{HEARTBEAT, PROFILE};
use super::{abort_pipe, check, death_watch, jail_queue, queue_timer, sampler, shared};
use libc::{SIG_DFL, SIG_IGN, siginfo_t, ucontext_t};
use ratel_abi::ocall::{area, disposition, tick};
use ratel_driver::signals::{self, AfterSignal};
use ratel_driver::{FAULT_SIGNALS, Platform};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{io, mem, ptr};

/// Ratel's own signal between host threads. It is never blocked, and its value tells it from one
/// that is meant for the program.
pub(super) const OWN_SIGNAL: i32 = libc::SIGSYS;
const INTERRUPT: u64 = u64::from_be_bytes(*b"Ratel:in");
/// With one of [`tick`] in its last byte.
const TICK: u64 = u64::from_be_bytes(*b"Ratel:t\0");

/// These do nothing by default, or stop the process. The kernel does that without the enclave.
const NOT_FATAL: [i32; 7] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

const CPU_SIGNALS: [i32; 3] = [libc::SIGXCPU, libc::SIGVTALRM, libc::SIGPROF];

/// `siginfo_t` in words: the number, the code, the sender, the value.
type Info = [u64; area::SIGINFO_SIZE as usize / 8];

/// The kernel's `struct sigaction`: handler, flags, restorer and mask.
type Action = [u64; 4];

static WAS_ASKED_TO_STOP: AtomicBool = AtomicBool::new(false);
/// A process, and when it was last sent SIGINT or SIGTERM. Its descendants see that too.
static STOP_REQUESTS: OnceLock<(u32, shared::Words)> = OnceLock::new();

thread_local! {
    static HEADER: AtomicPtr<Header> = const { AtomicPtr::new(ptr::null_mut()) };
    /// The mask that the kernel has for this thread.
    static APPLIED: AtomicU64 = const { AtomicU64::new(0) };
    /// Only a profiled thread keeps this up to date.
    static IS_INSIDE: AtomicBool = const { AtomicBool::new(false) };
}

pub fn was_asked_to_stop() -> bool {
    WAS_ASKED_TO_STOP.load(Relaxed)
}

/// For this process, unless an ancestor's are noted already.
pub fn note_stop_requests() -> io::Result<()> {
    if STOP_REQUESTS.get().is_none() {
        let _ = STOP_REQUESTS.set((std::process::id(), shared::zeros(1)?));
    }
    Ok(())
}

fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

pub fn since_stop_request() -> Option<std::time::Duration> {
    let then = STOP_REQUESTS.get().map(|(_, time)| time[0].load(Relaxed)).filter(|it| *it != 0)?;
    Some(std::time::Duration::from_millis(now().saturating_sub(then)))
}

pub fn set_inside(is_inside: bool) {
    IS_INSIDE.with(|flag| flag.store(is_inside, Relaxed));
}

/// The time outside is known exactly, so it needs no samples.
fn on_sampler_tick(header: &Header) -> AfterSignal {
    if !IS_INSIDE.with(|flag| flag.load(Relaxed)) {
        return AfterSignal::Resume;
    }
    word(header, area::TICKS).fetch_add(1, SeqCst);
    AfterSignal::Interrupt
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The driver needs the fault signals, so the runtime holds those back by itself.
fn blockable() -> u64 {
    !FAULT_SIGNALS.into_iter().map(bit).sum::<u64>()
}

fn word(header: &Header, offset: u64) -> &AtomicU64 {
    &header[offset as usize / 8]
}

/// How many signals wait in the mailbox. From half of its size on, the kernel keeps the rest.
fn backlog(header: &Header) -> u64 {
    word(header, area::POSTED).load(SeqCst).wrapping_sub(word(header, area::TAKEN).load(SeqCst))
}

pub(super) fn post(header: &Header, info: &[u64]) {
    if backlog(header) < area::MAILBOX_SLOTS {
        let posted = word(header, area::POSTED).load(SeqCst);
        let slot = area::MAILBOX + posted % area::MAILBOX_SLOTS * area::SIGINFO_SIZE;
        for (offset, value) in (slot..).step_by(8).zip(info) {
            word(header, offset).store(*value, SeqCst);
        }
        word(header, area::POSTED).store(posted + 1, SeqCst);
    }
    word(header, area::ATTENTION).store(1, SeqCst);
}

fn block_all_after(context: &mut ucontext_t) {
    // SAFETY: a `sigset_t` starts with the kernel's 64 bits.
    unsafe { ptr::write_unaligned((&raw mut context.uc_sigmask).cast(), blockable()) };
    APPLIED.with(|applied| applied.store(blockable(), SeqCst));
}

fn on_signal(signal: i32, info: &siginfo_t, context: &mut ucontext_t) -> AfterSignal {
    // SAFETY: the kernel fills all 128 bytes.
    let mut info: Info = unsafe { mem::transmute(*info) };
    if signal == OWN_SIGNAL {
        abort_pipe::end_if_raised();
        death_watch::follow_if_ended();
    }
    if matches!(signal, libc::SIGINT | libc::SIGTERM) {
        WAS_ASKED_TO_STOP.store(true, Relaxed);
        let own = STOP_REQUESTS.get().filter(|(pid, _)| *pid == std::process::id());
        own.inspect(|(_, time)| time[0].store(now(), Relaxed));
    }
    let Some(header) = attached_header() else {
        // The C library starts a thread with signal 32 unblocked, which the program's timers use.
        if blockable() & bit(signal) != 0 {
            block_all_after(context);
            let _ = raise(zerocopy::IntoBytes::as_bytes(&info), true);
        }
        return AfterSignal::Resume;
    };
    let is_own = |value| signal == OWN_SIGNAL && info[3] == value;
    if is_own(sampler::VALUE) {
        return on_sampler_tick(header);
    }
    // At RLIMIT_SIGPENDING the kernel drops the code, the sender and the value.
    let mut is_interrupt = is_own(INTERRUPT) || is_own(0) && info[1..3] == [0, 0];
    if is_own(queue_timer::VALUE) {
        word(header, area::MAY_QUEUE).store(0, SeqCst);
        // The kernel drops an interrupt that comes while this signal is pending.
        is_interrupt = true;
    }
    if is_own(PROFILE.value) {
        info = Info::default();
    } else if let Some(code) = [tick::RECEIPT, tick::END, tick::MEMORY, tick::STOP]
        .into_iter()
        .find(|code| is_own(TICK + *code as u64))
    {
        info = Info::default();
        info[1] = code as u64;
    }
    if !is_interrupt {
        post(header, &info);
    }
    if backlog(header) >= area::MAILBOX_SLOTS / 2 {
        block_all_after(context);
    }
    let after = interrupt_call(header, context);
    jail_queue::request_interrupt(header);
    after
}

/// A jail has no signals of the program's, but for those of its CPU time. The broker raises them.
fn on_signal_in_jail(signal: i32, info: &siginfo_t, context: &mut ucontext_t) -> AfterSignal {
    // SAFETY: the kernel fills all 128 bytes.
    let info: Info = unsafe { mem::transmute(*info) };
    let Some(header) = attached_header() else { return AfterSignal::Resume };
    let bits = match signal {
        OWN_SIGNAL if info[3] == sampler::VALUE => return on_sampler_tick(header),
        OWN_SIGNAL if info[3] == PROFILE.value => 1,
        OWN_SIGNAL if info[3] == HEARTBEAT.value => 1 << OWN_SIGNAL,
        _ if CPU_SIGNALS.contains(&signal) => 1 << signal,
        _ => 0,
    };
    jail_queue::in_header(header).signals.fetch_or(bits, SeqCst);
    interrupt_call(header, context)
}

/// For a signal handler, which is over before its thread can detach.
fn attached_header() -> Option<&'static Header> {
    // SAFETY: `attach` stored a header that stays mapped until `detach` takes it back.
    unsafe { HEADER.with(|header| header.load(SeqCst)).as_ref() }
}

fn interrupt_call(header: &Header, context: &mut ucontext_t) -> AfterSignal {
    word(header, area::ATTENTION).store(1, SeqCst);
    call::cut_short(&mut context.uc_mcontext.gregs[libc::REG_RIP as usize]);
    AfterSignal::Interrupt
}

/// Leaves all other signals blocked.
pub fn catch_signals_in_jail(platform: &Platform) -> io::Result<()> {
    hold_signals();
    let mut signals = FAULT_SIGNALS.into_iter().chain(CPU_SIGNALS);
    signals.try_for_each(|signal| signals::install(platform, signal, on_signal_in_jail))
}

pub fn attach_in_jail(buffer: &OcallBuffer) {
    attach_as_it_is(buffer);
    set_mask(!CPU_SIGNALS.into_iter().map(bit).sum::<u64>());
}

/// In the broker: raises those of [`jail_queue::JailQueue::signals`] that a jail may ask for.
pub fn raise_for_jail(buffer: &OcallBuffer, signals: u64) {
    if signals & 1 != 0 {
        with_all_blocked(|| buffer.post([0; 3]));
    }
    for signal in CPU_SIGNALS.into_iter().filter(|signal| signals & 1 << signal != 0) {
        let mut info = Info::default();
        info[..2].copy_from_slice(&[signal as u64, libc::SI_KERNEL as u64]);
        // It is lost if one is pending already, as on Linux.
        let _ = raise(zerocopy::IntoBytes::as_bytes(&info), false);
    }
}

/// The raw call, since libc's hides signals 32 and 33.
fn swap_mask(new: Option<&u64>) -> u64 {
    let mut old = 0u64;
    let new = new.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: each pointer is null or to a live 8-byte mask.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, new, &raw mut old, 8) };
    old
}

fn set_mask(mask: u64) {
    APPLIED.with(|applied| applied.store(mask & blockable(), SeqCst));
    swap_mask(Some(&(mask & blockable())));
}

fn swap_action(signal: i32, new: Option<&Action>) -> io::Result<Action> {
    let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), Action::default());
    // SAFETY: the pointers are null or live, and callers set no handler but one that was there.
    check(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &raw mut old, 8) })?;
    Ok(old)
}

pub fn blocked_now() -> u64 {
    swap_mask(None)
}

pub fn ignored_now() -> u64 {
    let is_ignored =
        |signal: &i32| swap_action(*signal, None).is_ok_and(|old| old[0] == SIG_IGN as u64);
    (1..=64).filter(is_ignored).map(bit).sum()
}

pub fn pending_now() -> u64 {
    let mut pending = 0u64;
    // SAFETY: the pointer is to a live 8-byte mask.
    unsafe { libc::syscall(libc::SYS_rt_sigpending, &raw mut pending, 8) };
    pending
}

/// Makes `buffer` this thread's mailbox. It must outlive the next [`detach`].
pub fn attach(buffer: &OcallBuffer) {
    attach_as_it_is(buffer);
    set_mask(buffer.get(area::BLOCKED));
}

/// The same, without a change to the mask.
pub fn attach_as_it_is(buffer: &OcallBuffer) {
    HEADER.with(|header| header.store(ptr::from_ref(buffer.header()).cast_mut(), SeqCst));
}

/// Has the kernel hold every signal, until [`apply_mask`].
pub fn hold_signals() {
    set_mask(u64::MAX);
}

/// For a thread that never enters the enclave, and so needs not even the fault signals.
pub fn shut_out_signals() {
    ratel_driver::release_thread();
    swap_mask(Some(&u64::MAX));
}

/// For a thread that is going to [`attach`] again. Ratel's own signal then finds one with a mailbox.
pub fn pass_all_signals_on() {
    swap_mask(Some(&u64::MAX));
}

/// If the process has been sent a signal that stops it, this returns only once it has continued.
/// The kernel may have chosen another thread for that signal, but looks again when a mask changes.
pub fn take_pending_stop() {
    swap_mask(Some(&swap_mask(Some(&u64::MAX))));
}

pub fn detach() {
    hold_signals();
    HEADER.with(|header| header.store(ptr::null_mut(), SeqCst));
}

pub fn apply_mask(buffer: &OcallBuffer) {
    let wanted = buffer.get(area::BLOCKED) & blockable();
    if wanted != APPLIED.with(|applied| applied.load(SeqCst))
        && backlog(buffer.header()) < area::MAILBOX_SLOTS / 2
    {
        set_mask(wanted);
    }
}

/// A thread started meanwhile gets no signal before it has a mailbox.
pub fn with_all_blocked<T>(action: impl FnOnce() -> T) -> T {
    let old = swap_mask(Some(&blockable()));
    let result = action();
    swap_mask(Some(&old));
    result
}

pub fn catch_fatal_signals(platform: &Platform, ignored: u64) -> io::Result<()> {
    let left_alone = |signal: &i32| {
        matches!(*signal, libc::SIGKILL | libc::SIGSTOP)
            || NOT_FATAL.contains(signal)
            || ignored & blockable() & bit(*signal) != 0
    };
    (1..=64)
        .filter(|signal| !left_alone(signal))
        .try_for_each(|signal| signals::install(platform, signal, on_signal))
}

/// `flags` are those that tell the kernel what to do about children.
pub fn set_disposition(
    platform: &Platform,
    signal: i32,
    wanted: u64,
    flags: u64,
) -> io::Result<()> {
    let mut action = match wanted {
        _ if FAULT_SIGNALS.contains(&signal) => return Ok(()),
        disposition::DEFAULT => [SIG_DFL as u64, 0, 0, 0],
        disposition::IGNORE => [SIG_IGN as u64, 0, 0, 0],
        _ => signals::install(platform, signal, on_signal)
            .and_then(|()| swap_action(signal, None))?,
    };
    action[1] |= flags & (libc::SA_NOCLDSTOP | libc::SA_NOCLDWAIT) as u64;
    swap_action(signal, Some(&action)).map(drop)
}

fn queue(info: &[u8], tid: i32, to_that_thread: bool) -> io::Result<()> {
    assert_eq!(info.len(), size_of::<Info>());
    let (signal, pid) = (i32::from(info[0]), std::process::id());
    // SAFETY: the pointer is to a whole `siginfo_t`, which the kernel only reads.
    check(unsafe {
        match to_that_thread {
            true => libc::syscall(libc::SYS_rt_tgsigqueueinfo, pid, tid, signal, info.as_ptr()),
            // Naming this thread lets the signal keep its code; it still goes to the process.
            false => libc::syscall(libc::SYS_rt_sigqueueinfo, tid, signal, info.as_ptr()),
        }
    })
    .map(drop)
}

pub fn raise(info: &[u8], to_this_thread: bool) -> io::Result<()> {
    queue(info, rustix::thread::gettid().as_raw_pid(), to_this_thread)
}

fn own_signal(value: u64) -> Info {
    let mut info = Info::default();
    info[..4].copy_from_slice(&[OWN_SIGNAL as u64, u64::from(libc::SI_QUEUE as u32), 0, value]);
    info
}

pub fn interrupt(tid: i32) {
    // The thread may have ended.
    let _ = queue(zerocopy::IntoBytes::as_bytes(&own_signal(INTERRUPT)), tid, true);
}

/// To any process of the run, which may have ended. `code` is one of [`tick`].
pub fn send_tick(pid: i32, code: i32) {
    let _ = queue(zerocopy::IntoBytes::as_bytes(&own_signal(TICK + code as u64)), pid, false);
}

/// `sigtimedwait`, without a limit if `nanoseconds` is negative.
pub fn wait_for(buffer: &mut OcallBuffer, set: u64, nanoseconds: i64) -> Outcome {
    let (set, limit, mut info) = (set & blockable(), call::timespec(nanoseconds), Info::default());
    let limit = if nanoseconds < 0 { ptr::null() } else { &raw const limit };
    let args = [&raw const set as u64, &raw mut info as u64, limit as u64, 8, 0, 0];
    // SAFETY: the pointers are null or to locals of the right size.
    let outcome =
        unsafe { call::make(libc::SYS_rt_sigtimedwait, args, Some(buffer.work_pending())) };
    buffer.leave(zerocopy::IntoBytes::as_bytes(&info));
    outcome
}

pub(super) fn take_default_action(signal: i32) {
    let _ = swap_action(signal, Some(&[SIG_DFL as u64, 0, 0, 0]));
    swap_mask(Some(&(blockable() & !bit(signal))));
    // SAFETY: this takes no pointers.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), libc::gettid(), signal) };
}
