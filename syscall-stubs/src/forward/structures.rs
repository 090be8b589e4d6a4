//! Structures of fixed size, and the three that point to an array.

use super::{Outcome, Pending, Slot, Stage, require, unsupported};
use crate::layouts::{IFREQ_NAME, MAX_SIZE};
use crate::shape::{Arg, Buffer, Content, Direction, Layout, Role};
use crate::wire::{Attribute, List, PAGE_SIZE, field};
use crate::{Errno, Failure, Guest};

const IMPOSSIBLE: &str = "a structure with a value that is out of range";

impl<G: Guest> Stage<'_, G> {
    /// For SIGEV_THREAD, `mq_notify` takes a cookie, and a socket to which Linux is to send it.
    pub(super) fn stage_signal_event(&mut self, at: usize, arg: Arg) -> Result<Pending, Failure> {
        use linux_raw_sys::general::{__NR_mq_notify, SIGEV_THREAD};
        let [cookie, how] =
            self.guest.read_value::<[u64; 2]>(self.call.args[at]).unwrap_or_default();
        if self.call.number != __NR_mq_notify.into() || how >> 32 != SIGEV_THREAD.into() {
            return self.stage_input(at, arg, &crate::layouts::SIGEVENT);
        }
        let cookie: [u8; crate::layouts::COOKIE_SIZE] = self.guest.read_value(cookie)?;
        self.guest.check_descriptor(how as i32)?;
        let event = [self.send(&cookie)?, how, 0, 0, 0, 0, 0, 0];
        self.request.args[at] = self.send(&event)?;
        Ok(Pending::Nothing)
    }

    pub(super) fn stage_input(
        &mut self,
        at: usize,
        arg: Arg,
        layout: &'static Layout,
    ) -> Result<Pending, Failure> {
        let address = self.call.args[at];
        let bytes = &mut [0; MAX_SIZE][..layout.size];
        if address == 0 || self.guest.read(address, bytes).is_err() {
            self.request.args[at] = self.faulting(address).offset;
            return Ok(Pending::Nothing);
        }
        if !(layout.prepare)(bytes) {
            let name = self.row.name;
            return Err(unsupported(
                Errno::EINVAL,
                format_args!("{name} with this {}", layout.name),
            ));
        }
        if layout.role == Role::StartsWithFd {
            self.guest.check_descriptor(field(bytes, 0))?;
        }
        let slot = Slot { address, offset: self.send(bytes)?, len: layout.size as u64 };
        self.request.args[at] = slot.offset;
        Ok(match arg {
            Arg::InOut(_) => Pending::Structure(slot, arg),
            Arg::Updated(_) => {
                let mut sent = [0; 16];
                sent[..layout.size].copy_from_slice(bytes);
                Pending::Updated(slot, layout, sent)
            }
            _ => Pending::Nothing,
        })
    }

    pub(super) fn stage_output(
        &mut self,
        at: usize,
        arg: Arg,
        layout: &Layout,
    ) -> Result<Pending, Failure> {
        let slot = self.reserve_writable(self.call.args[at], layout.size as u64)?;
        self.request.args[at] = slot.offset;
        if !slot.is_staged() {
            return Ok(Pending::Nothing);
        }
        // Linux skips some fields, where the program would find bytes of an earlier call.
        self.guest.put(slot.offset, &[0; MAX_SIZE][..layout.size]);
        Ok(Pending::Structure(slot, arg))
    }

    pub(super) fn collect_structure(
        &mut self,
        slot: Slot,
        arg: Arg,
        outcome: Outcome,
    ) -> Result<(), Failure> {
        let ((Arg::Out(layout) | Arg::InOut(layout), Ok(_))
        | (Arg::OutIfAny(layout), Ok(1..))
        | (Arg::OutIfInterrupted(layout), Err(Errno::EINTR))) = (arg, outcome)
        else {
            return Ok(());
        };
        let bytes = &mut [0; MAX_SIZE][..layout.size];
        self.guest.get(slot.offset, bytes);
        require((layout.possible)(bytes), IMPOSSIBLE)?;
        if layout.role == Role::FreshFds {
            bytes.chunks(4).try_for_each(|fd| self.guest.opened(field(fd, 0), None))?;
        }
        if layout.role == Role::Lock {
            // The host has not been shown the bytes that Linux leaves as they are.
            if u32::from(field::<u16>(bytes, 0)) == linux_raw_sys::general::F_UNLCK {
                return Ok(self.guest.write(slot.address, &bytes[..2])?);
            }
            self.guest.write(slot.address + 8, &bytes[8..28])?;
            return Ok(self.guest.write(slot.address, &bytes[..4])?);
        }
        Ok(self.guest.write(slot.address, bytes)?)
    }

    pub(super) fn collect_update(
        &mut self,
        slot: Slot,
        layout: &Layout,
        sent: &[u8; 16],
    ) -> Result<(), Failure> {
        let bytes = &mut [0; 16][..layout.size];
        self.guest.get(slot.offset, bytes);
        if !sent.starts_with(bytes) {
            require((layout.possible)(bytes), IMPOSSIBLE)?;
            // Linux too lets a timeout lie in read-only memory.
            let _ = self.guest.write(slot.address, bytes);
        }
        Ok(())
    }

    pub(super) fn stage_filter(&mut self, at: usize) -> Result<(), Errno> {
        const INSTRUCTION_SIZE: u64 = 8;
        if self.request.args[at + 1] != size_of::<List>() as u64 {
            return Err(Errno::EINVAL);
        }
        let filter: List = self.guest.read_value(self.call.args[at])?;
        let count = u64::from(filter.count as u16);
        let code = self.stage_bytes(Direction::ToHost, filter.start, count * INSTRUCTION_SIZE)?;
        self.request.args[at] = self.send(&List { count, start: code.offset })?;
        Ok(())
    }

    pub(super) fn stage_attribute(
        &mut self,
        at: usize,
        direction: Direction,
    ) -> Result<Pending, Failure> {
        const KNOWN_SIZE: u64 = size_of::<Attribute>() as u64;
        const LONGEST_VALUE: u32 = 1 << 16;
        let bytes = match self.request.args[at + 1] {
            ..KNOWN_SIZE => return Err(Errno::EINVAL.into()),
            size @ ..=PAGE_SIZE => self.read_array::<u8>(self.call.args[at], size)?,
            _ => return Err(Errno::E2BIG.into()),
        };
        let asked: Attribute = field(&bytes, 0);
        let is_too_long = direction == Direction::ToHost && asked.size > LONGEST_VALUE;
        if is_too_long || bytes[KNOWN_SIZE as usize..].iter().any(|byte| *byte != 0) {
            return Err(Errno::E2BIG.into());
        }
        let size = asked.size.min(LONGEST_VALUE);
        let value = self.stage_bytes(direction, asked.value, size.into())?;
        self.request.args[at] = self.send(&Attribute { value: value.offset, size, ..asked })?;
        self.request.args[at + 1] = KNOWN_SIZE;
        self.most = if size == 0 { i32::MAX as u64 } else { value.len };
        Ok(match direction {
            Direction::ToHost => Pending::Nothing,
            Direction::FromHost => Pending::Buffer(value, Buffer::bytes(0, Content::Queryable)),
        })
    }

    pub(super) fn stage_interfaces(&mut self, at: usize) -> Result<Pending, Failure> {
        let address = self.call.args[at];
        let asked: List = self.guest.read_value(address)?;
        let room = if asked.start == 0 { 0 } else { (asked.count as i32).clamp(0, 1 << 20) as u64 };
        let entries = self.reserve_writable(asked.start, room)?;
        let offset = self.send(&List { count: room, start: entries.offset })?;
        self.request.args[at] = offset;
        Ok(Pending::Interfaces { list: Slot { address, offset, len: 4 }, entries })
    }

    pub(super) fn collect_interfaces(&mut self, list: Slot, entries: Slot) -> Result<(), Failure> {
        let len: u32 = self.fetch(list.offset);
        // Without a buffer, the call tells how large one must be.
        let room = if entries.address == 0 { i32::MAX as u64 } else { entries.len };
        let whole = (len as usize).is_multiple_of(IFREQ_NAME.size);
        require(whole && u64::from(len) <= room, "a list of interfaces of a wrong length")?;
        if entries.is_staged() {
            let bytes = self.fetch_array::<u8>(entries.offset, len.into());
            require(bytes.chunks(IFREQ_NAME.size).all(IFREQ_NAME.possible), IMPOSSIBLE)?;
            self.guest.write(entries.address, &bytes)?;
        }
        Ok(self.guest.write_value(list.address, &len)?)
    }
}
