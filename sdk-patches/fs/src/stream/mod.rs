//! Pipes and sockets that the host can neither read nor change: those between the processes of a
//! run, and [`channel`]s between programs.

pub mod channel;
mod half;

use half::{HalfStream, Received};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::*;
use ratel_abi::ocall::stream;
use ratel_platform::attestation::handshake::Keys;
use ratel_platform::{Host, Loader, Save, Saver, Stat, SysResult, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::descriptor_calls;
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, Request, Transfer, Writer};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Pipe,
    Socket,
    /// Each write is one message.
    Messages,
}

impl Kind {
    fn broken(self) -> Errno {
        if self == Self::Pipe { Errno::EIO } else { Errno::ECONNRESET }
    }
}

/// One end.
pub struct Stream {
    kind: Kind,
    /// For sending and for receiving. `None` until a handshake has succeeded.
    halves: Option<[HalfStream; 2]>,
}

impl Save for Stream {
    fn save(&self, to: &mut Saver) {
        let Self { kind, halves } = self;
        to.put(kind);
        to.each(halves, |to, halves| halves.iter().for_each(|half| to.put(half)));
    }

    fn load(from: &mut Loader) -> Self {
        Self { kind: from.get(), halves: from.each(|from| [from.get(), from.get()]).pop() }
    }
}

fn unsupported(errno: Errno, what: &str) -> Failure {
    Failure::unsupported(
        errno,
        alloc::format!("{what} on a socket with encrypt_pipes, or a channel"),
    )
}

/// A failure after the first byte only ends a transfer.
fn unless_begun(outcome: Result<(), Failure>, done: usize) -> SysResult {
    if done == 0 { outcome.map(|()| 0) } else { Ok(done as u64) }
}

fn flags_of(transfer: &Transfer) -> u32 {
    transfer.message_flags | if transfer.flags & RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 }
}

impl Stream {
    pub(crate) fn new(kind: Kind, keys: Option<Keys>) -> Self {
        Self { kind, halves: keys.map(|keys| keys.map(HalfStream::new)) }
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.halves.is_some()
    }

    fn halves(&self) -> Result<&[HalfStream; 2], Errno> {
        self.halves.as_ref().ok_or(Errno::ENOTCONN)
    }

    fn wait(
        &self,
        host: &Host,
        fd: i32,
        to_send: bool,
        has_part: bool,
        flags: u32,
    ) -> Result<(), Failure> {
        if flags & MSG_DONTWAIT != 0 {
            return Err(Errno::EAGAIN.into());
        }
        match host.wait(self.kind.request(
            fd,
            stream::AWAIT,
            [to_send.into(), has_part.into(), 0],
        ))? {
            Ok(_) => Ok(()),
            Err(errno @ (Errno::EAGAIN | Errno::EINTR)) => Err(errno.into()),
            Err(_) => Err(self.kind.broken().into()),
        }
    }

    /// Also says whether a message was cut short.
    fn receive(&self, host: &Host, fd: i32, to: &mut Transfer) -> Result<(u64, bool), Failure> {
        let (half, flags, is_message) =
            (&self.halves()?[1], flags_of(to), self.kind == Kind::Messages);
        let wants_all = flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && !is_message;
        let (mut done, mut is_cut) = (0, false);
        let mut receive = || {
            while to.remaining() != 0 || is_message {
                let room = to.room(half::BUFFER)?;
                match half.receive(host, fd, self.kind, room, flags & MSG_PEEK != 0)? {
                    Received::NothingYet { has_part } => {
                        self.wait(host, fd, false, has_part, flags)?
                    }
                    Received::Bytes(bytes, whole) => {
                        to.fill(&bytes)?;
                        is_cut = is_message && whole > bytes.len();
                        done += if is_cut && flags & MSG_TRUNC != 0 { whole } else { bytes.len() };
                        if !wants_all || bytes.is_empty() {
                            break;
                        }
                    }
                }
            }
            Ok(())
        };
        unless_begun(receive(), done).map(|done| (done, is_cut))
    }

    fn send(
        &self,
        host: &Host,
        fd: i32,
        from: &mut Transfer,
        done: &mut usize,
    ) -> Result<(), Failure> {
        let (half, flags, most) = (&self.halves()?[0], flags_of(from), self.kind.batch_size());
        match self.kind {
            Kind::Messages if from.remaining() > most => return Err(Errno::EMSGSIZE.into()),
            Kind::Pipe | Kind::Socket if from.remaining() == 0 => return Ok(()),
            _ => {}
        }
        let mut text = from.take(most)?;
        if self.kind == Kind::Messages && from.remaining() != 0 {
            return Err(Errno::EFAULT.into());
        }
        loop {
            match half.send(host, fd, self.kind, &text, flags & MSG_NOSIGNAL) {
                Err(Errno::EAGAIN) => self.wait(host, fd, true, false, flags)?,
                sent => {
                    *done += text.drain(..sent?).len();
                    if text.is_empty() && from.remaining() == 0 {
                        return Ok(());
                    } else if text.is_empty() {
                        text = from.take(most)?;
                    }
                }
            }
        }
    }

    /// `sendto`, `recvfrom`, `sendmsg` or `recvmsg`.
    fn message_call(&self, cx: &Caller, fd: &Descriptor, call: &Call) -> SysResult {
        let (memory, number, [_, second, third, fourth, fifth, sixth]) =
            (cx.memory, call.number as u32, call.args);
        let (mut transfer, flags) = if matches!(number, __NR_sendto | __NR_recvfrom) {
            (Transfer::single(memory, second, third)?, fourth as u32)
        } else {
            // The pieces, their number, and the control data with its length.
            let [_, _, pieces, count, _, control]: [u64; 6] = memory.read_value(second)?;
            if number == __NR_sendmsg && control != 0 {
                return Err(unsupported(Errno::EPERM, "passing descriptors"));
            }
            (Transfer::vector(memory, pieces, count)?, third as u32)
        };
        transfer.message_flags = flags;
        if flags & MSG_OOB != 0 {
            return Err(unsupported(Errno::EOPNOTSUPP, "MSG_OOB"));
        } else if matches!(number, __NR_sendto | __NR_sendmsg) {
            return self.write(cx, fd, &mut transfer);
        }
        let (done, is_cut) = self.receive(cx.host, fd.number, &mut transfer)?;
        if number == __NR_recvmsg {
            memory.write_value(second + 8, &0u32)?;
            memory.write_value(second + 40, &0u64)?;
            memory.write_value(second + 48, &if is_cut { MSG_TRUNC } else { 0 })?;
        } else if fifth != 0 {
            memory.write_value(sixth, &0u32)?;
        }
        Ok(done)
    }
}

impl File for Stream {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        self.receive(cx.host, fd.number, to).map(|(done, _)| done)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        let mut done = 0;
        let outcome = self.send(cx.host, fd.number, from, &mut done);
        unless_begun(outcome, done)
    }

    fn pass_on(&self, cx: &Caller, fd: &Descriptor, wanted: usize, write: Writer) -> SysResult {
        self.halves()?[1].pass_on(cx.host, fd.number, self.kind, wanted, write)
    }

    fn reserve(&self, cx: &Caller, fd: &Descriptor, _: Option<u64>, _: usize) -> Result<(), Errno> {
        // `poll` does not show that a socket has been shut down for sending, but an empty write does.
        match self.kind {
            Kind::Socket => syscall!(cx.host, __NR_write, fd.number, &b""[..], 0).map(drop),
            Kind::Pipe | Kind::Messages => Ok(()),
        }
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, command, address, ..]) = (host_call.cx, call.args);
        match call.number as u32 {
            __NR_ioctl if command as u32 == FIONREAD => {
                let waiting =
                    self.halves()?[1].receive(cx.host, fd.number, self.kind, 1 << 20, true);
                let count =
                    if let Ok(Received::Bytes(bytes, _)) = waiting { bytes.len() } else { 0 };
                Ok(cx.memory.write_value(address, &(count as u32)).map(|()| 0)?)
            }
            // None of these moves bytes.
            __NR_ioctl | __NR_fcntl | __NR_fallocate => host_call.forward_on_placeholders(call),
            _ if self.kind == Kind::Pipe => Err(descriptor_calls::refusal(call)),
            __NR_shutdown | __NR_getsockname | __NR_getpeername | __NR_getsockopt
            | __NR_setsockopt | __NR_listen | __NR_accept | __NR_accept4 | __NR_bind => {
                host_call.forward_on_placeholders(call)
            }
            __NR_connect => {
                cx.memory.read_value::<u16>(command).and(Err(Errno::EISCONN)).map_err(Into::into)
            }
            __NR_sendto | __NR_recvfrom | __NR_sendmsg | __NR_recvmsg => {
                self.message_call(&cx, fd, call)
            }
            __NR_sendmmsg | __NR_recvmmsg => Err(unsupported(Errno::ENOSYS, "a list of messages")),
            _ => Err(descriptor_calls::refusal(call)),
        }
    }

    fn share(&self, cx: &Caller) -> Result<(), Errno> {
        self.halves.iter().flatten().try_for_each(|half| half.share(cx))
    }
}
