//! Host signals. Handlers belong to the whole process, so each test has signals of its own.

use std::arch::asm;
use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use libc::{REG_R10, REG_RAX, REG_RBX, REG_RCX, REG_RIP, REG_RSP};
use ratel_driver::signals::{self, AfterSignal, Handler};
use ratel_driver::{Exit, FAULT_SIGNALS, Platform, SgxVersion};

use crate::fixture::*;

thread_local! {
    /// The registers and the blocked signals that a handler saw.
    static SEEN: Cell<Option<([i64; 23], u64)>> = const { Cell::new(None) };
    static STAGE: AtomicU64 = const { AtomicU64::new(0) };
}

fn install(signal: i32, handler: Handler) {
    let platform = Platform::simulated(SgxVersion::Two, Default::default()).unwrap();
    signals::install(&platform, signal, handler).unwrap();
}

fn this_thread() -> i32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::gettid() }
}

fn send(thread: i32, signal: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, signal) };
}

fn block(more: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both pointers are to locals.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &more, &raw mut old, 8) };
    old
}

/// Records what a handler sees, and lets the enclave finish.
fn record(context: &libc::ucontext_t) {
    SEEN.set(Some((context.uc_mcontext.gregs, block(0))));
    STAGE.with(|stage| stage.store(2, SeqCst));
}

/// Sends `signal` while the enclave spins with a secret in R10.
fn signal_inside(signal: i32) -> (Guest, Exit) {
    let guest = sgx2(code!(
        "mov r10, 0x5ec; mov qword ptr [rdi], 1; 2: pause; cmp qword ptr [rdi], 2; jne 2b",
        "mov rdi, r10; rdfsbase rsi",
    ));
    let thread = this_thread();
    let exit = STAGE.with(|stage| {
        stage.store(0, SeqCst);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while stage.load(SeqCst) == 0 {
                    std::thread::yield_now();
                }
                send(thread, signal);
            });
            guest.run(stage.as_ptr() as u64)
        })
    });
    (guest, exit)
}

#[test]
fn a_handler_sees_scrubbed_registers_and_cannot_change_the_real_ones() {
    install(40, |_, _, context| {
        record(context);
        context.uc_mcontext.gregs[REG_R10 as usize] = 1;
        AfterSignal::Resume
    });
    let (guest, exit) = signal_inside(40);
    assert_eq!(results(exit)[..2], [0x5ec, guest.base + DATA]);
    let (registers, blocked) = SEEN.get().unwrap();
    let register = |slot: i32| registers[slot as usize] as u64;
    assert_eq!(registers[..=libc::REG_RSI as usize], [0; 10]);
    assert_eq!((register(REG_RAX), register(REG_RBX)), (3, guest.base + FIRST_TCS));
    assert_eq!((register(REG_RIP), register(REG_RSP)), (register(REG_RCX), guest.frame().ursp));
    assert_eq!(blocked.count_ones(), 62);
    assert_eq!(guest.frame().gprs[10], 0x5ec);
}

#[test]
fn an_interruption_is_an_aex_and_keeps_the_handlers_mask() {
    install(41, |_, _, context| {
        record(context);
        // SAFETY: the set is a live one.
        unsafe { libc::sigaddset(&mut context.uc_sigmask, 41) };
        AfterSignal::Interrupt
    });
    let before = block(1 << 49) | 1 << 49;
    let (guest, exit) = signal_inside(41);
    assert_eq!(exit, Exit::Interrupted);
    assert_eq!((guest.frame().gprs[10], guest.frame().exit_info), (0x5ec, 0));
    assert_eq!(results(guest.resume())[0], 0x5ec);
    assert_eq!(block(0), before | 1 << 40);
}

#[test]
fn a_fault_signal_that_was_sent_is_no_exception() {
    assert_finished(&in_own_process(|| {
        for signal in FAULT_SIGNALS.into_iter().chain([32, 33]) {
            install(signal, |_, _, context| {
                record(context);
                AfterSignal::Interrupt
            });
            let before = block(0);
            let (guest, exit) = signal_inside(signal);
            assert_eq!((exit, SEEN.take().unwrap().1.count_ones()), (Exit::Interrupted, 62));
            assert_eq!(results(guest.resume())[0], 0x5ec);
            send(this_thread(), signal);
            assert!(SEEN.take().is_some() && block(0) == before);
        }
    }));
}

#[test]
fn a_handler_may_edit_host_code_and_interrupts_nothing_there() {
    install(42, |_, _, context| {
        context.uc_mcontext.gregs[REG_RAX as usize] = 77;
        context.uc_mcontext.gregs[REG_RIP as usize] += 2;
        AfterSignal::Interrupt
    });
    let guest = sgx2(code!("nop"));
    results(guest.run(0));
    let result: i64;
    // SAFETY: the signal arrives as `tgkill` returns, and its handler skips the UD2.
    unsafe {
        asm!(
            "syscall; ud2", inout("rax") libc::SYS_tgkill => result, in("rdi") libc::getpid(),
            in("rsi") this_thread(), in("rdx") 42, out("rcx") _, out("r11") _,
        );
    }
    assert_eq!(result, 77);
    results(guest.run(0));
}

#[test]
fn a_real_fault_of_the_host_kills_it() {
    let output = in_own_process(|| {
        install(libc::SIGILL, |_, _, _| std::process::exit(1));
        results(sgx2(code!("nop")).run(0));
        // SAFETY: this is the fault under test.
        unsafe { asm!("ud2") };
    });
    assert_eq!(output.status.signal(), Some(libc::SIGILL));
}

#[test]
fn a_breakpoint_in_the_host_kills_it() {
    let output = in_own_process(|| {
        install(libc::SIGTRAP, |_, _, _| std::process::exit(1));
        // SAFETY: this is the trap under test.
        unsafe { asm!("int3") };
    });
    assert_eq!(output.status.signal(), Some(libc::SIGTRAP));
}

#[test]
fn signals_may_strike_anywhere_in_a_transition() {
    install(43, |_, _, _| AfterSignal::Interrupt);
    install(44, |_, _, _| AfterSignal::Resume);
    let guest =
        sgx2(code!("movq xmm0, rdi; inc qword ptr fs:[0]; movq rdi, xmm0; mov rsi, fs:[0]"));
    let (thread, done) = (this_thread(), AtomicBool::new(false));
    let wrong = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                [43, 44].into_iter().for_each(|signal| send(thread, signal));
                std::thread::sleep(Duration::from_micros(10));
            }
        });
        let (mut interruptions, mut round, mut wrong) = (0, 0, None);
        while interruptions < 2000 && wrong.is_none() {
            round += 1;
            let mut exit = guest.run(round);
            while exit == Exit::Interrupted {
                interruptions += 1;
                exit = guest.resume();
            }
            wrong = Some(exit).filter(|&exit| exit != Exit::Exited([round, round, 0, 0, 0]));
        }
        done.store(true, SeqCst);
        wrong
    });
    assert_eq!((wrong, block(0) >> 42 & 3), (None, 0));
}

#[test]
fn injected_aexs_can_carry_a_signal() {
    install(45, |_, _, _| AfterSignal::Interrupt);
    let guest = in_mode("aex=3,aex-signal=45", code!("inc rdi"));
    let mut interruptions = 0;
    for round in 0..50 {
        let mut exit = guest.run(round);
        while exit == Exit::Interrupted {
            interruptions += 1;
            exit = guest.resume();
        }
        assert_eq!(results(exit)[0], round + 1);
    }
    assert!(interruptions > 0 && interruptions == guest.transitions().aex);
}
