//! `lies=SEED`: spoils replies at random, and says `host: lie` for each.

use super::enter_out_of_turn;
use crate::os::{area::Area, test_hooks::setting};
use crate::services::Host;
use fastrand::Rng;
use ratel_abi::ocall::{Op, area, tick};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One reply in so many is spoilt: while the program starts, and once it has called `getppid`.
const ODDS: [u32; 2] = [400, 5];
/// Most replies lie in this much of their buffer.
const REACH: usize = 320;

const RESULTS: [u64; 9] = [0, 1, 2, 3, 0xffff, 1 << 31, 1 << 32, 1 << 63, -4096i64 as u64];

static IS_READY: AtomicBool = AtomicBool::new(false);
static IS_SCRIBBLING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RANDOM: RefCell<Option<Rng>> =
        RefCell::new(setting("lies").and_then(|seed| seed.parse().ok()).map(Rng::with_seed));
}

pub fn tell(host: &Host, area: &mut Area, op: Op, args: [u64; 7]) {
    RANDOM.with_borrow_mut(|random| {
        let Some(random) = random else { return };
        let is_call = matches!(op, Op::Syscall | Op::WholeSyscall);
        if is_call && args[0] == libc::SYS_getppid as u64 && !IS_READY.swap(true, Relaxed) {
            start_scribbler(area, random.fork());
        }
        let lies = random.u32(..ODDS[usize::from(IS_READY.load(Relaxed))]) == 0;
        IS_SCRIBBLING.store(false, Relaxed);
        if lies {
            let name = ratel_syscalls::row(args[0]).filter(|_| is_call).map(|row| row.name);
            host.hidden.say(&format!("host: lie {}", name.map_or(format!("{op:?}"), String::from)));
            spoil(host, area, is_call, args, random);
        }
    });
}

fn buffer(area: &mut Area, is_call: bool) -> &mut [u8] {
    let whole =
        if is_call { area.call_buffer() } else { area.service(REACH as u64).expect("it fits") };
    &mut whole[..REACH]
}

fn scribble(bytes: &mut [u8], random: &mut Rng) {
    let at = random.usize(..bytes.len());
    bytes[at] = [0, 1, 0x7f, 0xff, bytes[at].wrapping_add(1), random.u8(..)][random.usize(..6)];
}

fn spoil(host: &Host, area: &mut Area, is_call: bool, args: [u64; 7], random: &mut Rng) {
    let result = area.get(area::RESULT);
    match random.u32(..20) {
        0..=2 => area.set(area::RESULT, -random.i64(1..134) as u64),
        3 => area.set(area::RESULT, -random.i64(134..4096) as u64),
        4 => area.set(area::RESULT, RESULTS[random.usize(..RESULTS.len())]),
        5 => area.set(area::RESULT, result.wrapping_add_signed(random.i64(-2..3))),
        6 => area.set(area::RESULT, args[random.usize(..args.len())].wrapping_add(1)),
        7 => area.set(area::STATUS, random.u64(..4)),
        // Among other things, this makes time run backwards.
        8 => {
            let word = &mut buffer(area, is_call).as_chunks_mut().0[random.usize(..12)];
            *word = (u64::from_ne_bytes(*word) / 2).to_ne_bytes();
        }
        9 => enter_out_of_turn(host, area),
        10 => {
            let [signal, code] = [random.u64(..80), random.u64(..3)];
            if [signal, code] == [0, tick::END as u64] {
                host.hidden.say("host: orders the end");
            }
            area.post([signal, code, random.u64(..)]);
        }
        11..=13 => IS_SCRIBBLING.store(true, Relaxed),
        _ => (0..random.u32(1..8)).for_each(|_| scribble(buffer(area, is_call), random)),
    }
}

/// It changes the buffers while the enclave copies them. The area must last as long as the process.
fn start_scribbler(area: &Area, mut random: Rng) {
    let mut view = area.for_helper();
    let scribble_for_ever = move || {
        loop {
            if IS_SCRIBBLING.load(Relaxed) {
                scribble(buffer(&mut view, random.bool()), &mut random);
            }
            std::thread::yield_now();
        }
    };
    crate::os::relay::with_all_blocked(|| std::thread::spawn(scribble_for_ever));
}
