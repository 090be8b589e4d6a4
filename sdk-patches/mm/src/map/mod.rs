//! The memory manager: the map that the program and the translator see, and the pages behind it.
//!
//! The map ([`Region`]s) is what Linux would keep. Pages follow it lazily on SGX2 and at once on
//! SGX1, through a [`Pager`] that does the work on the hardware.

mod aliases;
mod code;
mod forking;
mod gaps;
mod leases;
mod listing;
mod mapping;
mod paging;
mod region;
mod remap;
mod reuse;
mod shared;
mod spares;
#[cfg(test)]
mod tests;
mod usage;

pub use forking::Outline;
pub use mapping::{Placement, Request, is_stack};
pub use paging::Violation;
pub use ratel_x86::Access;
pub use region::{Backing, FileIdentity, FileRef, Label, MappedFile, Marks, Prot, Region};
pub use remap::Destination;
pub use usage::{Resident, Usage};

use alloc::{boxed::Box, collections::VecDeque, vec::Vec};
use core::ops::Range;
use paging::Page;
use rangemap::RangeMap;
use ratel_abi::config::Config;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// What the memory manager asks of the hardware and the host. Ranges are whole pages.
pub trait Pager: Send {
    /// Adds absent pages, holding zeros or `contents`, which starts on a page. SGX2 only.
    fn add(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>);
    /// Gives present pages back. SGX2 only.
    fn remove(&mut self, range: Range<u64>);
    /// For pages that are not reachable. Their addresses are afterwards, but never their contents.
    fn remove_unreachable(&mut self, range: Range<u64>);
    fn set_rights(&mut self, range: Range<u64>, from: Prot, to: Prot);
    /// Overwrites present, writable pages with `contents` or zeros.
    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>);
    /// Reads present, readable pages.
    fn load(&mut self, address: u64, into: &mut [u8]);
    /// Has the translator forget what it knows of these pages.
    fn retranslate(&mut self, range: Range<u64>);
    /// Opens or closes present pages in the host's page tables, which is far cheaper than in the
    /// EPCM, but only the host's word. SGX2 only.
    fn set_reachable(&mut self, range: Range<u64>, is_reachable: bool);
    /// A pager may put off changes until the map is unlocked. This waits for those in `range`.
    fn finish_changes(&mut self, _range: &Range<u64>) {}
    fn is_changing(&self, _range: &Range<u64>) -> bool {
        false
    }
    /// What the holder of the map's lock must do once it has unlocked.
    fn take_deferred(&mut self) -> Option<Box<dyn FnOnce()>> {
        None
    }
    /// How many bytes of the program's are now in.
    fn note_resident(&mut self, _bytes: u64) {}

    fn protect_public(&mut self, range: Range<u64>, prot: Prot) -> Result<(), Errno>;
    fn unmap_public(&mut self, range: Range<u64>);
    /// For one that is [`Marks::PRIVATE`].
    fn discard_public(&mut self, range: Range<u64>);
    fn move_public(&mut self, from: Range<u64>, to: Range<u64>) -> Result<(), Errno>;
    fn sync_public(&mut self, range: Range<u64>, wait: bool) -> Result<(), Errno>;
}

/// The parts of the address space in which mappings are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Program,
    /// DynamoRIO, its heap and the code cache.
    Translator,
    /// Host memory, just above the enclave.
    Public,
}

pub struct Memory<P: ?Sized> {
    pager: Box<P>,
    config: Config,
    regions: RangeMap<u64, Region>,
    /// The gaps between the regions, kept so that placing a mapping need not walk them all.
    free: gaps::Gaps,
    /// The pages that are present.
    pages: RangeMap<u64, Page>,
    spares: spares::Spares,
    /// Absent pages that have been touched in vain, the oldest first.
    wild_touches: VecDeque<u64>,
    /// Mappings go below this, top down. The stack is above it.
    mapping_ceiling: u64,
    heap: Range<u64>,
    /// The size of the program's mappings, and RLIMIT_AS.
    mapped_bytes: u64,
    pub address_space_limit: u64,
    /// RLIMIT_DATA
    pub data_limit: u64,
    /// RLIMIT_STACK, for mappings that grow down.
    pub stack_limit: u64,
    /// MCL_FUTURE
    pub locks_future: bool,
    aliases: aliases::Aliases,
    tally: usage::Tally,
    has_shared_copies: bool,
    has_leases: bool,
    staging: Vec<u8>,
}

impl<P: Pager + ?Sized> Memory<P> {
    pub fn new(config: &Config, pager: Box<P>) -> Self {
        let mut memory = Self {
            pager,
            config: *config,
            regions: RangeMap::new(),
            free: gaps::Gaps::default(),
            pages: RangeMap::new(),
            spares: spares::Spares::default(),
            wild_touches: VecDeque::new(),
            mapping_ceiling: config.program.end,
            heap: 0..0,
            mapped_bytes: 0,
            address_space_limit: u64::MAX,
            data_limit: u64::MAX,
            stack_limit: u64::MAX,
            locks_future: false,
            aliases: aliases::Aliases::default(),
            tally: usage::Tally::default(),
            has_shared_copies: false,
            has_leases: false,
            staging: Vec::new(),
        };
        for zone in [Zone::Program, Zone::Translator, Zone::Public] {
            memory.free.insert(memory.bounds(zone));
        }
        let pool = config.static_pool.start..config.static_pool.end.min(config.runtime_heap.start);
        memory.pages.insert(pool, Page::stale(Prot::all()));
        if config.translator_code.size() != 0 {
            let code = Page { rights: Prot::READ | Prot::EXEC, current: true };
            memory.pages.insert(config.translator_code.range(), code);
        }
        memory.close_stale(config.program.start..config.code_cache.start);
        memory
    }

    pub fn bounds(&self, zone: Zone) -> Range<u64> {
        match zone {
            Zone::Program => self.config.program.range(),
            Zone::Translator => self.config.code_cache.start..self.config.translator_heap.end,
            Zone::Public => self.config.public_area(),
        }
    }

    /// The zone that holds all of `range`.
    pub fn zone_of(&self, range: &Range<u64>) -> Option<Zone> {
        [Zone::Program, Zone::Translator, Zone::Public].into_iter().find(|zone| {
            let bounds = self.bounds(*zone);
            bounds.contains(&range.start) && range.end <= bounds.end
        })
    }

    pub fn region(&self, address: u64) -> Option<(&Range<u64>, &Region)> {
        self.regions.get_key_value(&address)
    }

    /// Where the first mapping that reaches into `range` starts, and whether it grows down.
    pub fn first_region(&self, range: Range<u64>) -> Option<(u64, bool)> {
        self.regions.overlapping(range).next().map(|(whole, it)| (whole.start, is_stack(it)))
    }

    pub fn is_mapped(&self, range: &Range<u64>) -> bool {
        self.regions.gaps(range).next().is_none()
    }

    pub fn committed_bytes(&self) -> u64 {
        self.pages.iter().map(|(range, _)| size(range)).sum()
    }

    pub(crate) fn pager(&mut self) -> &mut P {
        &mut self.pager
    }

    /// Such pages are added with their contents and rights, and never change.
    fn is_translators_code(&self, run: &Range<u64>) -> bool {
        self.config.translator_code.range().contains(&run.start)
    }

    fn grows_on_demand(&self) -> bool {
        self.config.sgx_version >= 2
    }

    /// The regions that overlap `range`, cut to it.
    fn regions_in(&self, range: &Range<u64>) -> Vec<(Range<u64>, Region)> {
        pieces(&self.regions, range)
    }
}

pub fn page_floor(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

pub fn page_ceil(address: u64) -> Option<u64> {
    address.checked_next_multiple_of(PAGE_SIZE)
}

pub fn size(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// The overlap of two ranges, which may be empty.
pub fn intersect(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

fn pieces<V: Clone + Eq>(map: &RangeMap<u64, V>, range: &Range<u64>) -> Vec<(Range<u64>, V)> {
    if range.is_empty() {
        return Vec::new();
    }
    map.overlapping(range).map(|(piece, value)| (intersect(piece, range), value.clone())).collect()
}
