//! Where everything lies in an enclave. From low to high:
//!
//! ```text
//! program | gap | code cache | DynamoRIO's image | its heap | runtime's heap
//!         | files | stub | runtime | configuration | the stub's state | TCS slots
//! ```
//!
//! Under `--isolate` the gap is the guard, from the middle of the enclave, and the top is unused.

use crate::config::size::{GIB, KIB, MIB, Size};
use crate::image::translator_options;
use crate::util::failure::Failure;
use ratel_abi::config::{CONFIG_VERSION, Config, LOWEST_ADDRESS, Span, flags, tcs_slot};
use ratel_abi::stub::STATE_OFFSET;
use ratel_driver::SgxVersion;
use ratel_sgx_arch::PAGE_SIZE;

const AREA_ALIGNMENT: u64 = 64 * KIB;

/// Below this, the areas that scale with the size are too small for DynamoRIO to start.
const SMALLEST_SIZE: u64 = 64 * MIB;

/// Room for a small program that is linked at 4 MiB, and for its stack.
const SMALLEST_PROGRAM_AREA: u64 = 32 * MIB;

/// Under `--isolate`, an access may go this far past a checked pointer without a check of its own.
/// A wider guard would put the program's libraries out of the code cache's reach.
const LARGEST_GUARD: u64 = 64 * MIB;

/// What must fit, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Contents {
    pub translator_image: u64,
    /// The part of the translator's file that is in place in its image, and the rest.
    pub translator_code: u64,
    pub translator_file: u64,
    pub monitors_file: u64,
    pub clients: u64,
    pub manifest: u64,
    pub policy: u64,
    pub initial_data: u64,
    pub stub: u64,
    pub runtime: u64,
    pub tcs_count: u16,
    /// Those of the configuration.
    pub flags: u32,
}

#[derive(Debug)]
pub struct Layout {
    /// With the option string at its greatest length.
    pub config: Config,
    /// The part of the translator's heap that DynamoRIO reserves in one piece.
    pub vmheap_size: u64,
    pub stub_base: u64,
    pub runtime_base: u64,
    pub config_address: u64,
}

impl Layout {
    pub fn new(version: SgxVersion, size: u64, contents: Contents) -> Result<Self, Failure> {
        Self::fit(version, size, contents).ok_or_else(|| {
            let mut sizes = (0..u64::BITS).map(|shift| 1 << shift);
            let minimum = sizes.find(|size| Self::fit(version, *size, contents).is_some());
            Failure::new(
                format_args!(
                    "an enclave of {} is too small for DynamoRIO, the runtime, {} TCS and a program",
                    Size(size),
                    contents.tcs_count
                ),
                format_args!("the minimum is --size {}", Size(minimum.expect("some size fits"))),
            )
        })
    }

    fn fit(version: SgxVersion, size: u64, contents: Contents) -> Option<Self> {
        if contents.flags & flags::ISOLATE == 0 {
            return Self::fit_below(size, version, size, contents);
        }
        // The program has the lower half, which one mask tells from all else. The end of the
        // enclave is left out, as a guard below the public window.
        let highest = Self::fit_below(size.checked_sub(LOWEST_ADDRESS)?, version, size, contents)?;
        let guard_end = size / 2 + (size / 64).min(LARGEST_GUARD);
        let excess = highest.config.code_cache.start.checked_sub(guard_end)?;
        let mut layout = Self::fit_below(size - LOWEST_ADDRESS - excess, version, size, contents)?;
        layout.config.program.end = size / 2 - LOWEST_ADDRESS;
        Some(layout)
    }

    fn fit_below(end: u64, version: SgxVersion, size: u64, contents: Contents) -> Option<Self> {
        // Together about a quarter of a small enclave, and at their limits from 32 GiB on.
        let vmheap_size = (size / 8).min(4 * GIB);
        let other_translator_mappings = (vmheap_size / 8).max(4 * MIB);
        let code_cache_size = (size / 16).min(512 * MIB);
        let runtime_heap_size = (size / 32).min(GIB);

        let mut free = FreeSpace { end };
        let tcs_slots =
            free.pages(u64::from(contents.tcs_count) * tcs_slot::size(contents.flags))?;
        let config_page = free.pages(STATE_OFFSET + PAGE_SIZE)?;
        let runtime = free.pages(contents.runtime)?;
        let stub = free.pages(contents.stub)?;
        let initial_data = free.pages(contents.initial_data)?;
        let translator_options = free.pages(translator_options::MAX_LENGTH as u64)?;
        let policy = free.pages(contents.policy)?;
        let manifest = free.pages(contents.manifest)?;
        let clients = free.pages(contents.clients)?;
        let monitors_file = free.pages(contents.monitors_file)?;
        let translator_file = free.pages(contents.translator_file)?;
        let runtime_heap = free.area(runtime_heap_size)?;
        let translator_heap = free.area(vmheap_size + other_translator_mappings)?;
        let translator_image = free.area(contents.translator_image)?;
        let code_cache = free.area(code_cache_size)?;
        // No instruction can run on from the program's last page into the code cache.
        free.area(AREA_ALIGNMENT)?;
        if size < SMALLEST_SIZE || free.end < SMALLEST_PROGRAM_AREA {
            return None;
        }

        let translator_code =
            Span { end: translator_image.start + contents.translator_code, ..translator_image };
        let config = Config {
            version: CONFIG_VERSION,
            sgx_version: if version == SgxVersion::One { 1 } else { 2 },
            flags: contents.flags,
            enclave_size: size,
            program: Span { start: LOWEST_ADDRESS, end: free.end },
            code_cache,
            translator_image,
            translator_heap,
            runtime_heap,
            static_pool: match version {
                SgxVersion::One => Span { start: LOWEST_ADDRESS, end: runtime_heap.end },
                SgxVersion::Two => Span { start: translator_code.end, ..translator_image },
            },
            translator_file,
            monitors_file,
            clients,
            translator_options,
            tcs_slots,
            manifest,
            policy,
            translator_code,
            initial_data,
            ..Config::default()
        };
        Some(Self {
            config,
            vmheap_size,
            stub_base: stub.start,
            runtime_base: runtime.start,
            config_address: config_page.start,
        })
    }
}

/// The enclave from 0 up to `end`, given out from the top.
struct FreeSpace {
    end: u64,
}

impl FreeSpace {
    /// Exactly `length` bytes, from the start of a page.
    fn pages(&mut self, length: u64) -> Option<Span> {
        self.end = self.end.checked_sub(length.next_multiple_of(PAGE_SIZE))?;
        Some(Span { start: self.end, end: self.end + length })
    }

    fn area(&mut self, length: u64) -> Option<Span> {
        let end = self.end - self.end % AREA_ALIGNMENT;
        self.end = end.checked_sub(length.next_multiple_of(AREA_ALIGNMENT))?;
        Some(Span { start: self.end, end })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    prop_compose! {
        fn any_contents()(
            translator_image in 1..8 * MIB,
            translator_file in 1..8 * MIB,
            monitors_file in 1..MIB,
            clients in 0..MIB,
            manifest in 0..MIB,
            policy in 0..MIB,
            runtime_pages in 1..512u64,
            tcs_count in prop_oneof![1..32u16, 1..=u16::MAX],
        ) -> Contents {
            let runtime = runtime_pages * PAGE_SIZE;
            Contents {
                translator_image, translator_code: 0, translator_file, monitors_file, clients, manifest, policy,
                initial_data: 100, stub: 10 * PAGE_SIZE, runtime, tcs_count, flags: 0,
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn everything_has_a_place_of_its_own(contents in any_contents(), shift in 26..47u32, sgx1: bool) {
            let (size, version) = (1 << shift, if sgx1 { SgxVersion::One } else { SgxVersion::Two });
            let layout = Layout::new(version, size, contents);
            prop_assume!(layout.is_ok());
            let Layout { config: c, vmheap_size, runtime_base, config_address, .. } = layout.unwrap();

            let areas = [c.program, c.code_cache, c.translator_image, c.translator_heap, c.runtime_heap];
            prop_assert_eq!(c.program.start, LOWEST_ADDRESS);
            prop_assert!(c.program.end < c.code_cache.start);
            prop_assert!(areas[1..].windows(2).all(|pair| pair[0].end == pair[1].start));
            prop_assert!(areas.iter().all(|area| area.size() > 0 && area.end % AREA_ALIGNMENT == 0));
            prop_assert!(c.translator_image.size() >= contents.translator_image);
            prop_assert!(c.translator_heap.size() >= vmheap_size + 4 * MIB);
            // Translated code reaches DynamoRIO with 32-bit displacements.
            prop_assert!(c.translator_image.end - c.code_cache.start < 2 * GIB);
            let all_areas = Span { start: c.program.start, end: c.runtime_heap.end };
            prop_assert_eq!(c.static_pool, if sgx1 { all_areas } else { c.translator_image });

            let runtime = Span { start: runtime_base, end: runtime_base + contents.runtime };
            let config = Span { start: config_address, end: config_address + PAGE_SIZE };
            let rising = [
                all_areas, c.translator_file, c.monitors_file, c.clients, c.manifest, c.policy, c.translator_options, c.initial_data, runtime, config, c.tcs_slots,
            ];
            prop_assert!(rising.windows(2).all(|pair| pair[0].end <= pair[1].start));
            prop_assert!(rising.iter().all(|span| span.start % PAGE_SIZE == 0));
            prop_assert_eq!(config.start, runtime.end);
            prop_assert_eq!(c.translator_file.size(), contents.translator_file);
            prop_assert_eq!(c.tcs_slots.size(), u64::from(contents.tcs_count) * tcs_slot::size(c.flags));
            prop_assert_eq!(c.tcs_slots.end, size);
        }

        #[test]
        fn isolation_leaves_guards(contents in any_contents(), shift in 26..47u32, sgx1: bool) {
            let (size, version) = (1 << shift, if sgx1 { SgxVersion::One } else { SgxVersion::Two });
            let layout = Layout::new(version, size, Contents { flags: flags::ISOLATE, ..contents });
            prop_assume!(layout.is_ok());
            let c = layout.unwrap().config;
            prop_assert_eq!(c.program.end, size / 2 - LOWEST_ADDRESS);
            prop_assert!(c.code_cache.start >= size / 2 + MIB);
            prop_assert!(c.tcs_slots.end <= size - LOWEST_ADDRESS);
        }

        #[test]
        fn the_stated_minimum_is_the_minimum(contents in any_contents(), shift in 0..26u32) {
            let message = Layout::new(SgxVersion::One, 1 << shift, contents).unwrap_err().message;
            let Size(minimum) = message.rsplit(' ').next().unwrap().parse().unwrap();
            prop_assert!(Layout::new(SgxVersion::One, minimum, contents).is_ok());
            prop_assert!(Layout::new(SgxVersion::One, minimum / 2, contents).is_err());
        }
    }
}
