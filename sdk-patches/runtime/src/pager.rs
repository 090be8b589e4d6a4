//! Carries out the memory manager's changes: EDMM on SGX2, and the host's page tables on SGX1.

use crate::arch::enclu;
use crate::arch::raw::{self, Source, Target};
use crate::page_changes::{Change, DeferredChanges, ask_host, check};
use crate::{current, linux};
use alloc::{boxed::Box, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::{MS_ASYNC, MS_SYNC};
use ratel_abi::config::defence;
use ratel_abi::ocall;
use ratel_mm::map::{Pager, Prot, size};
use ratel_platform::Host;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;
use ratel_task::{code_changes, lifecycle};

/// The most that one run of EACCEPTCOPY fills with zeros.
const ZEROS_SIZE: usize = 64 << 10;

pub struct EnclavePager {
    host: &'static Host,
    zeros: Vec<u8>,
    deferred: DeferredChanges,
}

impl EnclavePager {
    pub fn new(host: &'static Host) -> Self {
        let zeros = vec![0; ZEROS_SIZE + PAGE_SIZE as usize];
        Self { host, zeros, deferred: DeferredChanges::default() }
    }

    fn change(&mut self, range: Range<u64>, change: Change) {
        self.finish_changes(&range);
        match lifecycle::has_siblings(current()) && !self.deferred.is_full() {
            true => self.deferred.add(range, change),
            false => change.make(self.host, range),
        }
    }

    fn protect(&self, range: Range<u64>, prot: Prot) {
        let request = ocall::Protect { start: range.start, size: size(&range), prot: prot.bits() };
        ask_host(self.host, request);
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
        self.finish_changes(&range);
        // A page appears with its contents and rights at once, so no thread sees it half made.
        if let Some(contents) = contents {
            check(self.host, enclu::accept_copy(range, rights.bits(), contents.as_ptr() as u64));
        } else if rights.contains(Prot::READ_WRITE) {
            self.change(range.clone(), Change::Add);
            if rights != Prot::READ_WRITE {
                self.set_rights(range, Prot::READ_WRITE, rights);
            }
        } else {
            let zeros = (self.zeros.as_ptr() as u64).next_multiple_of(PAGE_SIZE);
            for start in range.clone().step_by(ZEROS_SIZE) {
                let part = start..range.end.min(start + ZEROS_SIZE as u64);
                check(self.host, enclu::accept_copy(part, rights.bits(), zeros));
            }
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.change(range, Change::Remove { is_reachable: true });
    }

    fn remove_unreachable(&mut self, range: Range<u64>) {
        self.change(range, Change::Remove { is_reachable: false });
    }

    fn set_rights(&mut self, range: Range<u64>, from: Prot, to: Prot) {
        match self.host.is_sgx2() {
            true => self.change(range, Change::Rights { from, to }),
            false => self.protect(range, to),
        }
    }

    fn set_reachable(&mut self, range: Range<u64>, is_reachable: bool) {
        self.finish_changes(&range);
        self.protect(range, if is_reachable { Prot::all() } else { Prot::NONE });
    }

    fn finish_changes(&mut self, range: &Range<u64>) {
        self.deferred.finish(self.host, range);
    }

    fn is_changing(&self, range: &Range<u64>) -> bool {
        self.deferred.is_changing(range)
    }

    fn take_deferred(&mut self) -> Option<Box<dyn FnOnce()>> {
        Some(Box::new(self.deferred.take_newest(self.host)?))
    }

    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>) {
        self.finish_changes(&range);
        let pages = Target::foreign(range.start, size(&range));
        match contents {
            Some(contents) => self.copied(raw::copy(pages, contents.into())),
            None if self.host.defends(defence::ZERO_UNMEASURED) => raw::zero(pages),
            None if range.start >= self.host.config.program.end => raw::zero(pages),
            None => {}
        }
    }

    fn load(&mut self, address: u64, into: &mut [u8]) {
        self.finish_changes(&(address..address + into.len() as u64));
        let pages = Source::foreign(address, into.len() as u64);
        self.copied(raw::copy(into.into(), pages));
    }

    fn retranslate(&mut self, range: Range<u64>) {
        code_changes::note_for_all(current(), range);
    }

    fn protect_public(&mut self, range: Range<u64>, prot: Prot) -> Result<(), Errno> {
        self.host
            .call(ocall::Protect { start: range.start, size: size(&range), prot: prot.bits() })
            .map(drop)
    }

    fn unmap_public(&mut self, range: Range<u64>) {
        ask_host(self.host, ocall::UnmapPublic { start: range.start, size: size(&range) });
    }

    fn discard_public(&mut self, range: Range<u64>) {
        ask_host(self.host, ocall::DiscardPublic { start: range.start, size: size(&range) });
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
