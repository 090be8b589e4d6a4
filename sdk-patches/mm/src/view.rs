//! A file of the host's behind a mapping. The host keeps it open by a mapping of its own, as Linux
//! would, so that it takes no descriptor and disturbs no file lock.

use crate::MapRequest;
use crate::map::{FileIdentity, MappedFile, size};
use alloc::{sync::Arc, vec};
use linux_raw_sys::general::PATH_MAX;
use ratel_abi::ocall::{CheckExecutable, CloseView, FileInfo, OpenView, ReadView};
use ratel_abi::ocall::{SyncView, WriteView, area};
use ratel_platform::{Host, saved_fields};
use ratel_syscalls::{Errno, Failure};

pub struct View {
    host: &'static Host,
    /// `None` for a public mapping, whose contents the enclave never copies.
    view: Option<u64>,
    identity: FileIdentity,
}

saved_fields!(View { view, identity } fresh |from| { host: from.host });

impl View {
    pub fn open(host: &'static Host, fd: i32, request: MapRequest) -> Result<Self, Errno> {
        let MapRequest { offsets, prot, is_shared } = request;
        let (offset, size, prot) = (offsets.start, size(&offsets), prot.bits());
        let (view, info) = host.fetch(OpenView { fd, offset, size, prot, is_shared })?;
        Ok(Self { host, view: Some(view), identity: identity(host, info) })
    }
}

/// `None` if the file is `/dev/zero`, whose mappings are anonymous.
pub(crate) fn open(
    host: &'static Host,
    fd: i32,
    request: MapRequest,
) -> Result<Option<Arc<dyn MappedFile>>, Failure> {
    let what = "a shared mapping that another process has too (try --shared-memory public, or shared_memory = \"public\")";
    match (request.is_shared, View::open(host, fd, request)) {
        (true, Err(Errno::EBUSY)) => Err(Failure::unsupported(Errno::EBUSY, what)),
        (_, view) => Ok(Some(view?)
            .filter(|it| it.identity.path != b"/dev/zero")
            .map(|it| Arc::new(it) as _)),
    }
}

pub(crate) fn public(host: &'static Host, identity: FileIdentity) -> Arc<dyn MappedFile> {
    Arc::new(View { host, view: None, identity })
}

pub fn check_executable(host: &Host, fd: i32) -> Result<FileIdentity, Errno> {
    host.fetch(CheckExecutable { fd }).map(|(_, info)| identity(host, info))
}

/// Straight after the OCALL that left `info`.
pub(crate) fn identity(host: &Host, info: FileInfo) -> FileIdentity {
    if info.path_length > PATH_MAX.into() {
        host.lied("a path longer than PATH_MAX");
    }
    let mut path = vec![0; info.path_length as usize];
    host.area().get(area::SERVICE + size_of::<FileInfo>() as u64, &mut path);
    // The translator opens what its maps file names, and those files are its own.
    if path.starts_with(b"/.ratel/") {
        path.remove(0);
    }
    FileIdentity { device: info.device, inode: info.inode, path, writable: info.is_writable != 0 }
}

impl MappedFile for View {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn view(&self) -> Option<u64> {
        self.view
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let read = |view| self.host.call(ReadView { view, offset, size: into.len() as u64 }).ok();
        // An I/O error gives SIGBUS, as the end of the file does.
        let filled = self.view.and_then(read).unwrap_or(0) as usize;
        self.host.get(&mut into[..filled]);
        filled
    }

    fn write(&self, offset: u64, from: &[u8]) {
        if let Some(view) = self.view {
            // The host keeps the error for `sync`, as Linux does with a failed write-back.
            let _ = self.host.call(WriteView { view, offset, size: self.host.put(from) as u64 });
        }
    }

    fn sync(&self) -> Result<(), Errno> {
        self.host.call(SyncView { view: self.view.ok_or(Errno::EBADF)? }).map(drop)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.view.map(|view| self.host.call(CloseView { view }));
    }
}
