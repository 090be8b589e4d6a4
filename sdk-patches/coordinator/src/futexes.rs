//! The queues of futexes whose words lie in shared memory.
//!
//! A waiter sends [`Wait`] while it holds the word's page. Nobody can change the word until that
//! page is back, so the waiter is queued before the wake-up that follows such a change.

use crate::request::Stop;
use crate::{Asker, Coordinator, Id, Outcome, Request, wait_until};
use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

/// An inode and an offset in it.
pub type Word = (Id, u64);

#[derive(Serialize, Deserialize)]
pub(crate) struct Waiter {
    pub asker: Asker,
    request: Wait,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Woken {
    ByWake,
    /// The thread that holds the robust lock is no more.
    OwnerDied,
    /// The word's page may be lost, and then no wake-up could come.
    LookAgain,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wait {
    pub word: Word,
    pub bitset: u32,
    /// For a robust lock: the id of the thread that holds it.
    pub owner: Option<i32>,
    /// For `futex_waitv`, which wants no reply to this, and goes on with [`AwaitAny`].
    pub position: u8,
}

impl Request for Wait {
    type Reply = Woken;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Woken> {
        if self.owner.is_some_and(|tid| state.members.find(tid).is_none()) {
            return Ok(Woken::OwnerDied);
        }
        state.futexes.push(Waiter { asker, request: *self });
        Err(Stop::Queued)
    }
}

/// Waits until the thread is in fewer queues than this.
#[derive(Serialize, Deserialize)]
pub struct AwaitAny(pub usize);

impl Request for AwaitAny {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        wait_until(state.futexes.iter().filter(|it| it.asker.is_thread_of(asker)).count() < self.0)
    }
}

/// Takes the thread out of all queues, and gives the positions that it still had.
#[derive(Serialize, Deserialize)]
pub struct Unqueue;

impl Request for Unqueue {
    type Reply = Vec<u8>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Vec<u8>> {
        let own = state.futexes.extract_if(.., |it| it.asker.is_thread_of(asker));
        Ok(own.map(|it| it.request.position).collect())
    }
}

/// Gives how many waiters it has woken or moved.
#[derive(Serialize, Deserialize)]
pub struct Wake {
    pub word: Word,
    pub count: usize,
    pub bitset: u32,
    /// So many more then wait on that word.
    pub requeue: Option<(usize, Word)>,
}

impl Request for Wake {
    type Reply = usize;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<usize> {
        let is_meant =
            |it: &mut Waiter| it.request.word == self.word && it.request.bitset & self.bitset != 0;
        let woken = Vec::from_iter(state.futexes.extract_if(.., is_meant).take(self.count));
        woken.iter().for_each(|waiter| state.reply(waiter.asker, Ok(Woken::ByWake)));
        let (most, word) = self.requeue.unwrap_or_default();
        let mut moved = Vec::from_iter(state.futexes.extract_if(.., is_meant).take(most));
        moved.iter_mut().for_each(|waiter| waiter.request.word = word);
        let count = woken.len() + moved.len();
        state.futexes.extend(moved);
        Ok(count)
    }
}

impl Coordinator {
    /// After a member has departed.
    pub(crate) fn review_futexes(&mut self, gone: Id, may_have_lost_pages: bool) {
        for waiter in core::mem::take(&mut self.futexes) {
            let Waiter { asker, request: Wait { word: (inode, offset), owner, .. } } = waiter;
            let is_lost = || self.is_lost(inode, offset / crate::PAGE as u64);
            match owner {
                _ if asker.member == gone => {}
                _ if may_have_lost_pages && is_lost() => self.reply(asker, Ok(Woken::LookAgain)),
                Some(tid) if self.members.find(tid).is_none() => {
                    self.reply(asker, Ok(Woken::OwnerDied))
                }
                _ => self.futexes.push(waiter),
            }
        }
    }
}
