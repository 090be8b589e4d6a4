//! The memory manager's hands: EDMM on SGX2, and the host's page tables on SGX1.

use crate::arch::enclu::{self, Refused};
use crate::arch::raw::{self, Source, Target};
use crate::threads::lifecycle;
use crate::{enclave, host, policy, translator};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::{MS_ASYNC, MS_SYNC};
use ratel_abi::config::defence;
use ratel_abi::ocall::Op;
use ratel_core::memory::{Pager, Prot, size};
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use ratel_syscalls::Errno;

/// The most that one run of EACCEPTCOPY fills with zeros.
const ZEROS_SIZE: usize = 64 << 10;

pub struct EnclavePager {
    zeros: Vec<u8>,
}

impl EnclavePager {
    pub fn new() -> Self {
        Self { zeros: vec![0; ZEROS_SIZE + PAGE_SIZE as usize] }
    }
}

/// An OCALL without which the pages would not match the map.
fn change_pages(op: Op, range: &Range<u64>, argument: u64) {
    if let Err(errno) = host::try_request(op, &[range.start, size(range), argument]) {
        let name = errno.name().unwrap_or("an error");
        host::abort(format_args!(
            "the host could not change the enclave's pages: {name}\n\
             help: with ENOMEM, free some memory or raise vm.max_map_count"
        ));
    }
}

fn check(outcome: Result<(), Refused>) {
    outcome.unwrap_or_else(|Refused| host::lied("the pages are not as it was asked to make them"));
}

fn copied(outcome: Result<(), Errno>) {
    outcome.unwrap_or_else(|_| host::lied("it took away pages that the enclave holds"));
}

impl Pager for EnclavePager {
    fn note_resident(&mut self, bytes: u64) {
        policy::usage::note_memory(bytes);
    }

    fn add(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>) {
        // A page appears with its contents and rights at once, so no thread sees it half made.
        if let Some(contents) = contents {
            check(enclu::accept_copy(range, rights.bits(), contents.as_ptr() as u64));
        } else if rights.contains(Prot::READ_WRITE) {
            check(enclu::accept_new(range.clone()));
            self.set_rights(range, Prot::READ_WRITE, rights);
        } else {
            let zeros = (self.zeros.as_ptr() as u64).next_multiple_of(PAGE_SIZE);
            for start in range.clone().step_by(ZEROS_SIZE) {
                let part = start..range.end.min(start + ZEROS_SIZE as u64);
                check(enclu::accept_copy(part, rights.bits(), zeros));
            }
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        change_pages(Op::Retype, &range, secinfo::TRIM);
        check(enclu::accept(range.clone(), secinfo::TRIM | secinfo::MODIFIED));
        change_pages(Op::Remove, &range, 0);
    }

    fn set_rights(&mut self, range: Range<u64>, from: Prot, to: Prot) {
        if !enclave::is_sgx2() {
            return change_pages(Op::Protect, &range, to.bits());
        }
        if !to.contains(from) {
            let kept = (from & to).bits();
            change_pages(Op::Restrict, &range, kept);
            check(enclu::accept(range.clone(), secinfo::REG | secinfo::PR | kept));
        }
        if !from.contains(to) {
            check(enclu::widen(range, to.bits()));
        }
    }

    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>) {
        let pages = Target::foreign(range.start, size(&range));
        match contents {
            Some(contents) => copied(raw::copy(pages, contents.into())),
            None if enclave::defends(defence::ZERO_UNMEASURED) => raw::zero(pages),
            None if range.start >= enclave::config().program.end => raw::zero(pages),
            None => {}
        }
    }

    fn load(&mut self, address: u64, into: &mut [u8]) {
        let pages = Source::foreign(address, into.len() as u64);
        copied(raw::copy(into.into(), pages));
    }

    fn retranslate(&mut self, range: Range<u64>) {
        translator::changes::note(range);
    }

    fn has_other_threads(&self) -> bool {
        lifecycle::has_siblings()
    }

    fn protect_public(&mut self, range: Range<u64>, prot: Prot) -> Result<(), Errno> {
        host::try_request(Op::Protect, &[range.start, size(&range), prot.bits()]).map(drop)
    }

    fn unmap_public(&mut self, range: Range<u64>) {
        change_pages(Op::UnmapPublic, &range, 0);
    }

    fn move_public(&mut self, from: Range<u64>, to: Range<u64>) -> Result<(), Errno> {
        host::try_request(Op::MovePublic, &[from.start, size(&from), to.start, size(&to)]).map(drop)
    }

    fn sync_public(&mut self, range: Range<u64>, wait: bool) -> Result<(), Errno> {
        let flags = if wait { MS_SYNC } else { MS_ASYNC };
        host::try_request(Op::SyncPublic, &[range.start, size(&range), flags.into()]).map(drop)
    }
}
