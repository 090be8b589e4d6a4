//! Which socket addresses lead to this machine.

use linux_raw_sys::net::{AF_INET, AF_INET6};

/// The port, if the address is a loopback one or stands for every one.
pub fn local_port(address: &[u8]) -> Option<u16> {
    let is_local = |ip: &[u8]| matches!(ip, [127, ..] | [0, 0, 0, 0]);
    let is_local = match u16::from_ne_bytes(*address.first_chunk()?).into() {
        AF_INET => is_local(address.get(4..8)?),
        AF_INET6 => match address.get(8..24)?.strip_prefix(&[0; 10])? {
            [0xff, 0xff, ip @ ..] => is_local(ip),
            rest => matches!(rest, [0, 0, 0, 0, 0, 0 | 1]),
        },
        _ => false,
    };
    is_local.then(|| u16::from_be_bytes([address[2], address[3]]))
}
