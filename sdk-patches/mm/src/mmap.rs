//! `mmap`, for the program and for the translator.

use crate::calls::pages;
use crate::map::*;
use crate::memory_file::MemoryMapping;
use crate::{UserMemory, view};
use alloc::{boxed::Box, sync::Arc};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_abi::config::flags;
use ratel_abi::ocall::MapPublic;
use ratel_platform::{Stat, SysResult};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure};

/// What MAP_SHARED_VALIDATE accepts of a file that is not on persistent memory.
const KNOWN_FLAGS: u32 = MAP_TYPE
    | MAP_FIXED
    | MAP_ANONYMOUS
    | MAP_32BIT
    | MAP_ABOVE4G
    | MAP_GROWSDOWN
    | MAP_DENYWRITE
    | MAP_EXECUTABLE
    | MAP_LOCKED
    | MAP_NORESERVE
    | MAP_POPULATE
    | MAP_NONBLOCK
    | MAP_STACK
    | MAP_HUGETLB
    | MAP_HUGE_2MB
    | MAP_HUGE_1GB;

/// How a mapping is reported that the enclave's address space cannot hold.
pub const NO_ROOM: &str = "a mapping for which the enclave has no room";

/// The part of a file that is to be mapped, and how.
#[derive(Clone)]
pub struct MapRequest {
    pub offsets: Range<u64>,
    pub prot: Prot,
    pub is_shared: bool,
}

type OpenMapping<'a> = dyn FnOnce(MapRequest) -> Result<Arc<dyn MappedFile>, Failure> + 'a;

/// Where a mapping's pages come from.
pub enum MapSource<'a> {
    Anonymous,
    /// A descriptor of the host's.
    Host(i32),
    /// A file whose pages the enclave supplies, so its mappings are never public. This is called
    /// once the other arguments have been found good.
    Inside(Box<OpenMapping<'a>>),
    /// The same for a file in memory, but the map is not locked yet.
    Memory(Box<OpenMapping<'a>>),
}

impl MapSource<'_> {
    fn opened(file: Arc<dyn MappedFile>) -> Self {
        Self::Inside(Box::new(|_| Ok(file)))
    }

    pub fn refused(errno: Errno) -> Self {
        Self::Inside(Box::new(move |_| Err(errno.into())))
    }
}

/// Whether a shared mapping is to be host memory, if its address allows that. Code never is, so that
/// it cannot change between its check and its use.
fn is_public(caller: UserMemory, source: &MapSource, prot: Prot, offsets: Range<u64>) -> bool {
    let (host, space) = (caller.host(), caller.space);
    match *source {
        _ if prot.contains(Prot::EXEC) => false,
        MapSource::Anonymous => host.has(flags::PUBLIC_SHARED_MEMORY),
        // A copy would lose what the host's own processes write there.
        MapSource::Host(fd) if host.has(flags::ANY_PUBLIC_MEMORY) => {
            let may_be_code = prot.is_empty() && host.has(flags::PUBLIC_SHARED_MEMORY);
            let needs_copy = |file: Stat| {
                // A compiler reserves room in a nameless file, and makes parts of it executable later.
                may_be_code && file.links == 0 && host.is_sgx2()
                    || space.lock().would_alias(file.key(), offsets, true, &(0..0))
            };
            !((may_be_code || space.may_have_shared_copies())
                && host.fstat(fd).is_ok_and(needs_copy))
        }
        _ => false,
    }
}

/// `anywhere` is the zone for a mapping that names no address in one of the caller's.
pub fn mmap(caller: UserMemory, anywhere: Zone, source: MapSource, args: [u64; 6]) -> SysResult {
    let [address, length, prot, flags, _, offset] = args;
    let (prot, flags) = (Prot::from_bits_truncate(prot), flags as u32);
    let host = caller.host();
    let fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0;
    let shared = match flags & MAP_TYPE {
        MAP_PRIVATE => false,
        MAP_SHARED => true,
        MAP_SHARED_VALIDATE if flags & MAP_ANONYMOUS == 0 => true,
        _ => return Err(Errno::EINVAL.into()),
    };
    if length == 0
        || !offset.is_multiple_of(PAGE_SIZE)
        || fixed && !address.is_multiple_of(PAGE_SIZE)
    {
        return Err(Errno::EINVAL.into());
    }
    let size = size(&pages(0, length, Errno::ENOMEM)?);
    let offset = if matches!(source, MapSource::Anonymous) { 0 } else { offset };
    if offset.checked_add(size).is_none_or(|end| end > i64::MAX as u64) {
        return Err(Errno::EOVERFLOW.into());
    }
    if flags & MAP_TYPE == MAP_SHARED_VALIDATE && args[3] & !u64::from(KNOWN_FLAGS) != 0 {
        return Err(Errno::EOPNOTSUPP.into());
    }
    let is_charged = prot.contains(Prot::WRITE) && !shared && flags & MAP_NORESERVE == 0;
    // There are no huge pages to be had, as on a machine that has reserved none.
    if flags & MAP_HUGETLB != 0 || is_charged && size > caller.space.commit_limit {
        return Err(Errno::ENOMEM.into());
    }
    if fixed && address < host.config.program.start {
        return Err(Errno::EPERM.into());
    }

    let (named_zone, offsets) = (caller.zone_at(address), offset..offset + size);
    let is_in_window = fixed && named_zone == Zone::Public;
    let public = match shared {
        true => (is_in_window || !fixed) && is_public(caller, &source, prot, offsets.clone()),
        // A reservation keeps no secret.
        false => {
            let is_blank = prot.is_empty() && matches!(source, MapSource::Anonymous);
            let is_hosts = matches!(source, MapSource::Anonymous | MapSource::Host(_));
            is_in_window
                && is_hosts
                && !prot.contains(Prot::EXEC)
                && (is_blank || !caller.space.lock().has_secrets())
        }
    };
    if is_in_window && !public {
        let what = "mmap of code or of private memory over a public mapping";
        return Err(Failure::unsupported(Errno::ENOMEM, what));
    }
    if flags & MAP_GROWSDOWN != 0 && (shared || !matches!(source, MapSource::Anonymous)) {
        return Err(Errno::EINVAL.into());
    }
    let zone = match named_zone {
        _ if public => Zone::Public,
        Zone::Public => anywhere,
        named if address != 0 => named,
        _ => anywhere,
    };
    let request = MapRequest { offsets: offsets.clone(), prot, is_shared: shared };
    let source = match source {
        MapSource::Memory(open) => MapSource::opened(open(request.clone())?),
        MapSource::Anonymous
            if shared && host.is_sgx2() && !host.has(flags::PUBLIC_SHARED_MEMORY) =>
        {
            MapSource::opened(MemoryMapping::anonymous(caller.space.link, size)?)
        }
        source => source,
    };
    let mut memory = caller.space.lock();
    let placement = match flags {
        _ if flags & MAP_FIXED_NOREPLACE != 0 => Placement::Exactly(address),
        _ if fixed => Placement::Replacing(address),
        _ if flags & MAP_32BIT != 0 => Placement::Below(1 << 31),
        _ => Placement::Near(page_floor(address)),
    };
    let range = match memory.place(Request { zone, placement, size }) {
        Err(Errno::ENOMEM)
            if !fixed && flags & MAP_32BIT == 0 && memory.check_limit(size).is_ok() =>
        {
            return Err(Failure::unsupported(Errno::ENOMEM, NO_ROOM));
        }
        outcome => outcome?,
    };
    let at_offset = |file| FileRef::new(file, offset, range.start);

    let file = match source {
        MapSource::Anonymous | MapSource::Host(_) if public => {
            let fd = if let MapSource::Host(fd) = source { fd } else { -1 };
            let prot = prot.bits() | if shared { 0 } else { MapPublic::PRIVATE };
            let request = MapPublic { start: range.start, size, prot, fd, offset };
            let (_, info) = host.fetch(request)?;
            (fd >= 0).then(|| view::public(host, view::identity(host, info)))
        }
        MapSource::Anonymous => None,
        MapSource::Host(fd) => view::open(host, fd, request)?,
        MapSource::Inside(open) | MapSource::Memory(open) => Some(open(request)?),
    };
    if let Some(identity) = file.as_ref().filter(|_| !public).map(|file| file.identity()) {
        let key = identity.key();
        let is_public_too = shared && memory.has_public_mapping_of(key, offsets.clone());
        let is_alias = shared && memory.would_alias(key, offsets, identity.writable, &range);
        if is_public_too && prot.contains(Prot::WRITE)
            || (is_public_too || is_alias) && !memory.allow_aliases()
        {
            let what = "a second shared mapping of the same bytes (try --shared-memory public, or shared_memory = \"public\")";
            return Err(Failure::unsupported(Errno::EBUSY, what));
        }
        if memory.may_have_shared_copies() {
            memory.write_back_file(Some(key));
        }
    }
    let backing = match file.map(at_offset) {
        file if public => Backing::Public(file),
        Some(file) if shared => MemoryMapping::shared_backing(file),
        None if shared => Backing::SharedCopy(None),
        Some(file) => Backing::PrivateCopy(file),
        None => Backing::Zeros(None),
    };
    let mut region = Region::new(prot, backing);
    let is_locked = flags & MAP_LOCKED != 0 || memory.locks_future && zone != Zone::Translator;
    region.marks.set(Marks::LOCKED, is_locked);
    region.marks.set(Marks::GROWS_DOWN, flags & MAP_GROWSDOWN != 0);
    region.marks.set(Marks::PRIVATE, public && !shared);
    memory.check_data_limit(&range, &region)?;
    memory.map(range.clone(), region);
    if flags & (MAP_POPULATE | MAP_LOCKED) != 0 {
        // As on Linux, what cannot be brought in is left to fault.
        let _ = memory.populate(range.clone(), Access::Read);
    }
    Ok(range.start)
}
