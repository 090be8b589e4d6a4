//! One end of a pipe or socket between the run's own processes. Its bytes go through the
//! coordinator, and the host's descriptor is the shadow that [`ratel_coordinator::streams`] tells of.

use alloc::{vec, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use ratel_abi::config::defence;
use ratel_abi::ocall::{self, stream};
use ratel_coordinator::Id;
use ratel_coordinator::streams::*;
use ratel_platform::link::{Export, NEVER};
use ratel_platform::{Handle, Link, Loader, Mutex, Save, Saver, SysResult, syscall};
use ratel_syscalls::{Errno, Failure, Interruption};
use ratel_vfs::{Caller, Transfer};
use spin::Once;
use zerocopy::IntoBytes;

/// The numbers of the values that an end has with the coordinator.
pub(crate) mod value {
    pub const IMPATIENCE: u8 = 0;
    pub const SOCKET_STATE: u8 = 1;
    /// Its lock keeps a reader's zeros, descriptors and bytes together.
    pub const READER: u8 = 2;
}

/// The reasons for which a call may give EAGAIN.
pub(crate) const NEVER_WAITS: u8 = 1;
pub(crate) const HAS_TIMEOUT: u8 = 2;

/// The most bytes of a stream that move at once.
const CHUNK: usize = 64 << 10;
/// Linux lets no datagram be as long.
const LONGEST_MESSAGE: usize = 8 << 20;
/// About a second.
const PATIENCE: u32 = 110;

#[derive(Default)]
struct Writer {
    /// The value of [`Link::exports`] at which no other writer could come.
    alone_at: Option<u64>,
    /// What does not fit is sent to the coordinator in vain, so after that the offers are smaller.
    most: Option<usize>,
}

pub(crate) struct End {
    /// A socket gets one when it needs one.
    handle: Once<Handle>,
    pub is_pipe: bool,
    pub framing: Framing,
    /// As this process knows it. Programs take EAGAIN for an error, so it is not the host's word.
    impatience: AtomicU8,
    has_failed: AtomicBool,
    /// Held from an offer to its commit. The program's memory is never touched meanwhile.
    writer: Mutex<Writer>,
}

impl Save for End {
    fn save(&self, to: &mut Saver) {
        let Self { handle, is_pipe, framing, impatience, has_failed, writer } = self;
        // A thread may be writing as if it were alone. It is the last to do that.
        drop(writer.lock(to.host));
        to.each(handle.get().filter(|_| to.handles.is_some()), Saver::put);
        to.put(&(*is_pipe, *framing, impatience.load(Relaxed), has_failed.load(Relaxed)));
    }

    fn load(from: &mut Loader) -> Self {
        let (handle, (is_pipe, framing, impatience, has_failed)) =
            (from.each(Loader::get).pop(), from.get());
        Self {
            has_failed: AtomicBool::new(has_failed),
            ..Self::new(handle, is_pipe, framing, impatience)
        }
    }
}

/// What goes with the bytes of a message.
#[derive(Default)]
pub(crate) struct Envelope {
    /// The socket that takes a datagram, unless that is the end's peer.
    pub to: Option<Id>,
    pub sender: Vec<u8>,
    pub rights: Option<Rights>,
}

/// Writes so many zeros to the shadow, or fewer, without waiting.
pub(crate) type Fill<'a> = &'a mut dyn FnMut(usize) -> SysResult;
/// Reads up to so many without waiting. It gives their number, and whether descriptors came too.
pub(crate) type Drain<'a> = &'a mut dyn FnMut(usize) -> Result<(usize, bool), Failure>;

pub(crate) fn flags_of(transfer: &Transfer) -> u32 {
    transfer.message_flags | if transfer.flags & RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 }
}

/// A failure after the first byte only ends a transfer.
pub(crate) fn unless_begun(outcome: Result<(), Failure>, done: usize) -> SysResult {
    match outcome {
        Err(failure) if done == 0 || matches!(failure, Failure::HostLied(_)) => Err(failure),
        _ => Ok(done as u64),
    }
}

/// For a wait that has not begun because the thread has work. Not all work is a signal.
fn go_on_unless_signalled(cx: &Caller) -> Result<(), Failure> {
    if cx.task.must_stop_waiting() { Err(Interruption::Restartable.into()) } else { Ok(()) }
}

pub(crate) fn back_off(cx: &Caller, attempts: &mut u32) -> Result<(), Failure> {
    *attempts = attempts.saturating_add(1);
    match cx.host.back_off(*attempts) {
        Ok(()) if !cx.host.thread().has_work() => Ok(()),
        // Another thread may be waiting to close the descriptor.
        _ if *attempts > 10 => Err(Interruption::Restartable.into()),
        _ => go_on_unless_signalled(cx),
    }
}

impl End {
    pub fn new(handle: Option<Handle>, is_pipe: bool, framing: Framing, impatience: u8) -> Self {
        let (handle, (has_failed, writer)) =
            (handle.map_or_else(Once::new, Once::initialized), Default::default());
        Self { handle, is_pipe, framing, impatience: impatience.into(), has_failed, writer }
    }

    pub fn handle(&self, link: &'static Link) -> &Handle {
        self.handle.call_once(|| link.open())
    }

    /// While this lasts, another end can be made for the same stream.
    pub fn begin_export(&self, cx: &Caller) -> Export {
        let export = Export::begin(cx.link());
        drop(self.writer.lock(cx.host));
        export
    }

    fn id(&self) -> Id {
        self.handle.get().expect("it is connected or bound").id
    }

    pub fn impatience(&self) -> u8 {
        self.impatience.load(Relaxed)
    }

    /// Comes before the call that tells the host.
    pub fn set_impatience(&self, reason: u8, is_on: bool) {
        let new = self.impatience() & !reason | if is_on { reason } else { 0 };
        if self.impatience.swap(new, Relaxed) != new {
            self.handle.get().inspect(|handle| handle.put(value::IMPATIENCE, &new));
        }
    }

    fn may_give_up(&self, cx: &Caller) -> bool {
        let by_another =
            || self.handle.get()?.get(value::IMPATIENCE, false).filter(|it: &u8| *it != 0);
        self.impatience() != 0
            || !cx.host.defends(defence::STREAM_ENDS)
            || by_another().inspect(|it| self.impatience.store(*it, Relaxed)).is_some()
    }

    pub fn request(&self, fd: i32, action: u64, first: usize, second: u32) -> ocall::Stream {
        let (first, second) = (first as u64, second.into());
        ocall::Stream { fd, is_pipe: self.is_pipe, action, first, second, third: 0 }
    }

    /// Until the shadow is ready.
    pub fn wait(
        &self,
        cx: &Caller,
        fd: i32,
        to_send: bool,
        flags: u32,
        attempts: &mut u32,
    ) -> Result<(), Failure> {
        if flags & MSG_DONTWAIT != 0 {
            return Err(Errno::EAGAIN.into());
        }
        match cx.host.wait(self.request(fd, stream::AWAIT, to_send.into(), 0)) {
            // `poll` cannot tell whether the socket at some address has room.
            Ok(Ok(_)) if to_send && self.framing == Framing::Datagrams => back_off(cx, attempts),
            Ok(Ok(_)) => Ok(()),
            Ok(Err(Errno::EAGAIN)) if self.may_give_up(cx) => Err(Errno::EAGAIN.into()),
            Ok(Err(Errno::EINTR)) => Err(Errno::EINTR.into()),
            Ok(Err(_)) => back_off(cx, attempts),
            Err(Interruption::NotBegun) => go_on_unless_signalled(cx),
            Err(interruption) => Err(interruption.into()),
        }
    }

    /// For a failure of the shadow, after which the writer may stop short.
    fn fail(&self, cx: &Caller) {
        if !self.has_failed.swap(true, Relaxed) {
            cx.link().tell(Failed(self.id()));
        }
    }

    /// Gives how many bytes the shadow has taken.
    fn offer(&self, cx: &Caller, bytes: &[u8], envelope: &Envelope, fill: Fill) -> SysResult {
        let (link, end, to, mut writer) =
            (cx.link(), self.id(), envelope.to, self.writer.lock(cx.host));
        let most = writer.most.filter(|_| self.framing == Framing::Bytes);
        let length = bytes.len().min(most.unwrap_or(usize::MAX));
        let (sender, rights) = (envelope.sender.clone().into(), envelope.rights.clone());
        let (request, exports) = (
            Offer { end, to, bytes: bytes[..length].to_vec().into(), sender, rights },
            link.exports(),
        );
        let is_alone = to.is_none() && exports.is_some() && writer.alone_at == exports;
        if is_alone {
            link.tell(request);
        } else {
            let reply = link.begin(request).wait(NEVER).or(Err(Interruption::NotBegun))?;
            writer.alone_at = exports.filter(|_| reply);
        }
        let sent = fill(length.max(1)).map(|count| count.min(length as u64));
        let unsent = match (self.framing, &sent) {
            (Framing::Bytes, _) => length - *sent.as_ref().unwrap_or(&0) as usize,
            (_, sent) => sent.is_err().into(),
        };
        if !is_alone || unsent != 0 {
            link.tell(Commit { end, to, unsent });
        }
        writer.most = match unsent {
            0 => most.map(|most| 4 * most).filter(|most| *most < CHUNK),
            _ => Some(
                length
                    .saturating_sub(unsent)
                    .next_multiple_of(PIPE_BUF as usize)
                    .max(PIPE_BUF as usize),
            ),
        };
        if self.framing == Framing::Bytes { sent } else { sent.map(|_| length as u64) }
    }

    /// The host must not be able to end a writer by saying that its reader has gone.
    fn check_failure(
        &self,
        cx: &Caller,
        errno: Errno,
        flags: u32,
        attempts: &mut u32,
    ) -> Result<(), Failure> {
        if errno == Errno::EPIPE && flags & MSG_NOSIGNAL == 0 {
            cx.task.expect_sigpipe();
        }
        let is_of_this_call =
            matches!(errno, Errno::EMSGSIZE | Errno::EINVAL | Errno::ETOOMANYREFS);
        if errno == Errno::EPIPE && self.is_pipe && cx.host.defends(defence::STREAM_ENDS) {
            // A reader closes its shadow before it tells the coordinator.
            while !cx.link().get(Ended(self.id())).has_no_reader {
                if *attempts > PATIENCE {
                    self.fail(cx);
                    break;
                }
                *attempts += 1;
                cx.host.pause(*attempts);
            }
        } else if !is_of_this_call || self.is_pipe {
            self.fail(cx);
        }
        Err(errno.into())
    }

    /// `fill` is used until the envelope has gone.
    pub fn send(
        &self,
        cx: &Caller,
        fd: i32,
        from: &mut Transfer,
        mut envelope: Envelope,
        mut fill: Option<Fill>,
    ) -> SysResult {
        let (flags, is_message) = (flags_of(from), self.framing != Framing::Bytes);
        let (mut done, mut attempts, mut bytes) = (0, 0, Vec::new());
        if is_message && from.remaining() > LONGEST_MESSAGE {
            return Err(Errno::EMSGSIZE.into());
        }
        let mut plainly = |length: usize| match length {
            ..=CHUNK => match cx.host.call(self.request(fd, stream::FILL, length, flags))? {
                0 => cx.host.lied("a write of no bytes"),
                count => Ok(count),
            },
            _ => Ok(syscall!(
                cx.host,
                __NR_sendto,
                fd,
                &vec![0; length][..],
                length,
                flags | MSG_DONTWAIT
            )?),
        };
        let mut send = || -> Result<(), Failure> {
            let mut is_first = is_message;
            while is_first || !bytes.is_empty() || from.remaining() != 0 {
                if bytes.is_empty() {
                    bytes = from.take(if is_message { LONGEST_MESSAGE } else { CHUNK })?;
                }
                if is_message && from.remaining() != 0 {
                    return Err(Errno::EFAULT.into());
                }
                let shadow: Fill = match &mut fill {
                    Some(fill) => *fill,
                    None => &mut plainly,
                };
                match self.offer(cx, &bytes, &envelope, shadow) {
                    Ok(count) => {
                        done += bytes.drain(..count as usize).len();
                        (is_first, fill, envelope.rights) = (false, None, None);
                    }
                    Err(Failure::Errno(Errno::EAGAIN)) => {
                        self.wait(cx, fd, true, flags, &mut attempts)?
                    }
                    Err(Failure::Interrupted(_)) => go_on_unless_signalled(cx)?,
                    Err(Failure::Errno(errno)) => {
                        self.check_failure(cx, errno, flags, &mut attempts)?
                    }
                    Err(failure) => return Err(failure),
                }
            }
            Ok(())
        };
        unless_begun(send(), done)
    }

    /// The zeros, and then as many bytes.
    fn take(&self, cx: &Caller, room: usize, peeks: bool, drain: Drain) -> Result<Taken, Failure> {
        let (zeros, has_rights) = drain(if self.framing == Framing::Bytes { room } else { 1 })?;
        if zeros == 0 && !cx.host.defends(defence::STREAM_ENDS) {
            return Ok(Taken::End);
        }
        Ok(cx.link().get(Take {
            end: self.id(),
            zeros: zeros.min(room.max(1)),
            room,
            peeks,
            has_rights,
        }))
    }

    /// Gives the count, and what came with the last bytes. `drain` is for a message that has control
    /// data.
    pub fn receive(
        &self,
        cx: &Caller,
        fd: i32,
        to: &mut Transfer,
        mut drain: Option<Drain>,
    ) -> Result<(u64, Data), Failure> {
        let (mut flags, is_message) = (flags_of(to), self.framing != Framing::Bytes);
        let (peek_flag, has_control) = (flags & MSG_PEEK, drain.is_some());
        let peeks = peek_flag != 0;
        let (mut done, mut attempts, mut last) = (0, 0, Data::default());
        let mut plainly = |room| {
            Ok((cx.host.call(self.request(fd, stream::DRAIN, room, peek_flag))? as usize, false))
        };
        let mut receive = || -> Result<(), Failure> {
            while to.remaining() != 0 || is_message {
                let room = to.room(if is_message { LONGEST_MESSAGE } else { 2 * CHUNK })?;
                let reader = has_control.then(|| self.handle(cx.link()));
                reader.inspect(|handle| _ = handle.get::<()>(value::READER, true));
                let shadow: Drain = match &mut drain {
                    Some(drain) => *drain,
                    None => &mut plainly,
                };
                let taken = self.take(cx, room, peeks, shadow);
                reader.inspect(|handle| handle.put(value::READER, &()));
                match taken {
                    Ok(Taken::Data(data)) => last = data,
                    Ok(Taken::End) => break,
                    Ok(Taken::Cut(_)) if done != 0 => break,
                    Ok(Taken::Cut(cause)) => return self.cut_short(cx, cause),
                    Ok(Taken::Nothing) if done != 0 && flags & MSG_DONTWAIT != 0 => break,
                    Ok(Taken::Nothing) => {
                        back_off(cx, &mut attempts)?;
                        continue;
                    }
                    Err(Failure::Errno(Errno::EAGAIN)) => {
                        self.wait(cx, fd, false, flags, &mut attempts)?;
                        continue;
                    }
                    Err(Failure::Errno(_)) if self.is_pipe => {
                        cx.host.lied("a pipe that cannot be read")
                    }
                    Err(failure) => {
                        self.fail(cx);
                        return Err(failure);
                    }
                }
                to.fill(&last.bytes)?;
                done += if is_message && flags & MSG_TRUNC != 0 {
                    last.length
                } else {
                    last.bytes.len()
                };
                let wants_all = flags & MSG_WAITALL != 0;
                if is_message
                    || peeks
                    || last.rights.is_some()
                    || !wants_all && last.bytes.len() < room
                {
                    break;
                }
                flags |= if wants_all { 0 } else { MSG_DONTWAIT };
            }
            Ok(())
        };
        unless_begun(receive(), done).map(|done| (done, last))
    }

    /// A program would take any error on a pipe for its end.
    fn cut_short(&self, cx: &Caller, cause: Cause) -> Result<(), Failure> {
        // As with Ctrl-C, which reaches both. The reader then knows that the work was interrupted.
        if let Cause::Signal(signal) = cause {
            go_on_unless_signalled(cx)?;
            if cx.task.was_asked_to_end_by(signal) {
                return Ok(());
            }
        }
        if !self.is_pipe {
            return Err(Errno::ECONNRESET.into());
        }
        cx.host.log_once(format_args!(
            "a process that could write to a pipe was killed from outside or by the host's kernel, so \
             its reader is killed too: it cannot know that it has read everything\n\
             help: to end a process cleanly, have another process of the run signal it, or have it catch the signal"
        ));
        cx.task.kill();
        Err(Interruption::NotBegun.into())
    }

    /// FIONREAD
    pub fn available(&self, cx: &Caller, fd: i32) -> Result<u32, Errno> {
        let mut zeros = 0u32;
        syscall!(cx.host, __NR_ioctl, fd, linux_raw_sys::ioctl::FIONREAD, zeros.as_mut_bytes())?;
        let of_first = self.framing == Framing::Datagrams;
        Ok(cx.link().get(Available { end: self.id(), zeros: zeros as usize, of_first }) as u32)
    }

    /// [`ratel_vfs::File::confirm_hang_up`]. `has_ended` says whether the run knows of such an end.
    pub fn confirm(
        &self,
        cx: &Caller,
        asked: u32,
        events: u32,
        has_ended: impl Fn(&Ending) -> bool,
    ) -> u32 {
        if !self.is_pipe && events & POLLERR != 0 {
            self.fail(cx);
        }
        if !self.is_pipe && self.has_failed.load(Relaxed) || !cx.host.defends(defence::STREAM_ENDS)
        {
            return events;
        }
        // The other end closes its shadow before it tells the coordinator.
        for attempt in 0..PATIENCE {
            match cx.link().get(Ended(self.id())) {
                it if has_ended(&it) => {
                    return events | if it.is_readable { asked & POLLIN } else { 0 };
                }
                _ => cx.host.pause(attempt),
            }
        }
        match asked & (POLLIN | POLLOUT) {
            // The program then makes a call, which is checked.
            ready @ 1.. if self.is_pipe => ready,
            _ => {
                self.fail(cx);
                events | POLLERR
            }
        }
    }
}
