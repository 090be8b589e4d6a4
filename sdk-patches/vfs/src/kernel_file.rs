//! A file that the runtime has open for itself, such as the program's. It is in no table of the
//! program's.

use crate::{Caller, Descriptor, File, HostFile, OpenFile, io};
use alloc::sync::Arc;
use linux_raw_sys::general::O_RDONLY;
use ratel_platform::{HostFd, Loader, Save, Saver};
use ratel_syscalls::Errno;

#[derive(Clone)]
pub struct KernelFile {
    host_fd: Option<Arc<HostFd>>,
    open: Arc<OpenFile>,
}

impl KernelFile {
    /// `host_fd` is what the file's methods are given, if they need the host.
    pub fn new(file: Arc<dyn File>, host_fd: Option<HostFd>) -> Self {
        Self { host_fd: host_fd.map(Arc::new), open: OpenFile::new(file, None, O_RDONLY) }
    }

    pub fn of_host(host_fd: HostFd) -> Self {
        Self::new(Arc::new(HostFile), Some(host_fd))
    }

    /// The host's descriptor, or -1.
    pub fn number(&self) -> i32 {
        self.host_fd.as_ref().map_or(-1, |fd| fd.number())
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor { number: self.number(), open: self.open.clone() }
    }

    pub fn size(&self, cx: &Caller) -> Result<u64, Errno> {
        self.open.file.size(cx, &self.descriptor())
    }

    /// Reads until `into` is full or the file ends, and says how much that gave.
    pub fn read_into(&self, cx: &Caller, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        let fd = self.descriptor();
        io::fill(offset, into, |offset, length| fd.file().read_at(cx, &fd, offset, length))
    }
}

impl Save for KernelFile {
    fn save(&self, to: &mut Saver) {
        let Self { host_fd, open } = self;
        to.each(host_fd, Saver::shared);
        to.shared(open);
    }

    fn load(from: &mut Loader) -> Self {
        Self { host_fd: from.each(Loader::shared).pop(), open: from.shared() }
    }
}
