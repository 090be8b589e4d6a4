//! The arguments of `sendmsg`, `recvmsg` and their relatives, whatever the socket.

use super::address;
use alloc::{vec, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use ratel_platform::{SysResult, call_of, syscall};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::{Caller, HostCall, SCRATCH, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Linux's default for `net.core.optmem_max`.
pub const MOST_CONTROL: u64 = 128 << 10;
/// A `struct mmsghdr` is a header, and then a count.
const LISTED_SIZE: u64 = size_of::<Header>() as u64 + 8;
const SECOND: i128 = 1_000_000_000;
const MSG_WAITFORONE: u32 = 0x1_0000;

/// `struct msghdr`
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    name: u64,
    name_length: u32,
    padding: u32,
    pieces: u64,
    piece_count: u64,
    control: u64,
    pub control_length: u64,
    flags: u32,
    more_padding: u32,
}

impl Header {
    /// For a call that moves one message. Also gives its flags.
    pub fn of(cx: &Caller, call: &Call) -> Result<(Self, u32), Errno> {
        let [_, second, third, fourth, name, sixth] = call.args;
        Ok(match call.number as u32 {
            __NR_sendto | __NR_recvfrom => {
                (Self { name, name_length: sixth as u32, ..Self::default() }, fourth as u32)
            }
            _ => (cx.memory.read_value(second)?, third as u32),
        })
    }

    /// Where a message is sent to, or nothing.
    pub fn name(&self, cx: &Caller) -> Result<Vec<u8>, Errno> {
        let length = if self.name == 0 { 0 } else { self.name_length.min(address::LONGEST as u32) };
        address::read(&cx.memory, self.name, length.into())
    }

    /// The control data that is sent with it.
    pub fn control(&self, cx: &Caller) -> Result<Vec<u8>, Errno> {
        let length =
            Some(self.control_length).filter(|it| *it <= MOST_CONTROL).ok_or(Errno::ENOBUFS)?;
        let mut control = vec![0; length as usize];
        cx.memory.read(self.control, &mut control).map(|()| control)
    }

    /// Tells the program all but the bytes of a message that it has received.
    pub fn give_back(
        &self,
        cx: &Caller,
        call: &Call,
        [sender, control]: [&[u8]; 2],
        flags: u32,
    ) -> Result<(), Errno> {
        let (is_msg, field) =
            (call.number == __NR_recvmsg.into(), |offset: usize| call.args[1] + offset as u64);
        if self.name != 0 {
            address::give(
                cx,
                sender,
                self.name,
                if is_msg { field(offset_of!(Self, name_length)) } else { call.args[5] },
            )?;
        }
        if is_msg {
            cx.memory.write(self.control, control)?;
            cx.memory.write_value(field(offset_of!(Self, control_length)), &control.len())?;
            cx.memory.write_value(field(offset_of!(Self, flags)), &flags)?;
        }
        Ok(())
    }
}

/// One of the runtime's own. To be received into, each part has as many bytes as it may get.
pub struct Message {
    pub name: Vec<u8>,
    pub control: Vec<u8>,
    pub bytes: Vec<u8>,
    pub flags: u32,
}

impl Message {
    /// Has the host make `sendmsg` or `recvmsg`. Gives the count, and the message afterwards.
    pub fn pass(
        &self,
        host_call: &mut HostCall,
        [number, fd, flags]: [u32; 3],
    ) -> Result<(u64, Self), Failure> {
        let name_at = size_of::<Header>() + size_of::<[u64; 2]>();
        let control_at = name_at + address::LONGEST;
        let bytes_at = control_at + self.control.len();
        let at = |offset: usize| SCRATCH + offset as u64;
        let header = Header {
            name: if self.name.is_empty() { 0 } else { at(name_at) },
            name_length: self.name.len() as u32,
            pieces: at(size_of::<Header>()),
            piece_count: 1,
            control: at(control_at),
            control_length: self.control.len() as u64,
            ..Header::default()
        };
        let mut all =
            [header.as_bytes(), [at(bytes_at), self.bytes.len() as u64].as_bytes(), &self.name]
                .concat();
        all.resize(control_at, 0);
        all.extend([&self.control[..], &self.bytes].concat());
        let count = host_call
            .forward_with(&call_of(number, &[fd.into(), SCRATCH, flags.into()]), &mut all)?;
        let (header, _) = Header::read_from_prefix(&all).expect("it is at the start");
        let part = |start: usize, length: u64, old: &[u8]| {
            all[start..][..old.len().min(length as usize)].into()
        };
        let (name, bytes) = (
            part(name_at, header.name_length.into(), &self.name),
            part(bytes_at, count, &self.bytes),
        );
        Ok((
            count,
            Self {
                name,
                control: part(control_at, header.control_length, &self.control),
                bytes,
                flags: header.flags,
            },
        ))
    }
}

pub fn unsupported(errno: Errno, what: &str) -> Failure {
    Failure::unsupported(errno, [what, " on an encrypted socket"].concat())
}

pub fn transfer(
    cx: &Caller,
    call: &Call,
    header: &Header,
    flags: u32,
) -> Result<Transfer, Failure> {
    let mut transfer = match call.number as u32 {
        _ if flags & MSG_OOB != 0 => return Err(unsupported(Errno::EOPNOTSUPP, "MSG_OOB")),
        __NR_sendto | __NR_recvfrom => Transfer::single(cx.memory, call.args[1], call.args[2])?,
        _ if header.piece_count > UIO_MAXIOV.into() => return Err(Errno::EMSGSIZE.into()),
        _ => Transfer::vector(cx.memory, header.pieces, header.piece_count)?,
    };
    transfer.message_flags = flags;
    Ok(transfer)
}

/// `sendmmsg` and `recvmmsg`. Linux looks at the latter's timeout only after each message.
pub fn each(
    host_call: &mut HostCall,
    call: &Call,
    serve: impl Fn(&mut HostCall, &Call) -> SysResult,
) -> SysResult {
    let (cx, [fd, list, count, mut flags, limit, _]) = (host_call.cx, call.args);
    let sends = call.number == __NR_sendmmsg.into();
    let now = || {
        let mut time = [0i64; 2];
        syscall!(cx.host, __NR_clock_gettime, CLOCK_MONOTONIC, time.as_mut_bytes())
            .map(|_| nanoseconds(time))
    };
    let time =
        (!sends && limit != 0).then(|| cx.memory.read_value(limit).map(nanoseconds)).transpose()?;
    let deadline = time.map(|time| now().map(|now| now + time)).transpose()?;
    for index in 0..u64::from(count as u32).min(UIO_MAXIOV.into()) {
        let at = list.wrapping_add(index * LISTED_SIZE);
        let one = call_of(
            if sends { __NR_sendmsg } else { __NR_recvmsg },
            &[fd, at, flags & !u64::from(MSG_WAITFORONE)],
        );
        let length = match serve(host_call, &one) {
            Ok(length) => length,
            Err(failure) if index == 0 || matches!(failure, Failure::HostLied(_)) => {
                return Err(failure);
            }
            Err(_) => return Ok(index),
        };
        host_call.screen.inspect(|screen| screen.count_message(sends, length));
        cx.memory.write_value(at + size_of::<Header>() as u64, &(length as u32))?;
        if flags as u32 & MSG_WAITFORONE != 0 && !sends {
            flags |= u64::from(MSG_DONTWAIT);
        }
        if let Some(deadline) = deadline {
            let left = (deadline - now()?).max(0);
            cx.memory.write_value(limit, &[(left / SECOND) as i64, (left % SECOND) as i64])?;
            if left == 0 {
                return Ok(index + 1);
            }
        }
    }
    Ok(u64::from(count as u32).min(UIO_MAXIOV.into()))
}

fn nanoseconds([seconds, rest]: [i64; 2]) -> i128 {
    i128::from(seconds) * SECOND + i128::from(rest)
}
