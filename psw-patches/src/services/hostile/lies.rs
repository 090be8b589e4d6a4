//! `lies=SEED`: corrupts replies at random, and says `host: lie` for each.

use super::enter_out_of_turn;
use crate::os::{ocall_buffer::OcallBuffer, test_hooks::setting};
use crate::services::Host;
use fastrand::Rng;
use ratel_abi::ocall::{Op, area, tick};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// One reply in so many is corrupted: while the program starts, and once it has called `getppid`.
const ODDS: [u32; 2] = [400, 5];
/// Most replies lie in this much of their buffer.
const REACH: usize = 320;

const RESULTS: [u64; 9] = [0, 1, 2, 3, 0xffff, 1 << 31, 1 << 32, 1 << 63, -4096i64 as u64];

static IS_READY: AtomicBool = AtomicBool::new(false);
static IS_RACING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RANDOM: RefCell<Option<Rng>> =
        RefCell::new(setting("lies").and_then(|seed| seed.parse().ok()).map(Rng::with_seed));
}

pub fn maybe_lie(host: &Host, buffer: &mut OcallBuffer, op: Op, args: [u64; 7]) {
    RANDOM.with_borrow_mut(|random| {
        let Some(random) = random else { return };
        let is_call = matches!(op, Op::Syscall | Op::WholeSyscall);
        if is_call && args[0] == libc::SYS_getppid as u64 && !IS_READY.swap(true, Relaxed) {
            start_racing_writer(buffer, random.fork());
        }
        let lies = random.u32(..ODDS[usize::from(IS_READY.load(Relaxed))]) == 0;
        IS_RACING.store(false, Relaxed);
        if lies {
            let name = ratel_syscalls::row(args[0]).filter(|_| is_call).map(|row| row.name);
            host.hidden.say(&format!("host: lie {}", name.map_or(format!("{op:?}"), String::from)));
            corrupt(host, buffer, is_call, args, random);
        }
    });
}

/// `read-ahead-lies=SEED` changes a byte in some read-aheads. It spares the queue's address, which
/// would only make the enclave write to some other memory of the host's.
pub fn maybe_spoil_read_ahead(host: &Host, buffer: &mut OcallBuffer) {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let Some(seed) = setting("read-ahead-lies").and_then(|it| it.parse::<u64>().ok()) else {
        return;
    };
    let random = &mut Rng::with_seed(seed << 32 | COUNT.fetch_add(1, Relaxed));
    if random.u32(..ODDS[1]) == 0 {
        host.hidden.say("host: lie read-ahead");
        let length = buffer.get(area::READ_AHEAD).min(REACH as u64 / 2);
        change_a_byte(&mut buffer.service(length).expect("it fits")[8..], random);
    }
}

fn reply_bytes(buffer: &mut OcallBuffer, is_call: bool) -> &mut [u8] {
    let whole =
        if is_call { buffer.call_buffer() } else { buffer.service(REACH as u64).expect("it fits") };
    &mut whole[..REACH]
}

fn change_a_byte(bytes: &mut [u8], random: &mut Rng) {
    let at = random.usize(..bytes.len());
    bytes[at] = [0, 1, 0x7f, 0xff, bytes[at].wrapping_add(1), random.u8(..)][random.usize(..6)];
}

fn corrupt(host: &Host, buffer: &mut OcallBuffer, is_call: bool, args: [u64; 7], random: &mut Rng) {
    let result = buffer.get(area::RESULT);
    match random.u32(..20) {
        0..=2 => buffer.set(area::RESULT, -random.i64(1..134) as u64),
        3 => buffer.set(area::RESULT, -random.i64(134..4096) as u64),
        4 => buffer.set(area::RESULT, RESULTS[random.usize(..RESULTS.len())]),
        5 => buffer.set(area::RESULT, result.wrapping_add_signed(random.i64(-2..3))),
        6 => buffer.set(area::RESULT, args[random.usize(..args.len())].wrapping_add(1)),
        7 => buffer.set(area::STATUS, random.u64(..4)),
        // Among other things, this makes time run backwards.
        8 => {
            let word = &mut reply_bytes(buffer, is_call).as_chunks_mut().0[random.usize(..12)];
            *word = (u64::from_ne_bytes(*word) / 2).to_ne_bytes();
        }
        9 => enter_out_of_turn(host, buffer),
        10 => {
            let [signal, code] = [random.u64(..80), random.u64(..3)];
            if [signal, code] == [0, tick::END as u64] {
                host.hidden.say("host: orders the end");
            }
            buffer.post([signal, code, random.u64(..)]);
        }
        11..=13 => IS_RACING.store(true, Relaxed),
        _ => {
            (0..random.u32(1..8)).for_each(|_| change_a_byte(reply_bytes(buffer, is_call), random))
        }
    }
}

/// It changes replies while the enclave copies them. The buffer must last as long as the process.
fn start_racing_writer(buffer: &OcallBuffer, mut random: Rng) {
    let mut view = buffer.for_helper();
    let write_for_ever = move || {
        loop {
            if IS_RACING.load(Relaxed) {
                change_a_byte(reply_bytes(&mut view, random.bool()), &mut random);
            }
            std::thread::yield_now();
        }
    };
    crate::os::relay::with_all_blocked(|| std::thread::spawn(write_for_ever));
}
