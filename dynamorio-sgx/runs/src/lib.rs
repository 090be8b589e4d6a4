//! Translates the program's common instructions, and keeps the translations.
//!
//! A *run* is the translation of nearby instructions in one page, in the program's own order. It is
//! made from bytes, with no intermediate form. Its forward branches stay inside it, and every other
//! direct branch is a *link*, which leads to a stub until it is first taken. An indirect branch
//! jumps through a table to a chain of *landings*, each of which compares the target with its own
//! address. No code is overwritten until all of it is given up, so a thread may always go on.
//!
//! DynamoRIO translates every other instruction, and says which pages may run and when they change.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod arena;
mod code;
mod compare;
mod count;
mod emit;
mod isolate;
mod links;
mod operand;
mod outline;
mod pages;
mod recovery;
mod steps;
#[cfg(test)]
mod tests;

pub use code::slot;
pub use pages::Access;
pub use recovery::{Recovered, Registers};

use arena::Arena;
use core::ops::{Deref, DerefMut};
use links::Link;
use pages::{Page, Run};
use ratel_abi::isolation::{Plan, Step};

const PAGE_SIZE: u64 = 4096;
/// By the low 16 bits of a target.
const BUCKETS: usize = 1 << 16;
const TABLE_SIZE: u64 = 8 * BUCKETS as u64;

/// What the cache needs of the process that it is in.
pub trait System {
    /// False if the bytes cannot be read.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;
    /// Gives so many values in free memory. It is not called twice for the same bytes.
    fn values<T: Copy + Default>(&self, address: u64, count: usize) -> &'static mut [T];
    /// Makes such memory usable, in whole pages.
    fn commit(&self, address: u64, size: u64, is_code: bool);
    /// See [`ratel_abi::gate::PLAN_CHECKS`].
    fn plan_checks(&self, steps: &[Step], plans: &mut [Plan]);
    /// Under a debugger: the first address from `pc` on that DynamoRIO must translate.
    fn next_checked(&self, _pc: u64) -> u64 {
        u64::MAX
    }
    /// The run at `pc` is given up, because the program has changed its bytes.
    fn note_change(&self, _pc: u64) {}
}

/// The overlay's `runs.c` has the same fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Setup {
    /// Free memory for code, within reach of as much of the program as can be.
    pub code: [u64; 2],
    pub heap: [u64; 2],
    /// The routine that calls [`Cache::resolve`].
    pub miss: u64,
    /// The offsets from GS of the program's own FS and GS bases.
    pub segment_bases: [u32; 2],
    /// No run starts at or above this.
    pub program_end: u64,
}

#[derive(Clone, Copy)]
pub struct Options {
    /// The offset from FS of the runtime's short gate, and where a diverted call goes on.
    pub short_gate: Option<(u32, u64)>,
    pub has_timestamp: bool,
    /// LOOP saves a taken branch at each landing, but is slow on Intel.
    pub uses_loop: bool,
    /// The offset from FS of the word to which each stretch adds its number of instructions.
    pub counter: Option<u32>,
    /// For `--isolate`: the offset from GS of the bits that no allowed address has.
    pub mask: Option<u32>,
    pub is_debugged: bool,
}

/// Why a thread cannot go on in the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Outcome {
    /// It can, at this address.
    Code(u64),
    /// DynamoRIO must first admit the page at this address.
    NeedsPage(u64),
    /// DynamoRIO must translate the instruction.
    Special,
    /// The same, and the cache should be cleared.
    Full,
}

/// The branch that has missed.
#[derive(Clone, Copy)]
pub enum Miss {
    /// The link with this number.
    Link(u32),
    Indirect(u64),
    /// No branch, but an entry from DynamoRIO.
    Entry(u64),
}

pub struct Cache<S> {
    system: S,
    setup: Setup,
    options: Options,
    code: Arena<u8>,
    /// One for each link.
    stubs: Arena<u8>,
    /// Return addresses that a PUSH cannot hold.
    constants: Arena<u64>,
    table: Arena<u64>,
    routines: code::Routines,
    links: Arena<Link>,
    /// In the order of their code.
    runs: Arena<Run>,
    steps: Arena<u8>,
    pages: Arena<Page>,
    /// By a hash of its address, the first of a chain of pages.
    page_chains: Arena<u32>,
    snapshots: Arena<u8>,
}

impl<S: System> Cache<S> {
    pub fn new(system: S, setup: Setup, options: Options) -> Self {
        let (mut near, mut heap) = (setup.code[0]..setup.code[1], setup.heap[0]..setup.heap[1]);
        let table = Arena::take(&system, &mut heap, TABLE_SIZE, false);
        let (near_part, heap_part) = ((near.end - near.start) / 16, (heap.end - heap.start) / 16);
        let mut cache = Self {
            constants: Arena::take(&system, &mut near, near_part, false),
            code: Arena::take(&system, &mut near, 10 * near_part, true),
            stubs: Arena::take(&system, &mut near, 5 * near_part, true),
            table,
            routines: code::Routines::default(),
            page_chains: Arena::take(&system, &mut heap, 4 * pages::CHAINS as u64, false),
            links: Arena::take(&system, &mut heap, 5 * heap_part, false),
            runs: Arena::take(&system, &mut heap, 2 * heap_part, false),
            steps: Arena::take(&system, &mut heap, 3 * heap_part, false),
            pages: Arena::take(&system, &mut heap, heap_part, false),
            snapshots: Arena::take(&system, &mut heap, 4 * heap_part, false),
            system,
            setup,
            options,
        };
        cache.clear();
        cache
    }

    /// Gives up every translation. No thread may be in the cache, or come back to it from a call.
    pub fn clear(&mut self) {
        self.code.clear();
        self.stubs.clear();
        self.constants.clear();
        self.links.clear();
        self.runs.clear();
        self.steps.clear();
        self.pages.clear();
        self.snapshots.clear();
        self.emit_routines();
        self.table.fill(&self.system, self.routines.chain_end);
        self.page_chains.fill(&self.system, NONE);
    }

    /// Where DynamoRIO enters, with the program's pc in [`slot::NEXT`].
    pub fn entry(&self) -> u64 {
        self.routines.entry
    }

    pub fn is_foreign(&self, pc: u64) -> bool {
        pc >= self.setup.program_end
    }

    /// The program's pc after a miss, and what is to be done. Later branches then need not miss.
    pub fn resolve(&mut self, miss: Miss) -> (u64, Outcome) {
        let pc = match miss {
            Miss::Link(link) if self.links[link as usize].is_special() => {
                return (self.links[link as usize].target(), Outcome::Special);
            }
            Miss::Link(link) => self.links[link as usize].target(),
            Miss::Indirect(pc) | Miss::Entry(pc) => pc,
        };
        let found = self.ready_page(pc).and_then(|page| {
            let code = self.find_or_make(page, pc, matches!(miss, Miss::Indirect(_)))?;
            Ok(match miss {
                Miss::Link(link) => self.link(link, page, code),
                Miss::Indirect(_) => self.chain(pc, code),
                Miss::Entry(_) => code,
            })
        });
        (pc, found.map_or_else(|outcome| outcome, Outcome::Code))
    }
}

/// Ends a list.
const NONE: u32 = u32::MAX;

impl<T> Deref for Arena<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.used()
    }
}

impl<T> DerefMut for Arena<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.used_mut()
    }
}
