//! Counted buffers and vectors of them. Bulk data moves straight between the program's memory and
//! the parameter buffer.

use super::{Pending, Slot, Stage, require};
use crate::layouts::clear_after_nul;
use crate::shape::{Arg, Buffer, Content, Direction, Limit};
use crate::wire::{FAULT, MAX_PIECES, MAX_RW_COUNT, Piece, field};
use crate::{Errno, Failure, Guest, Lie};
use alloc::vec::Vec;
use linux_raw_sys::net::MSG_TRUNC;

/// Linux rejects a range that ends above this before it looks at any page.
const USER_END: u64 = 1 << 47;

/// A vector in the parameter buffer.
pub(super) struct Vector {
    pub offset: u64,
    pub count: u64,
    /// The pieces that the host writes to.
    pub slots: Vec<Slot>,
    /// The most bytes that can be transferred.
    pub most: u64,
}

fn check_range(address: u64, len: u64) -> Result<(), Errno> {
    if address.saturating_add(len) <= USER_END { Ok(()) } else { Err(Errno::EFAULT) }
}

impl<G: Guest> Stage<'_, G> {
    fn accessible(&self, direction: Direction, address: u64, len: u64) -> u64 {
        match direction {
            Direction::ToHost => self.guest.readable(address, len),
            Direction::FromHost => self.guest.writable(address, len),
        }
    }

    /// Stages a range that is known to be accessible.
    fn stage_accessible(
        &mut self,
        direction: Direction,
        address: u64,
        len: u64,
    ) -> Result<Slot, Errno> {
        let slot = self.reserve(address, len)?;
        if direction == Direction::ToHost && len != 0 {
            self.guest.copy_out(slot.offset, address, len)?;
        }
        Ok(slot)
    }

    /// Stages all of a range, or none of it.
    pub(super) fn stage_bytes(
        &mut self,
        direction: Direction,
        address: u64,
        len: u64,
    ) -> Result<Slot, Errno> {
        if address == 0 || self.accessible(direction, address, len) < len {
            return Ok(self.faulting(address));
        }
        self.stage_accessible(direction, address, len)
    }

    pub(super) fn stage_buffer(
        &mut self,
        at: usize,
        direction: Direction,
        buffer: Buffer,
    ) -> Result<Pending, Failure> {
        let (address, count_at) = (self.call.args[at], usize::from(buffer.count));
        let asked = self.request.args[count_at];
        let is_signed = matches!(self.row.base.args[count_at], Arg::Int | Arg::Long);
        let mut count = match buffer.limit {
            Limit::Clamp(most) if !is_signed || asked as i64 >= 0 => asked.min(most.into()),
            Limit::Reject(most) if asked <= most.into() => asked,
            _ => {
                self.request.args[at] = self.faulting(address).offset;
                return Ok(Pending::Nothing);
            }
        };

        let len = buffer.size(count);
        let usable = self.accessible(direction, address, len);
        if let Content::Stream(with_vector) = buffer.content {
            check_range(address, asked)?;
            if (1..len).contains(&usable) {
                // Whether a bad page means a short count or EFAULT depends on the kind of file.
                self.request.number = with_vector.into();
                let vector = self.stage_pieces(direction, &mut [Piece { start: address, len }])?;
                return Ok(self.pass_vector(at, count_at, vector));
            }
        }
        let slot = match (direction, buffer.content) {
            _ if address == 0 || (usable == 0 && len != 0) => self.faulting(address),
            (Direction::ToHost, _) if usable < len => self.faulting(address),
            (Direction::ToHost, Content::SocketAddress) => {
                self.stage_address(address, len).inspect(|slot| count = slot.len)?
            }
            // What the host hands over is gone from it, so ask for no more than fits.
            (Direction::FromHost, Content::Packet | Content::Entries(_) | Content::EpollEvents) => {
                count = (usable / u64::from(buffer.unit)).max(count.min(1));
                self.reserve(address, buffer.size(count))?
            }
            _ => self.stage_accessible(direction, address, len)?,
        };
        (self.request.args[at], self.request.args[count_at]) = (slot.offset, count);

        if direction == Direction::ToHost {
            // A socket address comes after the data that the result counts.
            if buffer.content != Content::SocketAddress {
                self.most = count;
            }
            return Ok(Pending::Nothing);
        }
        self.most = match buffer.content {
            Content::Queryable | Content::Strings if count == 0 => i32::MAX as u64,
            Content::IfRoom | Content::CStringIfRoom => i32::MAX as u64,
            Content::Packet if self.request.args[count_at + 1] as u32 & MSG_TRUNC != 0 => {
                MAX_RW_COUNT
            }
            _ if slot.is_staged() => count,
            _ => 0,
        };
        if slot.len == 0 {
            return Ok(Pending::Nothing);
        }
        if buffer.content == Content::Whole {
            self.guest.put(slot.offset, &alloc::vec![0; len as usize]);
        }
        Ok(Pending::Buffer(slot, buffer))
    }

    /// Returns the count that the program gets.
    pub(super) fn collect_buffer(
        &mut self,
        slot: Slot,
        buffer: Buffer,
        count: u64,
    ) -> Result<u64, Failure> {
        let len = buffer.size(count).min(slot.len);
        match buffer.content {
            Content::EpollEvents => return self.collect_events(slot, count),
            Content::Whole | Content::Semaphores => {
                self.guest.copy_in(slot.address, slot.offset, slot.len)?
            }
            Content::Mount => self.collect_mount(slot)?,
            Content::IfRoom | Content::CStringIfRoom if count > slot.len => {}
            Content::CString | Content::CStringIfRoom if len == 0 => {
                return Err(Lie::new("a string without its end").into());
            }
            _ if len == 0 => {}
            Content::CString | Content::CStringIfRoom | Content::Strings | Content::Entries(_) => {
                let mut bytes = self.fetch_array(slot.offset, len);
                match buffer.content {
                    Content::Entries(name_at) => check_entries(&mut bytes, name_at.into())?,
                    _ => require(bytes.ends_with(&[0]), "a string without its end")?,
                }
                self.guest.write(slot.address, &bytes)?;
            }
            _ => self.guest.copy_in(slot.address, slot.offset, len)?,
        }
        Ok(count)
    }

    pub(super) fn stage_vector(
        &mut self,
        at: usize,
        direction: Direction,
        count_at: usize,
    ) -> Result<Pending, Failure> {
        let count = self.request.args[count_at];
        if count > MAX_PIECES {
            return Err(Errno::EINVAL.into());
        }
        let mut pieces = self.read_array(self.call.args[at], count)?;
        let vector = self.stage_pieces(direction, &mut pieces)?;
        Ok(self.pass_vector(at, count_at, vector))
    }

    fn pass_vector(&mut self, at: usize, count_at: usize, vector: Vector) -> Pending {
        (self.request.args[at], self.request.args[count_at]) = (vector.offset, vector.count);
        self.most = vector.most;
        Pending::Pieces(vector.slots)
    }

    /// Stages the pieces up to the first bad page, and one faulting piece for all that follows.
    pub(super) fn stage_pieces(
        &mut self,
        direction: Direction,
        pieces: &mut [Piece],
    ) -> Result<Vector, Errno> {
        if pieces.iter().any(|piece| (piece.len as i64) < 0) {
            return Err(Errno::EINVAL);
        }
        let mut total = 0;
        for piece in &mut *pieces {
            piece.len = piece.len.min(MAX_RW_COUNT - total);
            check_range(piece.start, piece.len)?;
            total += piece.len;
        }

        let room = (pieces.len() + 1) * size_of::<Piece>();
        let offset = self.reserve(0, room as u64)?.offset;
        let mut vector = Vector { offset, count: 0, slots: Vec::new(), most: 0 };
        let mut push = |guest: &mut G, start, len| {
            if vector.count < MAX_PIECES {
                let at = offset + vector.count * size_of::<Piece>() as u64;
                guest.put(at, zerocopy::IntoBytes::as_bytes(&Piece { start, len }));
                vector.count += 1;
            }
        };
        for piece in pieces {
            let usable = self.accessible(direction, piece.start, piece.len);
            let slot = self.stage_accessible(direction, piece.start, usable)?;
            if usable != 0 || piece.len == 0 {
                push(self.guest, slot.offset, usable);
            }
            vector.most += usable;
            if direction == Direction::FromHost {
                vector.slots.push(slot);
            }
            if usable < piece.len {
                self.may_fault = true;
                push(self.guest, FAULT, total - vector.most);
                break;
            }
        }
        // /dev/null takes bytes without reading them.
        if direction == Direction::ToHost {
            vector.most = total;
        }
        Ok(vector)
    }

    pub(super) fn scatter(&mut self, slots: &[Slot], mut count: u64) -> Result<(), Errno> {
        for slot in slots {
            let len = slot.len.min(count);
            if len != 0 {
                self.guest.copy_in(slot.address, slot.offset, len)?;
            }
            count -= len;
        }
        Ok(())
    }
}

/// Checks a run of directory entries, and clears the padding that Linux does not write.
fn check_entries(mut bytes: &mut [u8], name_at: usize) -> Result<(), Lie> {
    const LENGTH_AT: usize = 16;
    const SHORTEST: usize = 24;
    while !bytes.is_empty() {
        let len = if bytes.len() < SHORTEST { 0 } else { field::<u16>(bytes, LENGTH_AT).into() };
        let fits = (SHORTEST..=bytes.len()).contains(&len) && len.is_multiple_of(8);
        require(fits, "a directory entry of a wrong length")?;
        let (entry, rest) = bytes.split_at_mut(len);
        // The older form has its type after the name instead of before it.
        let name = &mut entry[name_at..][..len - 19];
        clear_after_nul(name);
        let is_name = name[0] != 0 && name.ends_with(&[0]) && !name.contains(&b'/');
        require(is_name, "a directory entry with an impossible name")?;
        bytes = rest;
    }
    Ok(())
}
