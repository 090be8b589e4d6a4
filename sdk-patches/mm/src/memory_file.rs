//! A file in the run's memory or in one of its volumes, and its mappings. The coordinator has its pages, but for those that
//! are leased to a mapping.

use crate::MapRequest;
use crate::map::{Backing, FileIdentity, FileRef, MappedFile, Prot};
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::S_IFREG;
use ratel_coordinator::files::contents::{ReadCopy, WriteBack, WriteCopy};
use ratel_coordinator::inodes::{
    Attributes, Create, Find, Key, Punch, Read, Residency, Time, Write,
};
use ratel_coordinator::leases::{Map, Return};
use ratel_coordinator::locks::{Family, Held, Lock, Locking};
use ratel_coordinator::{Id, files};
use ratel_platform::{Handle, Link, Loader, Save, Saver};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure};

/// What `stat` and the list of maps show for all such files.
pub const DEVICE: u64 = 0xfff01;
/// How Linux names an anonymous shared mapping.
const ANONYMOUS: &[u8] = b"/dev/zero (deleted)";
const MOST_AT_ONCE: usize = 64 << 10;

pub struct MemoryInode(pub Handle);

impl Save for MemoryInode {
    fn save(&self, to: &mut Saver) {
        to.put(&self.0);
    }

    fn load(from: &mut Loader) -> Self {
        Self(from.get())
    }
}

impl MemoryInode {
    /// `attributes` need have no id.
    pub fn create(
        link: &'static Link,
        path: Option<Vec<u8>>,
        attributes: Attributes,
    ) -> Result<Arc<Self>, Errno> {
        let id = if attributes.id == 0 { link.host.random_id() } else { attributes.id };
        link.ask(Create { path, attributes: Attributes { id, ..attributes } })?;
        Ok(Arc::new(Self(Handle { link, id })))
    }

    fn anonymous(link: &'static Link, size: u64) -> Result<Arc<Self>, Errno> {
        Self::create(link, None, Attributes { mode: S_IFREG, size, ..Attributes::default() })
    }

    pub fn key(&self) -> (u64, u64) {
        files::key_of(self.0.id).unwrap_or((DEVICE, self.0.id))
    }

    /// Whether it is a volume's.
    pub fn is_stored(&self) -> bool {
        files::is_stored(self.0.id)
    }

    /// Whether it outlasts the run.
    pub(crate) fn is_durable(&self) -> bool {
        files::split(self.0.id).is_some_and(|(volume, _)| volume < files::FIRST_PRIVATE)
    }

    /// Gives fewer bytes only at the end, or before a page that is lost.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let (offset, length) =
                (offset + bytes.len() as u64, MOST_AT_ONCE.min(length - bytes.len()));
            match self.0.link.ask(Read { id: self.0.id, offset, length }) {
                Ok(more) if !more.is_empty() => bytes.extend_from_slice(&more),
                Err(errno) if bytes.is_empty() => return Err(errno),
                _ => break,
            }
        }
        Ok(bytes)
    }

    /// With no offset, it appends. Gives the part of the file that it has written.
    pub fn write(
        &self,
        mut offset: Option<u64>,
        bytes: &[u8],
        (now, is_roots): (Time, bool),
    ) -> Result<Range<u64>, Errno> {
        let mut done = 0;
        while done < bytes.len() {
            let part = bytes[done..bytes.len().min(done + MOST_AT_ONCE)].to_vec().into();
            match self.0.link.ask(Write { id: self.0.id, offset, bytes: part, now, is_roots }) {
                Ok(range) => {
                    (done, offset) = (done + (range.end - range.start) as usize, Some(range.end))
                }
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
            }
        }
        Ok(offset.map_or(0..0, |end| end - done as u64..end))
    }

    /// A private mapping reads its file while the map is locked, when it could give up no lease. So
    /// it gets a copy that nobody else has.
    fn snapshot(&self, offsets: Range<u64>) -> Result<Arc<Self>, Errno> {
        let copy = Self::anonymous(self.0.link, 0)?;
        for start in offsets.clone().step_by(MOST_AT_ONCE) {
            let bytes = self.read(start, MOST_AT_ONCE.min((offsets.end - start) as usize))?;
            if bytes.is_empty() {
                break;
            }
            copy.write(Some(start), &bytes, Default::default()).or(Err(Errno::ENOMEM))?;
            // Holes stay holes, which take no memory.
            let pages = start / PAGE_SIZE..(start + bytes.len() as u64) / PAGE_SIZE;
            let mut at = start;
            for run in self.0.link.ask(Residency { id: self.0.id, pages })?.chunk_by(u8::eq) {
                let bytes = at..at + run.len() as u64 * PAGE_SIZE;
                at = bytes.end;
                if run[0] == 0 {
                    self.0.link.tell(Punch { id: copy.0.id, bytes });
                }
            }
        }
        Ok(copy)
    }
}

pub struct MemoryMapping {
    identity: FileIdentity,
    pub(crate) inode: Arc<MemoryInode>,
    /// A private mapping has none.
    mapping: Option<Handle>,
}

/// A child's is another holder of leases.
impl Save for MemoryMapping {
    fn save(&self, to: &mut Saver) {
        let Self { identity, inode, mapping } = self;
        to.put(&(identity.clone(), mapping.is_some()));
        to.shared(inode);
    }

    fn load(from: &mut Loader) -> Self {
        let ((identity, is_shared), inode) = (from.get(), from.shared());
        Self::copy_of(identity, inode, is_shared)
    }
}

impl MemoryMapping {
    fn copy_of(identity: FileIdentity, inode: Arc<MemoryInode>, is_shared: bool) -> Self {
        let mapping = is_shared.then(|| inode.0.link.new_handle());
        if let Some(&Handle { link, id }) = mapping.as_ref() {
            link.tell(Map { id, inode: inode.0.id, may_write: identity.writable, is_copy: true });
        }
        Self { identity, inode, mapping }
    }

    pub(crate) fn another(&self) -> Arc<dyn MappedFile> {
        Arc::new(Self::copy_of(self.identity.clone(), self.inode.clone(), true))
    }

    pub(crate) fn anonymous(link: &'static Link, size: u64) -> Result<Arc<dyn MappedFile>, Errno> {
        let inode = MemoryInode::anonymous(link, size)?;
        let (device, path) = (DEVICE, ANONYMOUS.into());
        let identity = FileIdentity { device, inode: inode.0.id, path, writable: true };
        Ok(Arc::new(Self::copy_of(identity, inode, true)))
    }

    /// For a file of a volume's. It takes no lease, and is read as its pages are touched.
    pub fn copying(inode: Arc<MemoryInode>, path: Vec<u8>) -> Arc<dyn MappedFile> {
        // A page that is lost stays so, and gives SIGBUS.
        let _ = inode.0.link.ask(WriteBack { inode: Some(inode.0.id), syncs: false });
        let (device, number) = inode.key();
        let identity = FileIdentity { device, inode: number, path, writable: false };
        Arc::new(Self { identity, inode, mapping: None })
    }

    /// `is_writable` is whether the file is open for writing.
    pub fn open(
        inode: Arc<MemoryInode>,
        path: Vec<u8>,
        is_writable: bool,
        MapRequest { offsets, prot, is_shared }: MapRequest,
    ) -> Result<Arc<dyn MappedFile>, Failure> {
        let (link, (device, number)) = (inode.0.link, inode.key());
        let mut identity = FileIdentity { device, inode: number, path, writable: is_writable };
        // A copy of code that nobody may write through this mapping is as good as a shared one.
        let is_fixed_code = prot.contains(Prot::EXEC)
            && !prot.contains(Prot::WRITE)
            && !(is_writable && link.host.is_sgx2());
        if inode.is_stored() && (!is_shared || is_fixed_code) {
            return Ok(Self::copying(inode, identity.path));
        } else if !is_shared {
            return Ok(Arc::new(Self { identity, inode: inode.snapshot(offsets)?, mapping: None }));
        } else if prot.contains(Prot::WRITE) && !is_writable {
            return Err(Errno::EACCES.into());
        }
        let mapping = link.new_handle();
        let map = |may_write| {
            link.ask(Map { id: mapping.id, inode: inode.0.id, may_write, is_copy: false })
        };
        match map(is_writable) {
            // The file is sealed.
            Err(_) if !prot.contains(Prot::WRITE) => {
                identity.writable = map(false).map(|()| false)?
            }
            outcome => outcome?,
        }
        if !link.host.is_sgx2() {
            let lock = Held {
                owner: mapping.id,
                pid: -1,
                bytes: offsets,
                is_exclusive: identity.writable,
            };
            let claim =
                Lock { file: (inode.0.id.into(), Family::Copies), lock, how: Locking::Tries };
            let what = "a second mapping of shared memory on SGX1, where the host could hide that a page has moved";
            link.ask(claim).map_err(|_| Failure::unsupported(Errno::EBUSY, what))?;
        }
        Ok(Arc::new(Self { identity, inode, mapping: Some(mapping) }))
    }

    /// On SGX1 the host could hide a fault, so a mapping is a copy that is written back.
    pub(crate) fn is_leased(&self) -> bool {
        self.mapping.is_some() && self.inode.0.link.host.is_sgx2()
    }

    pub(crate) fn shared_backing(file: FileRef) -> Backing {
        if file.leased().is_some() {
            Backing::Leased(file)
        } else {
            Backing::SharedCopy(Some(file))
        }
    }

    fn run_out_of_room(&self) -> ! {
        self.inode.0.link.host.abort(format_args!("shared memory is full\nhelp: raise --size"))
    }

    pub(crate) fn id(&self) -> Id {
        self.mapping.as_ref().expect("it is shared").id
    }

    /// Under the map's lock.
    pub(crate) fn give_back(&self, offsets: Range<u64>, contents: &[u8], keeps_reading: bool) {
        let (link, pages) = (self.inode.0.link, offsets.start / PAGE_SIZE..offsets.end / PAGE_SIZE);
        let (contents, after) = (contents.to_vec().into(), link.grants.load(SeqCst));
        link.tell(Return { mapping: self.id(), pages, contents, keeps_reading, after });
    }
}

/// These serve only a mapping that is not leased.
impl MappedFile for MemoryMapping {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let mut bytes = Vec::new();
        for start in (offset..offset + into.len() as u64).step_by(MOST_AT_ONCE) {
            let (Handle { link, id }, length) =
                (&self.inode.0, MOST_AT_ONCE.min(into.len() - bytes.len()));
            let part = match self.inode.is_stored() {
                true => link
                    .ask(ReadCopy { inode: *id, bytes: start..start + length as u64 })
                    .map(|it| it.into_vec()),
                false => self.inode.read(start, length),
            };
            bytes.extend(part.as_deref().unwrap_or_default());
            if part.map(|it| it.len()) != Ok(length) {
                break;
            }
        }
        let filled = bytes.len().next_multiple_of(PAGE_SIZE as usize);
        into[..bytes.len()].copy_from_slice(&bytes);
        into[bytes.len()..filled].fill(0);
        filled
    }

    fn write(&self, offset: u64, from: &[u8]) {
        let (link, key) = (self.inode.0.link, Key::Id(self.inode.0.id));
        if self.inode.is_stored() {
            let request = WriteCopy { inode: self.inode.0.id, offset, bytes: from.to_vec().into() };
            return link.ask(request).unwrap_or_else(|_| self.run_out_of_room());
        }
        let it = link.get(Find { key, holds: false });
        let within = &from[..from.len().min(it.size.saturating_sub(offset) as usize)];
        if self.inode.write(Some(offset), within, (it.times[1], true)).map(|it| it.count())
            != Ok(within.len())
        {
            self.run_out_of_room();
        }
    }
}
