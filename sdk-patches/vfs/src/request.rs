//! A call that names a file, as a file system is given it.

use crate::{Caller, HostCall, coherence};
use alloc::vec::Vec;
use ratel_platform::SysResult;
use ratel_syscalls::files::{FileCall, FileOp, PathArg};
use ratel_syscalls::{Call, Errno, ProgramMemory};

pub struct Request<'a> {
    pub op: FileOp,
    pub host_call: &'a mut HostCall,
    /// As the program made it.
    pub call: Call,
    pub(crate) subject: PathArg,
    destination: Option<PathArg>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(host_call: &'a mut HostCall, call: &Call, file: FileCall) -> Self {
        let FileCall { op, subject, destination } = file;
        Self { op, host_call, call: *call, subject, destination }
    }

    pub fn cx(&self) -> Caller {
        self.host_call.cx
    }

    /// Has the host make the program's call, on a path of its own. A relative one starts where the
    /// program's did.
    pub fn forward(&mut self, host_path: Vec<u8>) -> SysResult {
        self.forward_call(self.call, [Some(host_path), None])
    }

    /// The same for `link` and `rename`. `from` is empty if the call names a descriptor.
    pub fn forward_pair(&mut self, from: Vec<u8>, to: Vec<u8>) -> SysResult {
        self.forward_call(self.call, [Some(from), Some(to)])
    }

    /// The same for `open` or `openat`, with more flags. `None` for the other calls that open.
    pub fn forward_with_flags(&mut self, host_path: Vec<u8>, flags: u32) -> Option<SysResult> {
        use linux_raw_sys::general::{__NR_open, __NR_openat};
        let mut call = self.call;
        let index =
            self.subject.path.filter(|_| matches!(call.number as u32, __NR_open | __NR_openat))?;
        call.args[index + 1] |= u64::from(flags);
        Some(self.forward_call(call, [Some(host_path), None]))
    }

    /// The same for a call that names a descriptor, which may be a placeholder.
    pub fn forward_on_descriptor(&mut self) -> SysResult {
        let has_path = self.subject.path.is_some_and(|index| self.call.args[index] != 0);
        self.forward_call(self.call, [has_path.then(Vec::new), None])
    }

    fn forward_call(&mut self, mut call: Call, paths: [Option<Vec<u8>>; 2]) -> SysResult {
        let indexes = [self.subject.path, self.destination.and_then(|it| it.path)];
        for (index, path) in indexes.into_iter().zip(paths).filter_map(|(a, b)| a.zip(b)) {
            self.host_call.set_path(&mut call, index, path);
        }
        self.host_call.with_placeholders(|host_call| coherence::forward(host_call, &call))
    }

    /// The result of `readlink`.
    pub fn give_target(&self, target: &[u8]) -> SysResult {
        let FileOp::ReadLink { buffer, size } = self.op else { return Err(Errno::EINVAL.into()) };
        let target = &target[..target.len().min(size as usize)];
        Ok(self.cx().memory.write(buffer, target).map(|()| target.len() as u64)?)
    }
}
