//! A call as one line of text, in the manner of `strace`.

use crate::layouts::MAX_SIZE;
use crate::shape::{Arg, Content, Direction, Layout, Measure, Returns, Signature};
use crate::wire::{Header, Piece, field};
use crate::{Action, Call, Errno, ProgramMemory, names, row};
use alloc::string::String;
use core::fmt::Write;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use linux_raw_sys::general::{AT_FDCWD, PATH_MAX};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use zerocopy::IntoBytes;

const SHOWN_BYTES: u64 = 32;
const SHOWN_ELEMENTS: u64 = 4;

/// The line for a call that returned `result`, or for one that has not returned.
pub fn call(memory: &impl ProgramMemory, call: &Call, result: Option<i64>) -> String {
    let row = row(call.number);
    let raw = Signature { args: [Arg::Hex; 6], returns: Returns::Raw };
    let signature = row.map_or(raw, |row| row.signature(call).map_or(row.base, |it| *it));
    let outcome = result.map(Errno::from_result);
    let done = outcome.and_then(Result::ok);
    let mut line = Line { memory, call, signature, done, text: String::new() };

    match row {
        Some(row) => line.put(format_args!("{}(", row.name)),
        None => line.put(format_args!("syscall_{}(", call.number)),
    }
    let used = signature.args.iter().rposition(|arg| !matches!(arg, Arg::Unused));
    match used {
        Some(last) => (0..=last).for_each(|at| line.argument(at)),
        None if row.is_some_and(|row| matches!(row.action, Action::Refuse { .. })) => {
            line.put("...")
        }
        None => {}
    }
    match (outcome, signature.returns) {
        (None, _) => line.put(") = ?"),
        (Some(Err(errno)), _) => line.put(format_args!(") = -1 {errno}")),
        (Some(Ok(value)), Returns::Address) => line.put(format_args!(") = {value:#x}")),
        (Some(Ok(value)), _) => line.put(format_args!(") = {}", value as i64)),
    }
    line.text
}

struct Line<'a, M> {
    memory: &'a M,
    call: &'a Call,
    signature: Signature,
    /// The result, if the call has succeeded.
    done: Option<u64>,
    text: String,
}

/// A value that cannot be decoded is shown as its address.
type Shown = Result<(), Errno>;
const OPAQUE: Shown = Err(Errno::EINVAL);

impl<M: ProgramMemory> Line<'_, M> {
    fn put(&mut self, text: impl core::fmt::Display) {
        write!(self.text, "{text}").expect("a string takes any text");
    }

    fn number(&self, at: usize) -> u64 {
        self.signature.args[at].number(self.call.args[at])
    }

    fn argument(&mut self, at: usize) {
        if at != 0 {
            self.put(", ");
        }
        let (register, number) = (self.call.args[at], self.number(at));
        match self.signature.args[at] {
            Arg::DirFd if number as i32 == AT_FDCWD => self.put("AT_FDCWD"),
            Arg::Int | Arg::Long | Arg::Fd | Arg::DirFd | Arg::TargetFd | Arg::FdCount => {
                self.put(number as i64);
            }
            Arg::Unused | Arg::Uint | Arg::Size => self.put(number),
            Arg::Hex if number == 0 => self.put(0),
            Arg::Mode => self.put(format_args!("0{number:02o}")),
            Arg::Named(names) => self.named(names, number as u32),
            _ if register == 0 => self.put("NULL"),
            shape => {
                let start = self.text.len();
                if self.pointee(at, shape, register).is_err() {
                    self.text.truncate(start);
                    self.put(format_args!("{register:#x}"));
                }
            }
        }
    }

    fn named(&mut self, names: &names::Names, number: u32) {
        names.write(&mut self.text, number).expect("a string takes any text");
    }

    fn pointee(&mut self, at: usize, shape: Arg, address: u64) -> Shown {
        match (shape, self.done) {
            (Arg::Path | Arg::Text(_), _) => {
                let text = self.memory.read_c_string(address, PATH_MAX as usize)?;
                self.quoted(&text);
                Ok(())
            }
            (Arg::In(layout) | Arg::InOut(layout) | Arg::Updated(layout), _)
            | (Arg::Out(layout), Some(_))
            | (Arg::OutIfAny(layout), Some(1..)) => self.structure(layout, address),
            (Arg::Length, _) => self.structure(&crate::layouts::INT, address),
            (Arg::Buffer(direction, buffer), _) => {
                let len = self.transferred(direction, self.number(buffer.count.into()))?;
                match buffer.content {
                    Content::SocketAddress => self.socket_address(address, len),
                    Content::CString => self.pointee(at, Arg::Path, address),
                    Content::Entries(_) | Content::Whole => OPAQUE,
                    _ if buffer.size(1) == 1 => self.bytes(address, len),
                    _ => OPAQUE,
                }
            }
            (Arg::Vector(direction, count), _) => {
                self.vector(direction, address, self.number(count.into()))
            }
            (Arg::Message(direction), _) => {
                let mut header = Header::default();
                self.memory
                    .read(address, &mut header.as_mut_bytes()[..Header::MSGHDR_SIZE as usize])?;
                self.put("{msg_iov=");
                self.vector(direction, header.pieces, header.piece_count)?;
                self.put(format_args!(", msg_controllen={}}}", header.control_len));
                Ok(())
            }
            (Arg::Measured(Measure::SocketAddress), Some(_)) => {
                let len: u32 = self.memory.read_value(self.call.args[at + 1])?;
                self.socket_address(address, len.into())
            }
            (Arg::PollFds, _) => self.array(address, self.number(at + 1), 8, |line, entry| {
                let bytes: [u8; 8] = line.memory.read_value(entry)?;
                let (fd, events) = (field::<i32>(&bytes, 0), field::<u16>(&bytes, 4));
                line.put(format_args!("{{fd={fd}, events={events:#x}"));
                if line.done.is_some() {
                    line.put(format_args!(", revents={:#x}", field::<u16>(&bytes, 6)));
                }
                line.put("}");
                Ok(())
            }),
            _ => OPAQUE,
        }
    }

    /// How many of `len` bytes hold data.
    fn transferred(&self, direction: Direction, len: u64) -> Result<u64, Errno> {
        match direction {
            Direction::ToHost => Ok(len),
            Direction::FromHost => self.done.map(|count| count.min(len)).ok_or(Errno::EINVAL),
        }
    }

    fn quoted(&mut self, bytes: &[u8]) {
        self.put(format_args!("\"{}\"", bytes.escape_ascii()));
    }

    fn bytes(&mut self, address: u64, len: u64) -> Shown {
        let shown = &mut [0; SHOWN_BYTES as usize][..len.min(SHOWN_BYTES) as usize];
        self.memory.read(address, shown)?;
        self.quoted(shown);
        self.put(if len > SHOWN_BYTES { "..." } else { "" });
        Ok(())
    }

    fn array(
        &mut self,
        address: u64,
        count: u64,
        stride: u64,
        mut element: impl FnMut(&mut Self, u64) -> Shown,
    ) -> Shown {
        self.put("[");
        for index in 0..count.min(SHOWN_ELEMENTS) {
            self.put(if index == 0 { "" } else { ", " });
            element(self, address.saturating_add(index * stride))?;
        }
        self.put(if count > SHOWN_ELEMENTS { ", ...]" } else { "]" });
        Ok(())
    }

    fn vector(&mut self, direction: Direction, address: u64, count: u64) -> Shown {
        let mut left = self.transferred(direction, u64::MAX)?;
        self.array(address, count, size_of::<Piece>() as u64, |line, address| {
            let piece: Piece = line.memory.read_value(address)?;
            let len = piece.len.min(left);
            left -= len;
            line.bytes(piece.start, len)
        })
    }

    fn structure(&mut self, layout: &Layout, address: u64) -> Shown {
        let bytes = &mut [0; MAX_SIZE][..layout.size];
        self.memory.read(address, bytes)?;
        let Some(&(first, ..)) = layout.fields.first() else { return OPAQUE };
        self.put(if first.is_empty() { "[" } else { "{" });
        for (index, &(name, at, size)) in layout.fields.iter().enumerate() {
            let value = match size {
                1 => field::<u8>(bytes, at).into(),
                2 => field::<u16>(bytes, at).into(),
                4 => field::<i32>(bytes, at).into(),
                _ => field::<i64>(bytes, at),
            };
            self.put(if index == 0 { "" } else { ", " });
            match name {
                "" => self.put(value),
                "st_mode" => self.put(format_args!("{name}=0{value:o}")),
                _ => self.put(format_args!("{name}={value}")),
            }
        }
        self.put(if first.is_empty() { "]" } else { "}" });
        Ok(())
    }

    fn socket_address(&mut self, address: u64, len: u64) -> Shown {
        let mut bytes = [0; 128];
        let len = len.clamp(2, 128) as usize;
        self.memory.read(address, &mut bytes[..len])?;
        let family = field::<u16>(&bytes, 0).into();
        let port = u16::from_be(field(&bytes, 2));
        self.put("{");
        self.named(&names::FAMILY, family);
        match family {
            AF_INET => {
                let host = Ipv4Addr::from(field::<[u8; 4]>(&bytes, 4));
                self.put(format_args!(", {}", SocketAddr::from((host, port))));
            }
            AF_INET6 => {
                let host = Ipv6Addr::from(field::<[u8; 16]>(&bytes, 8));
                self.put(format_args!(", {}", SocketAddr::from((host, port))));
            }
            AF_UNIX => {
                // An abstract name starts with a NUL and may hold more.
                let name = &bytes[2..len];
                let end = name.iter().position(|&byte| byte == 0).filter(|&end| end != 0);
                self.put(", ");
                self.quoted(&name[..end.unwrap_or(name.len())]);
            }
            _ => {}
        }
        self.put("}");
        Ok(())
    }
}
