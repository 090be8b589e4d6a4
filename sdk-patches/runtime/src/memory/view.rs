//! The files behind mappings.

use crate::host::{self, Area};
use crate::{namespace, translator};
use alloc::{sync::Arc, vec};
use ratel_abi::ocall::{Op, area};
use ratel_core::memory::{File, FileIdentity, Prot};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure};

const PATH_MAX: u64 = 4096;

/// A file of the host's. The host keeps it open by a mapping of its own, as Linux would, so that
/// it takes no descriptor and disturbs no file lock.
struct View {
    /// `None` for a public mapping, whose contents the enclave never copies.
    handle: Option<u64>,
    identity: FileIdentity,
}

/// `None` if the file is `/dev/zero`, whose mappings are anonymous.
pub fn open(
    fd: i32,
    offset: u64,
    size: u64,
    prot: Prot,
    shared: bool,
) -> Result<Option<Arc<dyn File>>, Failure> {
    let args = [fd as u64, offset, size, prot.bits(), shared.into()];
    let handle = match host::try_request(Op::OpenView, &args) {
        Err(Errno::EBUSY) if shared => {
            let what = "a shared mapping that another process has too (try --shared-memory public)";
            return Err(super::calls::unsupported(Errno::EBUSY, what));
        }
        outcome => Some(outcome?),
    };
    let view = View { handle, identity: identity_left_by_host() };
    Ok((view.identity.path != b"/dev/zero").then(|| Arc::new(view) as Arc<dyn File>))
}

/// The file that the host has just mapped in the public window.
pub fn just_mapped_in_public() -> Arc<dyn File> {
    public(identity_left_by_host())
}

pub(super) fn public(identity: FileIdentity) -> Arc<dyn File> {
    Arc::new(View { handle: None, identity })
}

/// A file that the parent had mapped.
pub fn inherited(identity: FileIdentity, handle: Option<u64>) -> Arc<dyn File> {
    match translator::image::measured_file(&identity.path) {
        _ if !identity.protection.is_empty() => namespace::inherited_mapping(identity, handle),
        Some(measured) => measured,
        None => Arc::new(View { handle, identity }),
    }
}

pub fn check_executable(fd: i32) -> Result<FileIdentity, Errno> {
    host::try_request(Op::CheckExecutable, &[fd as u64]).map(|_| identity_left_by_host())
}

fn identity_left_by_host() -> FileIdentity {
    let [device, inode, writable, length]: [u64; 4] = Area::current().value(area::SERVICE);
    if length > PATH_MAX {
        host::lied("a path longer than PATH_MAX");
    }
    let mut path = vec![0; length as usize];
    Area::current().get(area::SERVICE + 32, &mut path);
    // The translator opens what its maps file names, and those files are its own.
    if path.starts_with(b"/.ratel/") {
        path.remove(0);
    }
    FileIdentity { device, inode, path, writable: writable != 0, ..Default::default() }
}

impl View {
    fn request(&self, op: Op, offset: u64, size: usize) -> Result<u64, Errno> {
        host::try_request(op, &[self.handle.ok_or(Errno::EBADF)?, offset, size as u64])
    }
}

impl File for View {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn handle(&self) -> Option<u64> {
        self.handle
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        // An I/O error gives SIGBUS, as the end of the file does.
        let filled = self.request(Op::ReadView, offset, into.len()).unwrap_or(0);
        if filled > into.len() as u64 || !filled.is_multiple_of(PAGE_SIZE) {
            host::lied("the length of a mapped file's pages");
        }
        Area::current().get(area::SERVICE, &mut into[..filled as usize]);
        filled as usize
    }

    fn write(&self, offset: u64, from: &[u8]) {
        Area::current().put(area::SERVICE, from);
        // The host keeps the error for `sync`, as Linux does with a failed write-back.
        let _ = self.request(Op::WriteView, offset, from.len());
    }

    fn sync(&self) -> Result<(), Errno> {
        self.request(Op::SyncView, 0, 0).map(drop)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let _ = self.request(Op::CloseView, 0, 0);
    }
}

/// A file that is part of the measured image.
pub struct Measured {
    pub bytes: &'static [u8],
    pub identity: FileIdentity,
}

impl File for Measured {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let length = ratel_core::snapshot::read_at(self.bytes, offset, into);
        let filled = length.next_multiple_of(PAGE_SIZE as usize);
        into[length..filled].fill(0);
        filled
    }

    fn write(&self, _: u64, _: &[u8]) {
        unreachable!("a measured file is never mapped shared");
    }

    fn sync(&self) -> Result<(), Errno> {
        Ok(())
    }
}
