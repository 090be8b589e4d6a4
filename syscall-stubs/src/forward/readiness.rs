//! `poll`, `select` and `epoll`: the host may report only what the program asked about.

use super::{Pending, Slot, Stage, require};
use crate::shape::{Arg, Signature};
use crate::watches::Interest;
use crate::{Errno, Failure, Guest};
use core::mem::offset_of;
use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const UNASKED: &str = "an event that the program did not ask about";

const ENDINGS: u32 = POLLERR | POLLHUP | POLLRDHUP;

/// Stands for a descriptor that is not the program's. It is never open on the host.
const NEVER_OPEN: i32 = i32::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PollFd {
    fd: i32,
    events: u16,
    returned: u16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct EpollEvent {
    events: u32,
    data: u64,
}

impl<G: Guest> Stage<'_, G> {
    pub(super) fn wait_under(&mut self, mask_address: u64, size: u64) -> Result<(), Errno> {
        match (mask_address, size) {
            (0, _) => Ok(()),
            (_, 8) => self.guest.read_value(mask_address).map(|mask| self.guest.wait_mask(mask)),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Where the timeout is, if this is a wait for descriptors that a signal can end.
    #[expect(non_upper_case_globals, reason = "the names are Linux's")]
    pub(super) fn timeout_of_wait(&self, signature: &Signature) -> Option<usize> {
        let is_mask = |arg: &Arg| matches!(arg, Arg::WaitMask | Arg::WaitMaskPair);
        let mask_at = signature.args.iter().position(is_mask);
        let at = match self.call.number as u32 {
            __NR_poll => 2,
            __NR_epoll_wait => 3,
            __NR_select => 4,
            _ => mask_at? - 1,
        };
        let only_looks = matches!(signature.args[at], Arg::Int) && self.call.args[at] as i32 == 0;
        (!only_looks || mask_at.is_some_and(|at| self.call.args[at] != 0)).then_some(at)
    }

    /// A signal is due, perhaps only under the call's own mask. Linux then lets a descriptor that
    /// is ready win, so this looks without waiting. Starting over after the handler would not do:
    /// an event loop that has just tested the handler's flag would sleep through it.
    pub(super) fn look_once(&mut self, at: usize, timeout: Arg) -> Result<i64, Errno> {
        let mut request = self.request;
        request.args[at] = if let Arg::Int = timeout { 0 } else { self.send(&[0u64; 2])? };
        let reply = self.guest.call_host_to_end(&request);
        Ok(if reply == 0 { Errno::EINTR.to_result() } else { reply })
    }

    pub(super) fn stage_poll(&mut self, at: usize) -> Result<Pending, Failure> {
        let (address, count) = (self.call.args[at], self.request.args[at + 1]);
        if count > self.guest.descriptor_limit() as u64 {
            return Err(Errno::EINVAL.into());
        }
        let mut asked = self.read_array::<PollFd>(address, count)?;
        let slot = self.reserve(address, size_of_val(&asked[..]) as u64)?;
        for (entry, offset) in asked.iter_mut().zip((slot.offset..).step_by(size_of::<PollFd>())) {
            if entry.fd < 0 {
                (entry.fd, entry.events) = (-1, 0);
            } else if self.guest.check_descriptor(entry.fd).is_err() {
                entry.fd = NEVER_OPEN;
            }
            self.guest.put(offset, PollFd { returned: 0, ..*entry }.as_bytes());
        }
        self.request.args[at] = slot.offset;
        Ok(Pending::PollFds(slot, asked))
    }

    pub(super) fn collect_poll(&mut self, slot: Slot, asked: &[PollFd]) -> Result<(), Failure> {
        for (entry, distance) in asked.iter().zip((0..).step_by(size_of::<PollFd>())) {
            let returned = self.fetch::<PollFd>(slot.offset + distance).returned;
            let possible = match entry.fd {
                ..0 => returned == 0,
                NEVER_OPEN => returned == POLLNVAL as u16,
                _ => returned & !(entry.events | (POLLERR | POLLHUP | POLLNVAL) as u16) == 0,
            };
            require(possible, UNASKED)?;
            self.ready += u64::from(returned != 0);
            let returned = match u32::from(returned) {
                events if events & ENDINGS == 0 => returned,
                events => self.guest.confirm_hang_up(entry.fd, entry.events.into(), events) as u16,
            };
            if returned != entry.returned {
                let address = slot.address + distance + offset_of!(PollFd, returned) as u64;
                self.guest.write_value(address, &returned)?;
            }
        }
        Ok(())
    }

    /// Linux reads no bit beyond its table of descriptors, so programs get away with a count that
    /// is far larger than their sets.
    pub(super) fn fd_count(&self, asked: i32) -> Result<u64, Errno> {
        let usual = __FD_SETSIZE as i32;
        let asked = asked.min(self.guest.descriptor_limit());
        let highest = (usual..asked).rfind(|&fd| self.guest.check_descriptor(fd).is_ok());
        u64::try_from(highest.map_or(asked.min(usual), |fd| fd + 1)).map_err(|_| Errno::EINVAL)
    }

    pub(super) fn stage_fd_set(&mut self, at: usize) -> Result<Pending, Failure> {
        let (address, count) = (self.call.args[at], self.request.args[0]);
        if address == 0 || count == 0 {
            return Ok(Pending::Nothing);
        }
        let mut words = self.read_array::<u64>(address, count.div_ceil(64))?;
        for (word, first) in words.iter_mut().zip((0..).step_by(64)) {
            *word &= u64::MAX >> (first + 64_u64).saturating_sub(count);
            let mut rest = *word;
            while rest != 0 {
                self.guest.check_descriptor((first as u32 + rest.trailing_zeros()) as i32)?;
                rest &= rest - 1;
            }
        }
        let slot = Slot { address, offset: self.send(&words[..])?, len: 8 * words.len() as u64 };
        self.request.args[at] = slot.offset;
        Ok(Pending::FdSet(slot, words))
    }

    pub(super) fn collect_fd_set(&mut self, slot: Slot, asked: &[u64]) -> Result<(), Failure> {
        let ready = self.fetch_array::<u64>(slot.offset, asked.len() as u64);
        require(ready.iter().zip(asked).all(|(ready, asked)| ready & !asked == 0), UNASKED)?;
        self.ready += ready.iter().map(|word| u64::from(word.count_ones())).sum::<u64>();
        Ok(self.guest.write(slot.address, ready.as_bytes())?)
    }

    pub(super) fn stage_watch(&mut self, at: usize) -> Result<Pending, Failure> {
        let [epoll, operation, fd, ..] = self.request.args;
        let target = (epoll as i32, fd as i32);
        if operation == EPOLL_CTL_DEL.into() {
            return Ok(Pending::Watch(target, None));
        }
        let event: EpollEvent = self.guest.read_value(self.call.args[at])?;
        self.request.args[at] = self.send(&event)?;
        let interest = Interest { data: event.data, events: event.events };
        self.guest.with_watches(|watches| watches.propose(target, interest));
        Ok(Pending::Watch(target, Some(interest)))
    }

    /// Drops the events that match no watch. They need not be lies: another thread may just have
    /// ended the watch.
    pub(super) fn collect_events(&mut self, slot: Slot, count: u64) -> Result<u64, Failure> {
        if count == 0 {
            return Ok(0);
        }
        let mut events = self.fetch_array::<EpollEvent>(slot.offset, count);
        self.guest.with_watches(|watches| {
            events.retain_mut(|event| {
                event.events &= watches.events_for(event.data);
                event.events != 0
            });
        });
        for event in events.iter_mut().filter(|event| event.events & ENDINGS != 0) {
            if let Some((fd, asked)) = self.guest.with_watches(|it| it.only_one_with(event.data)) {
                event.events = self.guest.confirm_hang_up(fd, asked, event.events);
            }
        }
        if events.is_empty() {
            // The call starts again with the time that is left, and the same events may come again.
            let timeout = self.call.args[3];
            let is_due = if self.call.number == __NR_epoll_pwait2.into() {
                self.guest.read_value(timeout) == Ok([0u64; 2])
            } else {
                timeout as i32 == 0
            };
            return if is_due { Ok(0) } else { Err(Errno::EINTR.into()) };
        }
        self.guest.write(slot.address, events.as_bytes())?;
        Ok(events.len() as u64)
    }
}
