//! A descriptor of a protected file. A call that is not listed here never reaches the host, so none
//! can take bytes past the checks or the cipher.

use super::cursor::Cursor;
use super::encrypted::{self, Encrypted};
use super::{Description, MEMORY, Protected, Request, unsupported};
use super::{fixed, listing, lookup, machine};
use crate::arch::lock::Mutex;
use crate::calls::link::{Link, OWN, own_call};
use crate::files::{self, directories, transfer::Transfer};
use crate::memory::calls::Mapped;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOCLEX, FIONBIO, FIONCLEX};
use ratel_catalog::{Device, MachineFile, walk::ResolvedPath};
use ratel_core::{directory::Entry, status::Status};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory, forward};
use ratel_vault::MOST_AT_ONCE;
use serde::{Deserialize, Serialize};

/// The flags that the host's descriptor does not have as the program gave them.
const OWN_FLAGS: u32 = O_ACCMODE | O_PATH | O_APPEND | O_NOFOLLOW | O_DIRECT | O_NONBLOCK;

#[derive(Serialize, Deserialize)]
pub enum Contents {
    File(Arc<Protected>),
    Bytes(Vec<u8>),
    Device(Device),
    /// With its text, as it was when reading began.
    Machine(MachineFile, Mutex<Vec<u8>>),
    /// With its entries, as they were when the listing began.
    Directory(#[serde(skip)] Mutex<Arc<Vec<Entry>>>),
}

#[derive(Serialize, Deserialize)]
pub struct Handle {
    pub path: Vec<u8>,
    contents: Contents,
    /// `None` in an encrypted directory.
    fixed_status: Option<Status>,
    flags: Mutex<u32>,
    /// The program's memory is never touched while this is held.
    cursor: Mutex<Cursor>,
}

/// Before a `fork`.
pub fn share_positions() -> Result<(), Errno> {
    let descriptors =
        Vec::from_iter(files::table().numbers().filter(|_| crate::manifest::is_present()));
    let share = |handle: &Handle| match handle.contents {
        Contents::File(_) | Contents::Bytes(_) | Contents::Machine(..) => {
            handle.cursor.lock().share()
        }
        _ => Ok(()),
    };
    let share_stream = |fd| super::stream_of(fd).map(|stream| stream.share());
    descriptors
        .into_iter()
        .filter_map(|fd| super::with_handle(fd, share).or_else(|| share_stream(fd)))
        .collect()
}

impl Handle {
    pub fn install(
        fd: u64,
        place: &ResolvedPath,
        flags: u32,
        contents: Contents,
        fixed_status: Option<Status>,
    ) -> u64 {
        let (path, flags) = (place.path.clone(), Mutex::new(flags & OWN_FLAGS));
        let handle = Self { path, contents, fixed_status, flags, cursor: Mutex::default() };
        files::describe(fd, Description::Protected(Box::new(handle)))
    }

    fn set_flags(&self, mask: u32, new: u32) -> u64 {
        let mut flags = self.flags.lock();
        *flags = *flags & !mask | new & mask;
        0
    }

    fn allows(&self, writes: bool) -> bool {
        let access = *self.flags.lock() & (O_ACCMODE | O_PATH);
        access == O_RDWR || access == if writes { O_WRONLY } else { O_RDONLY }
    }

    fn encrypted(&self) -> Option<&Encrypted> {
        let Contents::File(file) = &self.contents else { return None };
        if let Protected::Encrypted(encrypted) = &**file { Some(encrypted) } else { None }
    }

    pub fn is_led_by_host(&self) -> bool {
        let Contents::File(file) = &self.contents else { return false };
        matches!(&**file, Protected::Trusted(trusted) if trusted.is_led_by_host)
    }

    /// An errno here would pass for the end of the file.
    fn for_reading<T>(&self, outcome: Result<T, Errno>) -> Result<T, Errno> {
        match &self.contents {
            Contents::File(file) if outcome.is_err() => Ok(file.require(outcome)),
            _ => outcome,
        }
    }

    fn place(&self) -> Result<ResolvedPath, Errno> {
        lookup::place(AT_FDCWD, &[&self.path, &b"/."[..]].concat(), true)
    }

    pub fn mappable(&self, fd: i32) -> Result<Mapped, Errno> {
        match &self.contents {
            _ if !self.allows(false) => Err(Errno::EACCES),
            Contents::File(file) => {
                let is_writable = self.allows(true) && self.encrypted().is_some();
                Ok(Mapped::Protected { fd, file: file.clone(), is_writable })
            }
            Contents::Device(Device::Zero) => Ok(Mapped::Nothing),
            _ => Err(Errno::ENODEV),
        }
    }

    pub(super) fn act(&self, request: &mut Request, fd: i32) -> Result<u64, Failure> {
        match (request.file.act, &self.fixed_status) {
            (FileOp::StatFs(_), _) => request.go_on(),
            (FileOp::Truncate { .. }, _) if !self.allows(true) => Err(Errno::EINVAL.into()),
            (act, Some(status)) => fixed::answer(status, act),
            (_, None) => encrypted::act(request, fd, self.encrypted()),
        }
    }

    /// `fd` is this one's number, and need not be the first argument.
    pub fn call(&self, link: &mut Link, fd: i32, call: &Call) -> Result<u64, Failure> {
        let [first, second, third, ..] = call.args;
        if let Some(transfer) = Transfer::of(MEMORY, call) {
            return Ok(self.transfer(fd, transfer?)?);
        }
        match (call.number as u32, second as u32) {
            (__NR_lseek, _) => Ok(self.seek(fd, second as i64, third as u32)?),
            (__NR_getdents | __NR_getdents64, _) => Ok(self.list(fd, call)?),
            (__NR_sendfile, _) if files::is_hosts(first as i32) => Ok(self.send(fd, call)?),
            (__NR_close, _) => encrypted::close(link, call, fd, self.encrypted()),
            (__NR_dup2 | __NR_dup3, target) => {
                let replace =
                    |old: &Self| encrypted::close(link, call, target as i32, old.encrypted());
                let replaced = super::with_handle(target as i32, replace);
                replaced.unwrap_or_else(|| forward(link, call))
            }
            (__NR_fsync | __NR_fdatasync, _) if self.fixed_status.is_some() => {
                match self.contents {
                    Contents::Directory(_) => Ok(listing::sync(&self.place()?).map(|()| 0)?),
                    _ => Ok(0),
                }
            }
            (__NR_fsync | __NR_fdatasync, _) => {
                self.encrypted().inspect(|file| file.write_back_copies());
                forward(link, call)
            }
            (__NR_fcntl, F_GETFL) => {
                Ok(forward(link, call)? & !u64::from(OWN_FLAGS) | u64::from(*self.flags.lock()))
            }
            (__NR_fcntl, F_SETFL) => Ok(self.set_flags(O_APPEND | O_NONBLOCK, third as u32)),
            (__NR_ioctl, FIONBIO) => {
                let is_on = MEMORY.read_value::<u32>(third)? != 0;
                Ok(self.set_flags(O_NONBLOCK, if is_on { O_NONBLOCK } else { 0 }))
            }
            (__NR_fcntl, F_GETLK..=F_SETLKW | F_OFD_GETLK..=F_OFD_SETLKW) => match self.encrypted()
            {
                Some(file) => file.lock(link, call, |whence| self.base(fd, whence)),
                None => forward(link, call),
            },
            (__NR_fcntl, F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD)
            | (__NR_ioctl, FIOCLEX | FIONCLEX)
            | (__NR_dup | __NR_flock | __NR_syncfs | __NR_sync_file_range, _)
            | (__NR_fadvise64 | __NR_readahead | __NR_epoll_ctl, _) => forward(link, call),
            (__NR_ioctl, _) => Err(Errno::ENOTTY.into()),
            // Programs fall back to `read` and `write`.
            (__NR_fallocate, _) => Err(Errno::EOPNOTSUPP.into()),
            (__NR_sendfile | __NR_splice | __NR_tee | __NR_copy_file_range | __NR_fcntl, _) => {
                Err(Errno::EINVAL.into())
            }
            (__NR_connect..=__NR_getsockopt | __NR_accept4 | __NR_sendmmsg | __NR_recvmmsg, _) => {
                Err(Errno::ENOTSOCK.into())
            }
            _ => Err(unsupported(Errno::EBADF, "this call on a protected file")),
        }
    }

    fn transfer(&self, fd: i32, mut transfer: Transfer) -> Result<u64, Errno> {
        if !self.allows(transfer.writes) {
            return Err(Errno::EBADF);
        } else if transfer.flags & !(RWF_HIPRI | RWF_APPEND) != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let file = self.encrypted().inspect(|file| file.write_back_copies());
        if !transfer.writes {
            return transfer.scatter(MOST_AT_ONCE as u64, |address, length, offset| {
                let room = Some(MEMORY.writable(address, length)).filter(|room| *room != 0);
                let bytes = self.read(fd, offset, room.ok_or(Errno::EFAULT)? as usize)?;
                MEMORY.write(address, &bytes).map(|()| bytes.len() as u64)
            });
        }
        let (length, mut total) = (transfer.length(), 0);
        let Some(file) = file else {
            return match self.contents {
                Contents::Device(Device::Full) => Err(Errno::ENOSPC),
                Contents::Device(_) => Ok(length),
                _ => Err(Errno::EROFS),
            };
        };
        let appends = *self.flags.lock() & O_APPEND != 0 || transfer.flags & RWF_APPEND != 0;
        while total < length {
            let offset = transfer.offset.map(|start| start + total);
            let written = transfer.gather(MOST_AT_ONCE).and_then(|bytes| {
                let start = self.write(fd, file, offset, appends, &bytes)?;
                file.reload_copies(start..start + bytes.len() as u64);
                Ok(bytes.len() as u64)
            });
            match written {
                Err(_) if total != 0 => break,
                written => total += written?,
            }
        }
        Ok(total)
    }

    fn read(&self, fd: i32, offset: Option<u64>, length: usize) -> Result<Vec<u8>, Errno> {
        let part =
            |all: &[u8], start| all.iter().skip(start as usize).take(length).copied().collect();
        let read = |start: u64| match &self.contents {
            Contents::File(file) => Ok(file.read(fd, start, length)),
            Contents::Bytes(all) => Ok(part(all, start)),
            Contents::Machine(file, latest) => {
                if start == 0 || latest.lock().is_empty() {
                    let text = machine::contents(*file, &self.path)?;
                    *latest.lock() = text;
                }
                Ok(part(&latest.lock(), start))
            }
            Contents::Device(device) => Ok(fixed::read_device(*device, length)),
            Contents::Directory(_) => Err(Errno::EISDIR),
        };
        let Some(offset) = offset else {
            let mut cursor = self.cursor.lock();
            let start = self.for_reading(cursor.get())?;
            let bytes = read(start)?;
            return self.for_reading(cursor.set(start + bytes.len() as u64)).map(|()| bytes);
        };
        read(offset)
    }

    /// Says where. The position moves under the file's lock, since other processes may share it.
    fn write(
        &self,
        fd: i32,
        file: &Encrypted,
        offset: Option<u64>,
        appends: bool,
        bytes: &[u8],
    ) -> Result<u64, Errno> {
        let (mut cursor, mut before) = (self.cursor.lock(), None);
        let outcome = file.change(fd, |session| {
            let given = offset.map_or_else(|| cursor.get().inspect(|it| before = Some(*it)), Ok)?;
            let start = if appends { session.metadata().size } else { given };
            if offset.is_none() {
                cursor.set(start + bytes.len() as u64)?;
            }
            session.write(start, bytes).map(|()| start)
        });
        if let (Err(_), Some(before)) = (outcome, before) {
            cursor.set(before)?;
        }
        outcome
    }

    fn base(&self, fd: i32, whence: u32) -> Result<u64, Errno> {
        match (whence, &self.contents) {
            (SEEK_SET, _) => Ok(0),
            (SEEK_CUR, _) => self.for_reading(self.cursor.lock().get()),
            (SEEK_END, Contents::File(file)) => file.size(fd),
            (SEEK_END, Contents::Bytes(bytes)) => Ok(bytes.len() as u64),
            _ => Err(Errno::EINVAL),
        }
    }

    fn seek(&self, fd: i32, offset: i64, whence: u32) -> Result<u64, Errno> {
        let position = match whence {
            _ if matches!(self.contents, Contents::Device(_)) => return Ok(0),
            // As on file systems that do not track holes, the only one is at the end.
            SEEK_DATA | SEEK_HOLE => match self.base(fd, SEEK_END)? {
                size if offset as u64 >= size => return Err(Errno::ENXIO),
                size => Some(if whence == SEEK_DATA { offset } else { size as i64 }),
            },
            _ => (self.base(fd, whence)? as i64).checked_add(offset),
        };
        let position = position.and_then(|it| u64::try_from(it).ok()).ok_or(Errno::EINVAL)?;
        let mut cursor = self.cursor.lock();
        self.for_reading(cursor.get().and_then(|_| cursor.set(position))).map(|()| position)
    }

    fn list(&self, fd: i32, call: &Call) -> Result<u64, Errno> {
        let Contents::Directory(latest) = &self.contents else { return Err(Errno::ENOTDIR) };
        let (position, mut entries) = (self.cursor.lock().get()?, latest.lock().clone());
        if position == 0 || entries.is_empty() {
            let place = self.place()?;
            let dots = [".", ".."].map(|name| Entry { name: name.into(), inode: 1, kind: DT_DIR });
            let mut children = listing::entries(&place)?;
            if self.fixed_status.is_none() {
                children.extend(encrypted::entries(fd, &place)?);
                children.sort_by(|left, right| left.name.cmp(&right.name));
                children.dedup_by(|left, right| left.name == right.name);
            }
            entries = Arc::new(dots.into_iter().chain(children).collect());
            *latest.lock() = entries.clone();
        }
        let (length, position) = directories::give(call, &entries, position)?;
        self.cursor.lock().set(position).map(|()| length)
    }

    /// `sendfile`, for which servers have no fall-back.
    fn send(&self, fd: i32, call: &Call) -> Result<u64, Errno> {
        let [target, _, offset_address, count, ..] = call.args;
        if !self.allows(false) || !files::table().is_open(target as i32) {
            return Err(Errno::EBADF);
        }
        let start = match offset_address {
            0 => self.cursor.lock().get()?,
            address => u64::try_from(MEMORY.read_value::<i64>(address)?).or(Err(Errno::EINVAL))?,
        };
        let mut bytes = self.read(fd, Some(start), MOST_AT_ONCE.min(count as usize))?;
        let sent = own_call(__NR_write, &[target, OWN, bytes.len() as u64], &mut bytes)?;
        match offset_address {
            0 => self.cursor.lock().set(start + sent).map(|()| sent),
            address => MEMORY.write_value(address, &(start + sent)).map(|()| sent),
        }
    }
}
