//! Host files that the runtime opens for itself, and its most common questions about files.

use crate::{Host, Loader, Save, Saver, Stat, call_of, syscall};
use alloc::{format, vec, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{SO_PEERCRED, SOL_SOCKET};
use ratel_abi::ocall::{OpenHidden, StatWithoutLinks};
use ratel_syscalls::{Errno, is_possible_stat};
use zerocopy::{FromBytes, IntoBytes};

/// A path that leads the host to an open file, even a deleted one.
pub fn link_to(fd: i32) -> Vec<u8> {
    format!("/proc/thread-self/fd/{fd}").into()
}

/// A descriptor above the program's limit. Dropping it closes it.
pub struct HostFd {
    host: &'static Host,
    fd: i32,
    /// The `vfork` child that opened it, or 0. In its parent, the number is another file's.
    opened_by: i32,
}

impl HostFd {
    pub fn open(host: &'static Host, path: &[u8], flags: u32, mode: u32) -> Result<Self, Errno> {
        path.first().ok_or(Errno::ENOENT)?;
        Self::beneath(host, b"", path, flags, mode)
    }

    pub fn in_memory(host: &'static Host) -> Result<Self, Errno> {
        Self::beneath(host, b"", b"", 0, 0)
    }

    /// An honest host follows no link in `path`, which is empty or starts with a slash.
    pub fn beneath(
        host: &'static Host,
        root: &[u8],
        path: &[u8],
        flags: u32,
        mode: u32,
    ) -> Result<Self, Errno> {
        let path_length = host.put(&[root, path].concat());
        let root_length = if path.is_empty() { 0 } else { root.len() };
        let fd = host.call(OpenHidden { path_length, flags, mode, root_length })? as i32;
        if fd < host.descriptor_limit() {
            host.lied("a hidden descriptor among the program's");
        }
        Ok(Self { host, fd, opened_by: host.thread().vfork_child.load(Relaxed) })
    }

    /// The same, for a path that may be too long for one call.
    pub fn deep_beneath(
        host: &'static Host,
        root: &[u8],
        path: &[u8],
        flags: u32,
        mode: u32,
    ) -> Result<Self, Errno> {
        let (held, rest) = Self::shorten(host, root, path)?;
        Self::beneath(host, &held.as_ref().map_or(root.into(), Self::link), rest, flags, mode)
    }

    /// Opens a directory on the way if the whole path is too long, and gives the rest from there.
    pub fn shorten<'a>(
        host: &'static Host,
        root: &[u8],
        mut path: &'a [u8],
    ) -> Result<(Option<Self>, &'a [u8]), Errno> {
        /// Short enough for one more name to fit in PATH_MAX.
        const LONGEST: usize = 3800;
        let (mut root, mut held) = (Vec::from(root), None);
        while root.len() + path.len() > LONGEST {
            let start = &path[..LONGEST.saturating_sub(root.len())];
            let Some(end @ 1..) = start.iter().rposition(|byte| *byte == b'/') else { break };
            let directory = Self::beneath(host, &root, &start[..end], O_PATH | O_DIRECTORY, 0)?;
            (path, root, held) = (&path[end..], directory.link(), Some(directory));
        }
        Ok((held, path))
    }

    pub fn number(&self) -> i32 {
        self.fd
    }

    pub fn link(&self) -> Vec<u8> {
        link_to(self.fd)
    }

    pub fn stat(&self) -> Result<Stat, Errno> {
        self.host.fstat(self.fd)
    }
}

impl Drop for HostFd {
    fn drop(&mut self) {
        if self.opened_by == 0 || self.opened_by == self.host.thread().vfork_child.load(Relaxed) {
            self.host.send_whole_syscall(&call_of(__NR_close, &[self.fd as u64]));
        }
    }
}

/// The host forks itself, so a child has the same file under the same number.
impl Save for HostFd {
    fn save(&self, to: &mut Saver) {
        to.put(&self.fd);
    }

    fn load(from: &mut Loader) -> Self {
        Self { host: from.host, fd: from.get(), opened_by: 0 }
    }
}

impl Host {
    pub fn fstat(&self, fd: i32) -> Result<Stat, Errno> {
        let mut stat = Stat::default();
        syscall!(self, __NR_fstat, fd, stat.as_mut_bytes()).map(|_| stat)
    }

    /// `lstat`, but ELOOP if the path leads through a link.
    pub fn stat_without_links(&self, path: &[u8]) -> Result<Stat, Errno> {
        let (_, words) = self.fetch(StatWithoutLinks { path_length: self.put(path) })?;
        Ok(self.checked_stat(zerocopy::transmute!(words)))
    }

    pub fn checked_stat(&self, stat: Stat) -> Stat {
        if is_possible_stat(stat.as_bytes()) { stat } else { self.lied("an impossible status") }
    }

    /// One at the level SOL_SOCKET whose value is an `int`.
    pub fn socket_option(&self, fd: i32, option: u32) -> Result<u32, Errno> {
        let (mut value, mut length) = (0u32, 4u32);
        let (into, length) = (value.as_mut_bytes(), length.as_mut_bytes());
        syscall!(self, __NR_getsockopt, fd, SOL_SOCKET, option, into, length).map(|_| value)
    }

    /// The id of the process that has connected to a Unix socket.
    pub fn peer_process(&self, fd: i32) -> Result<u32, Errno> {
        let (mut credentials, mut length) = ([0u32; 3], 12u32);
        let (into, length) = (credentials.as_mut_bytes(), length.as_mut_bytes());
        syscall!(self, __NR_getsockopt, fd, SOL_SOCKET, SO_PEERCRED, into, length)
            .map(|_| credentials[0])
    }

    /// For `stat`, `lstat` and `statfs`: the first argument is a path, and the second gets a `T`.
    pub fn examine<T: FromBytes + IntoBytes>(&self, number: u32, path: &[u8]) -> Result<T, Errno> {
        let mut answer = T::new_zeroed();
        syscall!(self, number, path, answer.as_mut_bytes()).map(|_| answer)
    }

    pub fn read_link(&self, directory: i32, path: &[u8]) -> Result<Vec<u8>, Errno> {
        let mut target = vec![0; PATH_MAX as usize];
        let length = syscall!(self, __NR_readlinkat, directory, path, &mut target[..], PATH_MAX)?;
        target.truncate(length as usize);
        Ok(target)
    }

    pub fn read_at(&self, fd: i32, offset: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; length];
        let count = syscall!(self, __NR_pread64, fd, &mut bytes[..], length, offset)?;
        bytes.truncate(count as usize);
        Ok(bytes)
    }

    /// All of a file under `/proc` that Linux writes in one piece.
    pub fn read_text(&self, fd: i32) -> Result<Vec<u8>, Errno> {
        // The longest is a `status` with 65,536 groups.
        for size in [4 << 10, 64 << 10, 1 << 20] {
            let text = self.read_at(fd, 0, size)?;
            if text.len() < size {
                return Ok(text);
            }
        }
        Err(Errno::ENOMEM)
    }
}
