//! The ways into a run from elsewhere: links, and chains of landings.

use crate::code::{JUMP_SIZE, SLOT_ACCESS_SIZE, STUB_SIZE};
use crate::{BUCKETS, Cache, NONE, System};

/// In a link's target: the instruction there is for DynamoRIO, whatever it is.
pub const SPECIAL: u64 = 1 << 63;

const HOT: [u32; 3] = [1 << 10, 1 << 14, 1 << 18];

#[derive(Clone, Copy, Default)]
pub struct Link {
    /// Of the branch's displacement, from the start of the code.
    pub site: u32,
    /// The next that leads into the same page. A special link counts down here as it is taken.
    next: u32,
    target: u64,
}

impl Link {
    /// A target below address 0 has every high bit set.
    pub fn is_special(&self) -> bool {
        self.target >> 62 == SPECIAL >> 62
    }

    pub fn target(&self) -> u64 {
        if self.is_special() { self.target ^ SPECIAL } else { self.target }
    }
}

impl<S: System> Cache<S> {
    fn stub(&self, link: u32) -> u64 {
        self.stubs.start + u64::from(link) * STUB_SIZE as u64
    }

    /// Notes that a special link has been taken. Says whether that has happened much more often
    /// since it last said so: then DynamoRIO should translate the loop around the instruction too.
    pub fn becomes_hot(&mut self, link: u32) -> bool {
        let link = &mut self.links[link as usize];
        link.next = link.next.wrapping_sub(link.is_special().into());
        link.is_special() && HOT.contains(&(NONE - link.next))
    }

    pub(crate) fn site(&self, link: u32) -> u64 {
        self.code.start + u64::from(self.links[link as usize].site)
    }

    /// Adds a branch that starts with `opcode`, and gives the link's number.
    #[inline]
    pub(crate) fn put_link(&mut self, opcode: &[u8], target: u64) -> u32 {
        self.code.align_displacement(opcode.len());
        let site = (self.code.len() + opcode.len()) as u32;
        let link = self.links.push(Link { site, next: NONE, target });
        self.stubs.put_stub(link, &self.routines);
        self.code.put_relative(opcode, self.stub(link));
        link
    }

    /// Gives `code` back.
    pub(crate) fn link(&mut self, link: u32, page: usize, code: u64) -> u64 {
        // Another thread may have been first.
        if self.code.destination(self.site(link)) == self.stub(link) {
            self.code.redirect(self.site(link), code);
            self.links[link as usize].next = core::mem::replace(&mut self.pages[page].links, link);
        }
        code
    }

    pub(crate) fn unlink_all(&mut self, page: usize) {
        let mut link = core::mem::replace(&mut self.pages[page].links, NONE);
        while link != NONE {
            self.code.redirect(self.site(link), self.stub(link));
            link = self.links[link as usize].next;
        }
    }

    pub(crate) fn is_bucket_empty(&self, pc: u64) -> bool {
        self.table[pc as usize % BUCKETS] == self.routines.chain_end
    }

    /// Puts a landing first in its chain. Gives where the program goes on, after the landing.
    pub(crate) fn chain(&mut self, pc: u64, landing: u64) -> u64 {
        self.unchain(pc, landing);
        let (site, bucket) = (self.chain_site(landing), pc as usize % BUCKETS);
        if self.code.destination(site) != self.table[bucket] {
            self.code.redirect(site, self.table[bucket]);
        }
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        self.table[bucket] = landing;
        self.after_landing(landing)
    }

    fn after_landing(&self, entry: u64) -> u64 {
        let start = (entry - self.code.start) as usize;
        let branch = start + if self.code[start] == 0x49 { 7 } else { 14 };
        let skipped = if self.options.uses_loop { 0 } else { JUMP_SIZE };
        self.code.start + (branch + 2 + skipped + 2 * SLOT_ACCESS_SIZE) as u64
    }

    pub(crate) fn unchain(&mut self, pc: u64, landing: u64) {
        let bucket = pc as usize % BUCKETS;
        let after = |cache: &Self, at| cache.code.destination(cache.chain_site(at));
        let mut at = self.table[bucket];
        if at == landing {
            self.table[bucket] = after(self, landing);
            return;
        }
        while at != self.routines.chain_end {
            let next = after(self, at);
            if next == landing {
                return self.code.redirect(self.chain_site(at), after(self, landing));
            }
            at = next;
        }
    }
}
