//! A file that is the host's. The program's calls on one go there as they are, so these methods
//! serve only copies to and from other files, and the runtime's own use.

use crate::{Caller, Class, Descriptor, File, Request, Transfer, io};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::net::MSG_PEEK;
use ratel_abi::ocall::{Stream, stream};
use ratel_mm::map::Prot;
use ratel_mm::{MapSource, Owner};
use ratel_platform::{Argument, Stat, SysResult};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct HostFile;

fn stream_request(cx: &Caller, fd: &Descriptor, action: u64, first: usize) -> Stream {
    let (is_pipe, first) = (!cx.is_socket(fd.number), first as u64);
    Stream { fd: fd.number, is_pipe, action, first, ..Stream::default() }
}

/// Waits for bytes in a pipe or a socket, and leaves them there.
fn peek(cx: &Caller, fd: &Descriptor, into: &mut [u8]) -> SysResult {
    loop {
        match cx.host.call(stream_request(cx, fd, stream::PEEK, into.len())) {
            Err(Errno::EAGAIN) => cx.host.wait(stream_request(cx, fd, stream::AWAIT, 0))??,
            Ok(count) if count > into.len() as u64 => cx.host.lied("a count out of range"),
            count => return Ok(count.inspect(|count| cx.host.get(&mut into[..*count as usize]))?),
        };
    }
}

/// The translator's calls cannot start over.
fn make(cx: &Caller, transfer: &Transfer, number: u32, arguments: &mut [Argument]) -> SysResult {
    match transfer.is_interruptible && cx.memory.owner == Owner::Program {
        true => cx.host.blocking_syscall(number, arguments),
        false => Ok(cx.host.syscall(number, arguments)?),
    }
}

impl File for HostFile {
    fn class(&self) -> Class {
        Class::Host
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read_at(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        cx.host.read_at(fd.number, at, length)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        let length = to.room(io::CHUNK)?;
        let mut bytes = vec![0; length];
        let count = match to.offset {
            Some(offset) => {
                bytes = self.read_at(cx, fd, offset, length)?;
                bytes.len() as u64
            }
            None if to.message_flags & MSG_PEEK != 0 => peek(cx, fd, &mut bytes)?,
            None => make(
                cx,
                to,
                __NR_read,
                &mut [fd.number.into(), (&mut bytes[..]).into(), length.into()],
            )?,
        };
        Ok(to.fill(&bytes[..count as usize]).map(|()| count)?)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        let bytes = from.take(io::CHUNK)?;
        let number = if from.offset.is_some() { __NR_pwrite64 } else { __NR_write };
        let (length, offset) = (bytes.len().into(), from.offset.unwrap_or(0).into());
        let arguments = &mut [fd.number.into(), bytes[..].into(), length, offset];
        make(cx, from, number, arguments)
    }

    fn map(&self, cx: &Caller, fd: &Descriptor, prot: Prot) -> MapSource<'static> {
        let path = fd.open.path.as_deref().unwrap_or(b"a file of the host's");
        match prot.contains(Prot::EXEC).then(|| cx.vfs.check_plain_code(path)) {
            Some(Err(errno)) => MapSource::refused(errno),
            _ => MapSource::Host(fd.number),
        }
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }
}
