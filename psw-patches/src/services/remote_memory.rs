//! Carries the records by which one process of a run reaches into another's memory. The run has
//! room for one at a time, in memory that its host processes share.

use super::Context;
use crate::os::shared::{self, Words};
use crate::os::{call, errno, process, relay};
use ratel_abi::ocall::{AnswerProcess, AskProcess, tick};
use rustix::time::{ClockId, clock_gettime};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{hash::BuildHasher, io, thread};
use zerocopy::IntoBytes;

// The shared words.
/// When the thread that is asking last showed that it runs, in nanoseconds since boot, or 0.
const ASKER: usize = 0;
/// The id of the process that has yet to take the record, or 0.
const TARGET: usize = 1;
/// Each of these is a length, which the bytes follow.
const RECORD: usize = 2;
const ANSWER: usize = RECORD + ROOM;
const ROOM: usize = (68 << 10) / 8;

/// A process that is stopped cannot answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// An asker that is silent for so long has been stopped or killed, and loses its turn.
const LONGEST_SILENCE: u64 = 200_000_000;
/// The kernel drops a tick that comes while another is pending.
const TICK_INTERVAL: Duration = Duration::from_millis(5);

/// The run's mark and this process's id, if it can take a tick. That would kill any other process.
static MEMBER: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub struct Mailbox {
    words: Words,
    mark: u64,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let mark = std::hash::RandomState::new().hash_one(()) | 1;
        Ok(Self { words: shared::zeros(ANSWER + ROOM)?, mark })
    }

    /// For a process that runs a program.
    pub fn join(&self) {
        MEMBER[0].store(self.mark, SeqCst);
        MEMBER[1].store(std::process::id().into(), SeqCst);
    }

    pub fn keep_from_jail(&self) -> io::Result<()> {
        shared::leave(self.words)
    }

    fn put(&self, at: usize, cx: &mut Context, length: usize) -> io::Result<()> {
        let (mut copy, bytes) = (vec![0u64; ROOM - 1], cx.buffer.service(length as u64)?);
        let Some(part) = copy.as_mut_bytes().get_mut(..length) else { return errno(libc::EINVAL) };
        part.copy_from_slice(bytes);
        let places = self.words[at + 1..].iter().take(length.div_ceil(8));
        places
            .zip(copy)
            .for_each(|(place, word)| place.store(word, std::sync::atomic::Ordering::Relaxed));
        self.words[at].store(length as u64, SeqCst);
        Ok(())
    }

    fn leave(&self, at: usize, cx: &mut Context) -> u64 {
        let length = self.words[at].load(SeqCst);
        let words = self.words[at + 1..].iter().take(length.div_ceil(8) as usize);
        cx.buffer.leave(Vec::from_iter(words.map(|word| word.load(SeqCst))).as_bytes());
        length
    }

    /// The process that has a thread with this id. The kernel says whether it may be reached.
    fn member_with(&self, id: i32) -> io::Result<i32> {
        match process::peek(id, &MEMBER) {
            Ok([mark, pid]) if mark == self.mark && call::is_thread_of(pid as i32, id) => {
                Ok(pid as i32)
            }
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => Err(error),
            _ => errno(libc::EXDEV),
        }
    }

    /// Takes the turn, or keeps it if `own` is the time at which it was last taken.
    fn take_turn(&self, own: &mut u64) -> io::Result<()> {
        let time = clock_gettime(ClockId::Monotonic);
        let now = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        let is_free = |old: u64| old == *own || *own == 0 && now.abs_diff(old) > LONGEST_SILENCE;
        match self.words[ASKER].fetch_update(SeqCst, SeqCst, |old| is_free(old).then_some(now)) {
            Ok(_) => *own = now,
            Err(_) => return errno(libc::EAGAIN),
        }
        Ok(())
    }

    fn exchange(
        &self,
        cx: &mut Context,
        turn: &mut u64,
        id: i32,
        length: usize,
    ) -> io::Result<u64> {
        let (pid, began, mut next_tick) = (self.member_with(id)?, Instant::now(), Duration::ZERO);
        self.words[ANSWER].store(0, SeqCst);
        self.put(RECORD, cx, length)?;
        self.words[TARGET].store(pid as u64, SeqCst);
        while self.words[ANSWER].load(SeqCst) == 0 {
            let waited = began.elapsed();
            self.take_turn(turn)?;
            if waited > TIMEOUT {
                return errno(libc::ETIMEDOUT);
            } else if waited >= next_tick {
                relay::send_tick(self.member_with(id)?, tick::MEMORY);
                next_tick = waited + TICK_INTERVAL;
            }
            thread::sleep((waited / 4).min(TICK_INTERVAL));
            thread::yield_now();
        }
        Ok(self.leave(ANSWER, cx))
    }
}

pub fn ask(cx: &mut Context, AskProcess { pid, length }: AskProcess) -> io::Result<u64> {
    let (mailbox, turn) = (&cx.host.run_config.mailbox, &mut 0);
    mailbox.take_turn(turn).inspect_err(|_| thread::sleep(Duration::from_micros(20)))?;
    #[cfg(feature = "test-hooks")]
    super::hostile::replay_record(cx, length, |cx, length| {
        _ = mailbox.exchange(cx, turn, pid, length)
    });
    let outcome = mailbox.exchange(cx, turn, pid, length);
    if mailbox.take_turn(turn).is_ok() {
        mailbox.words[TARGET].store(0, SeqCst);
        mailbox.words[ASKER].store(0, SeqCst);
    }
    outcome
}

pub fn answer(cx: &mut Context, AnswerProcess { length }: AnswerProcess) -> io::Result<u64> {
    let (mailbox, own) = (&cx.host.run_config.mailbox, std::process::id().into());
    if length != 0 {
        return mailbox.put(ANSWER, cx, length).map(|()| 0);
    }
    match mailbox.words[TARGET].compare_exchange(own, 0, SeqCst, SeqCst) {
        Ok(_) => Ok(mailbox.leave(RECORD, cx)),
        Err(_) => errno(libc::EAGAIN),
    }
}
