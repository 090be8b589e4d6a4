//! Socket addresses, option values and messages.

use super::{Outcome, Pending, Slot, Stage, buffers::Vector, require};
use crate::layouts::clear_after_nul;
use crate::shape::{Direction, Measure};
use crate::wire::{Header, MAX_PIECES, MAX_RW_COUNT, field};
use crate::{Errno, Failure, Guest};
use alloc::vec::Vec;
use core::mem::offset_of;
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, MSG_TRUNC};
use zerocopy::IntoBytes;

/// The size of `struct sockaddr_storage`.
const MAX_ADDRESS: u32 = 128;
const UNIX_ADDRESS: usize = 110;
/// More than any option's value or any message's control data holds.
pub const MAX_ANCILLARY: u32 = 1 << 20;

pub(super) struct Message {
    header: Slot,
    name: Slot,
    vector: Vector,
    control: Slot,
}

fn family(address: &[u8]) -> Option<u32> {
    (address.len() >= 2).then(|| field::<u16>(address, 0).into())
}

impl<G: Guest> Stage<'_, G> {
    /// Sends an address without its padding, or whatever follows it in a larger structure.
    pub(super) fn stage_address(&mut self, address: u64, mut len: u64) -> Result<Slot, Errno> {
        let mut storage = [0; MAX_ADDRESS as usize];
        self.guest.read(address, &mut storage[..len as usize])?;
        let other_path = self.guest.screen_address(self.call.number, &storage[..len as usize])?;
        match family(&storage) {
            Some(AF_UNIX) if let Some(path) = other_path => {
                storage[2..].fill(0);
                let room = storage[2..UNIX_ADDRESS].get_mut(..path.len());
                room.ok_or(Errno::ENAMETOOLONG)?.copy_from_slice(&path);
                len = 2 + path.len() as u64;
            }
            Some(AF_UNIX) if storage[2] != 0 => clear_after_nul(&mut storage[2..]),
            Some(AF_INET) => storage[8..].fill(0),
            Some(AF_INET6) => storage[28..].fill(0),
            Some(AF_NETLINK) => {
                storage[2..4].fill(0);
                storage[12..].fill(0);
            }
            _ => {}
        }
        Ok(Slot { address, offset: self.send(&storage[..len as usize])?, len })
    }

    /// Copies in as much as fits of an address whose whole length is `len`.
    fn collect_address(&mut self, slot: Slot, len: u32) -> Result<(), Failure> {
        let wrong = "a socket address of a wrong length";
        require(len <= MAX_ADDRESS, wrong)?;
        let bytes = &mut [0; MAX_ADDRESS as usize][..slot.len.min(len.into()) as usize];
        if bytes.is_empty() {
            return Ok(());
        }
        self.guest.get(slot.offset, bytes);
        match family(bytes) {
            Some(AF_INET) => require(len == 16, wrong)?,
            Some(AF_INET6) => require(len == 28, wrong)?,
            // A path may fill `sun_path`, and Linux then adds a NUL.
            Some(AF_UNIX) => require(len <= 111, wrong)?,
            _ => {}
        }
        Ok(self.guest.write(slot.address, bytes)?)
    }

    pub(super) fn stage_measured(
        &mut self,
        at: usize,
        measure: Measure,
    ) -> Result<Pending, Failure> {
        let (address, length_address) = (self.call.args[at], self.call.args[at + 1]);
        let length = self.reserve_writable(length_address, 4)?;
        self.request.args[at + 1] = length.offset;
        if !length.is_staged() {
            self.request.args[at] = self.faulting(address).offset;
            return Ok(Pending::Nothing);
        }
        let most = if measure == Measure::SocketAddress { MAX_ADDRESS } else { MAX_ANCILLARY };
        let offered = self.guest.read_value::<i32>(length_address)?.clamp(-1, most as i32);
        // Linux would open the descriptor, and tell only a part of its number.
        if measure == Measure::Descriptor && offered < 4 {
            return Err(Errno::EINVAL.into());
        }
        self.guest.put(length.offset, offered.as_bytes());
        // Linux minds a bad page only if it writes that far.
        let value = match u64::try_from(offered) {
            Ok(len) if self.guest.writable(address, 1) == 1 => self.reserve(address, len)?,
            _ => self.faulting(address),
        };
        self.request.args[at] = value.offset;
        Ok(Pending::Measured { value, length, offered: offered as u32, measure })
    }

    pub(super) fn collect_measured(
        &mut self,
        value: Slot,
        length: Slot,
        offered: u32,
        measure: Measure,
        outcome: Outcome,
    ) -> Result<(), Failure> {
        let len: u32 = self.fetch(length.offset);
        let is_untouched = len == offered && !(value.is_staged() && outcome.is_ok());
        if is_untouched || (outcome.is_err() && measure != Measure::Needed) {
            return Ok(());
        }
        let most = if measure == Measure::Written { value.len } else { MAX_ANCILLARY.into() };
        require(u64::from(len) <= most, "a length beyond the buffer")?;
        let written = value.len.min(len.into());
        if measure == Measure::SocketAddress {
            self.collect_address(value, len)?;
        } else if measure == Measure::Descriptor {
            require(len == 4 && value.is_staged(), "a descriptor of a wrong size")?;
            let fd: i32 = self.fetch(value.offset);
            self.guest.opened(fd, None)?;
            self.guest.write_value(value.address, &fd)?;
        } else if outcome.is_ok() && written != 0 {
            self.guest.copy_in(value.address, value.offset, written)?;
        }
        Ok(self.guest.write_value(length.address, &len)?)
    }

    pub(super) fn stage_message(
        &mut self,
        at: usize,
        direction: Direction,
    ) -> Result<Pending, Failure> {
        let offset = self.reserve(0, Header::SIZE)?.offset;
        let header = Slot { address: self.call.args[at], offset, len: Header::MSGHDR_SIZE };
        let message = self.stage_header(direction, header, self.request.args[at + 1] as u32)?;
        (self.request.args[at], self.most) = (offset, message.vector.most);
        Ok(Pending::Message(direction, message))
    }

    pub(super) fn stage_messages(
        &mut self,
        at: usize,
        direction: Direction,
    ) -> Result<Pending, Failure> {
        let count = self.request.args[at + 1].min(MAX_PIECES);
        let flags = self.request.args[at + 2] as u32;
        let first = self.reserve(0, count * Header::SIZE)?.offset;
        let mut messages = Vec::new();
        for distance in (0..count).map(|index| index * Header::SIZE) {
            let address = self.call.args[at].saturating_add(distance);
            let header = Slot { address, offset: first + distance, len: Header::SIZE };
            match self.stage_header(direction, header, flags) {
                Ok(message) => messages.push(message),
                Err(failure) if messages.is_empty() => return Err(failure),
                // As in Linux, the messages before a bad one go through.
                Err(_) => break,
            }
        }
        self.most = messages.len() as u64;
        (self.request.args[at], self.request.args[at + 1]) = (first, self.most);
        Ok(Pending::Messages(direction, messages))
    }

    fn stage_header(
        &mut self,
        direction: Direction,
        header: Slot,
        flags: u32,
    ) -> Result<Message, Failure> {
        let mut asked = Header::default();
        self.guest
            .read(header.address, &mut asked.as_mut_bytes()[..Header::MSGHDR_SIZE as usize])?;
        let name_len = match asked.name_len as i32 {
            _ if asked.name == 0 => 0,
            ..0 => return Err(Errno::EINVAL.into()),
            _ => asked.name_len.min(MAX_ADDRESS),
        };
        let name = match direction {
            Direction::ToHost if name_len == 0 => self.faulting(0),
            Direction::ToHost => self.stage_address(asked.name, name_len.into())?,
            Direction::FromHost => self.reserve_writable(asked.name, name_len.into())?,
        };

        if asked.piece_count > MAX_PIECES {
            return Err(Errno::EMSGSIZE.into());
        }
        let mut pieces = self.read_array(asked.pieces, asked.piece_count)?;
        let mut vector = self.stage_pieces(direction, &mut pieces)?;
        if direction == Direction::FromHost && flags & MSG_TRUNC != 0 {
            vector.most = MAX_RW_COUNT;
        }

        let control_len = asked.control_len.min(MAX_ANCILLARY.into());
        let control = match direction {
            Direction::ToHost => self.stage_control(asked.control, asked.control_len)?,
            Direction::FromHost => self.reserve_writable(asked.control, control_len)?,
        };

        let sent = Header {
            name: name.offset,
            name_len: if direction == Direction::ToHost { name.len as u32 } else { name_len },
            pieces: vector.offset,
            piece_count: vector.count,
            control: control.offset,
            control_len,
            // Only `sendmmsg` reads the flags, and only this one.
            flags: match (direction, header.len) {
                (Direction::ToHost, Header::SIZE) => asked.flags & linux_raw_sys::net::MSG_EOR,
                _ => 0,
            },
            ..Header::default()
        };
        self.guest.put(header.offset, sent.as_bytes());
        Ok(Message { header, name, vector, control })
    }

    pub(super) fn collect_message(&mut self, message: &Message, count: u64) -> Result<(), Failure> {
        let reply: Header = self.fetch(message.header.offset);
        let member = |offset: usize| message.header.address + offset as u64;
        // First, so that no descriptor goes unrecorded if a later copy faults.
        self.collect_control(message.control, reply.control_len)?;
        self.scatter(&message.vector.slots, count)?;
        if message.name.address != 0 {
            self.collect_address(message.name, reply.name_len)?;
            self.guest.write_value(member(offset_of!(Header, name_len)), &reply.name_len)?;
        }
        self.guest.write_value(member(offset_of!(Header, control_len)), &reply.control_len)?;
        Ok(self.guest.write_value(member(offset_of!(Header, flags)), &reply.flags)?)
    }

    pub(super) fn collect_messages(
        &mut self,
        direction: Direction,
        done: &[Message],
    ) -> Result<(), Failure> {
        for message in done {
            let count: u32 = self.fetch(message.header.offset + Header::MSGHDR_SIZE);
            require(u64::from(count) <= message.vector.most, "a message longer than its buffers")?;
            self.guest.count_message(direction != Direction::FromHost, count.into());
            if direction == Direction::FromHost {
                self.collect_message(message, count.into())?;
            }
            self.guest.write_value(message.header.address + Header::MSGHDR_SIZE, &count)?;
        }
        Ok(())
    }
}
