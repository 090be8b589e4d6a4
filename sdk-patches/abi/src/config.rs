//! The measured configuration. The loader puts it on the page after the runtime's image.
//!
//! The enclave starts at address 0, so its addresses and offsets are the same. The host reads the
//! configuration of signed images, so a new field goes last and means nothing if it is zero.

use crate::stub::{CHECKS, Check};
use core::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const CONFIG_VERSION: u32 = 1;

/// Nothing is mapped below this, which suits any usual `vm.mmap_min_addr`.
pub const LOWEST_ADDRESS: u64 = 0x1_0000;

/// The names under which the translator, and only it, can open the measured files.
pub const TRANSLATOR_PATH: &str = "/.ratel/libdynamorio.so";
pub const MONITORS_PATH: &str = "/.ratel/libmonitors.so";

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const fn range(self) -> Range<u64> {
        self.start..self.end
    }

    pub const fn size(self) -> u64 {
        self.end - self.start
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Config {
    pub version: u32,
    /// 1: every page is added before EINIT. 2: pages are added on demand, and faults have EXINFO.
    pub sgx_version: u32,
    /// Bits of [`flags`].
    pub flags: u32,
    /// Bits of [`defence`]. Only a test build reads them.
    pub disabled_defences: u32,
    pub enclave_size: u64,

    // Page-aligned areas, in rising order.
    /// What lies between it and the code cache belongs to nobody. The other areas are adjacent.
    pub program: Span,
    /// DynamoRIO's `-vm_base` and `-vm_size`.
    pub code_cache: Span,
    /// Where DynamoRIO's segments are loaded.
    pub translator_image: Span,
    /// DynamoRIO's `-vmheap_size`, and its other mappings.
    pub translator_heap: Span,
    pub runtime_heap: Span,

    /// Pages of those areas that are added before EINIT: RWX and unmeasured. On SGX1, all of them.
    pub static_pool: Span,

    // Measured, read-only bytes above the areas. Each starts on a page.
    pub translator_file: Span,
    pub monitors_file: Span,
    /// The user's clients, and the extensions that they need. Often empty.
    pub clients: Span,
    /// DynamoRIO's option string, ending in NUL.
    pub translator_options: Span,

    /// The [`tcs_slot`]s that are added before EINIT.
    pub tcs_slots: Span,

    /// An encoded `Manifest`, among the measured bytes. Empty in a run without one.
    pub manifest: Span,
    /// The manifest's policy: an encoded `Bundle`, or nothing.
    pub policy: Span,
    /// The start of `translator_image`, which is never writable. It holds the first pages of the
    /// translator's file, and `translator_file` the rest.
    pub translator_code: Span,
    /// The runtime's writable data, and the read-only bytes that it starts with. Zeros follow those.
    pub runtime_data: Span,
    pub initial_data: Span,
    /// The entries of the three builds of the [`crate::stub`]: for SSE4.1, AVX2 and AVX-512.
    pub stub_entries: [u64; 3],
    pub checks: [Check; CHECKS],
}

impl Config {
    pub fn has_aex_notify(&self) -> bool {
        self.flags & flags::AEX_NOTIFY != 0
    }

    /// Only SGX2 records where a tile's load has faulted, and no check bounds its rows.
    pub fn allows_amx(&self) -> bool {
        self.sgx_version >= 2
            && self.flags & (flags::LARGE_SSA | flags::ISOLATE) == flags::LARGE_SSA
    }

    /// The address of each TCS that is added before EINIT.
    pub fn built_in_tcs(&self) -> impl Iterator<Item = u64> + use<> {
        self.tcs_slots.range().step_by(tcs_slot::size(self.flags) as usize)
    }

    /// Where public mappings go. Under [`flags::ISOLATE`] they keep to the half of the window that
    /// passes the mask, and away from its edges.
    pub fn public_area(&self) -> Range<u64> {
        let size = self.enclave_size;
        if self.flags & flags::ISOLATE == 0 {
            return size..2 * size;
        }
        size + LOWEST_ADDRESS..size + size / 2 - LOWEST_ADDRESS
    }
}

pub mod flags {
    /// Shared mappings are host memory. Otherwise their pages move between the run's enclaves.
    pub const PUBLIC_SHARED_MEMORY: u32 = 1;
    /// The host may ask for a trace of calls and for statistics.
    pub const DIAGNOSTICS: u32 = 2;
    /// DynamoRIO may write log files on the host.
    pub const TRANSLATOR_LOGS: u32 = 4;
    /// DynamoRIO has work to do when the program exits. Otherwise the process ends at once.
    pub const TRANSLATOR_EXIT: u32 = 8;
    /// The program's loads and stores are kept to its own memory.
    pub const ISOLATE: u32 = 0x10;
    // A monitor with neither of its bits stops the program.
    pub const WRPKRU_LOG: u32 = 0x20;
    pub const WRPKRU_OFF: u32 = 0x40;
    pub const EXIT_TARGET_LOG: u32 = 0x80;
    pub const EXIT_TARGET_OFF: u32 = 0x100;
    /// Shared mappings of the host's own files are host memory, even if no others are.
    pub const PUBLIC_PLAIN_FILES: u32 = 0x200;
    /// With either, the public window is in use.
    pub const ANY_PUBLIC_MEMORY: u32 = PUBLIC_SHARED_MEMORY | PUBLIC_PLAIN_FILES;
    /// The runtime hears of each AEX, and prefetches for the instruction that it has interrupted.
    pub const AEX_NOTIFY: u32 = 0x400;
    /// An SSA frame has room for AMX's tiles. Only images of an earlier release lack this.
    pub const LARGE_SSA: u32 = 0x800;
    /// The runtime knows of debuggers and cores. Only images of an earlier release lack this.
    pub const KNOWS_DEBUGGERS: u32 = 0x1000;
}

/// What a monitor does about a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Stop,
    Log,
    Off,
}

impl Mode {
    pub fn of_wrpkru(bits: u32) -> Self {
        Self::of(bits & flags::WRPKRU_LOG, bits & flags::WRPKRU_OFF)
    }

    pub fn of_exit_target(bits: u32) -> Self {
        Self::of(bits & flags::EXIT_TARGET_LOG, bits & flags::EXIT_TARGET_OFF)
    }

    fn of(log: u32, off: u32) -> Self {
        match (log, off) {
            (0, 0) => Self::Stop,
            (_, 0) => Self::Log,
            _ => Self::Off,
        }
    }
}

/// Defences that a test build can turn off, to show that the attack then succeeds.
pub mod defence {
    pub const ENTRY_HYGIENE: u32 = 1;
    pub const EXIT_HYGIENE: u32 = 2;
    pub const ZERO_UNMEASURED: u32 = 4;
    pub const FAULT_CHECK: u32 = 8;
    pub const PROGRAM_POINTERS: u32 = 0x10;
    pub const CPUID_CHECK: u32 = 0x20;
    pub const HANDLER_STACK: u32 = 0x40;
    pub const SIGNAL_CHECK: u32 = 0x80;
    pub const WAKE_CHECK: u32 = 0x100;
    pub const PEER_CHECK: u32 = 0x200;
    pub const CHANNEL_CIPHER: u32 = 0x400;
    pub const REWRITE: u32 = 0x800;
    pub const REPORT_MAC: u32 = 0x1000;
    pub const FILE_HASHES: u32 = 0x2000;
    pub const VOLUME_CIPHER: u32 = 0x4000;
    pub const KEY_REQUESTS: u32 = 0x1_0000;
    pub const POLICY: u32 = 0x2_0000;
    pub const STREAM_CIPHER: u32 = 0x4_0000;
    pub const HOST_LINKS: u32 = 0x8_0000;

    pub const FAULT_SITES: u32 = 0x20_0000;
    pub const HIDDEN_PAGES: u32 = 0x40_0000;
    pub const PREFETCH: u32 = 0x80_0000;
    pub const REQUEST_CIPHER: u32 = 0x100_0000;
    pub const STREAM_ENDS: u32 = 0x200_0000;
    pub const STATUSES: u32 = 0x400_0000;
    pub const SIGNAL_SENDERS: u32 = 0x800_0000;
    pub const LOCKS: u32 = 0x1000_0000;
    pub const KEPT_PORTS: u32 = 0x2000_0000;
    pub const PAGE_CHECK: u32 = 0x8000;
    pub const WIPE: u32 = 0x10_0000;
    pub const SAME_RUN: u32 = 0x4000_0000;
    pub const PAGE_REMOVAL: u32 = 0x8000_0000;

    pub const NAMES: [(&str, u32); 32] = [
        ("entry-hygiene", ENTRY_HYGIENE),
        ("exit-hygiene", EXIT_HYGIENE),
        ("zero-unmeasured", ZERO_UNMEASURED),
        ("fault-check", FAULT_CHECK),
        ("program-pointers", PROGRAM_POINTERS),
        ("cpuid-check", CPUID_CHECK),
        ("handler-stack", HANDLER_STACK),
        ("signal-check", SIGNAL_CHECK),
        ("wake-check", WAKE_CHECK),
        ("peer-check", PEER_CHECK),
        ("channel-cipher", CHANNEL_CIPHER),
        ("rewrite", REWRITE),
        ("report-mac", REPORT_MAC),
        ("file-hashes", FILE_HASHES),
        ("volume-cipher", VOLUME_CIPHER),
        ("key-requests", KEY_REQUESTS),
        ("policy", POLICY),
        ("stream-cipher", STREAM_CIPHER),
        ("host-links", HOST_LINKS),
        ("fault-sites", FAULT_SITES),
        ("hidden-pages", HIDDEN_PAGES),
        ("prefetch", PREFETCH),
        ("request-cipher", REQUEST_CIPHER),
        ("stream-ends", STREAM_ENDS),
        ("statuses", STATUSES),
        ("signal-senders", SIGNAL_SENDERS),
        ("locks", LOCKS),
        ("kept-ports", KEPT_PORTS),
        ("page-removal", PAGE_REMOVAL),
        ("page-check", PAGE_CHECK),
        ("wipe", WIPE),
        ("same-run", SAME_RUN),
    ];
}

/// The pages that go with one TCS, as offsets from it. All but the TCS are measured RW zeros.
pub mod tcs_slot {
    /// The primary handler's stack grows down towards the TCS, which no code can touch.
    pub const HANDLER_STACK_TOP: u64 = 0x3000;
    /// The target of OFSBASE and OGSBASE.
    pub const LOCALS: u64 = 0x3000;
    pub const SSA: u64 = 0x4000;

    pub const fn ssa_frame_pages(flags: u32) -> u32 {
        if flags & super::flags::LARGE_SSA == 0 { 1 } else { 3 }
    }

    /// With AEX-Notify, the host may come with a signal while a notification has the second frame.
    pub const fn ssa_frames(flags: u32) -> u32 {
        if flags & super::flags::AEX_NOTIFY == 0 { 2 } else { 3 }
    }

    pub const fn size(flags: u32) -> u64 {
        SSA + (ssa_frames(flags) * ssa_frame_pages(flags)) as u64 * 0x1000
    }
}
