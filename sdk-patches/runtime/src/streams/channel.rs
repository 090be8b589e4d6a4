//! The handshake between two programs whose manifests name each other.

use crate::attestation::handshake::{self, Broken, Keys, Other};
use crate::attestation::{Report, peer};
use crate::calls::link::own_call;
use crate::host::{self, Area, shown};
use crate::manifest;
use alloc::vec;
use linux_raw_sys::general::__NR_shutdown;
use linux_raw_sys::net::{MSG_NOSIGNAL, SHUT_RDWR};
use ratel_abi::manifest::Channel;
use ratel_abi::ocall::{Op, area, stream};
use zerocopy::FromBytes;

struct Peer {
    fd: u64,
    channel: &'static Channel,
    is_server: bool,
}

impl Peer {
    fn ask(&self, action: u64, length: usize) -> Result<(), Broken> {
        let length = length as u64;
        let done = host::try_request(
            Op::Stream,
            &[self.fd, 0, action, length, length, MSG_NOSIGNAL.into()],
        );
        if done == Ok(length) { Ok(()) } else { Err(Broken::HungUp) }
    }
}

impl Other for Peer {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken> {
        Area::current().put(area::SERVICE, bytes);
        self.ask(stream::SEND, bytes.len())
    }

    fn receive<T: FromBytes>(&self) -> Result<T, Broken> {
        let mut bytes = vec![0; size_of::<T>()];
        self.ask(stream::RECEIVE, bytes.len())?;
        Area::current().get(area::SERVICE, &mut bytes);
        T::read_from_bytes(&bytes).map_err(|_| Broken::Forged)
    }

    fn vouch(&self, other: &Report, keys: &[u8; 64]) -> Report {
        peer::vouch(self.channel, !self.is_server, other, keys)
    }

    fn has_vouched(&self, report: &Report, keys: &[u8; 64]) -> bool {
        peer::is_named(self.channel, self.is_server, report, keys)
    }
}

/// Breaks the connection if it fails.
pub fn attest(fd: i32, index: usize, is_client: bool) -> Option<Keys> {
    let peer =
        Peer { fd: fd as u64, channel: &manifest::get().channels[index], is_server: is_client };
    let keys = if is_client { handshake::begin(&peer) } else { handshake::answer(&peer) };
    keys.inspect_err(|broken| {
        host::log_once(format_args!(
            "no channel at {}: {broken}\n\
             help: each manifest must name the other's identity, for a socket of the same name",
            shown(&peer.channel.path)
        ));
        let _ = own_call(__NR_shutdown, &[peer.fd, SHUT_RDWR.into()], &mut []);
    })
    .ok()
}
