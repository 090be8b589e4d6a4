//! What the enclave can prove about itself, and the keys that only it can derive.

pub mod twin;

use crate::arch::enclu;
use crate::host::{self, Area};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use ratel_abi::ocall::{MAX_QUOTE_SIZE, Op, REPORT_SIZE, TARGET_SIZE, area};
use ratel_syscalls::Errno;
use zerocopy::IntoBytes;

pub type Report = [u8; REPORT_SIZE];
pub type Key = [u8; 16];

// Parts of a REPORT.
const CPU_VERSION: Range<usize> = 0..16;
const OWN_VERSION: Range<usize> = 258..260;
const BODY: Range<usize> = 0..384;

/// MRENCLAVE, ATTRIBUTES, CONFIGSVN, MISCSELECT and CONFIGID, and their places in a TARGETINFO.
const TARGET_FIELDS: [(Range<usize>, usize); 5] =
    [(64..96, 0), (48..64, 32), (260..262, 50), (16..20, 52), (192..256, 64)];

const BODY_IN_QUOTE: Range<usize> = 48..432;

const SEAL_KEY: u16 = 4;
// Those of Intel's SDK: a key does not depend on XFRM, so it survives a change of CPU features.
const ATTRIBUTE_MASK: [u64; 2] = [0xff00_0000_0000_000b, 0];
const MISC_MASK: u32 = 0xf000_0000;

/// KEYPOLICY
#[derive(Clone, Copy)]
pub enum SealedTo {
    Enclave = 1,
    Signer = 2,
}

/// Says what this enclave is, with no proof, so that another can address a report to it.
pub fn introduction() -> Report {
    enclu::report(&[], &[])
}

/// The TARGETINFO of the enclave that wrote a report.
pub fn target_of(report: &Report) -> [u8; TARGET_SIZE] {
    let mut target = [0; TARGET_SIZE];
    for (field, at) in TARGET_FIELDS {
        target[at..][..field.len()].copy_from_slice(&report[field]);
    }
    target
}

/// The host has said why, if this fails. Only a remote party can tell whether it is genuine.
pub fn quote(data: &[u8]) -> Result<Vec<u8>, Errno> {
    let (area, ask) = (Area::current(), |op| host::try_request(op, &[]).map_err(|_| Errno::EIO));
    ask(Op::QuoteTarget)?;
    let report = enclu::report(&area.value::<[u8; TARGET_SIZE]>(area::SERVICE), data);
    area.put(area::SERVICE, &report);
    let length = ask(Op::Quote)?;
    if length > MAX_QUOTE_SIZE as u64 {
        host::lied("a quote past the largest size");
    }
    let mut quote = vec![0; length as usize];
    area.get(area::SERVICE, &mut quote);
    if quote.get(BODY_IN_QUOTE) != Some(&report[BODY]) {
        host::lied("a quote of another report");
    }
    Ok(quote)
}

/// For the present versions of the CPU and the enclave. Each purpose has keys of its own.
pub fn seal_key(sealed_to: SealedTo, purpose: &[u8; 32]) -> Key {
    let (own, name_and_policy) = (introduction(), [SEAL_KEY, sealed_to as u16]);
    let request = [
        name_and_policy.as_bytes(),
        &own[OWN_VERSION],
        &[0; 2],
        &own[CPU_VERSION],
        ATTRIBUTE_MASK.as_bytes(),
        purpose,
        MISC_MASK.as_bytes(),
    ];
    enclu::key(&request.concat()).expect("the versions are the enclave's own")
}
