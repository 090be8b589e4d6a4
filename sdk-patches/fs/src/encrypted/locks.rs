//! The locks on encrypted files: the program's own, and those that guard each transaction.
//!
//! Both are the host's record locks, on separate ranges. Linux drops all of a process's when it
//! closes any descriptor of the file, and opening a hidden one closes another on the way. So while
//! the program may hold a lock, Ratel neither opens nor closes one.

use super::EncryptedFs;
use alloc::collections::btree_map::Entry;
use alloc::{boxed::Box, collections::BTreeMap, sync::Arc, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_platform::{Guard, Host, HostFd, Loader, Save, Saver, SysResult, link_to, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vault::PAGE;
use ratel_vfs::{Closing, Descriptor, HostCall, Record, io};
use zerocopy::IntoBytes;

/// A transaction locks this byte. The program's own locks stay below it.
pub const LOCKED_BYTE: u64 = 1 << 62;

/// The host's device and inode.
pub type HostFileId = (u64, u64);

/// The files that the program may have locked, with Ratel's descriptors for them. The first serves
/// for all that is asked meanwhile.
pub type LockedFiles = BTreeMap<HostFileId, Vec<Arc<HostFd>>>;

/// Keeps the run's other threads and processes from changing names in encrypted directories. A file
/// gets its new name in two steps, between which no other file may take its old one.
pub struct NamesLock(&'static Host, Arc<HostFd>);

impl Drop for NamesLock {
    /// Closing is not enough if a child has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = syscall!(self.0, __NR_flock, self.1.number(), LOCK_UN);
    }
}

impl EncryptedFs {
    /// A record lock does not exclude the process's other threads, so this does. It is taken after
    /// the memory's lock, and the program's memory is never touched under it.
    pub(super) fn lock_files(&self) -> Guard<'_, LockedFiles> {
        self.locked.lock(self.host)
    }

    pub(super) fn lock_names(&self) -> Result<NamesLock, Errno> {
        let lock = NamesLock(self.host, self.reopen(self.run.secrets().run_file.number(), O_RDWR)?);
        loop {
            match syscall!(self.host, __NR_flock, lock.1.number(), LOCK_EX) {
                Err(Errno::EINTR) => {}
                outcome => return outcome.map(|_| lock),
            }
        }
    }

    fn reopen(&self, fd: i32, access: u32) -> Result<Arc<HostFd>, Errno> {
        HostFd::open(self.host, &link_to(fd), access, 0).map(Arc::new)
    }

    /// `fd` is any descriptor for that file.
    pub(super) fn open_lock_fd(
        &'static self,
        fd: i32,
        id: HostFileId,
        writes: bool,
    ) -> Result<LockFd, Errno> {
        let locked = self.lock_files();
        let file = match locked.get(&id).filter(|_| !self.host.is_vfork_child()) {
            Some(kept) => kept[0].clone(),
            None => self.reopen(fd, if writes { O_RDWR } else { O_RDONLY })?,
        };
        Ok(LockFd { file_system: self, file: Some(file), id })
    }

    /// No transaction may be under way while a descriptor closes, and afterwards no lock is left.
    pub(super) fn prepare_close(&self, id: HostFileId) -> Closing<'_> {
        let mut locked = self.lock_files();
        Box::new(move || {
            if !self.host.is_vfork_child() {
                locked.remove(&id);
            }
        })
    }

    /// The program's `fcntl`.
    pub(super) fn lock_records(
        &self,
        host_call: &mut HostCall,
        fd: &Descriptor,
        id: HostFileId,
        call: &Call,
    ) -> SysResult {
        const END: i64 = LOCKED_BYTE as i64 - 1;
        let (cx, [_, command, address, ..]) = (host_call.cx, call.args);
        let given: Record = cx.memory.read_value(address)?;
        let start = given.start.checked_add(io::origin(&cx, fd, given.whence.into())? as i64);
        let start = start.filter(|start| *start < END).ok_or(Errno::EOVERFLOW)?;
        let most = END.saturating_sub(start);
        let length = if given.length == 0 { most } else { given.length.min(most) };
        let mut record = Record { whence: SEEK_SET as u16, padding: 0, start, length, ..given };
        if !matches!(command as u32, F_GETLK | F_OFD_GETLK) {
            if let Entry::Vacant(entry) = self.lock_files().entry(id) {
                let reopen = |access| self.reopen(fd.number, access);
                entry.insert(vec![reopen(O_RDWR).or_else(|_| reopen(O_RDONLY))?]);
            }
            host_call.pin(address, record.as_bytes().into());
            return host_call.forward_on_placeholders(call);
        }
        syscall!(self.host, __NR_fcntl, fd.number, command, record.as_mut_bytes())?;
        if u32::from(record.kind) == F_UNLCK {
            record = Record { kind: record.kind, ..given };
        } else if record.start.saturating_add(record.length) == END {
            record.length = 0;
        }
        Ok(cx.memory.write_value(address, &record).map(|()| 0)?)
    }
}

/// A descriptor of Ratel's own for an encrypted file, which disturbs no lock of the program's.
pub struct LockFd {
    file_system: &'static EncryptedFs,
    /// `None` only while it is being dropped.
    file: Option<Arc<HostFd>>,
    id: HostFileId,
}

impl LockFd {
    pub fn number(&self) -> i32 {
        self.file.as_ref().map_or(-1, |file| file.number())
    }

    fn set_lock(&self, kind: u32, pages: Range<u64>) -> Result<u64, Errno> {
        let (start, length) = ((LOCKED_BYTE + 1 + pages.start) as i64, pages.count() as i64);
        let mut record = Record { kind: kind as u16, start, length, ..Record::default() };
        syscall!(
            self.file_system.host,
            __NR_fcntl,
            self.number(),
            F_OFD_SETLK,
            record.as_mut_bytes()
        )
    }

    /// For a shared mapping. It fails if another's copy of these bytes could disagree with it.
    pub fn claim(&self, offsets: Range<u64>, writes: bool) -> Result<u64, Errno> {
        let pages = offsets.start / PAGE as u64..offsets.end / PAGE as u64;
        self.set_lock(if writes { F_WRLCK } else { F_RDLCK }, pages)
    }
}

impl Drop for LockFd {
    fn drop(&mut self) {
        let mut locked = self.file_system.lock_files();
        match locked.get_mut(&self.id).filter(|_| !self.file_system.host.is_vfork_child()) {
            Some(kept) => {
                let holders = self.file.as_ref().map_or(0, Arc::strong_count);
                let is_kept = kept[0].number() == self.number();
                if holders <= 1 + usize::from(is_kept) {
                    let _ = self.set_lock(F_UNLCK, 0..0);
                }
                kept.extend(self.file.take().filter(|_| !is_kept));
            }
            None => self.file = None,
        }
    }
}

impl Save for LockFd {
    fn save(&self, to: &mut Saver) {
        let Self { file_system: _, file, id } = self;
        to.each(file, Saver::shared);
        to.put(id);
    }

    fn load(from: &mut Loader) -> Self {
        Self { file_system: from.context(), file: from.each(Loader::shared).pop(), id: from.get() }
    }
}
