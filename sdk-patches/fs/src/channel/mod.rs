//! A connection between two programs whose manifests name each other. They have no coordinator in
//! common, so the host's socket carries encrypted records.

mod half;
pub(crate) mod handshake;

use crate::stream::{End, flags_of, unless_begun};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use half::{HalfStream, Received};
use linux_raw_sys::net::*;
use ratel_abi::ocall::{self, stream};
use ratel_platform::attestation::handshake::Keys;
use ratel_platform::{SysResult, saved_fields};
use ratel_syscalls::{Errno, Failure};
use ratel_vfs::{Caller, Transfer};

pub(crate) struct Channel {
    sending: HalfStream,
    receiving: HalfStream,
    /// This process has shut it down for reading, so the host's word of its end is true.
    is_shut: AtomicBool,
}

saved_fields!(Channel { sending, receiving } fresh |_| { is_shut: AtomicBool::new(false) });

fn request(fd: i32, action: u64, [first, second, third]: [u64; 3]) -> ocall::Stream {
    ocall::Stream { fd, is_pipe: false, action, first, second, third }
}

impl Channel {
    pub fn new(keys: Keys) -> Self {
        let [sending, receiving] = keys.map(HalfStream::new);
        Self { sending, receiving, is_shut: false.into() }
    }

    pub fn share(&self, cx: &Caller) {
        [&self.sending, &self.receiving].iter().for_each(|half| half.share(cx));
    }

    pub fn shut_down(&self, cx: &Caller, fd: i32, how: u32) {
        self.is_shut.fetch_or(how != SHUT_WR, Relaxed);
        if how != SHUT_RD {
            self.sending.send_end(cx.host, fd);
        }
    }

    /// The process lets go of it.
    pub fn close(&self, cx: &Caller, fd: i32) {
        if self.sending.is_last_holder(cx) {
            self.sending.send_end(cx.host, fd);
        }
    }

    /// FIONREAD
    pub fn available(&self, cx: &Caller, fd: i32) -> u32 {
        match self.receiving.receive(cx.host, fd, 1 << 20, true) {
            Ok(Received::Bytes(bytes)) => bytes.len() as u32,
            _ => 0,
        }
    }

    /// `end` knows how to wait.
    pub fn receive(&self, cx: &Caller, end: &End, fd: i32, to: &mut Transfer) -> SysResult {
        let (flags, mut done, mut attempts) = (flags_of(to), 0, 0);
        let mut receive = || -> Result<(), Failure> {
            while to.remaining() != 0 {
                let room = to.room(half::BUFFER)?;
                match self.receiving.receive(cx.host, fd, room, flags & MSG_PEEK != 0)? {
                    Received::NothingYet => end.wait(cx, fd, false, flags, &mut attempts)?,
                    Received::Part if flags & MSG_DONTWAIT != 0 => return Err(Errno::EAGAIN.into()),
                    Received::Part => match cx.host.wait(request(fd, stream::AWAIT, [0, 1, 0]))? {
                        Ok(_) => {}
                        Err(errno @ (Errno::EAGAIN | Errno::EINTR)) => return Err(errno.into()),
                        Err(_) => return Err(Errno::ECONNRESET.into()),
                    },
                    Received::HungUp if self.is_shut.load(Relaxed) => break,
                    Received::HungUp => return Err(Errno::ECONNRESET.into()),
                    Received::Bytes(bytes) => {
                        to.fill(&bytes)?;
                        done += bytes.len();
                        if flags & (MSG_WAITALL | MSG_PEEK) != MSG_WAITALL || bytes.is_empty() {
                            break;
                        }
                    }
                }
            }
            Ok(())
        };
        unless_begun(receive(), done)
    }

    pub fn send(&self, cx: &Caller, end: &End, fd: i32, from: &mut Transfer) -> SysResult {
        let (flags, mut done, mut attempts) = (flags_of(from), 0, 0);
        let mut send = || -> Result<(), Failure> {
            while from.remaining() != 0 {
                let mut text = from.take(half::BATCH)?;
                while !text.is_empty() {
                    match self.sending.send(cx.host, fd, &text, flags & MSG_NOSIGNAL) {
                        Err(Errno::EAGAIN) => end.wait(cx, fd, true, flags, &mut attempts)?,
                        sent => done += text.drain(..sent?).len(),
                    }
                }
            }
            Ok(())
        };
        unless_begun(send(), done)
    }
}
