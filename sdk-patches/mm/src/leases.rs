//! Asks the coordinator for the pages of shared memory. No lock on the map is held meanwhile, since
//! this process may have to give up a page before it gets one.

use crate::map::{Access, Violation};
use crate::{AddressSpace, Locked};
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ratel_coordinator::Id;
use ratel_coordinator::leases::Acquire;
use ratel_coordinator::turns::EndTurn;
use ratel_platform::link::NEVER;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// In ticks of the time-stamp counter: long enough for the thread to get back to its instruction.
const SHORTEST_HOLD: u64 = 20_000;
/// About what the shortest sleep takes.
const LONGEST_SPIN: u64 = 150_000;

/// A copy of a page at a second address, for one instruction that needs it at both.
pub struct Alias {
    written: u64,
    other: u64,
    before: Vec<u8>,
}

impl AddressSpace {
    /// As [`crate::map::Memory::prepare`], but only for as much of `range` as can be had at once.
    /// It stays ready while the map is locked. With `is_interruptible`, a signal can make this give
    /// [`Violation::NeedsLease`].
    pub fn lock_ready(
        &self,
        range: Range<u64>,
        access: Access,
        is_interruptible: bool,
    ) -> Result<(Locked<'_>, u64), Violation> {
        let mut locked = self.lock();
        loop {
            match locked.prepare(range.clone(), access) {
                Ok(()) => return Ok((locked, range.end)),
                Err((address, _)) if address > range.start => return Ok((locked, address)),
                Err((_, Violation::NeedsLease)) => {}
                Err((_, violation)) => return Err(violation),
            }
            let Some(file) = locked.leased_at(range.start).cloned() else {
                if self.aliases.load(SeqCst) == 0 {
                    locked.claim(range.start, access)?;
                } else {
                    drop(locked);
                    locked = self.lock_without_aliases();
                }
                continue;
            };
            let wanted = locked.pages_to_lease(&range, access);
            drop(locked);
            let (mapping, first) =
                (file.leased().expect("it is leased").id(), file.offset_of(wanted.start));
            let pages = first / PAGE_SIZE..file.offset_of(wanted.end) / PAGE_SIZE;
            let (asked_at, writes) = (self.ticks(), access == Access::Write);
            let pending = self.link.begin(Acquire {
                mapping,
                pages,
                writes,
                claim: self.turns.claim(asked_at),
            });
            self.turns.asking.fetch_add(1, Relaxed);
            let reply = if is_interruptible {
                pending.wait(NEVER)
            } else {
                pending.wait_through_signals(NEVER)
            };
            self.turns.asking.fetch_sub(1, Relaxed);
            let grant = reply.map_err(|errno| self.explain(errno))?;
            if let Some(grant) = &grant {
                self.await_grants(grant.number - 1);
            }
            locked = self.lock();
            if let Some(grant) = grant {
                self.link.grants.store(grant.number, SeqCst);
                let end = wanted.start + (grant.pages.end - grant.pages.start) * PAGE_SIZE;
                locked.install_grant(&file, wanted.start..end, access, &grant.contents);
                self.hold_for(SHORTEST_HOLD);
                if grant.has_turn {
                    self.turns.note_grant(asked_at, self.ticks());
                }
            }
        }
    }

    fn explain(&self, errno: Errno) -> Violation {
        match errno {
            Errno::EINTR => return Violation::NeedsLease,
            Errno::EIO => self.host.log_once(format_args!(
                "a page of shared memory is lost: the only process that had it was killed from outside"
            )),
            Errno::ENOSPC => self.host.log_once(format_args!("shared memory is full\nhelp: raise --size")),
            _ => {}
        }
        Violation::BeyondFile
    }

    fn await_grants(&self, count: u64) {
        self.host.spin_until(|| (self.link.grants.load(SeqCst) >= count).then_some(()));
    }

    fn ticks(&self) -> u64 {
        self.host.hardware.timestamp().0
    }

    /// The program has read or written through a descriptor.
    #[inline]
    pub fn note_transfer(&self) {
        self.turns.note_transfer();
    }

    /// Puts off every recall for so many ticks.
    pub fn hold_for(&self, ticks: u64) {
        self.held_until.fetch_max(self.ticks().saturating_add(ticks), Relaxed);
    }

    /// Gives pages up, once `after` grants are in place and have been held for long enough.
    pub fn recall(&self, mapping: Id, pages: Range<u64>, keeps_reading: bool, after: u64) {
        self.await_grants(after);
        // A grant is counted under the lock, before its hold is set.
        drop(self.lock());
        self.turns.note_recall(self.ticks());
        let end = self.held_until.load(Relaxed);
        while self.ticks() < end {
            // To yield would give the program, which may be spinning, a whole time slice.
            if end.saturating_sub(self.ticks()) > LONGEST_SPIN {
                self.host.pause(0)
            } else {
                core::hint::spin_loop()
            }
        }
        self.lock_without_aliases().recall(mapping, pages, keeps_reading);
    }

    /// Another process is waiting for the turn.
    pub fn end_turn(&self, after: u64) {
        self.await_grants(after);
        drop(self.lock());
        self.turns.await_end(self.host, || self.ticks());
        self.link.tell(EndTurn);
    }

    /// For giving pages up.
    pub fn lock_without_aliases(&self) -> Locked<'_> {
        self.host.spin_until(|| Some(self.lock()).filter(|_| self.aliases.load(SeqCst) == 0))
    }

    /// `None` unless both pages are still mapped, and are the same one.
    pub fn begin_alias(&self, written: u64, other: u64) -> Option<Alias> {
        let (mut memory, _) = self.lock_ready(written..written + 1, Access::Write, false).ok()?;
        let before = memory.copy_to_alias(written, other)?;
        self.aliases.fetch_add(1, SeqCst);
        Some(Alias { written, other, before })
    }

    pub fn end_alias(&self, Alias { written, other, before }: Alias) {
        self.lock().merge_alias(written, other, &before);
        self.aliases.fetch_sub(1, SeqCst);
    }

    /// The inode and the offset, if the address lies in shared memory that is leased.
    pub fn leased_word(&self, address: u64) -> Option<(Id, u64)> {
        self.lock().leased_word(address)
    }
}
