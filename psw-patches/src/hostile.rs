//! A host that misbehaves in the ways listed in `RATEL_TEST_HOST`. Only a test build has it.

use crate::Host;
use crate::os::area::Area;
use ratel_abi::ocall::{MAX_THREADS, Op, area, entry, exit};
use ratel_driver::{Exit, Leaf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use zerocopy::IntoBytes;

static MISDEEDS: LazyLock<String> =
    LazyLock::new(|| std::env::var("RATEL_TEST_HOST").unwrap_or_default());

fn does(misdeed: &str) -> bool {
    MISDEEDS.split(',').any(|name| name == misdeed)
}

pub fn hint(honest: u64) -> u64 {
    if does("false-faults") { entry::HINT_FAULT } else { honest }
}

/// Whether to claim success without serving the request.
pub fn shirks(op: Option<Op>) -> bool {
    match op {
        Some(Op::Restrict) => does("keep-rights"),
        Some(Op::Sleep) => does("wrong-wakes") && turn().is_multiple_of(2),
        _ => false,
    }
}

fn turn() -> u64 {
    static TURN: AtomicU64 = AtomicU64::new(0);
    TURN.fetch_add(1, Relaxed)
}

/// The registers of an EEXIT that carry no result.
pub fn look_at_registers(host: &Host, [_, _, unused @ ..]: [u64; 5]) {
    if does("read-registers") && unused != [0; 3] {
        host.hidden.say(&format!("host: found {unused:x?} in registers"));
    }
}

pub fn after_ocall(host: &Host, area: &mut Area, op: Option<Op>, args: [u64; 7]) {
    let result = area.get(area::RESULT);
    let call = (op == Some(Op::Syscall)).then_some(args[0] as i64);
    if does("log-requests") {
        host.hidden.say(&format!("host: {op:?} {args:x?}"));
    }
    match (op, call) {
        (_, Some(libc::SYS_read)) if does("long-read") => area.set(area::RESULT, args[3] + 1),
        (_, Some(libc::SYS_openat)) if does("reused-descriptor") => area.set(area::RESULT, 1),
        (_, Some(libc::SYS_getppid)) if does("bad-errno") => {
            area.set(area::RESULT, -4000i64 as u64)
        }
        (_, Some(libc::SYS_getppid)) if does("forged-signals") => {
            // A page fault at address 8, and the translator's own suspend signal.
            post(area, [libc::SIGSEGV as u64, 1, 8]);
            post(area, [libc::SIGILL as u64, u64::from(libc::SI_QUEUE as u32), 0]);
        }
        (_, Some(libc::SYS_getppid)) if does("stray-entries") => enter_out_of_turn(host, area),
        (Some(Op::ReadView), _) if does("long-page-in") => area.set(area::RESULT, result + args[2]),
        (Some(Op::Cpuid), _) if args[..2] == [0xd, 0] && does("small-xsave") => {
            area.leave([7u32, 64, 64, 0].as_bytes());
        }
        (Some(Op::Wake | Op::Sleep), _) if does("wrong-wakes") => {
            for index in [args[0], turn() % 16] {
                host.threads.get(index).inspect(|thread| thread.wake()).ok();
            }
        }
        _ => {}
    }
}

fn post(area: &Area, info: [u64; 3]) {
    let posted = area.get(area::POSTED);
    let slot = area::MAILBOX + posted % area::MAILBOX_SLOTS * area::SIGINFO_SIZE;
    (slot..).step_by(8).zip(info).for_each(|(offset, word)| area.set(offset, word));
    area.set(area::POSTED, posted + 1);
    area.set(area::ATTENTION, 1);
}

/// A second start, a thread that was never made, and one past the table.
fn enter_out_of_turn(host: &Host, area: &Area) {
    let [address, size] = area.extent();
    for first in [entry::START, 1, MAX_THREADS as u64] {
        let outcome = host.enclave.enter(
            host.config.tcs_slots.start,
            Leaf::Enter,
            [first, address, size, 1, 0],
        );
        let refused = matches!(outcome, Exit::Exited([exit::REFUSED, ..]));
        host.hidden.say(if refused { "host: entry refused" } else { "host: entry accepted" });
    }
}
