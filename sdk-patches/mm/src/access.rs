//! Reads and writes through a caller's pointers.

use crate::map::{Access, Backing, Placement, Prot, Region, Request, Violation, Zone, size};
use crate::ready::ReadyPages;
use crate::{AddressSpace, TranslatorAddress, UserAddress};
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ratel_abi::config::defence;
use ratel_platform::{Host, HostAddress};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, ProgramMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Another thread can close a page between the check and the copy, to write it back.
const ATTEMPTS: usize = 4;

type CopyPart<'a> = dyn FnMut(&dyn RawAccess, Range<u64>) -> Result<(), Errno> + 'a;

/// Touches memory that is not the runtime's own, once [`UserMemory`] has checked the address. Each
/// gives EFAULT after a fault.
pub trait RawAccess: Sync {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno>;
    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno>;
    fn copy_to_host(&self, to: HostAddress, from: u64, length: u64) -> Result<(), Errno>;
    fn copy_from_host(&self, to: u64, from: HostAddress, length: u64) -> Result<(), Errno>;
    /// Changes an aligned word atomically, unless `change` declines, and gives what it was.
    fn update_word(&self, address: u64, change: &dyn Fn(u32) -> Option<u32>) -> Result<u32, Errno>;
}

/// Who made a call, and so which memory its pointers may name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Program,
    /// The program's memory, and the translator's own.
    Translator,
}

/// A thread's own part of its accesses.
#[derive(Default)]
pub struct ThreadMemory {
    ready: ReadyPages,
    /// The address of a `timespec`, or 0, and the two words that a read finds there instead.
    timeout: [AtomicU64; 3],
}

impl ThreadMemory {
    /// For a call that starts over with part of its time gone. Address 0 ends this.
    pub fn substitute_timeout(&self, address: u64, [seconds, nanoseconds]: [u64; 2]) {
        for (word, value) in self.timeout.iter().zip([address, seconds, nanoseconds]) {
            word.store(value, Relaxed);
        }
    }
}

/// The address space as one caller on one thread may use it.
#[derive(Clone, Copy)]
pub struct UserMemory {
    pub space: &'static AddressSpace,
    pub thread: &'static ThreadMemory,
    pub owner: Owner,
}

impl UserMemory {
    pub fn host(self) -> &'static Host {
        self.space.host
    }

    /// The part of a buffer that lies in the zone where it starts.
    #[inline]
    fn confine(self, address: u64, len: u64) -> Range<u64> {
        let config = self.host().config;
        let trusted =
            self.owner == Owner::Translator || !self.host().defends(defence::PROGRAM_POINTERS);
        let limit = match address {
            _ if address >= config.enclave_size => 2 * config.enclave_size,
            _ if trusted => config.translator_heap.end,
            _ => config.program.end,
        };
        address..address.saturating_add(len).min(limit).max(address)
    }

    /// The zone in which this caller may change the map at `address`.
    pub fn zone_at(self, address: u64) -> Zone {
        let config = self.host().config;
        match self.owner {
            _ if address >= config.enclave_size => Zone::Public,
            Owner::Translator if address >= config.program.end => Zone::Translator,
            _ => Zone::Program,
        }
    }

    /// Runs `copy` once the buffer is known to be the caller's and its pages are in. It is given the
    /// offsets to copy, which are all of them unless the buffer lies in shared memory.
    #[inline]
    fn with_buffer(
        self,
        address: u64,
        len: u64,
        access: Access,
        mut copy: impl FnMut(&dyn RawAccess, Range<u64>) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let buffer = self.confine(address, len);
        if size(&buffer) < len {
            return Err(Errno::EFAULT);
        }
        if self.thread.ready.hold(&self.space.epoch, &buffer, access)
            && copy(self.space.raw, 0..len).is_ok()
        {
            return Ok(());
        }
        for _ in 0..ATTEMPTS {
            match self.bring_in(&buffer, access) {
                Ok(()) if copy(self.space.raw, 0..len).is_ok() => return Ok(()),
                Ok(()) => {}
                Err(Violation::NeedsLease) => break,
                Err(violation) => self.unless_watched(&buffer, violation)?,
            }
        }
        self.copy_under_lock(&buffer, access, &mut copy)
    }

    /// No thread can take a page away now, so a fault is the host's doing. With EFAULT, the program
    /// would take a read of a protected file, say, for one that has failed.
    #[cold]
    fn copy_under_lock(
        self,
        buffer: &Range<u64>,
        access: Access,
        copy: &mut CopyPart,
    ) -> Result<(), Errno> {
        let (host, mut rest) = (self.host(), buffer.clone());
        while !rest.is_empty() {
            let (mut memory, end) = match self.space.lock_ready(rest.clone(), access, false) {
                Ok(ready) => ready,
                Err(violation) => {
                    self.unless_watched(&rest, violation)?;
                    continue;
                }
            };
            memory.pager().finish_changes(&rest);
            let part = rest.start - buffer.start..end - buffer.start;
            if !(0..ATTEMPTS).any(|_| copy(self.space.raw, part.clone()).is_ok()) {
                if host.is_public(buffer.start) || !host.defends(defence::HIDDEN_PAGES) {
                    return Err(Errno::EFAULT);
                }
                host.lied("it took away pages that the enclave holds");
            }
            rest.start = end;
        }
        Ok(())
    }

    fn bring_in(self, buffer: &Range<u64>, access: Access) -> Result<(), Violation> {
        // This only adds pages, so what other threads know stays true.
        let mut locked = self.space.lock();
        locked.memory.prepare(buffer.clone(), access).map_err(|(_, violation)| violation)?;
        self.thread.ready.remember(&self.space.epoch, buffer, access);
        Ok(())
    }

    /// It succeeds if it has made translated code writable, so that it is worth another try.
    fn unless_watched(self, buffer: &Range<u64>, violation: Violation) -> Result<(), Errno> {
        match violation {
            Violation::Forbidden if self.space.lock().stop_watching(buffer.clone()) => {
                return Ok(());
            }
            Violation::Withheld => self.space.explain_withheld(),
            _ => {}
        }
        Err(Errno::EFAULT)
    }

    #[inline]
    fn accessible(self, address: u64, len: u64, access: Access) -> u64 {
        let buffer = self.confine(address, len);
        if self.thread.ready.hold(&self.space.epoch, &buffer, access) {
            return size(&buffer);
        }
        self.space.lock().accessible(&buffer, access)
    }

    pub fn copy_to_host(self, to: HostAddress, address: u64, len: u64) -> Result<(), Errno> {
        self.with_buffer(address, len, Access::Read, |raw, part| {
            raw.copy_to_host(to.part(&part, len), address + part.start, size(&part))
        })
    }

    pub fn copy_from_host(self, address: u64, from: HostAddress, len: u64) -> Result<(), Errno> {
        self.with_buffer(address, len, Access::Write, |raw, part| {
            raw.copy_from_host(address + part.start, from.part(&part, len), size(&part))
        })
    }

    fn with_word(
        self,
        address: u64,
        access: Access,
        change: &dyn Fn(u32) -> Option<u32>,
    ) -> Result<u32, Errno> {
        let mut old = 0;
        self.with_buffer(address, 4, access, |raw, _| {
            raw.update_word(address, change).map(|it| old = it)
        })?;
        Ok(old)
    }

    /// Reads an aligned word in one access.
    pub fn load_word(self, address: u64) -> Result<u32, Errno> {
        self.with_word(address, Access::Read, &|_| None)
    }

    /// See [`RawAccess::update_word`].
    pub fn update_word(
        self,
        address: u64,
        change: impl Fn(u32) -> Option<u32>,
    ) -> Result<u32, Errno> {
        self.with_word(address, Access::Write, &change)
    }

    /// Shows `look` an aligned word of shared memory, whose page cannot leave meanwhile.
    pub fn look_at_word<T>(self, address: u64, mut look: impl FnMut(u32) -> T) -> Result<T, Errno> {
        let (word, mut seen) = (self.confine(address, 4), None);
        let mut copy = |raw: &dyn RawAccess, _| {
            raw.update_word(address, &|_| None).map(|word| seen = Some(look(word)))
        };
        self.copy_under_lock(&word, Access::Read, &mut copy)?;
        seen.ok_or(Errno::EFAULT)
    }

    /// Puts up to a page of bytes in the translator's zone, as a new image begins.
    pub fn share(self, bytes: &[u8], prot: Prot) -> TranslatorAddress {
        let request =
            Request { zone: Zone::Translator, placement: Placement::Near(0), size: PAGE_SIZE };
        let mut memory = self.space.lock();
        let page = memory.place(request).expect("the zone is nearly empty at the start").start;
        memory.map_holding(page, Region::new(prot, Backing::Zeros(None)), bytes);
        TranslatorAddress(page)
    }

    /// With the rights of the address's owner, whoever the caller is.
    pub fn load<A: UserAddress, T: FromBytes + IntoBytes>(self, address: A) -> Result<T, Errno> {
        Self { owner: A::OWNER, ..self }.read_value(address.get())
    }

    /// Likewise.
    pub fn store<A: UserAddress>(
        self,
        address: A,
        value: &(impl IntoBytes + Immutable),
    ) -> Result<(), Errno> {
        Self { owner: A::OWNER, ..self }.write_value(address.get(), value)
    }
}

impl ProgramMemory for UserMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        if into.is_empty() {
            return Ok(());
        }
        self.with_buffer(address, into.len() as u64, Access::Read, |raw, part| {
            raw.read(address + part.start, &mut into[part.start as usize..part.end as usize])
        })?;
        let [timeout, time @ ..] = &self.thread.timeout;
        if into.len() == size_of_val(time) && address == timeout.load(Relaxed) {
            into.copy_from_slice(time.each_ref().map(|word| word.load(Relaxed)).as_bytes());
        }
        Ok(())
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        if from.is_empty() {
            return Ok(());
        }
        self.with_buffer(address, from.len() as u64, Access::Write, |raw, part| {
            raw.write(address + part.start, &from[part.start as usize..part.end as usize])
        })
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        self.accessible(address, len, Access::Read)
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        self.accessible(address, len, Access::Write)
    }
}
