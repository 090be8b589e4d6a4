//! Local attestation between the runtimes of two enclaves that have the same identity.

use super::{Report, parse, target_of};
use crate::Host;
use cmac::Mac;
use core::mem::offset_of;
use core::ops::Range;
use ratel_abi::config::defence;

/// The attributes, the measurement, the signer and the versions.
const IDENTITY: Range<usize> =
    offset_of!(sgx_isa::Report, miscselect)..offset_of!(sgx_isa::Report, reportdata);

/// Proves to the enclave that wrote `peer` that this one's runtime said `data`.
pub fn report_for(host: &Host, peer: &Report, data: &[u8; 64]) -> Report {
    host.hardware.report(&target_of(peer), &runtime_mac(host, data))
}

/// Whether the runtime of an enclave just like this one said `data`.
pub fn verify(host: &Host, report: &Report, data: &[u8; 64]) -> bool {
    let fields = parse(report);
    !host.defends(defence::PEER_CHECK)
        || host.is_genuine(&fields)
            && fields.reportdata == runtime_mac(host, data)
            && report[IDENTITY] == host.self_report()[IDENTITY]
}

/// The program can have reports made on any data, and the host names the target of each quote's.
/// So a report alone does not show that its data is the runtime's.
fn runtime_mac(host: &Host, data: &[u8; 64]) -> [u8; 64] {
    if !host.defends(defence::REPORT_MAC) {
        return *data;
    }
    let tag = host.report_mac(b"Ratel: what the runtime has said", data).finalize().into_bytes();
    core::array::from_fn(|at| tag.get(at).copied().unwrap_or(0))
}
