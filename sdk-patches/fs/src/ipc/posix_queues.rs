//! A POSIX message queue that the program has open.
//!
//! Its shadow is a FIFO with room for two pages. That holds none while the queue is empty and both
//! while it is full, so `poll` on it says what it would on the queue.

use super::deadline;
use crate::attribute_calls::masked;
use crate::memory::attributes;
use crate::shadow;
use alloc::{format, sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONBIO;
use ratel_abi::ocall::timeout;
use ratel_coordinator::inodes::{Attributes, Find, Key, Remove};
use ratel_coordinator::ipc::posix_queues::*;
use ratel_coordinator::{PAGE, Request};
use ratel_mm::memory_file::MemoryInode;
use ratel_platform::link::{Deadline, NEVER};
use ratel_platform::{Handle, Stat, SysResult, saved_fields, syscall};
use ratel_syscalls::{Call, Errno, Failure, Interruption, ProgramMemory};
use ratel_vfs::{Caller, Class, Closing, Descriptor, File, HostCall, OpenFile, Transfer};
use ratel_vfs::{descriptor_calls, io};

/// MQ_PRIO_MAX
const PRIORITIES: u32 = 32768;

pub struct MessageQueue {
    /// O_RDONLY, O_WRONLY or O_RDWR.
    access: u32,
    longest: u64,
    inode: Arc<MemoryInode>,
}

saved_fields!(MessageQueue { access, longest } shared { inode });

fn path_of(cx: &Caller, address: u64) -> Result<Vec<u8>, Errno> {
    match &cx.memory.read_c_string(address, NAME_MAX as usize)?[..] {
        [] => Err(Errno::ENOENT),
        name if name.contains(&b'/') || name == b"." || name == b".." => Err(Errno::EACCES),
        name => Ok([b"\0queue ", name].concat()),
    }
}

pub fn open(host_call: &mut HostCall, [name, flags, mode, limits, ..]: [u64; 6]) -> SysResult {
    let (cx, flags) = (&host_call.cx.clone(), flags as u32);
    let limits = (limits != 0).then(|| cx.memory.read_value::<[u64; 8]>(limits)).transpose()?;
    let new = attributes::new(cx, S_IFREG | masked(cx, mode as u32 & 0o777));
    let id = cx.link().ask(OpenQueue {
        path: path_of(cx, name)?,
        flags,
        user: cx.user(),
        attributes: Attributes { id: cx.host.random_id(), ..new },
        limits: limits.map(|it| [it[1], it[2]]),
    })?;
    let inode = Arc::new(MemoryInode(Handle { link: cx.link(), id }));
    let ([_, longest, _], ..) = cx.link().get(QueueStatus(id));
    let queue = Arc::new(MessageQueue { access: flags & O_ACCMODE, longest, inode });
    let (file, on_host) = (OpenFile::new(queue, None, flags), shadow::of_fifo(cx, id)?);
    let fd = host_call.go_to_the_end().open(
        file,
        on_host,
        O_RDWR | O_CLOEXEC | flags & O_NONBLOCK,
        0,
    )?;
    let _ = syscall!(cx.host, __NR_fcntl, fd, F_SETPIPE_SZ, 2 * PAGE);
    cx.link().get(ShowLevel(id));
    Ok(fd)
}

pub fn unlink(cx: &Caller, name: u64) -> SysResult {
    let path = path_of(cx, name)?;
    let found = cx.link().ask(Find { key: Key::Path(path.clone()), holds: false })?;
    attributes::check_owner(cx, &found).or(Err(Errno::EACCES))?;
    Ok(cx.link().ask(Remove { path, is_directory: false }).map(|_| 0)?)
}

/// Whether this is how a C library waits for SIGEV_THREAD. It takes a function's address from the
/// cookie, so none may come from the host.
pub fn awaits_cookie(cx: &Caller, call: &Call) -> bool {
    let [fd, _, length, flags, ..] = call.args;
    length == size_of::<Cookie>() as u64
        && flags as u32 & linux_raw_sys::net::MSG_WAITALL != 0
        && cx.table().is_netlink(fd as i32)
}

pub fn take_cookie(cx: &Caller, [fd, address, ..]: [u64; 6]) -> SysResult {
    let cookie = restartable(cx, TakeCookie((cx.task.pid(), fd as i32)), NEVER)?;
    Ok(cx.memory.write(address, &cookie).map(|()| cookie.len() as u64)?)
}

fn restartable<R: Request>(cx: &Caller, request: R, until: Deadline) -> Result<R::Reply, Failure> {
    match cx.link().begin(request).wait(until) {
        Err(Errno::EINTR) => Err(Interruption::Restartable.into()),
        outcome => Ok(outcome?),
    }
}

/// `request` is told whether to wait. The host is asked about that only if it matters.
fn transfer<R: Request>(
    cx: &Caller,
    fd: &Descriptor,
    until: Deadline,
    request: impl Fn(bool) -> R,
) -> Result<R::Reply, Failure> {
    match cx.link().ask(request(false)) {
        Err(Errno::EAGAIN) if io::status_flags(cx, fd)? & O_NONBLOCK == 0 => {
            restartable(cx, request(true), until)
        }
        outcome => Ok(outcome?),
    }
}

impl MessageQueue {
    fn id(&self) -> u64 {
        self.inode.0.id
    }

    fn send(&self, cx: &Caller, fd: &Descriptor, args: [u64; 6]) -> SysResult {
        let [_, address, length, priority, limit, _] = args;
        let (until, priority) = (deadline(cx, limit, timeout::REALTIME)?, priority as u32);
        let mut text = match () {
            _ if priority >= PRIORITIES => Err(Errno::EINVAL),
            _ if self.access == O_RDONLY => Err(Errno::EBADF),
            _ if length > self.longest => Err(Errno::EMSGSIZE),
            _ => Ok(vec![0; length as usize]),
        }?;
        cx.memory.read(address, &mut text)?;
        let request = |waits| Enqueue { id: self.id(), priority, text: text.clone().into(), waits };
        let listener = transfer(cx, fd, until, request)?;
        if let Some(Listener { pid, how: Notification::Signal(signal, value), .. }) = listener {
            cx.task.tell_of_message(pid, signal, value);
        }
        Ok(0)
    }

    fn receive(&self, cx: &Caller, fd: &Descriptor, args: [u64; 6]) -> SysResult {
        let [_, address, room, priority_address, limit, _] = args;
        let until = deadline(cx, limit, timeout::REALTIME)?;
        if self.access == O_WRONLY {
            return Err(Errno::EBADF.into());
        } else if room < self.longest {
            return Err(Errno::EMSGSIZE.into());
        }
        let (priority, text) = transfer(cx, fd, until, |waits| Dequeue { id: self.id(), waits })?;
        if priority_address != 0 {
            cx.memory.write_value(priority_address, &priority)?;
        }
        Ok(cx.memory.write(address, &text).map(|()| text.len() as u64)?)
    }

    fn listen(&self, cx: &Caller, address: u64) -> Result<(), Errno> {
        let read = || {
            let [value, rest, ..] = cx.memory.read_value::<[u64; 8]>(address)?;
            let (number, socket) = (rest as u32, (cx.task.pid(), rest as i32));
            match (rest >> 32) as u32 {
                SIGEV_NONE => Ok(Notification::Signal(0, 0)),
                SIGEV_SIGNAL if number <= _NSIG => Ok(Notification::Signal(number, value)),
                SIGEV_THREAD => match cx.memory.read_value(value)? {
                    cookie if cx.table().is_netlink(socket.1) => {
                        Ok(Notification::Cookie(socket, cookie))
                    }
                    _ => cx.descriptor(socket.1).and(Err(Errno::ENOTSOCK)),
                },
                _ => Err(Errno::EINVAL),
            }
        };
        cx.link().ask(self.listening(cx, (address != 0).then(read).transpose()?))
    }

    fn listening(&self, cx: &Caller, how: Option<Notification>) -> Listen {
        Listen { id: self.id(), member: cx.task.member(), pid: cx.task.pid(), how }
    }

    fn exchange_attributes(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        new: u64,
        old: u64,
    ) -> Result<(), Errno> {
        let new = (new != 0).then(|| cx.memory.read_value::<[u64; 8]>(new)).transpose()?;
        let flags = io::status_flags(cx, fd)? & O_NONBLOCK;
        match new.map(|it| it[0]) {
            Some(new) if new & !u64::from(O_NONBLOCK) != 0 => return Err(Errno::EINVAL),
            Some(new) => _ = syscall!(cx.host, __NR_fcntl, fd.number, F_SETFL, new)?,
            None => {}
        }
        let ([most, longest, count], ..) = cx.link().get(QueueStatus(self.id()));
        let attributes = [flags.into(), most, longest, count, 0, 0, 0, 0];
        if old == 0 { Ok(()) } else { cx.memory.write_value(old, &attributes) }
    }
}

impl File for MessageQueue {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        cx.link()
            .ask(Find { key: Key::Id(self.id()), holds: false })
            .map(|it| attributes::stat_of(&it))
    }

    fn read_at(&self, cx: &Caller, _: &Descriptor, at: u64, room: usize) -> Result<Vec<u8>, Errno> {
        let (_, bytes, listener) = cx.link().get(QueueStatus(self.id()));
        let (how, signal, pid) = listener.map_or((0, 0, 0), |it| match it.how {
            Notification::Signal(0, _) => (SIGEV_NONE, 0, it.pid),
            Notification::Signal(signal, _) => (SIGEV_SIGNAL, signal, it.pid),
            Notification::Cookie(..) => (SIGEV_THREAD, 0, it.pid),
        });
        let line =
            format!("QSIZE:{bytes:<10} NOTIFY:{how:<5} SIGNO:{signal:<5} NOTIFY_PID:{pid:<6}\n");
        Ok(io::part_of(line.as_bytes(), at, room))
    }

    fn write(&self, _: &Caller, _: &Descriptor, _: &mut Transfer) -> SysResult {
        Err(Errno::EINVAL.into())
    }

    fn can_splice(&self) -> bool {
        false
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, args @ [_, second, third, ..]) = (&host_call.cx.clone(), call.args);
        match (call.number as u32, second as u32) {
            (__NR_mq_timedsend, _) => self.send(cx, fd, args),
            (__NR_mq_timedreceive, _) => self.receive(cx, fd, args),
            (__NR_mq_notify, _) => Ok(self.listen(cx, second).map(|()| 0)?),
            (__NR_mq_getsetattr, _) => {
                Ok(self.exchange_attributes(cx, fd, second, third).map(|()| 0)?)
            }
            (__NR_fcntl, F_SETFL) | (__NR_ioctl, FIONBIO) => {
                host_call.forward_on_placeholders(call)
            }
            _ => Err(descriptor_calls::refusal(call)),
        }
    }

    fn prepare_close(&self, cx: &Caller, _: &Descriptor, _: bool) -> Option<Closing<'_>> {
        let (link, request) = (cx.link(), self.listening(cx, None));
        Some(alloc::boxed::Box::new(move || link.tell(request)))
    }
}
