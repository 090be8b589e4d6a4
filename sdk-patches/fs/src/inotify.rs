//! An `inotify` instance in a signed image. [`ratel_coordinator::files::watches`] has its queue, and
//! says how the host's descriptor is made readable.

use alloc::{sync::Arc, vec};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use ratel_coordinator::files::Location;
use ratel_coordinator::files::watches::*;
use ratel_platform::{Handle, HostFd, Stat, SysResult, link, saved_fields, syscall};
use ratel_syscalls::{Call, Errno, Failure, Interruption, ProgramMemory};
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, OpenFile, Request, Transfer};
use ratel_vfs::{descriptor_calls, io};
use zerocopy::IntoBytes;

pub struct Inotify {
    instance: Handle,
}

saved_fields!(Inotify { instance });

/// `inotify_init` and `inotify_init1`
pub fn open(host_call: &mut HostCall, call: &Call) -> SysResult {
    let file = Arc::new(Inotify { instance: host_call.cx.link().open() });
    host_call.installing([OpenFile::new(file, None, O_RDONLY)], |it| it.forward(call))
}

/// For a file of a volume's.
pub(crate) fn add_watch(request: &Request, at: Location) -> SysResult {
    let (cx, [fd, _, mask, ..]) = (&request.cx(), request.call.args.map(|it| it as u32));
    let fd = cx.descriptor(fd as i32)?;
    let is_both = mask & (IN_MASK_ADD | IN_MASK_CREATE) == IN_MASK_ADD | IN_MASK_CREATE;
    let inotify =
        fd.downcast::<Inotify>().filter(|_| mask != 0 && !is_both).ok_or(Errno::EINVAL)?;
    inotify.add(cx, &fd, Watched::Inode(at, cx.user(), mask))
}

/// After `inotify_add_watch` has given this number for some other file. Gives the program's.
pub fn adopt_watch(cx: &Caller, call: &Call, number: u64) -> SysResult {
    let fd = cx.descriptor(call.args[0] as i32)?;
    fd.downcast::<Inotify>().map_or(Ok(number), |it| it.add(cx, &fd, Watched::Host(number as u32)))
}

impl Inotify {
    fn add(&self, cx: &Caller, fd: &Descriptor, watched: Watched) -> SysResult {
        let (instance, directory) = (self.instance.id, &cx.run().settings.private_directory);
        let path = link::watcher_path(directory, cx.link().get(WatcherNumber(instance)));
        if let Ok(new) = HostFd::open(cx.host, &path, O_RDONLY | O_CREAT | O_EXCL, 0o444) {
            syscall!(cx.host, __NR_fchmod, new.number(), 0o444)?;
        }
        syscall!(cx.host, __NR_inotify_add_watch, fd.number, &path[..], IN_OPEN)?;
        Ok(cx.link().ask(AddWatch { instance, watched })?.into())
    }

    /// Gives the events that fit, and the size of the others.
    fn take(&self, cx: &Caller, fd: &Descriptor, room: usize) -> (ratel_coordinator::Bytes, usize) {
        self.instance.get::<()>(READER, true);
        let mut waiting = 0u32;
        let _ = syscall!(cx.host, __NR_ioctl, fd.number, FIONREAD, waiting.as_mut_bytes());
        let mut from_host = vec![0; io::CHUNK.min(waiting as usize)];
        let length = from_host.len();
        let count = (length != 0)
            .then(|| syscall!(cx.host, __NR_read, fd.number, &mut from_host[..], length));
        from_host.truncate(count.and_then(Result::ok).unwrap_or(0) as usize);
        cx.link().get(TakeEvents { instance: self.instance.id, from_host: from_host.into(), room })
    }
}

impl File for Inotify {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        loop {
            match self.take(cx, fd, to.room(io::CHUNK)?) {
                (events, _) if !events.is_empty() => {
                    return Ok(to.fill(&events).map(|()| events.len() as u64)?);
                }
                (_, 1..) => return Err(Errno::EINVAL.into()),
                _ if io::status_flags(cx, fd)? & O_NONBLOCK != 0 => {
                    return Err(Errno::EAGAIN.into());
                }
                _ => {}
            }
            let mut entry = [fd.number as u32, POLLIN];
            match cx.host.blocking_syscall(
                __NR_poll,
                &mut [entry.as_mut_bytes().into(), 1.into(), (-1).into()],
            ) {
                // Unlike `poll`, a read starts over under SA_RESTART.
                Err(Failure::Errno(Errno::EINTR)) => return Err(Interruption::Restartable.into()),
                outcome => outcome?,
            };
        }
    }

    fn write(&self, _: &Caller, _: &Descriptor, _: &mut Transfer) -> SysResult {
        Err(Errno::EBADF.into())
    }

    fn can_splice(&self) -> bool {
        false
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, second, third, ..]) = (&host_call.cx.clone(), call.args);
        match (call.number as u32, second as u32) {
            (__NR_inotify_rm_watch, number) => match cx
                .link()
                .ask(RemoveWatch { instance: self.instance.id, number })?
            {
                Some(of_host) => Ok(syscall!(cx.host, __NR_inotify_rm_watch, fd.number, of_host)?),
                None => Ok(0),
            },
            (__NR_ioctl, FIONREAD) => {
                Ok(cx.memory.write_value(third, &(self.take(cx, fd, 0).1 as u32)).map(|()| 0)?)
            }
            (__NR_ioctl | __NR_fcntl, _) => host_call.forward_on_placeholders(call),
            _ => Err(descriptor_calls::refusal(call)),
        }
    }
}
