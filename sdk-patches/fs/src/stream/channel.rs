//! The handshake between two programs whose manifests name each other.

use super::Kind;
use alloc::vec;
use linux_raw_sys::general::__NR_shutdown;
use linux_raw_sys::net::{MSG_NOSIGNAL, SHUT_RDWR};
use ratel_abi::manifest::Channel;
use ratel_abi::ocall::stream;
use ratel_platform::attestation::handshake::{self, Broken, Keys};
use ratel_platform::attestation::{Report, peer};
use ratel_platform::{Host, shown, syscall};
use ratel_vfs::Caller;
use zerocopy::FromBytes;

struct Peer {
    host: &'static Host,
    fd: i32,
    channel: &'static Channel,
    is_server: bool,
}

impl Peer {
    fn ask(&self, action: u64, length: usize) -> Result<(), Broken> {
        let length = length as u64;
        let done = self.host.call(Kind::Socket.request(
            self.fd,
            action,
            [length, length, MSG_NOSIGNAL.into()],
        ));
        if done == Ok(length) { Ok(()) } else { Err(Broken::HungUp) }
    }
}

impl handshake::Peer for Peer {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken> {
        self.ask(stream::SEND, self.host.put(bytes))
    }

    fn receive<T: FromBytes>(&self) -> Result<T, Broken> {
        let mut bytes = vec![0; size_of::<T>()];
        self.ask(stream::RECEIVE, bytes.len())?;
        self.host.get(&mut bytes);
        T::read_from_bytes(&bytes).map_err(|_| Broken::Forged)
    }

    fn report_for(&self, other: &Report, keys: &[u8; 64]) -> Report {
        peer::report_for(self.host, self.channel, !self.is_server, other, keys)
    }

    fn verify(&self, report: &Report, keys: &[u8; 64]) -> bool {
        peer::verify(self.host, self.channel, self.is_server, report, keys)
    }
}

/// Breaks the connection if it fails.
pub fn attest(cx: &Caller, fd: i32, index: usize, is_client: bool) -> Option<Keys> {
    let (host, channel) = (cx.host, &cx.run().manifest().channels[index]);
    let peer = Peer { host, fd, channel, is_server: is_client };
    let keys =
        if is_client { handshake::begin(host, &peer) } else { handshake::answer(host, &peer) };
    keys.inspect_err(|broken| {
        host.log_once(format_args!(
            "no channel at {}: {broken}\n\
             help: each manifest must name the other's identity, for a socket of the same name",
            shown(&peer.channel.path)
        ));
        let _ = syscall!(host, __NR_shutdown, fd, SHUT_RDWR);
    })
    .ok()
}
