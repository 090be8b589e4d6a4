//! An enclave's pages as they are put together, and what vouches for each: EEXTEND, or the stub.

use crate::image::elf::Elf;
use crate::image::{parts, pieces};
use ratel_abi::config::Span;
use ratel_abi::stub::Check;
use ratel_host::image::Segment;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_sgx_arch::secinfo::{R, REG, W, X};
use std::borrow::Cow;

type Bytes = Cow<'static, [u8]>;

#[derive(Default)]
pub struct Segments {
    pub all: Vec<Segment>,
    pub checks: Vec<Check>,
}

impl Segments {
    fn add(&mut self, offset: u64, secinfo_flags: u64, is_measured: bool, bytes: Bytes) {
        let size = (bytes.len() as u64).next_multiple_of(PAGE_SIZE);
        if size > 0 {
            self.all.push(Segment {
                offset,
                size,
                secinfo_flags,
                is_measured,
                contents: Some(bytes),
            });
        }
    }

    pub fn measured(&mut self, offset: u64, secinfo_flags: u64, bytes: impl Into<Bytes>) {
        self.add(offset, secinfo_flags, true, bytes.into());
    }

    /// The caller adds the pages.
    fn check(&mut self, start: u64, bytes: &[u8]) {
        let end = start + (bytes.len() as u64).next_multiple_of(PAGE_SIZE);
        assert!(start < end, "it would end the list");
        self.checks.push(Check { pages: Span { start, end }, blake3: parts::hash(bytes) });
    }

    pub fn checked(&mut self, offset: u64, rights: u64, bytes: impl Into<Bytes>) {
        let bytes = bytes.into();
        self.check(offset, &bytes);
        self.add(offset, REG | rights, false, bytes);
    }

    /// Pages whose contents the runtime takes for garbage.
    pub fn pool(&mut self, Span { start, end }: Span) {
        let (secinfo_flags, size) = (REG | R | W | X, end - start);
        self.all.push(Segment {
            offset: start,
            size,
            secinfo_flags,
            is_measured: false,
            contents: None,
        });
    }

    /// The pages of an ELF file that are never written. The one with `entry` is measured too.
    pub fn constant(&mut self, base: u64, file: &'static [u8], entry: Option<u64>) {
        self.check(base, &file[pieces::constant(file)]);
        for (pages, rights) in Elf::parse(file).constant_pages() {
            let first =
                entry.filter(|it| pages.contains(it)).map_or(pages.end, |it| it - it % PAGE_SIZE);
            let edges = [pages.start, first, (first + PAGE_SIZE).min(pages.end), pages.end];
            for (part, is_measured) in edges.windows(2).zip([false, true, false]) {
                let bytes = &file[part[0] as usize..part[1] as usize];
                self.add(base + part[0], REG | rights, is_measured, bytes.into());
            }
        }
    }

    /// All of a small static PIE, measured. Gives its entry.
    pub fn program(&mut self, base: u64, elf: &Elf) -> u64 {
        let memory = elf.relocated(0, base);
        for (pages, rights) in elf.segments() {
            let bytes = memory[pages.start as usize..pages.end as usize].to_vec();
            self.measured(base + pages.start, REG | rights & !W, bytes);
        }
        base + elf.entry()
    }
}
