//! The enclave half: copy the arguments out, call the host, copy the results in, check them.
//!
//! Whatever is checked is read once, into the enclave, and that copy is what is used.

mod buffers;
mod control;
mod mounts;
mod readiness;
mod results;
mod sockets;
mod structures;
mod tailed;

pub use control::descriptors_sent;
pub use sockets::MAX_ANCILLARY;
pub use tailed::DUPLICATE_SIZE;

use crate::shape::{Arg, Buffer, Direction, Layout, Measure, Signature, Tailed, Unknown};
use crate::watches::{Interest, Target};
use crate::wire::{FAULT, FIRST_OFFSET, PAGE_SIZE};
use crate::{Action, Call, Errno, Failure, Guest, Interruption, Lie, Row, row};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::AT_FDCWD;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Has the host make a call whose row is forwarded, or emulated with the host's assistance.
pub fn forward(guest: &mut impl Guest, call: &Call) -> Result<u64, Failure> {
    let Some(row) = row(call.number) else {
        return Err(unsupported(Errno::ENOSYS, format_args!("syscall {}", call.number)));
    };
    if !row.reaches_host() {
        let errno =
            if let Action::Refuse { errno, .. } = row.action { errno } else { Errno::ENOSYS };
        return Err(unsupported(errno, format_args!("{}", row.name)));
    }
    match &row.signature(call) {
        Ok(signature) => Stage::new(guest, row, call, signature).run(signature),
        &Err(Unknown { errno, level, command }) => {
            row.descriptors(call).try_for_each(|fd| guest.check_descriptor(fd))?;
            Err(match level {
                Some(level) => unsupported(errno, format_args!("{} {level}:{command}", row.name)),
                None => unsupported(errno, format_args!("{} {command:#x}", row.name)),
            })
        }
    }
}

fn unsupported(errno: Errno, what: core::fmt::Arguments) -> Failure {
    Failure::Unsupported { errno, what: format!("{what}") }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Lie> {
    if holds { Ok(()) } else { Err(Lie::new(otherwise)) }
}

/// A range of the program's memory, and its stand-in in the parameter buffer.
#[derive(Clone, Copy)]
struct Slot {
    address: u64,
    offset: u64,
    len: u64,
}

impl Slot {
    fn is_staged(self) -> bool {
        self.offset >= FIRST_OFFSET
    }
}

/// What an argument leaves to do once the host has answered.
enum Pending {
    Nothing,
    Structure(Slot, Arg),
    Updated(Slot, &'static Layout, [u8; 16]),
    Interfaces {
        list: Slot,
        entries: Slot,
    },
    Buffer(Slot, Buffer),
    /// With what the program had there that the host was told of.
    Tailed(Slot, Tailed, Vec<u8>),
    Pieces(Vec<Slot>),
    Measured {
        value: Slot,
        length: Slot,
        offered: u32,
        measure: Measure,
    },
    Message(Direction, sockets::Message),
    Messages(Direction, Vec<sockets::Message>),
    PollFds(Slot, Vec<readiness::PollFd>),
    FdSet(Slot, Vec<u64>),
    Watch(Target, Option<Interest>),
}

/// One call on its way through the parameter buffer.
struct Stage<'a, G> {
    guest: &'a mut G,
    row: &'static Row,
    call: &'a Call,
    request: Call,
    /// The first free offset.
    free: u64,
    /// The largest count that the call can return.
    most: u64,
    /// How many descriptors the reply marks as ready.
    ready: u64,
    /// Whether the request holds a pointer on which Linux would fault.
    may_fault: bool,
}

impl<'a, G: Guest> Stage<'a, G> {
    fn new(guest: &'a mut G, row: &'static Row, call: &'a Call, signature: &Signature) -> Self {
        let args = core::array::from_fn(|at| signature.args[at].number(call.args[at]));
        let request = Call { number: call.number, args };
        Self { guest, row, call, request, free: FIRST_OFFSET, most: 0, ready: 0, may_fault: false }
    }

    fn run(mut self, signature: &Signature) -> Result<u64, Failure> {
        // Most calls leave nothing to do, and only in this form does that cost nothing.
        let mut pending = [const { None }; 6];
        for (at, &arg) in signature.args.iter().enumerate().filter(|(_, arg)| !arg.is_plain()) {
            match self.stage(at, arg)? {
                Pending::Nothing => {}
                left => pending[at] = Some(left),
            }
        }
        self.spare_own_descriptors(signature.returns);

        let mut reply = match self.release_descriptors(signature.returns) {
            true => Ok(self.guest.call_host_to_end(&self.request)),
            false => self.guest.call_host(&self.request),
        };
        if reply == Err(Interruption::NotBegun)
            && let Some(at) = self.timeout_of_wait(signature)
        {
            reply = Ok(self.look_once(at, signature.args[at])?);
        }
        if let Some(Pending::Watch(target, interest)) = pending[3] {
            self.guest.with_watches(|watches| watches.settle(target, interest, reply == Ok(0)));
        }
        let mut outcome = self.screen(signature.returns, reply?)?;
        for pending in pending.iter().flatten() {
            outcome = self.collect(pending, outcome)?;
        }
        self.check_ready(signature.returns, outcome)?;
        Ok(outcome?)
    }

    #[inline]
    fn stage(&mut self, at: usize, arg: Arg) -> Result<Pending, Failure> {
        let register = self.call.args[at];
        let fd = register as i32;
        match arg {
            Arg::Unused | Arg::Int | Arg::Uint | Arg::Long | Arg::Size | Arg::Hex => {}
            Arg::Mode | Arg::Named(_) | Arg::Length => {}
            Arg::Fd => self.guest.check_descriptor(fd)?,
            Arg::DirFd if fd == AT_FDCWD || self.guest.check_descriptor(fd).is_ok() => {}
            Arg::DirFd => self.request.args[at] = u64::MAX,
            Arg::TargetFd if (0..self.guest.descriptor_limit()).contains(&fd) => {}
            Arg::TargetFd => return Err(Errno::EBADF.into()),
            Arg::Path => self.request.args[at] = self.stage_path(register)?,
            Arg::Text(most) => self.request.args[at] = self.stage_text(register, most)?,
            Arg::In(layout) | Arg::InOut(layout) | Arg::Updated(layout) => {
                return self.stage_input(at, arg, layout);
            }
            Arg::Out(layout) | Arg::OutIfAny(layout) | Arg::OutIfInterrupted(layout) => {
                return self.stage_output(at, arg, layout);
            }
            Arg::SignalEvent => return self.stage_signal_event(at, arg),
            Arg::Interfaces => return self.stage_interfaces(at),
            Arg::Attribute(direction) => return self.stage_attribute(at, direction),
            Arg::Tailed(kind) => return self.stage_tailed(at, kind),
            Arg::Filter => self.stage_filter(at)?,
            Arg::Buffer(direction, buffer) => return self.stage_buffer(at, direction, buffer),
            Arg::Vector(direction, count) => return self.stage_vector(at, direction, count.into()),
            Arg::Measured(measure) => return self.stage_measured(at, measure),
            Arg::Message(direction) => return self.stage_message(at, direction),
            Arg::Messages(direction) => return self.stage_messages(at, direction),
            Arg::PollFds => return self.stage_poll(at),
            Arg::FdCount => self.request.args[at] = self.fd_count(fd)?,
            Arg::FdSet => return self.stage_fd_set(at),
            Arg::Watch => return self.stage_watch(at),
            Arg::WaitMask => self.wait_under(register, self.call.args[at + 1])?,
            Arg::WaitMaskPair if register == 0 => {}
            Arg::WaitMaskPair => {
                let [mask, size] = self.guest.read_value(register)?;
                self.wait_under(mask, size)?;
            }
        }
        Ok(Pending::Nothing)
    }

    /// Copies one argument's results in. Returns the outcome of the call, which this can change.
    fn collect(&mut self, pending: &Pending, outcome: Outcome) -> Result<Outcome, Failure> {
        match (pending, outcome) {
            (&Pending::Structure(slot, arg), _) => self.collect_structure(slot, arg, outcome)?,
            (Pending::Updated(slot, layout, sent), _) => {
                self.collect_update(*slot, layout, sent)?
            }
            (&Pending::Interfaces { list, entries }, Ok(_)) => {
                self.collect_interfaces(list, entries)?
            }
            (&Pending::Buffer(slot, buffer), Ok(count)) => {
                return self.collect_buffer(slot, buffer, count).map(Ok);
            }
            (Pending::Tailed(slot, kind, sent), _) => {
                self.collect_tailed(*slot, *kind, sent, outcome)?
            }
            (Pending::Pieces(pieces), Ok(count)) => self.scatter(pieces, count)?,
            (&Pending::Measured { value, length, offered, measure }, _) => {
                self.collect_measured(value, length, offered, measure, outcome)?;
            }
            (Pending::Message(Direction::FromHost, message), Ok(count)) => {
                self.collect_message(message, count)?;
            }
            (Pending::Messages(direction, messages), Ok(count)) => {
                self.collect_messages(*direction, &messages[..count as usize])?;
            }
            (Pending::PollFds(slot, asked), Ok(_) | Err(Errno::EINTR)) => {
                self.collect_poll(*slot, asked)?;
            }
            (Pending::FdSet(slot, asked), Ok(_)) => self.collect_fd_set(*slot, asked)?,
            _ => {}
        }
        Ok(outcome)
    }

    /// Takes `len` bytes of the buffer to stand for those at `address`.
    fn reserve(&mut self, address: u64, len: u64) -> Result<Slot, Errno> {
        // O_DIRECT needs the copy to be aligned as the original is.
        let alignment = [PAGE_SIZE, 512]
            .into_iter()
            .find(|&block| address != 0 && len != 0 && (address | len).is_multiple_of(block));
        let offset = match alignment {
            Some(block) => self.free.next_multiple_of(block),
            // Bulk data is copied fastest from the start of a cache line.
            None if len >= PAGE_SIZE => self.free.next_multiple_of(512) + 64,
            None => self.free.next_multiple_of(8),
        };
        // The host wants a page to spare after each string and structure.
        if offset.saturating_add(len).saturating_add(PAGE_SIZE) > self.guest.capacity() {
            return Err(Errno::ENOMEM);
        }
        self.free = offset + len;
        Ok(Slot { address, offset, len })
    }

    /// Stands for a null or unusable pointer.
    fn faulting(&mut self, address: u64) -> Slot {
        self.may_fault = true;
        Slot { address, offset: if address == 0 { 0 } else { FAULT }, len: 0 }
    }

    /// Room for the host to write in, if the program could take it all.
    fn reserve_writable(&mut self, address: u64, len: u64) -> Result<Slot, Errno> {
        if address == 0 || self.guest.writable(address, len) < len {
            return Ok(self.faulting(address));
        }
        self.reserve(address, len)
    }

    /// Puts a value that the enclave has made into the buffer.
    fn send<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<u64, Errno> {
        let offset = self.reserve(0, size_of_val(value) as u64)?.offset;
        self.guest.put(offset, value.as_bytes());
        Ok(offset)
    }

    fn fetch<T: FromBytes + IntoBytes>(&mut self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.guest.get(offset, value.as_mut_bytes());
        value
    }

    fn fetch_array<T: FromBytes + IntoBytes + Clone>(&mut self, offset: u64, count: u64) -> Vec<T> {
        let mut array = alloc::vec![T::new_zeroed(); count as usize];
        self.guest.get(offset, array.as_mut_bytes());
        array
    }

    fn read_array<T: FromBytes + IntoBytes>(
        &self,
        address: u64,
        count: u64,
    ) -> Result<Vec<T>, Errno> {
        let mut array = Vec::new();
        array.try_reserve_exact(count as usize).map_err(|_| Errno::ENOMEM)?;
        array.resize_with(count as usize, T::new_zeroed);
        if count != 0 {
            self.guest.read(address, array.as_mut_bytes())?;
        }
        Ok(array)
    }

    fn stage_path(&mut self, address: u64) -> Result<u64, Errno> {
        if address == 0 {
            return Ok(self.faulting(0).offset);
        }
        let path = self.guest.path(address)?;
        self.send_string(&path)
    }

    fn stage_text(&mut self, address: u64, most: u16) -> Result<u64, Errno> {
        let text = match self.guest.read_c_string(address, usize::from(most) - 1) {
            // Linux has seen enough by then to cut the string short or to fail.
            Err(Errno::ENAMETOOLONG) => self.read_array(address, most.into()),
            other => other,
        };
        match text {
            Ok(text) => self.send_string(&text),
            Err(_) => Ok(self.faulting(address).offset),
        }
    }

    fn send_string(&mut self, text: &[u8]) -> Result<u64, Errno> {
        let offset = self.reserve(0, text.len() as u64 + 1)?.offset;
        self.guest.put(offset, text);
        self.guest.put(offset + text.len() as u64, &[0]);
        Ok(offset)
    }
}

/// What the program gets.
type Outcome = Result<u64, Errno>;
