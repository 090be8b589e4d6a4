//! An enclave's state in the simulated CPU, and the ENCLS leaves by which a driver changes it. They
//! take runs of equal pages.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_sgx_arch::secinfo::{MODIFIED, PR, REG, TCS, TRIM, X};
use sgx_isa::{ErrorCode, Secs, Sigstruct};
use sha2::{Digest, Sha256};

use super::epc::{Epc, Page, RIGHTS, has_lone_enclu, page_of};
use super::fault::{Fault, require};
use super::guards::OpenKey;
use super::injection::Injector;
use super::keys::Identity;
use super::model::attribute;
use super::tcs::Tcs;
use super::{Model, Transitions, sigstruct};
use crate::confine::keys::Key;
use crate::mapping::Elrange;
use crate::measurement::{Measurement, as_added};

/// One that is this large has others beside it.
const LARGE_PART: usize = 256 << 10;

/// A leaf's status, or its fault.
pub type Outcome<T> = Result<Result<T, ErrorCode>, Fault>;

/// An enclave after ECREATE.
pub struct State {
    pub epc: Epc,
    pub identity: Identity,
    pub ssa_frame_size: u64,
    /// The accepted TCS, by address.
    pub threads: BTreeMap<u64, Tcs>,
    pub threads_inside: u32,
    pub transitions: Transitions,
    pub injector: Injector,
    /// The protection key that the host gives the enclave's pages.
    pub host_key: Key,
    /// The caller of [`Self::eadd`] extends it.
    pub measurement: Measurement,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// `None` for a fault. The error is that of reserving the addresses.
    pub fn ecreate(model: &Model, secs: &Secs) -> io::Result<Option<Self>> {
        if !model.accepts(secs) {
            return Ok(None);
        }
        let identity = Identity {
            flags: secs.attributes.flags.bits(),
            xfrm: secs.attributes.xfrm,
            miscselect: secs.miscselect.bits(),
            cpusvn_steps: model.options.cpusvn,
            machine: model.options.machine,
            ..Identity::default()
        };
        Ok(Some(Self {
            epc: Epc::new(Elrange::reserve(secs.baseaddr, secs.size)?, model.key())?,
            identity,
            ssa_frame_size: u64::from(secs.ssaframesize) * PAGE_SIZE,
            threads: BTreeMap::new(),
            threads_inside: 0,
            transitions: Transitions::default(),
            injector: Injector::new(&model.options),
            host_key: Key::HOST,
            measurement: Measurement::new(secs.ssaframesize, secs.size),
        }))
    }

    pub fn base(&self) -> u64 {
        self.epc.elrange.range().start
    }

    pub fn is_initialised(&self) -> bool {
        self.identity.flags & attribute::INIT != 0
    }

    /// Adds absent pages, which hold zeros. `source` is read only for a TCS.
    pub fn eadd(&mut self, range: &Range<u64>, flags: u64, source: &[u8]) -> Result<(), Fault> {
        require(!self.is_initialised())?;
        if flags == TCS {
            let pages = range.clone().step_by(PAGE_SIZE as usize).zip(source.as_chunks::<4096>().0);
            let parse = |(address, page)| Some((address, Tcs::parse(&as_added(page))?));
            let threads: Option<Vec<_>> = pages.map(parse).collect();
            self.threads.extend(threads.ok_or(Fault::GENERAL_PROTECTION)?);
        }
        self.epc.update(range, |page| Page { epcm: flags, ..page });
        Ok(())
    }

    /// Gives added pages from `start` on their contents.
    pub fn fill(&mut self, start: u64, source: &[u8]) {
        // Nothing can ever map the lowest pages, and trailing zeros are left to the kernel's zero page.
        let skipped = self.epc.elrange.mappable().start.saturating_sub(start) as usize;
        let pages = source.get(skipped..).unwrap_or_default().as_chunks::<4096>().0;
        let used = &pages[..pages.iter().rposition(|it| it != &[0; 4096]).map_or(0, |it| it + 1)];
        let (start, flags) = (start + skipped as u64, self.epc.page(start).epcm);
        let (key, used_bytes) = (OpenKey::new(), used.as_flattened());
        if used_bytes.len() >= LARGE_PART {
            self.epc.back(start..start + used_bytes.len() as u64);
        }
        self.epc.write(&key, start, used_bytes);
        for (address, page) in (start..).step_by(PAGE_SIZE as usize).zip(used) {
            if flags & X != 0 && has_lone_enclu(page) {
                self.epc.update(&page_of(address), |page| Page { traps_fetches: true, ..page });
            }
        }
    }

    /// What a hostile host may put in pages that are not measured.
    pub fn fill_with_garbage(&mut self, range: &Range<u64>) {
        let (key, start) = (OpenKey::new(), range.start.max(self.epc.elrange.mappable().start));
        let mut garbage = vec![0; range.end.saturating_sub(start).min(1 << 20) as usize];
        Rng::with_seed(start).fill(&mut garbage);
        for at in (start..range.end).step_by(1 << 20) {
            self.epc.write(&key, at, &garbage[..garbage.len().min((range.end - at) as usize)]);
        }
    }

    /// Says whether the SIGSTRUCT is accepted.
    pub fn einit(&mut self, sigstruct: &Sigstruct) -> bool {
        let identity = Identity {
            mrenclave: self.measurement.clone().finish(),
            mrsigner: Sha256::digest(sigstruct.modulus).into(),
            isvprodid: sigstruct.isvprodid,
            isvsvn: sigstruct.isvsvn,
            ..self.identity
        };
        let is_accepted = sigstruct::authorises(sigstruct, &identity);
        if is_accepted {
            self.identity = Identity { flags: identity.flags | attribute::INIT, ..identity };
        }
        is_accepted
    }

    pub fn emodpr(&mut self, run: &Range<u64>, rights: u64) -> Outcome<()> {
        let page = self.epc.page(run.start);
        if !page.is_settled() {
            return Ok(Err(ErrorCode::PageNotModifiable));
        } else if page.page_type() != REG {
            return Err(Fault::epcm(run.start, 0));
        }
        let epcm = page.epcm & (rights | !RIGHTS) | PR;
        self.epc.update(run, |page| Page { epcm, ..page });
        Ok(Ok(()))
    }

    pub fn emodt(&mut self, run: &Range<u64>, page_type: u64) -> Outcome<()> {
        let page = self.epc.page(run.start);
        if !matches!((page.page_type(), page_type), (REG, TCS | TRIM) | (TCS, TRIM)) {
            return Err(Fault::epcm(run.start, 0));
        } else if !page.is_settled() {
            return Ok(Err(ErrorCode::PageNotModifiable));
        }
        self.epc.update(run, |page| Page { epcm: page_type | MODIFIED, ..page });
        Ok(Ok(()))
    }

    pub fn eremove(&mut self, run: &Range<u64>) {
        self.epc.update(run, |page| Page { mapped: page.mapped, ..Page::default() });
        self.epc.discard(run);
    }
}
