//! The handshake at the start of a channel.

use super::request;
use alloc::vec;
use core::cell::Cell;
use linux_raw_sys::general::__NR_shutdown;
use linux_raw_sys::net::{MSG_NOSIGNAL, SHUT_RDWR};
use ratel_abi::manifest::Channel;
use ratel_abi::ocall::stream;
use ratel_platform::attestation::handshake::{self, Broken, Keys, Statement};
use ratel_platform::attestation::{Report, peer};
use ratel_platform::{Host, shown, syscall};
use ratel_syscalls::Errno;
use ratel_vfs::Caller;
use zerocopy::FromBytes;

/// In milliseconds. A client waits for about 30 seconds in all, since the server answers only when
/// its program accepts. The server waits only for a client that has spoken and must be listening.
const CLIENTS_WAITS: [u64; 9] = [50, 100, 200, 400, 800, 1600, 3200, 6400, 17250];
const SERVERS_WAIT: u64 = 2000;

struct Peer<'a> {
    host: &'static Host,
    fd: i32,
    channel: &'static Channel,
    /// In a client: it makes the server's listener readable again.
    remind: Option<&'a dyn Fn()>,
    has_answered: Cell<bool>,
}

impl handshake::Peer for Peer<'_> {
    fn send(&self, bytes: &[u8]) -> Result<(), Broken> {
        let length = self.host.put(bytes) as u64;
        let sent =
            self.host.call(request(self.fd, stream::SEND, [length, length, MSG_NOSIGNAL.into()]));
        if sent == Ok(length) { Ok(()) } else { Err(Broken::HungUp) }
    }

    fn receive<T: FromBytes>(&self) -> Result<T, Broken> {
        let mut bytes = vec![0; size_of::<T>()];
        for wait in if self.remind.is_some() { &CLIENTS_WAITS[..] } else { &[SERVERS_WAIT] } {
            match self.host.call(request(self.fd, stream::RECEIVE, [bytes.len() as u64, *wait, 0]))
            {
                Err(Errno::EAGAIN) => {
                    _ = self.remind.filter(|_| !self.has_answered.get()).inspect(|it| it())
                }
                Ok(length) if length == bytes.len() as u64 => {
                    self.has_answered.set(true);
                    self.host.get(&mut bytes);
                    return T::read_from_bytes(&bytes).map_err(|_| Broken::Forged);
                }
                _ => break,
            }
        }
        Err(Broken::HungUp)
    }

    fn report_for(&self, other: &Report, statement: &Statement) -> Report {
        peer::report_for(self.host, self.channel, self.remind.is_some(), other, statement)
    }

    fn verify(&self, report: &Report, statement: &Statement) -> bool {
        peer::verify(self.host, self.channel, self.remind.is_none(), report, statement)
    }
}

/// A client gives `remind`. This breaks the connection if it fails.
pub fn attest(cx: &Caller, fd: i32, index: usize, remind: Option<&dyn Fn()>) -> Option<Keys> {
    let (host, channel) = (cx.host, &cx.run().manifest().channels[index]);
    let peer = Peer { host, fd, channel, remind, has_answered: Cell::new(false) };
    let keys = if remind.is_some() {
        handshake::begin(host, &peer)
    } else {
        handshake::answer(host, &peer)
    };
    keys.inspect_err(|broken| {
        let help = match broken {
            Broken::OtherVersion => "sign both ends again together, with the same version of Ratel",
            _ => "each manifest must name the other's identity, for a socket of the same name",
        };
        host.log_once(format_args!(
            "no channel at {}: {broken}\nhelp: {help}",
            shown(&channel.path)
        ));
        let _ = syscall!(host, __NR_shutdown, fd, SHUT_RDWR);
    })
    .ok()
}
