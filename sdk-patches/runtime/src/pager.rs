//! Carries out the memory manager's changes: EDMM on SGX2, and the host's page tables on SGX1.

use crate::arch::enclu::{self, Refused};
use crate::arch::raw::{self, Source, Target};
use crate::{current, linux};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::{MS_ASYNC, MS_SYNC};
use ratel_abi::config::defence;
use ratel_abi::ocall::{self, Ocall};
use ratel_mm::map::{Pager, Prot, size};
use ratel_platform::Host;
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use ratel_syscalls::Errno;
use ratel_task::{code_changes, lifecycle};

/// The most that one run of EACCEPTCOPY fills with zeros.
const ZEROS_SIZE: usize = 64 << 10;

pub struct EnclavePager {
    host: &'static Host,
    zeros: Vec<u8>,
}

impl EnclavePager {
    pub fn new(host: &'static Host) -> Self {
        Self { host, zeros: vec![0; ZEROS_SIZE + PAGE_SIZE as usize] }
    }

    /// An OCALL without which the pages would not match the map.
    fn change_pages(&self, request: impl Ocall) {
        if let Err(errno) = self.host.call(request) {
            let name = errno.name().unwrap_or("an error");
            self.host.abort(format_args!(
                "the host could not change the enclave's pages: {name}\n\
             help: with ENOMEM, free some memory or raise vm.max_map_count"
            ));
        }
    }

    fn check(&self, outcome: Result<(), Refused>) {
        outcome.unwrap_or_else(|Refused| {
            self.host.lied("the pages are not as it was asked to make them")
        });
    }

    fn copied(&self, outcome: Result<(), Errno>) {
        outcome.unwrap_or_else(|_| self.host.lied("it took away pages that the enclave holds"));
    }
}

impl Pager for EnclavePager {
    fn note_resident(&mut self, bytes: u64) {
        linux().policy.usage.note_memory(self.host, bytes);
    }

    fn add(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>) {
        // A page appears with its contents and rights at once, so no thread sees it half made.
        if let Some(contents) = contents {
            self.check(enclu::accept_copy(range, rights.bits(), contents.as_ptr() as u64));
        } else if rights.contains(Prot::READ_WRITE) {
            self.check(enclu::accept_new(range.clone()));
            self.set_rights(range, Prot::READ_WRITE, rights);
        } else {
            let zeros = (self.zeros.as_ptr() as u64).next_multiple_of(PAGE_SIZE);
            for start in range.clone().step_by(ZEROS_SIZE) {
                let part = start..range.end.min(start + ZEROS_SIZE as u64);
                self.check(enclu::accept_copy(part, rights.bits(), zeros));
            }
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.change_pages(ocall::Retype {
            start: range.start,
            size: size(&range),
            page_type: secinfo::TRIM,
        });
        self.check(enclu::accept(range.clone(), secinfo::TRIM | secinfo::MODIFIED));
        self.change_pages(ocall::Remove { start: range.start, size: size(&range) });
    }

    fn set_rights(&mut self, range: Range<u64>, from: Prot, to: Prot) {
        if !self.host.is_sgx2() {
            return self.change_pages(ocall::Protect {
                start: range.start,
                size: size(&range),
                prot: to.bits(),
            });
        }
        if !to.contains(from) {
            let kept = (from & to).bits();
            self.change_pages(ocall::Restrict {
                start: range.start,
                size: size(&range),
                rights: kept,
            });
            self.check(enclu::accept(range.clone(), secinfo::REG | secinfo::PR | kept));
        }
        if !from.contains(to) {
            self.check(enclu::widen(range, to.bits()));
        }
    }

    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>) {
        let pages = Target::foreign(range.start, size(&range));
        match contents {
            Some(contents) => self.copied(raw::copy(pages, contents.into())),
            None if self.host.defends(defence::ZERO_UNMEASURED) => raw::zero(pages),
            None if range.start >= self.host.config.program.end => raw::zero(pages),
            None => {}
        }
    }

    fn load(&mut self, address: u64, into: &mut [u8]) {
        let pages = Source::foreign(address, into.len() as u64);
        self.copied(raw::copy(into.into(), pages));
    }

    fn retranslate(&mut self, range: Range<u64>) {
        code_changes::note(current(), range);
    }

    fn has_other_threads(&self) -> bool {
        lifecycle::has_siblings(current())
    }

    fn protect_public(&mut self, range: Range<u64>, prot: Prot) -> Result<(), Errno> {
        self.host
            .call(ocall::Protect { start: range.start, size: size(&range), prot: prot.bits() })
            .map(drop)
    }

    fn unmap_public(&mut self, range: Range<u64>) {
        self.change_pages(ocall::UnmapPublic { start: range.start, size: size(&range) });
    }

    fn move_public(&mut self, from: Range<u64>, to: Range<u64>) -> Result<(), Errno> {
        self.host
            .call(ocall::MovePublic {
                start: from.start,
                size: size(&from),
                new_start: to.start,
                new_size: size(&to),
            })
            .map(drop)
    }

    fn sync_public(&mut self, range: Range<u64>, wait: bool) -> Result<(), Errno> {
        let flags = if wait { MS_SYNC } else { MS_ASYNC };
        self.host
            .call(ocall::SyncPublic { start: range.start, size: size(&range), flags })
            .map(drop)
    }
}
