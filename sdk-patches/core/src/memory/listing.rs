//! The map in the form of `/proc/self/maps`.

use super::{Area, Backing, Label, Memory, Pager, Prot, Region};
use alloc::{format, vec::Vec};
use core::ops::Range;

/// Linux pads a line to this column before the name.
const NAME_COLUMN: usize = 73;
const END_OF_USER_SPACE: u64 = 0x7fff_ffff_f000;

impl<P: Pager> Memory<P> {
    /// The program sees only its own mappings.
    pub fn program_listing(&self) -> Vec<u8> {
        let mut text = Vec::new();
        self.list(Area::Program, &mut text);
        self.list(Area::Public, &mut text);
        text
    }

    /// The translator picks addresses from gaps, so what it may not use is listed as taken.
    pub fn translator_listing(&self) -> Vec<u8> {
        let taken = Region::new(Prot::NONE, Backing::Zeros(None));
        let public = self.bounds(Area::Public);
        let mut text = Vec::new();
        self.list(Area::Program, &mut text);
        self.list(Area::Translator, &mut text);
        write_line(&(self.bounds(Area::Translator).end..public.start), &taken, &mut text);
        self.list(Area::Public, &mut text);
        write_line(&(public.end..END_OF_USER_SPACE), &taken, &mut text);
        text
    }

    fn list(&self, area: Area, text: &mut Vec<u8>) {
        for (range, region) in self.regions_in(&self.bounds(area)) {
            write_line(&range, &region, text);
        }
    }
}

fn write_line(range: &Range<u64>, region: &Region, text: &mut Vec<u8>) {
    let letter = |right, letter| if region.prot.contains(right) { letter } else { '-' };
    let file = region.backing.file();
    let (device, inode) = file.map_or((0, 0), |source| source.file.identity().key());
    let head = format!(
        "{:08x}-{:08x} {}{}{}{} {:08x} {:02x}:{:02x} {inode} ",
        range.start,
        range.end,
        letter(Prot::READ, 'r'),
        letter(Prot::WRITE, 'w'),
        letter(Prot::EXEC, 'x'),
        if region.backing.is_shared() { 's' } else { 'p' },
        file.map_or(0, |source| source.offset_of(range.start)),
        device >> 8 & 0xfff,
        device & 0xff | device >> 12 & 0xf_ff00,
    );
    let name: &[u8] = match &region.backing {
        Backing::Zeros(Some(Label::Heap)) => b"[heap]",
        Backing::Zeros(Some(Label::Stack)) => b"[stack]",
        _ => file.map_or(b"", |source| &source.file.identity().path),
    };
    text.extend_from_slice(head.as_bytes());
    if !name.is_empty() {
        text.resize(text.len() + NAME_COLUMN.saturating_sub(head.len()), b' ');
    }
    for byte in name {
        match byte {
            b'\n' => text.extend_from_slice(b"\\012"),
            _ => text.push(*byte),
        }
    }
    text.push(b'\n');
}
