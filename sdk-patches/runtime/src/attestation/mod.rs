//! What the enclave can prove about itself, and the keys that only it can derive.

pub mod handshake;
pub mod peer;
pub mod twin;

use crate::arch::enclu;
use crate::host::{self, Area};
use crate::{enclave, manifest};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use ratel_abi::config::defence;
use ratel_abi::ocall::{MAX_QUOTE_SIZE, Op, REPORT_SIZE, TARGET_SIZE, area};
use ratel_syscalls::Errno;
use spin::Once;
use zerocopy::IntoBytes;

pub type Report = [u8; REPORT_SIZE];
pub type Key = [u8; 16];

// Parts of a REPORT.
const CPU_VERSION: Range<usize> = 0..16;
const OWN_VERSION: usize = 258;
const DATA: Range<usize> = 320..384;
const BODY: Range<usize> = 0..384;

/// MRENCLAVE, ATTRIBUTES, CONFIGSVN, MISCSELECT and CONFIGID, and their places in a TARGETINFO.
const TARGET_FIELDS: [(Range<usize>, usize); 5] =
    [(64..96, 0), (48..64, 32), (260..262, 50), (16..20, 52), (192..256, 64)];

const BODY_IN_QUOTE: Range<usize> = 48..432;

const SEAL_KEY: u16 = 4;
// Those of Intel's SDK: a key does not depend on XFRM, so it survives a change of CPU features.
const ATTRIBUTE_MASK: [u64; 2] = [0xff00_0000_0000_000b, 0];
const MISC_MASK: u32 = 0xf000_0000;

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

/// Whether only the runtime may have this reported.
pub fn is_reserved(data: &[u8]) -> bool {
    // An RA-TLS certificate's quote has a key's SHA-256, and then zeros. Nobody can find a key whose
    // hash ends in 16 zeros too.
    let length = data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    let could_name_a_key =
        (17..=32).contains(&length) && manifest::is_present() && manifest::get().has_tls_identity;
    (data.starts_with(ratel_secrets::RESERVED) || could_name_a_key)
        && enclave::defends(defence::KEY_REQUESTS)
}

/// Of the enclave and of the CPU.
pub fn versions() -> (u16, [u8; 16]) {
    static VERSIONS: Once<(u16, [u8; 16])> = Once::new();
    *VERSIONS.call_once(|| {
        let own = introduction();
        let cpu = own[CPU_VERSION].try_into().expect("that is its size");
        (u16::from_le_bytes([own[OWN_VERSION], own[OWN_VERSION + 1]]), cpu)
    })
}

/// Each purpose has keys of its own. `None` for versions above the present ones.
pub fn seal_key(sealed_to: u16, (own, cpu): (u16, [u8; 16]), purpose: &[u8; 32]) -> Option<Key> {
    let head = [SEAL_KEY, sealed_to, own, 0];
    let request = [head.as_bytes(), &cpu, ATTRIBUTE_MASK.as_bytes(), purpose, MISC_MASK.as_bytes()];
    enclu::key(&request.concat())
}
