//! The rings. One thread at a time writes to each, and the collector reads them all.

use super::events::{Call, Event, IS_CALL, Record};
use crate::os::{process, shared};
use ratel_abi::messages::encode;
use ratel_abi::profile::Cause;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::{FromZeros, IntoBytes, transmute};

const RINGS: usize = 2048;
/// In words. That is about 47,000 calls, so the collector seldom needs to take a core from the run.
const CAPACITY: usize = 1 << 19;
/// In words. A longer one is rubbish.
pub const LONGEST_RECORD: usize = 1 << 14;
const CALL_WORDS: usize = size_of::<Call>() / 8;
const HEADER_WORDS: usize = 32;
const PAGE_WORDS: usize = 512;

/// The words of the whole run.
#[derive(Clone, Copy)]
pub(super) enum Total {
    Rings,
    Threads,
    Places,
    Targets,
    Lost,
}

/// Those of a ring. The collector's lies in a cache line of its own.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Head,
    Aex,
    Late,
    /// Nonzero while the call at [`Field::OpenCall`] is under way.
    IsOpen,
    OpenCall,
    /// The writer's process, or 0.
    Owner = 16,
    /// 0 for the ring of a broker's thread, which has no calls.
    Thread,
    /// The time at which the writer let go.
    Released,
    Tail = 24,
}

#[derive(Clone, Copy)]
pub struct Rings(shared::Words);

#[derive(Clone, Copy)]
pub(crate) struct Ring {
    all: Rings,
    header: shared::Words,
    data: shared::Words,
}

fn words_of(head: u64, bytes: &[u8]) -> Vec<u64> {
    let mut words = vec![head | bytes.len() as u64; Record::length(bytes.len() as u64)];
    words[1..].zero();
    words[1..].as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    words
}

impl Rings {
    pub(super) fn new() -> io::Result<Self> {
        shared::zeros(PAGE_WORDS + RINGS * (HEADER_WORDS + CAPACITY)).map(Self)
    }

    pub(super) fn count(self, total: Total, more: u64) -> u64 {
        self.0[total as usize].fetch_add(more, SeqCst) + more
    }

    /// A number for a place in the program's code.
    pub(crate) fn next_place(self) -> u32 {
        self.count(Total::Places, 1) as u32
    }

    /// The same for a file or a socket. It is 0 once they have run out.
    pub(crate) fn next_target(self) -> u32 {
        let number = u32::try_from(self.count(Total::Targets, 1)).ok();
        number.filter(|number| *number <= Cause::MOST_TARGETS).unwrap_or(0)
    }

    pub fn lost(self) -> u64 {
        self.count(Total::Lost, 0)
    }

    fn ring(self, index: usize) -> Ring {
        let (headers, data) = self.0[PAGE_WORDS..].split_at(RINGS * HEADER_WORDS);
        Ring {
            all: self,
            header: &headers[index * HEADER_WORDS..][..HEADER_WORDS],
            data: &data[index * CAPACITY..][..CAPACITY],
        }
    }

    pub(super) fn claim(self) -> Option<Ring> {
        let pid = std::process::id().into();
        let is_won = |index: &usize| {
            self.ring(*index).word(Field::Owner).compare_exchange(0, pid, SeqCst, SeqCst).is_ok()
        };
        let index = (0..RINGS).find(is_won)?;
        self.0[Total::Rings as usize].fetch_max(index as u64 + 1, SeqCst);
        Some(self.ring(index))
    }

    /// Appends the new records. It also ends the rings whose process has gone. After
    /// `is_last`, nothing more will be read.
    pub fn drain(self, into: &mut Vec<u64>, is_last: bool) -> u64 {
        let rings = (0..RINGS.min(self.count(Total::Rings, 0) as usize)).map(|at| self.ring(at));
        let mut records = 0;
        for ring in rings.filter(|ring| ring.get(Field::Owner) != 0) {
            let has_died = || !process::exists(ring.get(Field::Owner) as i32);
            let is_over = is_last || ring.get(Field::Released) != 0 || has_died();
            let start = into.len();
            ring.take_all(into);
            if is_over {
                ring.end(into, is_last);
            }
            let mut at = start;
            while let Some(next) = into
                .get(at)
                .map(|head| at + Record::length(*head))
                .filter(|next| *next <= into.len().min(at + LONGEST_RECORD))
            {
                (at, records) = (next, records + 1);
            }
            into.truncate(at);
        }
        records
    }
}

impl Ring {
    pub(super) fn word(self, field: Field) -> &'static AtomicU64 {
        &self.header[field as usize]
    }

    pub(super) fn get(self, field: Field) -> u64 {
        self.word(field).load(Acquire)
    }

    fn push(self, words: &[u64]) {
        let head = self.word(Field::Head).load(Relaxed);
        if head.wrapping_sub(self.get(Field::Tail)) as usize > CAPACITY.saturating_sub(words.len())
        {
            self.all.count(Total::Lost, 1);
            return;
        }
        for (at, word) in (head as usize..).zip(words) {
            self.data[at % CAPACITY].store(*word, Relaxed);
        }
        self.word(Field::Head).store(head + words.len() as u64, Release);
    }

    pub(super) fn add(self, event: &Event) {
        self.push(&words_of(0, &encode(event)));
    }

    pub(super) fn add_call(self, call: Call) {
        let words: [u64; 1 + CALL_WORDS] =
            transmute!(Framed(IS_CALL | size_of::<Call>() as u64, call));
        self.word(Field::IsOpen).store(0, Relaxed);
        self.push(&words);
    }

    pub(super) fn open_call(self, call: Call) {
        let words: [u64; CALL_WORDS] = transmute!(call);
        self.header[Field::OpenCall as usize..]
            .iter()
            .zip(words)
            .for_each(|(place, word)| place.store(word, Relaxed));
        self.word(Field::IsOpen).store(1, Release);
    }

    fn take_all(self, into: &mut Vec<u64>) {
        let (tail, head) = (self.get(Field::Tail), self.get(Field::Head));
        let count = CAPACITY.min(head.wrapping_sub(tail) as usize);
        into.extend(
            (0..count)
                .map(|at| self.data[(tail as usize).wrapping_add(at) % CAPACITY].load(Relaxed)),
        );
        self.word(Field::Tail).store(head, Release);
    }

    fn end(self, into: &mut Vec<u64>, is_last: bool) {
        if self.get(Field::IsOpen) != 0 {
            let call = self.header[Field::OpenCall as usize..][..CALL_WORDS]
                .iter()
                .map(|word| word.load(Relaxed));
            into.extend([IS_CALL | size_of::<Call>() as u64].into_iter().chain(call));
        }
        if let thread @ 1.. = self.get(Field::Thread) as u32 {
            let time = Some(self.get(Field::Released))
                .filter(|time| *time != 0)
                .unwrap_or_else(super::now);
            into.extend(words_of(
                0,
                &encode(&Event::ThreadEnded {
                    thread,
                    time,
                    aex: self.get(Field::Aex),
                    late: self.get(Field::Late),
                }),
            ));
        }
        // At the last, its writer may still be there.
        if !is_last {
            let others = (0..HEADER_WORDS).filter(|at| *at != Field::Owner as usize);
            others.chain([Field::Owner as usize]).for_each(|at| self.header[at].store(0, Release));
        }
    }
}

#[derive(IntoBytes)]
#[repr(C)]
struct Framed(u64, Call);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn drained(rings: Rings) -> (u64, Vec<Record>) {
        let mut words = Vec::new();
        let (count, mut rest) = (rings.drain(&mut words, false), &words[..]);
        (count, std::iter::from_fn(|| Record::take(&mut rest)).collect())
    }

    #[test]
    fn what_does_not_fit_is_counted() {
        let rings = Rings::new().unwrap();
        let (ring, call) = (rings.claim().unwrap(), |start| Call { start, ..Call::default() });
        for round in 1..4 {
            (0..50_000).for_each(|start| ring.add_call(call(start)));
            let (count, records) = drained(rings);
            assert!(records.into_iter().eq((0..count).map(|start| Record::Call(call(start)))));
            assert_eq!((count, rings.lost()), (CAPACITY as u64 / 11, round * (50_000 - count)));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Default::default() })]

        #[test]
        fn one_rings_rubbish_spoils_no_other(rubbish in prop::collection::vec(0..40u64, 0..30), head: u64, path: Vec<u8>) {
            let rings = Rings::new().unwrap();
            let (bad, good) = (rings.claim().unwrap(), rings.claim().unwrap());
            bad.push(&rubbish);
            bad.word(Field::Head).fetch_add(head % 2 * head, SeqCst);
            let event = Event::Program { pid: 1, time: 2, path };
            good.add(&event);
            let (count, records) = drained(rings);
            prop_assert_eq!((records.len() as u64, records.last()), (count, Some(&Record::Event(event))));
        }
    }
}
