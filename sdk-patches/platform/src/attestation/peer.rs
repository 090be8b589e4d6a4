//! Local attestation between the runtimes at the two ends of a channel.

use super::{Report, parse, target_of};
use crate::Host;
use ratel_abi::config::defence;
use ratel_abi::manifest::Channel;
use sgx_isa::AttributesFlags;

const LABEL: &[u8; 32] = b"Ratel: one end of a channel, 2. ";

/// With the socket's name, so that the host cannot join one channel to another.
fn statement(channel: &Channel, is_client: bool, handshake: &[u8; 64]) -> [u8; 64] {
    let name = channel.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    ratel_secrets::labelled(LABEL, &(name, is_client, &handshake[..]))
}

pub fn report_for(
    host: &Host,
    channel: &Channel,
    is_client: bool,
    peer: &Report,
    handshake: &[u8; 64],
) -> Report {
    host.hardware.report(&target_of(peer), &statement(channel, is_client, handshake))
}

/// Whether the report is from an enclave that the channel names. `is_client` is the peer's part.
pub fn verify(
    host: &Host,
    channel: &Channel,
    is_client: bool,
    report: &Report,
    handshake: &[u8; 64],
) -> bool {
    let is_debug = |it: &sgx_isa::Report| it.attributes.flags.contains(AttributesFlags::DEBUG);
    let peer = parse(report);
    !host.defends(defence::PEER_CHECK)
        || host.is_genuine(&peer)
            && peer.reportdata == statement(channel, is_client, handshake)
            && (!is_debug(&peer) || is_debug(&parse(&host.self_report())))
            && channel.mrenclave.is_none_or(|expected| peer.mrenclave == expected)
            && channel.mrsigner.is_none_or(|expected| (peer.mrsigner, peer.isvprodid) == expected)
            && peer.isvsvn >= channel.min_version
}
