//! How a jail's threads and their twins in the broker take turns. The jail can write anything
//! here, so no word decides more than when the broker looks at a request.

use super::area::{Area, Header};
use super::pool::Pool;
use ratel_abi::ocall::{MAX_THREADS, area};
use rustix::thread::futex::{self, Flags};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

#[derive(Clone, Copy)]
pub enum Turn {
    Jail = 0,
    Broker = 1,
}

#[derive(Clone, Copy)]
pub enum Errand {
    Ocall = 0,
    /// The thread has no OCALL, but perhaps signals or a new mask.
    Report = 1,
    /// The thread is over, and waits for no answer.
    Leave = 2,
}

/// About as long as going to sleep and being woken takes.
const POLL_NANOSECONDS: i64 = 100_000;
/// A poll that takes this long shows that something else wants the core.
const CROWDED_NANOSECONDS: i64 = 500_000;
const LONGEST_PAUSE: u32 = 4096;

/// Set in the turn by whoever sleeps until it changes.
const AWAITED: u32 = 2;

#[repr(C)]
pub struct Door {
    turn: AtomicU32,
    index: AtomicU32,
    errand: AtomicU32,
    /// For each side, how many more waits are to go straight to sleep, and how many the next time.
    pauses: [[AtomicU32; 2]; 2],
    /// Bit `n` is for a signal `n` that the jail has earned by its CPU time.
    pub signals: AtomicU64,
    /// Those of the statistics, with the request to exit.
    pub counters: [AtomicU64; 3],
}

/// By this the broker has the jail interrupt its own threads, which a broker that has changed its
/// user could not.
#[repr(C)]
pub struct Bell {
    rings: AtomicU32,
    threads: [AtomicU64; MAX_THREADS / 64],
}

/// Null unless this process is a broker.
static BELL: AtomicPtr<Bell> = AtomicPtr::new(ptr::null_mut());

/// Not through the vDSO, whose RDTSC the simulator may have to emulate.
fn nanoseconds() -> i64 {
    let [seconds, nanoseconds] = super::twin::read_clock(libc::CLOCK_MONOTONIC);
    seconds * 1_000_000_000 + nanoseconds
}

pub(super) fn in_header(header: &Header) -> &Door {
    const _: () = assert!(area::HOSTS + size_of::<Door>() as u64 <= area::SERVICE);
    // SAFETY: the door lies within the header, is aligned, and holds only atomics.
    unsafe { &*header[area::HOSTS as usize / 8..].as_ptr().cast() }
}

impl Door {
    pub fn of(area: &Area) -> &Self {
        in_header(area.header())
    }

    /// Says which thread the bell is to interrupt.
    pub fn label(&self, index: u64) {
        self.index.store(index as u32, SeqCst);
    }

    /// In the jail: returns when the broker has done it.
    pub fn ask(&self, errand: Errand) {
        self.errand.store(errand as u32, Relaxed);
        self.pass_to(Turn::Broker);
        self.wait_for(Turn::Jail);
    }

    pub fn leave(&self) {
        self.errand.store(Errand::Leave as u32, Relaxed);
        self.pass_to(Turn::Broker);
    }

    pub fn errand(&self) -> Errand {
        [Errand::Ocall, Errand::Report, Errand::Leave][self.errand.load(Relaxed) as usize % 3]
    }

    pub fn pass_to(&self, turn: Turn) {
        if self.turn.swap(turn as u32, SeqCst) & AWAITED != 0 {
            // It cannot fail on a mapped word.
            let _ = futex::wake(&self.turn, Flags::empty(), 1);
        }
    }

    pub fn wait_for(&self, turn: Turn) {
        let has_come = |word: u32| word & 1 == turn as u32;
        self.poll(turn, || has_come(self.turn.load(SeqCst)));
        let mark = |word| (!has_come(word)).then_some(word | AWAITED);
        while let Ok(word) = self.turn.fetch_update(SeqCst, SeqCst, mark) {
            // Whatever ends the wait, the word says what to do.
            let _ = futex::wait(&self.turn, Flags::empty(), word | AWAITED, None);
        }
    }

    /// Calls come in bursts and most are short, so a moment's wait often saves a sleep. Yielding
    /// lets the other side run if it is on this core, but loses a whole time slice to any third.
    fn poll(&self, turn: Turn, is_over: impl Fn() -> bool) {
        let [pause, penalty] = &self.pauses[turn as usize];
        if pause.fetch_update(Relaxed, Relaxed, |waits| waits.checked_sub(1)).is_ok() {
            return;
        }
        let (start, mut elapsed) = (nanoseconds(), 0);
        while elapsed < POLL_NANOSECONDS && !is_over() {
            std::thread::yield_now();
            elapsed = nanoseconds() - start;
        }
        let last = penalty.load(Relaxed).min(LONGEST_PAUSE);
        if elapsed > CROWDED_NANOSECONDS {
            pause.store(last, Relaxed);
            penalty.store(2 * last + 8, Relaxed);
        } else {
            penalty.store(last - last.div_ceil(16), Relaxed);
        }
    }
}

impl Bell {
    pub fn of(pool: &'static Pool) -> &'static Self {
        // SAFETY: the page stays mapped, is used for nothing else, and holds only atomics.
        unsafe { &*(pool.first_page() as *const Self) }
    }

    /// From now on, signals ring this bell or none.
    pub fn connect(bell: Option<&'static Self>) {
        BELL.store(bell.map_or(ptr::null(), ptr::from_ref).cast_mut(), SeqCst);
    }

    /// In the jail: calls `interrupt` with the index of each thread that is rung for.
    pub fn listen(&self, interrupt: impl Fn(u64)) -> ! {
        loop {
            let rings = self.rings.load(SeqCst);
            for (first, word) in (0..).step_by(64).zip(&self.threads) {
                let rung = word.swap(0, SeqCst);
                (0..64).filter(|bit| rung >> bit & 1 != 0).for_each(|bit| interrupt(first + bit));
            }
            let _ = futex::wait(&self.rings, Flags::empty(), rings, None);
        }
    }
}

/// For the broker's signal handler. A thread that is waiting for an answer needs no bell, since it
/// looks at its mailbox after each.
pub(super) fn ring(header: &Header) {
    // SAFETY: `connect` stored null or a `&'static Bell`.
    let Some(bell) = (unsafe { BELL.load(SeqCst).as_ref() }) else { return };
    let door = in_header(header);
    if door.turn.load(SeqCst) & 1 == Turn::Jail as u32 {
        let index = door.index.load(Relaxed) as usize % MAX_THREADS;
        bell.threads[index / 64].fetch_or(1 << (index % 64), SeqCst);
        bell.rings.fetch_add(1, SeqCst);
        let _ = futex::wake(&bell.rings, Flags::empty(), 1);
    }
}
