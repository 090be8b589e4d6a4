//! Reads the program's unwinding tables for a debug enclave that follows its stack.

use super::symbols::{self, Elf, Segments};
use crate::os::lock;
use crate::services::Host;
use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, FrameDescriptionEntry, LittleEndian,
};
use addr2line::gimli::{EndianSlice, RegisterRule, UnwindContext, UnwindSection, X86_64};
use object::read::ReadCache;
use object::{Object, ObjectSection};
use ratel_abi::profile::{Frame, base};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Mutex;

const MOST_MODULES: usize = 1024;
const SYSTEM_LIBRARIES: [&str; 7] =
    ["libc.so", "libc-", "libc.musl", "ld-", "libpthread", "libstdc++", "libc++"];
/// In a static program, the C library's functions have a name that starts with `_`, but for these.
const PLAINLY_NAMED: [&str; 6] =
    ["new_do_write", "buffered_vfprintf", "sysmalloc", "create_thread", "munmap_chunk", "syscall"];

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

struct Module {
    segments: Segments,
    bases: BaseAddresses,
    /// `.eh_frame`, and its index.
    tables: [Vec<u8>; 2],
    linked_libc: Vec<Range<u64>>,
}

/// Those of one process, by their paths.
#[derive(Default)]
pub struct Modules(Mutex<HashMap<Vec<u8>, Option<Module>>>);

/// With the offset at which the function starts, if that is known.
pub fn frame_at(host: &Host, path: &[u8], offset: u64) -> (Frame, Option<u64>) {
    let mut modules = lock(&host.modules.0);
    if modules.len() >= MOST_MODULES {
        modules.clear();
    }
    let module = modules.entry(path.into()).or_insert_with(|| {
        host.hidden
            .with_limit_raised(|| {
                symbols::open(path, &host.image_settings.base_directory).map(Module::read)
            })
            .ok()?
    });
    let place =
        module.as_ref().and_then(|module| Some((module, module.segments.address_of(offset)?)));
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let is_in_libc = SYSTEM_LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
        || place.is_some_and(|(module, address)| {
            module.linked_libc.iter().any(|it| it.contains(&address))
        });
    let (frame, into) = place.and_then(|(module, address)| module.frame_at(address)).unzip();
    (
        Frame { is_in_libc: is_in_libc.into(), ..frame.unwrap_or_default() },
        into.and_then(|into| offset.checked_sub(into)),
    )
}

impl Module {
    fn read(file: File) -> Option<Self> {
        let contents = ReadCache::new(file);
        let elf = Elf::parse(&contents).ok()?;
        let section = |name| {
            elf.section_by_name(name).and_then(|it| Some((it.address(), it.data().ok()?.to_vec())))
        };
        let [(frames_at, frames), (index_at, index)] =
            [".eh_frame", ".eh_frame_hdr"].map(|name| section(name).unwrap_or_default());
        let is_static = elf.dynamic_symbols().nth(1).is_none();
        let is_libcs = |name: &str| {
            name.starts_with('_') && !name.starts_with("_Z") && !name.starts_with("_R")
                || PLAINLY_NAMED.contains(&name)
        };
        let functions = is_static.then(|| symbols::functions(&elf)).into_iter().flatten();
        Some(Self {
            segments: Segments::of(&elf),
            bases: BaseAddresses::default().set_eh_frame(frames_at).set_eh_frame_hdr(index_at),
            tables: [frames, index],
            linked_libc: functions
                .filter(|(_, name)| is_libcs(name))
                .map(|(range, _)| range)
                .collect(),
        })
    }

    fn entry_for<'a>(
        &'a self,
        frames: &EhFrame<Bytes<'a>>,
        address: u64,
    ) -> Option<FrameDescriptionEntry<Bytes<'a>>> {
        let index = EhFrameHdr::new(&self.tables[1], LittleEndian).parse(&self.bases, 8).ok();
        match index.as_ref().and_then(|index| index.table()) {
            Some(table) => {
                table.fde_for_address(frames, &self.bases, address, EhFrame::cie_from_offset).ok()
            }
            None => frames.fde_for_address(&self.bases, address, EhFrame::cie_from_offset).ok(),
        }
    }

    /// Also says how far into its function the address lies.
    fn frame_at(&self, address: u64) -> Option<(Frame, u64)> {
        let (frames, mut context) =
            (EhFrame::new(&self.tables[0], LittleEndian), UnwindContext::new());
        let entry = self.entry_for(&frames, address)?;
        let row =
            entry.unwind_info_for_address(&frames, &self.bases, &mut context, address).ok()?;
        let (base, size) = match *row.cfa() {
            _ if entry.is_signal_trampoline() => (base::SIGNAL, 0),
            _ if !matches!(row.register(X86_64::RA), Some(RegisterRule::Offset(-8))) => {
                (base::OUTERMOST, 0)
            }
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (base::RSP, offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (base::RBP, offset),
            _ => (base::UNKNOWN, 0),
        };
        let saved_rbp =
            if let Some(RegisterRule::Offset(at)) = row.register(X86_64::RBP) { at } else { 0 };
        let frame = Frame {
            base,
            size: size.try_into().ok()?,
            saved_rbp: saved_rbp.try_into().ok()?,
            ..Frame::default()
        };
        Some((frame, address - entry.initial_address()))
    }
}
