//! The locks on encrypted files: the program's own, and those that guard each transaction.
//!
//! Both are the host's record locks, on separate ranges. Linux drops all of a process's when it
//! closes any descriptor of the file, and opening a hidden one closes another on the way. So while
//! the program may hold a lock, Ratel neither opens nor closes one.

use super::Encrypted;
use crate::arch::lock::{Guard, Mutex};
use crate::calls::link::{Link, OWN, own_call};
use crate::files::hidden::{self, HiddenFile};
use crate::manifest::secrets;
use crate::namespace::{MEMORY, steps::LOCKED_BYTE};
use crate::process::vfork;
use alloc::collections::btree_map::Entry;
use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory, forward};
use ratel_vault::PAGE;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

type HostFile = (u64, u64);

/// The files that the program may have locked, with Ratel's descriptors for them. The first serves
/// for all that is asked meanwhile.
type Locked = BTreeMap<HostFile, Vec<Arc<HiddenFile>>>;

static LOCKED: Mutex<Locked> = Mutex::new(BTreeMap::new());

/// A record lock does not exclude the process's other threads, so this does. It is taken after the
/// memory's lock, and the program's memory is never touched under it.
pub fn take_turn() -> Guard<'static, Locked> {
    LOCKED.lock()
}

/// Keeps the run's other threads and processes from changing names in encrypted directories. A file gets
/// its new name in two steps, between which no other file may take its old one.
pub struct NamesLock(Arc<HiddenFile>);

impl NamesLock {
    pub fn take() -> Result<Self, Errno> {
        let lock = Self(reopen(secrets::get().notices.descriptor(), O_RDWR)?);
        while let Err(errno) =
            own_call(__NR_flock, &[lock.0.descriptor() as u64, LOCK_EX.into()], &mut [])
        {
            if errno != Errno::EINTR {
                return Err(errno);
            }
        }
        Ok(lock)
    }
}

impl Drop for NamesLock {
    /// Closing is not enough if a child has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = own_call(__NR_flock, &[self.0.descriptor() as u64, LOCK_UN.into()], &mut []);
    }
}

/// `struct flock`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    kind: u16,
    whence: u16,
    padding: u32,
    start: i64,
    length: i64,
    owner: [i32; 2],
}

/// A descriptor of Ratel's own for an encrypted file.
#[derive(Serialize, Deserialize)]
pub struct Aside {
    file: Option<Arc<HiddenFile>>,
    host_file: HostFile,
}

fn reopen(fd: i32, access: u32) -> Result<Arc<HiddenFile>, Errno> {
    HiddenFile::open(&hidden::link_to(fd), access, 0).map(Arc::new)
}

impl Aside {
    /// `fd` is any descriptor for that file.
    pub fn open(fd: i32, host_file: HostFile, writes: bool) -> Result<Self, Errno> {
        let locked = take_turn();
        let file = match locked.get(&host_file).filter(|_| !vfork::is_child()) {
            Some(kept) => kept[0].clone(),
            None => reopen(fd, if writes { O_RDWR } else { O_RDONLY })?,
        };
        Ok(Self { file: Some(file), host_file })
    }

    pub fn descriptor(&self) -> i32 {
        self.file.as_ref().map_or(-1, |file| file.descriptor())
    }

    fn set_lock(&self, kind: u32, pages: Range<u64>) -> Result<u64, Errno> {
        let (start, length) = ((LOCKED_BYTE + 1 + pages.start) as i64, pages.count() as i64);
        let mut record = Record { kind: kind as u16, start, length, ..Record::default() };
        let args = [self.descriptor() as u64, F_OFD_SETLK.into(), OWN];
        own_call(__NR_fcntl, &args, record.as_mut_bytes())
    }

    /// For a shared mapping. It fails if another's copy of these bytes could disagree with it.
    pub fn claim(&self, offsets: Range<u64>, writes: bool) -> Result<u64, Errno> {
        let pages = offsets.start / PAGE as u64..offsets.end / PAGE as u64;
        self.set_lock(if writes { F_WRLCK } else { F_RDLCK }, pages)
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        let mut locked = take_turn();
        match locked.get_mut(&self.host_file).filter(|_| !vfork::is_child()) {
            Some(kept) => {
                let holders = self.file.as_ref().map_or(0, Arc::strong_count);
                let is_kept = kept[0].descriptor() == self.descriptor();
                if holders <= 1 + usize::from(is_kept) {
                    let _ = self.set_lock(F_UNLCK, 0..0);
                }
                kept.extend(self.file.take().filter(|_| !is_kept));
            }
            None => self.file = None,
        }
    }
}

/// For a call that closes `fd`.
pub fn close(
    link: &mut Link,
    call: &Call,
    fd: i32,
    file: Option<&Encrypted>,
) -> Result<u64, Failure> {
    let Some(file) = file else { return forward(link, call) };
    file.trim(fd);
    link.go_to_the_end();
    let mut locked = take_turn();
    forward(link, call).inspect(|_| {
        if !vfork::is_child() {
            locked.remove(&file.host_file);
        }
    })
}

impl Encrypted {
    /// `fcntl`. `base` gives the offset that a `whence` stands for.
    pub fn lock(
        &self,
        link: &mut Link,
        call: &Call,
        base: impl FnOnce(u32) -> Result<u64, Errno>,
    ) -> Result<u64, Failure> {
        const END: i64 = LOCKED_BYTE as i64 - 1;
        let [fd, command, address, ..] = call.args;
        let given: Record = MEMORY.read_value(address)?;
        let start = given.start.checked_add(base(given.whence.into())? as i64);
        let start = start.filter(|start| *start < END).ok_or(Errno::EOVERFLOW)?;
        let most = END.saturating_sub(start);
        let length = if given.length == 0 { most } else { given.length.min(most) };
        let mut record = Record { whence: SEEK_SET as u16, padding: 0, start, length, ..given };
        if !matches!(command as u32, F_GETLK | F_OFD_GETLK) {
            if let Entry::Vacant(place) = take_turn().entry(self.host_file) {
                place.insert(vec![
                    reopen(fd as i32, O_RDWR).or_else(|_| reopen(fd as i32, O_RDONLY))?,
                ]);
            }
            link.pin(address, record.as_bytes().into());
            return forward(link, call);
        }
        own_call(__NR_fcntl, &[fd, command, OWN], record.as_mut_bytes())?;
        if u32::from(record.kind) == F_UNLCK {
            record = Record { kind: record.kind, ..given };
        } else if record.start.saturating_add(record.length) == END {
            record.length = 0;
        }
        Ok(MEMORY.write_value(address, &record).map(|()| 0)?)
    }
}
