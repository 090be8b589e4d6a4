//! MRENCLAVE, for pages added in the order and manner of the Linux driver.

use ratel_sgx_arch::secinfo;
use sgx_isa::{MEAS_EADD, MEAS_ECREATE, MEAS_EEXTEND, SecinfoFlags, Tcs, TcsFlags};
use sha2::{Digest, Sha256};

const PAGE_TYPE: u64 = SecinfoFlags::PT_MASK.bits();
const EEXTEND_CHUNK: usize = 256;

#[derive(Clone)]
pub struct Measurement(Sha256);

impl Measurement {
    pub fn new(ssa_frame_pages: u32, size: u64) -> Self {
        let mut record = [0; 64];
        record[..8].copy_from_slice(&MEAS_ECREATE.to_le_bytes());
        record[8..12].copy_from_slice(&ssa_frame_pages.to_le_bytes());
        record[12..20].copy_from_slice(&size.to_le_bytes());
        Self(Sha256::new_with_prefix(record))
    }

    /// Records an EADD and, if `contents` are given, their EEXTENDs.
    pub fn add_page(&mut self, offset: u64, secinfo_flags: u64, contents: Option<&[u8; 4096]>) {
        let is_tcs = secinfo_flags & PAGE_TYPE == secinfo::TCS;
        let flags = if is_tcs { secinfo::TCS } else { secinfo_flags };
        self.0.update(record(MEAS_EADD, offset, flags));
        match contents {
            Some(tcs) if is_tcs => self.extend(offset, &as_added(tcs)),
            Some(page) => self.extend(offset, page),
            None => {}
        }
    }

    /// Records one EEXTEND.
    #[cfg(feature = "bare-cpu")]
    pub(crate) fn extend_chunk(&mut self, offset: u64, chunk: &[u8; EEXTEND_CHUNK]) {
        self.0.update(record(MEAS_EEXTEND, offset, 0));
        self.0.update(chunk);
    }

    pub fn finish(self) -> [u8; 32] {
        self.0.finalize().into()
    }

    fn extend(&mut self, offset: u64, page: &[u8; 4096]) {
        // The hash is faster on one long run than on many short ones.
        let mut run = [[0; 64 + EEXTEND_CHUNK]; 4096 / EEXTEND_CHUNK];
        for (index, (part, chunk)) in run.iter_mut().zip(page.chunks(EEXTEND_CHUNK)).enumerate() {
            let offset = offset + (index * EEXTEND_CHUNK) as u64;
            part[..64].copy_from_slice(&record(MEAS_EEXTEND, offset, 0));
            part[64..].copy_from_slice(chunk);
        }
        self.0.update(run.as_flattened());
    }
}

fn record(tag: u64, offset: u64, flags: u64) -> [u8; 64] {
    let mut record = [0; 64];
    record[..8].copy_from_slice(&tag.to_le_bytes());
    record[8..16].copy_from_slice(&offset.to_le_bytes());
    record[16..24].copy_from_slice(&flags.to_le_bytes());
    record
}

/// A TCS as EADD leaves it: without STATE, DBGOPTIN, CSSA and AEP.
pub(crate) fn as_added(tcs: &[u8; 4096]) -> [u8; 4096] {
    let mut tcs = Tcs::try_copy_from(tcs).expect("a TCS is a page");
    (tcs._reserved1, tcs.cssa, tcs._reserved2) = (0, 0, 0);
    tcs.flags.remove(TcsFlags::DBGOPTIN);
    *<[u8]>::first_chunk(tcs.as_ref()).expect("a TCS is a page")
}
