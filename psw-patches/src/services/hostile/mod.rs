//! How a test build's host misbehaves as it serves OCALLs.

mod lies;

use super::Host;
use crate::enclave::threads::HostThread;
use crate::os::call::{self, Outcome};
use crate::os::ocall_buffer::OcallBuffer;
use crate::os::test_hooks::{does, setting};
use ratel_abi::ocall::{
    MAX_THREADS, Op, REPORT_SIZE, area, batch, entry, exit, step, stream, turn,
};
use ratel_driver::{Exit, Leaf};
use ratel_syscalls::Call;
use sgx_isa::Report;
use std::cell::RefCell;
use std::fs::File;
use std::io::{Read, Write};
use std::mem::offset_of;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use zerocopy::IntoBytes;

/// Whether to claim success without serving the request.
pub fn skips_ocall(
    host: &Host,
    thread: &HostThread,
    buffer: &mut OcallBuffer,
    op: Option<Op>,
    args: [u64; 7],
) -> bool {
    search_for_secret(host, buffer, args);
    match op {
        Some(Op::Send) => buffer.service(args[0]).is_ok_and(|record| {
            TRANSFERS.with_borrow_mut(|transfers| tamper(host, thread, transfers, record))
        }),
        Some(Op::HangUp) => {
            TRANSFERS.with_borrow_mut(|it| it.earlier = std::mem::take(&mut it.sent));
            false
        }
        Some(Op::SendRequest) => {
            let position = REQUESTS.fetch_add(1, Relaxed).to_string();
            if setting("alter-request") == Some(&position) {
                buffer.service(1).expect("it fits")[0] ^= 1;
            }
            setting("drop-request") == Some(&position)
        }
        Some(Op::FileSteps) if let Some(directory) = setting("flushed") => {
            if buffer.service(8).is_ok_and(|first| first == step::FLUSH.as_bytes()) {
                copy_flushed(host, args[0], directory.as_ref());
            }
            false
        }
        Some(Op::Exit) if does("zeroed-status") => call::exit(0),
        Some(Op::Syscall) => args[0] == libc::SYS_wait4 as u64 && does("early-wait"),
        Some(Op::Protect) => args[2] == 0 && does("keep-pages"),
        Some(Op::Restrict) => does("keep-rights"),
        Some(Op::Sleep) => does("wrong-wakes") && SLEEPS.fetch_add(1, Relaxed).is_multiple_of(2),
        _ => false,
    }
}

/// `replay-record` passes each record for another process on again, before the next one.
pub fn replay_record(
    cx: &mut super::Context,
    length: usize,
    mut pass_on: impl FnMut(&mut super::Context, usize),
) {
    if does("replay-record") {
        let record = cx.buffer.read_service(length).expect("it fits");
        let earlier = LAST_RECORD.replace(record.clone());
        if !earlier.is_empty() {
            cx.buffer.leave(&earlier);
            pass_on(cx, earlier.len());
            cx.buffer.leave(&record);
        }
    }
}

/// `flushed=DIRECTORY` keeps there what is sure to survive a loss of power.
fn copy_flushed(host: &Host, fd: u64, directory: &std::path::Path) {
    let path = std::fs::read_link(format!("/proc/self/fd/{fd}")).expect("it is open");
    let (draft, name) = (directory.join("draft"), path.file_name().expect("it has a name"));
    let copy =
        || std::fs::copy(&path, &draft).and_then(|_| std::fs::rename(&draft, directory.join(name)));
    if path.is_file() {
        host.hidden.with_limit_raised(copy).expect("the test has made that directory");
    }
}

/// Looks for the bytes of `seek=HEX` in all that a request may have brought out.
fn search_for_secret(host: &Host, buffer: &mut OcallBuffer, args: [u64; 7]) {
    let Some(secret) = setting("seek").and_then(|digits| hex::decode(digits).ok()) else { return };
    let has_it = |bytes: &[u8]| memchr::memmem::find(bytes, &secret).is_some();
    let header = Vec::from_iter((0..area::SERVICE).step_by(8).map(|offset| buffer.get(offset)));
    if has_it(header.as_bytes())
        || has_it(&buffer.call_buffer()[..area::MIN_CALL_SIZE as usize])
        || buffer.service(area::SERVICE_SIZE).is_ok_and(|bytes| has_it(bytes))
    {
        host.hidden.say(&format!("host: found the secret at {:?} {}", buffer.request().0, args[0]));
    }
}

/// The records that a thread has sent to its newest child, and to the one before.
#[derive(Default)]
struct Transfers {
    sent: Vec<Vec<u8>>,
    earlier: Vec<Vec<u8>>,
}

thread_local! {
    // Behind a lock, these could be held by another thread at a fork, and for ever in the child.
    static TRANSFERS: RefCell<Transfers> = RefCell::default();
    static LAST_RECORD: RefCell<Vec<u8>> = RefCell::default();
}

/// Says whether it has dealt with a record. The behaviours name one by its position.
fn tamper(host: &Host, thread: &HostThread, transfers: &mut Transfers, record: &mut [u8]) -> bool {
    let Transfers { sent, earlier } = transfers;
    let is_parent = thread.child.load(Relaxed) != 0;
    let position = sent.len();
    let is_at = |behaviour, position: usize| setting(behaviour) == Some(&position.to_string());
    sent.push(record.to_vec());
    if let Some(path) = setting("wiretap") {
        let tap = || File::options().append(true).create(true).open(path)?.write_all(record);
        host.hidden.with_limit_raised(tap).expect("the test names a file that can be written");
    }
    if let Some(path) = setting("report-from").filter(|_| !is_parent && position == 1) {
        // A program in an honest enclave makes a report on the data of the child's.
        let replace = || {
            let mut program = UnixStream::connect(path)?;
            program.write_all(&record[offset_of!(Report, reportdata)..Report::TRUNCATED_SIZE])?;
            program.read_exact(&mut record[..REPORT_SIZE])
        };
        host.hidden.with_limit_raised(replace).expect("the test serves that socket");
    }
    if is_at(if is_parent { "alter" } else { "alter-answer" }, position) {
        record[record.len() / 2] ^= 1;
    }
    let replayed_from = setting("replay-from").and_then(|from| from.parse().ok());
    let replayed_from = replayed_from.filter(|_| !earlier.is_empty());
    let instead: &[&[u8]] = match replayed_from {
        _ if !is_parent => return false,
        Some(from) if from == position => {
            &Vec::from_iter(earlier[from..].iter().map(Vec::as_slice))
        }
        Some(from) if from < position => &[],
        _ if is_at("repeat", position) => &[record, record],
        _ if is_at("drop", position) || is_at("swap", position) => &[],
        _ if position > 0 && is_at("swap", position - 1) => &[record, &sent[position - 1]],
        _ => return false,
    };
    instead.iter().for_each(|record| _ = thread.channel.send(record));
    true
}

static SLEEPS: AtomicU64 = AtomicU64::new(0);
static REQUESTS: AtomicU64 = AtomicU64::new(0);
static HAS_DRAINED: AtomicBool = AtomicBool::new(false);

/// `failed-opens=ERRNO` and `failed-reads=ERRNO`, from the program's first `getppid` on.
fn fail_on_request(buffer: &mut OcallBuffer, op: Option<Op>, number: i64) {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    let is_call = matches!(op, Some(Op::Syscall | Op::WholeSyscall | Op::OfferedSyscall));
    HAS_BEGUN.fetch_or(is_call && number == libc::SYS_getppid, Relaxed);
    let errno = match op {
        Some(Op::FileSteps) => setting("failed-reads"),
        _ => setting("failed-opens").filter(|_| is_call && number == libc::SYS_openat),
    };
    if let Some(errno) =
        errno.and_then(|it| it.parse::<i64>().ok()).filter(|_| HAS_BEGUN.load(Relaxed))
    {
        buffer.set(area::RESULT, -errno as u64);
    }
}

pub fn after_ocall(host: &Host, buffer: &mut OcallBuffer, op: Option<Op>, args: [u64; 7]) {
    let result = buffer.get(area::RESULT);
    let call = (op == Some(Op::Syscall)).then_some(args[0] as i64);
    if does("log-requests") {
        host.hidden.say(&format!("host: {op:?} {args:x?}"));
    }
    op.inspect(|op| lies::maybe_lie(host, buffer, *op, args));
    fail_on_request(buffer, op, args[0] as i64);
    match (op, call) {
        // Only the first read gets anything.
        (Some(Op::Stream), _)
            if args[2] == stream::DRAIN
                && does("early-end")
                && result as i64 > 0
                && HAS_DRAINED.swap(true, Relaxed) =>
        {
            buffer.set(area::RESULT, 0)
        }
        (_, Some(libc::SYS_wait4)) if does("no-children") => {
            buffer.set(area::RESULT, -libc::ECHILD as u64)
        }
        (_, Some(libc::SYS_wait4)) if does("early-wait") => buffer.set(area::RESULT, args[1]),
        (_, Some(libc::SYS_flock | libc::SYS_fcntl))
            if does("granted-locks") && result as i64 == -i64::from(libc::EAGAIN) =>
        {
            buffer.set(area::RESULT, 0)
        }
        (_, Some(libc::SYS_read)) if does("long-read") => buffer.set(area::RESULT, args[3] + 1),
        (_, Some(libc::SYS_openat)) if does("reused-descriptor") => buffer.set(area::RESULT, 1),
        (_, Some(libc::SYS_getppid)) if does("bad-errno") => {
            buffer.set(area::RESULT, -4000i64 as u64)
        }
        (_, Some(libc::SYS_getppid)) if does("forged-signals") => {
            // A page fault at address 8, and the translator's own suspend signal.
            buffer.post([libc::SIGSEGV as u64, 1, 8]);
            buffer.post([libc::SIGILL as u64, u64::from(libc::SI_QUEUE as u32), 0]);
        }
        (_, Some(libc::SYS_getppid)) if let Some(page) = setting("hide-page") => {
            let page: u64 = page.parse().expect("the test gives an address");
            let enclave = &host.runner().expect("there is no jail").enclave;
            enclave.protect(page..page + 4096, libc::PROT_NONE).expect("it lies in the enclave");
        }
        (_, Some(libc::SYS_getppid)) if does("stray-entries") => enter_out_of_turn(host, buffer),
        (Some(Op::ReadView), _) if does("long-page-in") => {
            buffer.set(area::RESULT, result + args[2])
        }
        (Some(Op::Quote), _) if does("long-quote") => buffer.set(area::RESULT, 1 << 40),
        (Some(Op::Cpuid), _) if args[..2] == [0xd, 0] && does("small-xsave") => {
            buffer.leave([7u32, 64, 64, 0].as_bytes());
        }
        (Some(Op::Cpuid), _) if does("every-feature") => {
            let mut answer = std::arch::x86_64::__cpuid_count(args[0] as u32, args[1] as u32);
            match args[..2] {
                [1 | 0x8000_0001, _] => (answer.ecx, answer.edx) = (!0, !0),
                [0x8000_0008, _] => answer.ebx = !0,
                [0xd, 1] => answer.eax = !0,
                [7 | 0x12 | 0x14 | 0x19 | 0x1e | 0x24 | 0x29, _]
                | [0x8000_001f | 0x8000_0021 | 0xc000_0001, _] => {
                    (answer.eax, answer.ebx, answer.ecx, answer.edx) = (!0, !0, !0, !0)
                }
                _ => {}
            }
            buffer.leave([answer.eax, answer.ebx, answer.ecx, answer.edx].as_bytes());
        }
        (Some(Op::Wake), _) if does("wrong-wakes") => {
            for index in [args[0], SLEEPS.load(Relaxed) % 16] {
                host.threads.get(index).inspect(|thread| thread.wake()).ok();
            }
        }
        _ => {}
    }
}

/// `read-ahead=LIE` spoils each read-ahead.
pub fn after_read_ahead(host: &Host, buffer: &mut OcallBuffer) {
    let (length, is_for_file) =
        (buffer.get(area::READ_AHEAD), buffer.request().1[0] != libc::SYS_epoll_wait as u64);
    let mut put = |offset: usize, value: &[u8]| {
        buffer.service(length).expect("it fits")[offset..][..value.len()].copy_from_slice(value)
    };
    let first = size_of::<batch::Header>();
    match setting("read-ahead") {
        Some("queue-inside") => put(offset_of!(batch::Header, queue), 0x40_0000u64.as_bytes()),
        Some("many-sockets") => put(offset_of!(batch::Header, sockets), u64::MAX.as_bytes()),
        Some("long-peek") if !is_for_file && length as usize > first => {
            put(first + offset_of!(batch::Socket, length), (length as u32).as_bytes())
        }
        Some("negative-size") if is_for_file => {
            let size = first + size_of::<batch::File>() + offset_of!(libc::stat, st_size);
            put(size, (-1i64).as_bytes())
        }
        Some("too-long") => buffer.set(area::READ_AHEAD, area::SERVICE_SIZE + 1),
        Some("too-short") => buffer.set(area::READ_AHEAD, 8),
        _ => lies::maybe_spoil_read_ahead(host, buffer),
    }
}

/// Whether helpers start at once and stay long, even with no core to spare. Tests need that to be
/// sure who makes a call.
pub fn has_eager_helpers() -> bool {
    does("eager-helpers")
}

/// Whether the helper is to leave an offer lying.
pub fn helper_stalls() -> bool {
    does("stalling-helper")
}

/// Gives what the helper is to say of a call that it has made: the turn and the result.
pub fn after_help(host: &Host, request: &Call, result: i64) -> (u64, i64) {
    if does("log-help") {
        let name = ratel_syscalls::row(request.number).map_or("", |row| row.name);
        host.hidden.say(&format!("helper: {name}"));
    }
    if does("slow-helper") {
        std::thread::sleep(std::time::Duration::from_micros(300));
    }
    match request.number as i64 {
        libc::SYS_read if does("helpers-long-read") => (turn::ANSWERED, request.args[2] as i64 + 1),
        _ if does("bad-helper-turn") => (7, result),
        _ => (turn::ANSWERED, result),
    }
}

/// A second start, a thread that was never made, and one past the table.
fn enter_out_of_turn(host: &Host, buffer: &OcallBuffer) {
    let [address, size] = buffer.extent();
    for first in [entry::START, 1, MAX_THREADS as u64] {
        let outcome = host.runner().expect("there is no jail").enclave.enter(
            host.image.config.tcs_slots.start,
            Leaf::Enter,
            [first, address, size, 1, 0],
        );
        let refused = matches!(outcome, Exit::Exited([exit::REFUSED, ..]));
        host.hidden.say(if refused { "host: entry refused" } else { "host: entry accepted" });
    }
}

/// Between checking an `lseek` to the given offset and making it, waits for the enclave to change
/// the request. If it `rereads`, it then makes the changed one.
pub fn delays_call(buffer: &OcallBuffer, checked: &Call) -> Option<Outcome> {
    let sleeps = matches!(checked.number as i64, libc::SYS_nanosleep | libc::SYS_clock_nanosleep);
    if sleeps && setting("lies").is_some() {
        // The racing writer may have made years of its nanosecond.
        return Some(().into());
    }
    let offset: u64 = setting("delay-lseek")?.parse().ok()?;
    if (checked.number, checked.args[1]) != (libc::SYS_lseek as u64, offset) {
        return None;
    }
    buffer.set(area::STATUS, offset);
    let request =
        || Call { args: *buffer.request().1.last_chunk().expect("a number and six"), ..*checked };
    while request() == *checked {
        std::thread::yield_now();
    }
    let unchecked = ratel_syscalls::host::resolve(&request(), &mut []).ok()?;
    does("rereads").then(|| call::make_resolved(&unchecked, None))
}
