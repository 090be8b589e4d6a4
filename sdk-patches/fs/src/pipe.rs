//! The run's own pipes, and the FIFOs in its own directories.

use crate::stream::{End, Envelope, NEVER_WAITS, back_off};
use crate::volume;
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIONBIO, FIONREAD};
use ratel_abi::config::defence;
use ratel_coordinator::files::Location;
use ratel_coordinator::streams::{self, Ended, Framing, OpenPipe};
use ratel_mm::memory_file::MemoryInode;
use ratel_platform::{Loader, Save, Saver, Stat, SysResult};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::descriptor_calls;
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, OpenFile, Request, Transfer};

pub struct Pipe {
    end: End,
    /// O_RDONLY, O_WRONLY or O_RDWR.
    access: u32,
    /// For a FIFO, with the number of writers that had come and gone before this end was opened.
    fifo: Option<(Arc<MemoryInode>, u64)>,
}

impl Save for Pipe {
    fn save(&self, to: &mut Saver) {
        let Self { end, access, fifo } = self;
        to.put(end);
        to.put(access);
        to.each(fifo, |to, (inode, writers)| {
            to.shared(inode);
            to.put(writers);
        });
    }

    fn load(from: &mut Loader) -> Self {
        Self {
            end: from.get(),
            access: from.get(),
            fifo: from.each(|from| (from.shared(), from.get())).pop(),
        }
    }
}

impl Pipe {
    fn in_volume(&self) -> Option<Location> {
        self.fifo
            .as_ref()
            .filter(|(inode, _)| inode.is_stored())
            .map(|(inode, _)| volume::at(inode.0.id))
    }

    fn open(cx: &Caller, pipe: streams::Pipe, flags: u32, fifo: Option<Arc<MemoryInode>>) -> Self {
        let (handle, access) = (cx.link().new_handle(), flags & O_ACCMODE);
        let request =
            OpenPipe { id: handle.id, pipe, reads: access != O_WRONLY, writes: access != O_RDONLY };
        let fifo = match fifo {
            Some(inode) => Some((inode, cx.link().get(request))),
            None => {
                cx.link().tell(request);
                None
            }
        };
        let impatience = if flags & O_NONBLOCK != 0 { NEVER_WAITS } else { 0 };
        Self { end: End::new(Some(handle), true, Framing::Bytes, impatience), access, fifo }
    }
}

/// `pipe` and `pipe2`
pub(crate) fn make(host_call: &mut HostCall, call: &Call) -> SysResult {
    let (cx, id) = (host_call.cx, host_call.cx.host.random_id());
    let flags = if call.number == __NR_pipe2.into() { call.args[1] as u32 } else { 0 };
    if flags & O_DIRECT != 0 {
        return Err(in_packet_mode());
    }
    let ends = [O_RDONLY, O_WRONLY].map(|access| {
        let end = Pipe::open(&cx, streams::Pipe::Named(id), flags & O_NONBLOCK | access, None);
        OpenFile::new(Arc::new(end), None, access)
    });
    host_call.installing(ends, |it| it.forward(call))
}

fn in_packet_mode() -> Failure {
    Failure::unsupported(Errno::EINVAL, "O_DIRECT on a pipe between a run's processes")
}

/// The host has the shadow at `on_host`.
pub(crate) fn open_fifo(
    host_call: &mut HostCall,
    inode: Arc<MemoryInode>,
    [path, on_host]: [Vec<u8>; 2],
    flags: u32,
) -> SysResult {
    let cx = host_call.cx;
    let pipe = Arc::new(Pipe::open(&cx, streams::Pipe::Named(inode.0.id), flags, Some(inode)));
    let kept = flags & (O_ACCMODE | O_NONBLOCK | O_CLOEXEC | O_APPEND);
    let fd = host_call.open(OpenFile::new(pipe.clone(), Some(&path), flags), on_host, kept, 0)?;
    // If the host did not wait for a writer, the FIFO would seem to have ended.
    let waits =
        flags & (O_ACCMODE | O_NONBLOCK) == O_RDONLY && cx.host.defends(defence::STREAM_ENDS);
    let (id, mut attempts) = (pipe.end.handle(cx.link()).id, 0);
    while waits && Some(cx.link().get(Ended(id)).writers_ever) <= pipe.fifo.as_ref().map(|it| it.1)
    {
        back_off(&cx, &mut attempts).inspect_err(|_| host_call.close(fd))?;
    }
    Ok(fd)
}

/// Notes a call that sets O_NONBLOCK or clears it.
pub(crate) fn note_blocking(cx: &Caller, end: &End, call: &Call) {
    match (call.number as u32, call.args[1] as u32, call.args[2]) {
        (__NR_fcntl, F_SETFL, flags) => {
            end.set_impatience(NEVER_WAITS, flags as u32 & O_NONBLOCK != 0)
        }
        (__NR_ioctl, FIONBIO, address) if let Ok(is_on) = cx.memory.read_value::<u32>(address) => {
            end.set_impatience(NEVER_WAITS, is_on != 0)
        }
        _ => {}
    }
}

impl File for Pipe {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        self.in_volume().map_or_else(|| cx.host.fstat(fd.number), |at| volume::stat(cx, at))
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        if self.access == O_WRONLY {
            return Err(Errno::EBADF.into());
        }
        self.end.receive(cx, fd.number, to, None).map(|(count, _)| count)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        if self.access == O_RDONLY {
            return Err(Errno::EBADF.into());
        }
        self.end.send(cx, fd.number, from, Envelope::default(), None)
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        match self.in_volume() {
            Some(at) => volume::apply(request, at),
            None => request.forward_on_descriptor(),
        }
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, command, argument, ..]) = (&host_call.cx.clone(), call.args);
        match (call.number as u32, command as u32) {
            (__NR_ioctl, FIONREAD) if self.access != O_WRONLY => Ok(cx
                .memory
                .write_value(argument, &self.end.available(cx, fd.number)?)
                .map(|()| 0)?),
            (__NR_fcntl, F_SETFL) if argument as u32 & O_DIRECT != 0 => Err(in_packet_mode()),
            // None of these moves bytes.
            (__NR_ioctl | __NR_fcntl | __NR_fallocate, _) => {
                note_blocking(cx, &self.end, call);
                host_call.forward_on_placeholders(call)
            }
            _ => Err(descriptor_calls::refusal(call)),
        }
    }

    fn reopen(&self, cx: &Caller, flags: u32) -> Option<Result<Arc<dyn File>, Errno>> {
        // The only writer of a pipe does not expect that a reader becomes another.
        if self.access == O_RDONLY && flags & O_ACCMODE != O_RDONLY && self.fifo.is_none() {
            return Some(Err(Errno::EACCES));
        }
        let _export = self.end.begin_export(cx);
        let (id, fifo) = (self.end.handle(cx.link()).id, self.fifo.as_ref().map(|it| it.0.clone()));
        Some(Ok(Arc::new(Self::open(cx, streams::Pipe::OfEnd(id), flags, fifo))))
    }

    fn confirm_hang_up(&self, cx: &Caller, asked: u32, events: u32) -> u32 {
        self.end.confirm(cx, asked, events, |it| match &self.fifo {
            // Another may have opened it since.
            Some((_, before)) => events & POLLHUP == 0 || it.writers_ever > *before,
            None => it.has_no_writer || it.has_no_reader,
        })
    }
}
