//! How a jail's threads and the broker's threads take turns. The jail can write anything
//! here, so no word decides more than when the broker looks at a request.

use super::buffer_pool::BufferPool;
use super::ocall_buffer::{Header, OcallBuffer};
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
pub enum Message {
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
pub struct JailQueue {
    turn: AtomicU32,
    index: AtomicU32,
    message: AtomicU32,
    /// For each side, how many more waits are to go straight to sleep, and how many the next time.
    pauses: [[AtomicU32; 2]; 2],
    /// The core on which each side has last had its turn.
    cores: [AtomicU32; 2],
    /// Bit `n` is for a signal `n` that the jail has raised by its CPU time.
    pub signals: AtomicU64,
    /// Those of the statistics, with the request to exit.
    pub counters: [AtomicU64; 3],
}

/// By this the broker has the jail interrupt its own threads, which a broker that has changed its
/// user could not.
#[repr(C)]
pub struct InterruptRequests {
    count: AtomicU32,
    threads: [AtomicU64; MAX_THREADS / 64],
}

/// Null unless this process is a broker.
static INTERRUPT_REQUESTS: AtomicPtr<InterruptRequests> = AtomicPtr::new(ptr::null_mut());

/// Not through the vDSO, whose RDTSC the simulator may have to emulate.
fn nanoseconds() -> i64 {
    let [seconds, nanoseconds] = super::cpu_time::read_clock(libc::CLOCK_MONOTONIC);
    seconds * 1_000_000_000 + nanoseconds
}

pub(super) fn in_header(header: &Header) -> &JailQueue {
    const _: () = assert!(area::HOSTS + size_of::<JailQueue>() as u64 <= area::SERVICE);
    // SAFETY: the queue lies within the header, is aligned, and holds only atomics.
    unsafe { &*header[area::HOSTS as usize / 8..].as_ptr().cast() }
}

impl JailQueue {
    pub fn of(buffer: &OcallBuffer) -> &Self {
        in_header(buffer.header())
    }

    /// Says which thread a signal is to interrupt.
    pub fn set_thread_index(&self, index: u64) {
        self.index.store(index as u32, SeqCst);
    }

    /// In the jail: returns when the broker has done it.
    pub fn ask(&self, message: Message) {
        self.message.store(message as u32, Relaxed);
        self.pass_to(Turn::Broker);
        self.wait_for(Turn::Jail);
    }

    pub fn leave(&self) {
        self.message.store(Message::Leave as u32, Relaxed);
        self.pass_to(Turn::Broker);
    }

    pub fn message(&self) -> Message {
        [Message::Ocall, Message::Report, Message::Leave][self.message.load(Relaxed) as usize % 3]
    }

    pub fn pass_to(&self, turn: Turn) {
        self.cores[1 - turn as usize].store(rustix::thread::sched_getcpu() as u32, Relaxed);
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

    /// Calls come in bursts and most are short, so a moment's wait often saves a sleep. The
    /// kernel need not heed a yield, so that only delays another side that is on this core.
    fn poll(&self, turn: Turn, is_over: impl Fn() -> bool) {
        let [pause, penalty] = &self.pauses[turn as usize];
        let shares_core = self.cores[0].load(Relaxed) == self.cores[1].load(Relaxed);
        if shares_core || pause.fetch_update(Relaxed, Relaxed, |waits| waits.checked_sub(1)).is_ok()
        {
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

impl InterruptRequests {
    pub fn of(pool: &'static BufferPool) -> &'static Self {
        // SAFETY: the page stays mapped, is used for nothing else, and holds only atomics.
        unsafe { &*(pool.first_page() as *const Self) }
    }

    /// From now on, signals leave their requests here, or nowhere.
    pub fn connect(requests: Option<&'static Self>) {
        INTERRUPT_REQUESTS.store(requests.map_or(ptr::null(), ptr::from_ref).cast_mut(), SeqCst);
    }

    /// In the jail: calls `interrupt` with the index of each thread that the broker names.
    pub fn listen(&self, interrupt: impl Fn(u64)) -> ! {
        loop {
            let count = self.count.load(SeqCst);
            for (first, word) in (0..).step_by(64).zip(&self.threads) {
                let asked = word.swap(0, SeqCst);
                (0..64).filter(|bit| asked >> bit & 1 != 0).for_each(|bit| interrupt(first + bit));
            }
            let _ = futex::wait(&self.count, Flags::empty(), count, None);
        }
    }
}

/// For the broker's signal handler. A thread that is waiting for an answer needs no interrupt, since it
/// looks at its mailbox after each.
pub(super) fn request_interrupt(header: &Header) {
    // SAFETY: `connect` stored null or a `&'static InterruptRequests`.
    let Some(requests) = (unsafe { INTERRUPT_REQUESTS.load(SeqCst).as_ref() }) else { return };
    let queue = in_header(header);
    if queue.turn.load(SeqCst) & 1 == Turn::Jail as u32 {
        let index = queue.index.load(Relaxed) as usize % MAX_THREADS;
        requests.threads[index / 64].fetch_or(1 << (index % 64), SeqCst);
        requests.count.fetch_add(1, SeqCst);
        let _ = futex::wake(&requests.count, Flags::empty(), 1);
    }
}
