//! An encrypted file that the program has open or mapped.

use super::contents::Contents;
use super::locks::LockFd;
use super::{OWNERS_RIGHTS, naming};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicU16, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_mm::MapSource;
use ratel_mm::map::{FileIdentity, MappedFile, Prot};
use ratel_platform::{Host, Stat, SysResult, link_to, saved_fields, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno, Failure};
use ratel_vault::Metadata;
use ratel_vfs::{
    Caller, Closing, Descriptor, File, HostCall, LockKey, Request, Transfer, io, read_only,
};

pub struct EncryptedFile {
    pub contents: Arc<Contents>,
}

saved_fields!(EncryptedFile {} shared { contents });

/// By the owner's rights. The host sees to those of others.
pub fn permits(host: &Host, metadata: &Metadata, wanted: u32) -> bool {
    wanted & !(metadata.mode >> 6) == 0
        || wanted & X_OK == 0 && syscall!(host, __NR_geteuid) == Ok(0)
}

/// `fd` is any descriptor of the host's for the file.
pub fn apply(request: &mut Request, fd: i32, contents: &Contents) -> SysResult {
    let (cx, host) = (&request.cx(), request.cx().host);
    match request.op {
        FileOp::SetOwnerOrTimes | FileOp::StatFs(_) => request.forward_on_descriptor(),
        FileOp::Access(wanted) if !permits(host, &contents.metadata(fd)?, wanted) => {
            Err(Errno::EACCES.into())
        }
        FileOp::Access(wanted) => Ok(syscall!(host, __NR_access, &link_to(fd)[..], wanted)?),
        FileOp::ReadLink { .. } => {
            request.give_target(&contents.link_target(fd)?.ok_or(Errno::EINVAL)?)
        }
        FileOp::SetMode(_) if contents.metadata(fd)?.is_link() => Err(Errno::EOPNOTSUPP.into()),
        FileOp::SetMode(mode) => {
            syscall!(host, __NR_chmod, &link_to(fd)[..], mode | OWNERS_RIGHTS)?;
            naming::amend(fd, contents, |metadata, _| {
                metadata.mode = metadata.mode & S_IFMT | mode & !S_IFMT & 0xffff;
                Ok(())
            })?;
            Ok(0)
        }
        FileOp::Truncate { length } => Ok(contents.truncate(cx, fd, length).map(|()| 0)?),
        _ => read_only::answer(request, &contents.stat(fd)?),
    }
}

impl File for EncryptedFile {
    fn stat(&self, _: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        self.contents.stat(fd.number)
    }

    fn size(&self, _: &Caller, fd: &Descriptor) -> Result<u64, Errno> {
        self.contents.metadata(fd.number).map(|metadata| metadata.size)
    }

    fn read_at(
        &self,
        _: &Caller,
        fd: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        Ok(self.contents.read(fd.number, at, length))
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        self.contents.write_back_copies(cx);
        Ok(io::read_by_offset(cx, fd, to)?)
    }

    fn reserve(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: Option<u64>,
        length: usize,
    ) -> Result<(), Errno> {
        let offset = at.unwrap_or_else(|| fd.open.position(cx.host));
        self.contents.change(fd.number, |session| session.reserve(offset, length))
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        self.contents.write_back_copies(cx);
        let write = |bytes: &[u8], offset: Option<u64>| {
            self.contents.change(fd.number, |session| {
                let start = offset.unwrap_or(session.metadata().size);
                session.write(start, bytes).map(|()| start..start + bytes.len() as u64)
            })
        };
        Ok(io::write_by_offset(cx, fd, from, write, |range| {
            self.contents.reload_copies(cx, range)
        })?)
    }

    fn map(&self, _: &Caller, fd: &Descriptor, _: Prot) -> MapSource<'static> {
        let (contents, writable, fd) = (self.contents.clone(), fd.allows(true), fd.number);
        MapSource::Inside(Box::new(move |request| {
            if request.is_shared && request.prot.contains(Prot::WRITE) && !writable {
                return Err(Errno::EACCES.into());
            }
            let fd = contents.file_system.open_lock_fd(fd, contents.host_file, writable)?;
            if request.is_shared && fd.claim(request.offsets, writable).is_err() {
                let what = "a shared mapping of an encrypted file that another process has too";
                return Err(Failure::unsupported(Errno::EBUSY, what));
            }
            let ((device, inode), path) = (contents.host_file, contents.path.clone());
            let identity = FileIdentity { device, inode, path, writable };
            Ok(Arc::new(EncryptedMapping { identity, contents, fd, lost_write: AtomicU16::new(0) }))
        }))
    }

    fn sync(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        self.contents.write_back_copies(&host_call.cx);
        host_call.forward_on_placeholders(call)
    }

    fn lock_key(&self, _: &Caller, _: &Descriptor) -> Option<LockKey> {
        self.contents.id().map(|id| LockKey { id, is_on_host: true })
    }

    fn lock(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        self.contents.file_system.lock_records(host_call, fd, self.contents.host_file, call)
    }

    fn apply(&self, request: &mut Request, fd: &Descriptor) -> SysResult {
        apply(request, fd.number, &self.contents)
    }

    fn prepare_close(&self, _: &Caller, fd: &Descriptor, _: bool) -> Option<Closing<'_>> {
        self.contents.trim(fd.number);
        Some(self.contents.file_system.prepare_close(self.contents.host_file))
    }
}

/// Each page is decrypted as it comes in.
pub struct EncryptedMapping {
    identity: FileIdentity,
    contents: Arc<Contents>,
    fd: LockFd,
    /// The errno of a write-back that failed, for the next `sync` to report.
    lost_write: AtomicU16,
}

saved_fields!(EncryptedMapping { identity, fd } shared { contents }
    fresh |_| { lost_write: AtomicU16::new(0) });

impl MappedFile for EncryptedMapping {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        io::fill_pages(offset, into, |at, length| self.contents.read(self.fd.number(), at, length))
    }

    fn write(&self, offset: u64, from: &[u8]) {
        for (start, part) in (offset..).step_by(io::CHUNK).zip(from.chunks(io::CHUNK)) {
            let outcome = self.contents.change(self.fd.number(), |session| {
                let room = session.metadata().size.saturating_sub(start) as usize;
                session.write(start, &part[..part.len().min(room)])
            });
            outcome.unwrap_or_else(|Errno(errno)| self.lost_write.store(errno, Relaxed));
        }
    }

    fn sync(&self) -> Result<(), Errno> {
        match self.lost_write.swap(0, Relaxed) {
            0 => {
                syscall!(self.contents.file_system.host, __NR_fdatasync, self.fd.number()).map(drop)
            }
            errno => Err(Errno(errno)),
        }
    }
}
