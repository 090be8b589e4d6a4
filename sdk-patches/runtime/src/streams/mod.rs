//! Pipes and sockets that the host can neither read nor change: those between the processes of a run,
//! and [`channel`]s between programs. No call takes bytes past the cipher.

pub mod channel;
mod way;

use crate::attestation::handshake::Keys;
use crate::calls::call_of;
use crate::files::transfer::Transfer;
use crate::host;
use crate::memory::GuestMemory;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::*;
use ratel_abi::ocall::{Op, stream};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};
use way::{Received, Way};

const MEMORY: GuestMemory = GuestMemory::Program;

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
#[derive(Serialize, Deserialize)]
pub struct Stream {
    kind: Kind,
    /// For sending and for receiving. `None` after a handshake that failed.
    ways: Option<[Way; 2]>,
}

fn unsupported(errno: Errno, what: &str) -> Failure {
    Failure::Unsupported {
        errno,
        what: alloc::format!("{what} on a socket with encrypt_pipes, or a channel"),
    }
}

impl Stream {
    pub fn new(kind: Kind, keys: Option<Keys>) -> Self {
        Self { kind, ways: keys.map(|keys| keys.map(Way::new)) }
    }

    pub fn has_keys(&self) -> bool {
        self.ways.is_some()
    }

    /// Before a `fork`.
    pub fn share(&self) -> Result<(), Errno> {
        self.ways.iter().flatten().try_for_each(|way| way.cursor.lock().share())
    }

    /// `None` for a call that moves no bytes.
    pub fn call(&self, fd: i32, call: &Call) -> Option<Result<u64, Failure>> {
        let [_, second, third, fourth, fifth, sixth] = call.args;
        let as_transfer = |number, address, count| {
            Transfer::of(MEMORY, &call_of(number, &[0, address, count])).expect("it is one")
        };
        let by_socket = |transfer: Result<Transfer, Errno>, flags: u64| match self.kind {
            Kind::Pipe => Err(Errno::ENOTSOCK.into()),
            _ if flags as u32 & MSG_OOB != 0 => Err(unsupported(Errno::EOPNOTSUPP, "MSG_OOB")),
            _ => self.transfer(fd, transfer?, flags as u32),
        };
        let by_header = |number| {
            // The pieces, their number, and the control data with its length.
            let [_, _, pieces, count, _, control]: [u64; 6] = MEMORY.read_value(second)?;
            if number == __NR_writev && control != 0 {
                return Err(unsupported(Errno::EPERM, "passing descriptors"));
            }
            let (done, is_cut) = by_socket(as_transfer(number, pieces, count), third)?;
            if number == __NR_readv {
                MEMORY.write_value(second + 8, &0u32)?;
                MEMORY.write_value(second + 40, &0u64)?;
                MEMORY.write_value(second + 48, &if is_cut { MSG_TRUNC } else { 0 })?;
            }
            Ok(done)
        };
        Some(match call.number as u32 {
            _ if let Some(transfer) = Transfer::of(MEMORY, call) => match transfer {
                Ok(Transfer { offset: Some(_), .. }) => Err(Errno::ESPIPE.into()),
                Ok(transfer) => {
                    let flags = if transfer.flags & RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 };
                    self.transfer(fd, transfer, flags).map(|(done, _)| done)
                }
                Err(errno) => Err(errno.into()),
            },
            __NR_sendto => by_socket(as_transfer(__NR_write, second, third), fourth).map(|it| it.0),
            __NR_recvfrom => {
                by_socket(as_transfer(__NR_read, second, third), fourth).and_then(|it| {
                    Ok(if fifth == 0 {
                        it.0
                    } else {
                        MEMORY.write_value(sixth, &0u32).map(|()| it.0)?
                    })
                })
            }
            __NR_sendmsg => by_header(__NR_writev),
            __NR_recvmsg => by_header(__NR_readv),
            __NR_ioctl if second as u32 == FIONREAD => {
                self.count_waiting(fd, third).map_err(Failure::from)
            }
            __NR_sendmmsg | __NR_recvmmsg => Err(unsupported(Errno::ENOSYS, "a list of messages")),
            // Programs fall back to `read` and `write`.
            __NR_sendfile | __NR_splice | __NR_tee | __NR_copy_file_range => {
                Err(Errno::EINVAL.into())
            }
            _ => return None,
        })
    }

    fn ways(&self) -> Result<&[Way; 2], Errno> {
        self.ways.as_ref().ok_or(Errno::ENOTCONN)
    }

    fn count_waiting(&self, fd: i32, address: u64) -> Result<u64, Errno> {
        let count = match self.ways()?[1].receive(fd, self.kind, 1 << 20, true) {
            Ok(Received::Bytes(bytes, _)) => bytes.len() as u32,
            _ => 0,
        };
        MEMORY.write_value(address, &count).map(|()| 0)
    }

    fn wait(&self, fd: i32, to_send: bool, has_part: bool, flags: u32) -> Result<(), Failure> {
        if flags & MSG_DONTWAIT != 0 {
            return Err(Errno::EAGAIN.into());
        }
        let arguments =
            self.kind.arguments(fd, stream::AWAIT, [to_send.into(), has_part.into(), 0]);
        match Errno::from_result(host::wait(Op::Stream, &arguments)?) {
            Ok(_) => Ok(()),
            Err(errno @ (Errno::EAGAIN | Errno::EINTR)) => Err(errno.into()),
            Err(_) => Err(self.kind.broken().into()),
        }
    }

    /// Also says whether a message was cut short. A failure after the first byte only ends it.
    fn transfer(
        &self,
        fd: i32,
        mut transfer: Transfer,
        flags: u32,
    ) -> Result<(u64, bool), Failure> {
        let ([sending, receiving], length) = (self.ways()?, transfer.length() as usize);
        let (is_message, mut done, mut is_cut) = (self.kind == Kind::Messages, 0, false);
        if length == 0 && !is_message {
            return Ok((0, false));
        }
        let outcome = if transfer.writes {
            self.send(fd, sending, &mut transfer, flags, &mut done)
        } else {
            loop {
                let step =
                    match receiving.receive(fd, self.kind, length - done, flags & MSG_PEEK != 0) {
                        Ok(Received::NothingYet { has_part }) => {
                            self.wait(fd, false, has_part, flags).map(|()| true)
                        }
                        Ok(Received::Bytes(bytes, whole)) => {
                            transfer.spread(&bytes).map_err(Failure::from).map(|()| {
                                is_cut = is_message && whole > bytes.len();
                                done += if is_cut && flags & MSG_TRUNC != 0 {
                                    whole
                                } else {
                                    bytes.len()
                                };
                                let wants_all =
                                    flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && !is_message;
                                wants_all && !bytes.is_empty() && done < length
                            })
                        }
                        Err(errno) => Err(errno.into()),
                    };
                if step != Ok(true) {
                    break step.map(drop);
                }
            }
        };
        outcome
            .or_else(|failure| if done == 0 { Err(failure) } else { Ok(()) })
            .map(|()| (done as u64, is_cut))
    }

    fn send(
        &self,
        fd: i32,
        way: &Way,
        transfer: &mut Transfer,
        flags: u32,
        done: &mut usize,
    ) -> Result<(), Failure> {
        let (length, most) = (transfer.length() as usize, self.kind.batch_size());
        if self.kind == Kind::Messages && length > most {
            return Err(Errno::EMSGSIZE.into());
        }
        let mut text = transfer.gather(most)?;
        loop {
            match way.send(fd, self.kind, &text, flags & MSG_NOSIGNAL) {
                Err(Errno::EAGAIN) => self.wait(fd, true, false, flags)?,
                sent => {
                    *done += text.drain(..sent?).len();
                    if *done >= length {
                        return Ok(());
                    } else if text.is_empty() {
                        text = transfer.gather(most)?;
                    }
                }
            }
        }
    }
}
