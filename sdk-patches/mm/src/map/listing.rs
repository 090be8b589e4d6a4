//! The map in the forms of `/proc/self/maps` and its relatives.

use super::{
    Backing, Label, Marks, Memory, Pager, Prot, Region, Resident, Zone, intersect, page_floor, size,
};
use crate::calls::END_OF_USER_SPACE;
use alloc::{format, vec::Vec};
use core::ops::Range;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// Linux pads a line to this column before the name.
const NAME_COLUMN: usize = 73;

const ALWAYS_ZERO: [&str; 9] = [
    "KSM:",
    "LazyFree:",
    "AnonHugePages:",
    "ShmemPmdMapped:",
    "FilePmdMapped:",
    "Shared_Hugetlb:",
    "Private_Hugetlb:",
    "Swap:",
    "SwapPss:",
];

impl<P: Pager + ?Sized> Memory<P> {
    /// `maps`. The program sees only its own mappings, with the rights that it gave them.
    pub fn program_listing(&self) -> Result<Vec<u8>, Errno> {
        self.describe_each(|range, region, text| write_line(range, region, region.granted(), text))
    }

    /// `smaps`
    pub fn detailed_listing(&self) -> Result<Vec<u8>, Errno> {
        self.describe_each(|range, region, text| {
            write_line(range, region, region.granted(), text);
            write_sizes(&[("Size:", size(range))], text);
            write_sizes(&[("KernelPageSize:", PAGE_SIZE), ("MMUPageSize:", PAGE_SIZE)], text);
            write_page_counts(self.resident(range, region), false, text);
            write_sizes(&[("Locked:", self.locked_bytes(range, region))], text);
            write_flags(region, text);
        })
    }

    /// `smaps_rollup`
    pub fn summary_listing(&self) -> Vec<u8> {
        let ranges = self.program_regions().map(|(range, _)| range);
        let all = ranges.reduce(|first, last| first.start..last.end).unwrap_or_default();
        let mut text = Vec::new();
        let head = format!("{:08x}-{:08x} ---p 00000000 00:00 0 ", all.start, all.end);
        write_named(&head, b"[rollup]", &mut text);
        write_page_counts(self.usage().resident, true, &mut text);
        let locked = self.program_regions().map(|(range, it)| self.locked_bytes(&range, it));
        write_sizes(&[("Locked:", locked.sum())], &mut text);
        text
    }

    fn locked_bytes(&self, range: &Range<u64>, region: &Region) -> u64 {
        if region.marks.contains(Marks::LOCKED) { self.resident(range, region).total() } else { 0 }
    }

    /// `numa_maps`. The enclave cannot tell where a page is, and says node 0.
    pub fn node_listing(&self) -> Result<Vec<u8>, Errno> {
        self.describe_each(|range, region, text| {
            text.extend(format!("{:08x} default", range.start).bytes());
            if let Some(source) = region.backing.file() {
                text.extend_from_slice(b" file=");
                write_escaped(&source.file.identity().path, b"\n\t= ", text);
            }
            text.extend_from_slice(match region.backing {
                Backing::Zeros(Some(Label::Heap)) => b" heap",
                Backing::Zeros(Some(Label::Stack)) => b" stack",
                _ => b"",
            });
            let resident = self.resident(range, region);
            let pages = resident.total() / PAGE_SIZE;
            let counts = match resident.anonymous {
                _ if pages == 0 => return text.push(b'\n'),
                0 => format!("mapped={pages}"),
                _ => format!("anon={pages} dirty={pages}"),
            };
            text.extend(format!(" {counts} N0={pages} kernelpagesize_kB=4\n").bytes());
        })
    }

    /// The entries of `map_files`, and where they lead.
    pub fn mapped_files(&self) -> impl Iterator<Item = (Range<u64>, &[u8])> {
        self.program_regions().filter_map(|(range, region)| {
            Some((range, &region.backing.file()?.file.identity().path[..]))
        })
    }

    /// The translator picks addresses from gaps, so what it may not use is listed as taken.
    pub fn translator_listing(&self) -> Vec<u8> {
        let taken = Region::new(Prot::NONE, Backing::Zeros(None));
        let public = self.bounds(Zone::Public);
        let regions = (self.regions_of(Zone::Program).chain(self.regions_of(Zone::Translator)))
            .chain([(self.bounds(Zone::Translator).end..public.start, &taken)])
            .chain(self.regions_of(Zone::Public))
            .chain([(public.end..END_OF_USER_SPACE, &taken)]);
        let mut text = Vec::new();
        regions.for_each(|(range, region)| write_line(&range, region, region.prot, &mut text));
        text
    }

    /// One line of that listing, or the rest of a gap in it, for an address in any zone.
    pub fn extent_at(&self, address: u64) -> Option<(Range<u64>, Option<Prot>)> {
        let page = page_floor(address);
        let bounds = self.bounds(self.zone_of(&(page..page))?);
        match self.region(page) {
            Some((range, region)) => Some((intersect(range, &bounds), Some(region.prot))),
            None => self.regions.gaps(&(page..bounds.end)).next().map(|gap| (gap, None)),
        }
    }

    /// A great many mappings give ENOMEM, rather than exhaust the runtime's heap.
    fn describe_each(
        &self,
        describe: impl Fn(&Range<u64>, &Region, &mut Vec<u8>),
    ) -> Result<Vec<u8>, Errno> {
        let (mut text, mut part) = (Vec::new(), Vec::new());
        for (range, region) in self.program_regions() {
            describe(&range, region, &mut part);
            text.try_reserve(part.len()).map_err(|_| Errno::ENOMEM)?;
            text.append(&mut part);
        }
        Ok(text)
    }
}

fn write_line(range: &Range<u64>, region: &Region, prot: Prot, text: &mut Vec<u8>) {
    let letter = |right, letter| if prot.contains(right) { letter } else { '-' };
    let file = region.backing.file();
    let (device, inode) = file.map_or((0, 0), |source| source.file.identity().key());
    let head = format!(
        "{:08x}-{:08x} {}{}{}{} {:08x} {:02x}:{:02x} {inode} ",
        range.start,
        range.end,
        letter(Prot::READ, 'r'),
        letter(Prot::WRITE, 'w'),
        letter(Prot::EXEC, 'x'),
        if region.is_shared() { 's' } else { 'p' },
        file.map_or(0, |source| source.offset_of(range.start)),
        device >> 8 & 0xfff,
        device & 0xff | device >> 12 & 0xf_ff00,
    );
    let name: &[u8] = match &region.backing {
        Backing::Zeros(Some(Label::Heap)) => b"[heap]",
        Backing::Zeros(Some(Label::Stack)) => b"[stack]",
        Backing::Zeros(Some(Label::Vdso)) => b"[vdso]",
        Backing::Zeros(Some(Label::Vvar)) => b"[vvar]",
        _ => file.map_or(b"", |source| &source.file.identity().path),
    };
    write_named(&head, name, text);
}

fn write_named(head: &str, name: &[u8], text: &mut Vec<u8>) {
    text.extend_from_slice(head.as_bytes());
    if !name.is_empty() {
        text.resize(text.len() + NAME_COLUMN.saturating_sub(head.len()), b' ');
    }
    write_escaped(name, b"\n", text);
    text.push(b'\n');
}

fn write_escaped(name: &[u8], special: &[u8], text: &mut Vec<u8>) {
    for byte in name {
        if special.contains(byte) {
            text.extend(format!("\\{byte:03o}").bytes());
        } else {
            text.push(*byte);
        }
    }
}

/// No page of an enclave is shared with another process, or known to be swapped out.
fn write_page_counts(resident: Resident, by_kind: bool, text: &mut Vec<u8>) {
    let (total, dirty) = (resident.total(), resident.anonymous + resident.shared);
    write_sizes(&[("Rss:", total), ("Pss:", total), ("Pss_Dirty:", dirty)], text);
    if by_kind {
        let Resident { anonymous, file, shared } = resident;
        write_sizes(&[("Pss_Anon:", anonymous), ("Pss_File:", file), ("Pss_Shmem:", shared)], text);
    }
    let by_state = [
        ("Shared_Clean:", 0),
        ("Shared_Dirty:", 0),
        ("Private_Clean:", resident.file),
        ("Private_Dirty:", dirty),
        ("Referenced:", total),
        ("Anonymous:", resident.anonymous),
    ];
    write_sizes(&by_state, text);
    write_sizes(&ALWAYS_ZERO.map(|key| (key, 0)), text);
}

fn write_sizes(sizes: &[(&str, u64)], text: &mut Vec<u8>) {
    for (key, bytes) in sizes {
        text.extend(format!("{key:<16}{:8} kB\n", bytes / 1024).bytes());
    }
}

fn write_flags(region: &Region, text: &mut Vec<u8>) {
    let (prot, is_shared) = (region.granted(), region.is_shared());
    let is_read_only = region.backing.file().is_some_and(|source| !source.file.identity().writable);
    let flags = [
        ("rd ", prot.contains(Prot::READ)),
        ("wr ", prot.contains(Prot::WRITE)),
        ("ex ", prot.contains(Prot::EXEC)),
        ("sh ", is_shared && !is_read_only),
        ("mr ", true),
        ("mw ", !is_shared || !is_read_only),
        ("me ", !matches!(region.backing, Backing::Public(_))),
        ("ms ", is_shared),
        ("gd ", super::mapping::is_stack(region)),
        ("lo ", region.marks.contains(Marks::LOCKED)),
        ("dc ", region.marks.contains(Marks::DONT_FORK)),
        ("wf ", region.marks.contains(Marks::WIPE_ON_FORK)),
        ("dd ", region.marks.contains(Marks::DONT_DUMP)),
        ("sl ", region.marks.contains(Marks::SEALED)),
    ];
    text.extend_from_slice(b"THPeligible:           0\nVmFlags: ");
    text.extend(flags.iter().filter(|(_, is_set)| *is_set).flat_map(|(name, _)| name.bytes()));
    text.push(b'\n');
}
