//! Reads and writes through a caller's pointers.

use super::{Locked, lock, ready};
use crate::arch::raw::{self, Source, Target};
use crate::{enclave, threads};
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_core::memory::{Access, Area, Violation, size};
use ratel_syscalls::{Errno, ProgramMemory};

/// Another thread can close a page between the check and the copy, to write it back.
const ATTEMPTS: usize = 4;

/// Who made a call, and so which memory its pointers may name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GuestMemory {
    Program,
    /// The program's, and the translator's own.
    Translator,
}

impl GuestMemory {
    /// The part of a buffer that lies in the area where it starts.
    fn confine(self, address: u64, len: u64) -> Range<u64> {
        let config = enclave::config();
        let trusted = self == Self::Translator || !enclave::defends(defence::PROGRAM_POINTERS);
        let limit = match address {
            _ if address >= config.enclave_size => 2 * config.enclave_size,
            _ if trusted => config.translator_heap.end,
            _ => config.program.end,
        };
        address..address.saturating_add(len).min(limit).max(address)
    }

    /// The area in which this caller may change the map at `address`.
    pub fn area_at(self, address: u64) -> Area {
        let config = enclave::config();
        match self {
            _ if address >= config.enclave_size => Area::Public,
            Self::Translator if address >= config.program.end => Area::Translator,
            _ => Area::Program,
        }
    }

    /// Runs `copy` once the buffer is known to be the caller's and its pages are in.
    pub fn with_buffer<T>(
        self,
        address: u64,
        len: u64,
        access: Access,
        mut copy: impl FnMut() -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let buffer = self.confine(address, len);
        if buffer.end - buffer.start < len {
            return Err(Errno::EFAULT);
        }
        if ready::is_known(&buffer, access)
            && let Ok(value) = copy()
        {
            return Ok(value);
        }
        for _ in 0..ATTEMPTS {
            // This only brings pages in, so what other threads know stays true.
            let Locked(mut memory) = lock();
            let prepared = memory.prepare(buffer.clone(), access);
            let prepared = prepared.inspect(|()| ready::remember(&buffer, access));
            drop(memory);
            match prepared {
                Ok(()) => {}
                Err((_, Violation::Forbidden)) if lock().stop_watching(buffer.clone()) => continue,
                Err((_, Violation::Withheld)) => {
                    super::explain_withheld();
                    return Err(Errno::EFAULT);
                }
                Err(_) => return Err(Errno::EFAULT),
            }
            if let Ok(value) = copy() {
                return Ok(value);
            }
        }
        Err(Errno::EFAULT)
    }

    fn accessible(self, address: u64, len: u64, access: Access) -> u64 {
        let buffer = self.confine(address, len);
        if ready::is_known(&buffer, access) {
            return size(&buffer);
        }
        lock().accessible(&buffer, access)
    }

    /// Reads an aligned word in one access.
    pub fn load_word(self, address: u64) -> Result<u32, Errno> {
        self.with_buffer(address, 4, Access::Read, || raw::load_u32(Source::foreign(address, 4)))
    }

    /// Changes an aligned word atomically, unless `change` declines, and gives what it was.
    pub fn update_word(
        self,
        address: u64,
        change: impl Fn(u32) -> Option<u32>,
    ) -> Result<u32, Errno> {
        self.with_buffer(address, 4, Access::Write, || {
            loop {
                let old = raw::load_u32(Source::foreign(address, 4))?;
                let Some(new) = change(old) else { return Ok(old) };
                if raw::compare_exchange(Target::foreign(address, 4), old, new)? == old {
                    return Ok(old);
                }
            }
        })
    }
}

impl ProgramMemory for GuestMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        let len = into.len() as u64;
        if len == 0 {
            return Ok(());
        }
        self.with_buffer(address, len, Access::Read, || {
            raw::copy((&mut *into).into(), Source::foreign(address, len))
        })?;
        threads::current().clock.correct(address, into);
        Ok(())
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        let len = from.len() as u64;
        if len == 0 {
            return Ok(());
        }
        self.with_buffer(address, len, Access::Write, || {
            raw::copy(Target::foreign(address, len), from.into())
        })
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        self.accessible(address, len, Access::Read)
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        self.accessible(address, len, Access::Write)
    }
}
