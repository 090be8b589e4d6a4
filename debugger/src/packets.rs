//! The framing of gdb's protocol.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The longest packet that gdb is told to send.
pub const PACKET_SIZE: usize = 0x10000;
const CTRL_C: u8 = 3;

#[derive(Debug, PartialEq)]
pub enum Input {
    /// Its body, still escaped.
    Packet(Vec<u8>),
    /// Its checksum is wrong, or it is too long.
    Spoilt,
    Interrupt,
}

fn checksum(body: &[u8]) -> String {
    format!("{:02x}", body.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte)))
}

pub fn frame(body: &[u8]) -> Vec<u8> {
    [b"$", body, b"#", checksum(body).as_bytes()].concat()
}

pub fn escape(bytes: &[u8]) -> Vec<u8> {
    let escaped = |&byte: &u8| match byte {
        b'#' | b'$' | b'}' | b'*' => vec![b'}', byte ^ 0x20],
        _ => vec![byte],
    };
    bytes.iter().flat_map(escaped).collect()
}

/// Takes the first input out of `unread`, with all that comes before it.
fn parse(unread: &mut Vec<u8>) -> Option<Input> {
    let start = unread.iter().position(|byte| matches!(*byte, b'$' | CTRL_C));
    unread.drain(..start.unwrap_or(unread.len()));
    let (input, length) = match unread.iter().take(2 * PACKET_SIZE).position(|byte| *byte == b'#') {
        _ if *unread.first()? == CTRL_C => (Input::Interrupt, 1),
        None if unread.len() < 2 * PACKET_SIZE => return None,
        None => (Input::Spoilt, 2 * PACKET_SIZE),
        Some(end) => {
            let (body, sum) = (&unread[1..end], unread.get(end + 1..end + 3)?);
            let is_whole = sum.eq_ignore_ascii_case(checksum(body).as_bytes());
            (if is_whole { Input::Packet(body.into()) } else { Input::Spoilt }, end + 3)
        }
    };
    unread.drain(..length);
    Some(input)
}

pub struct Gdb {
    socket: File,
    unread: Vec<u8>,
    pub acknowledges: bool,
}

impl Gdb {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: socket.into(), unread: Vec::new(), acknowledges: true }
    }

    /// Waits for some bytes. False if gdb has hung up.
    pub fn fill(&mut self) -> bool {
        let mut bytes = [0; 16 << 10];
        let length = self.socket.read(&mut bytes).unwrap_or(0);
        self.unread.extend(&bytes[..length]);
        length != 0
    }

    /// Of the bytes that have come.
    pub fn next(&mut self) -> Option<Input> {
        let input = parse(&mut self.unread)?;
        match input {
            Input::Packet(_) if self.acknowledges => self.write(b"+"),
            Input::Spoilt if self.acknowledges => self.write(b"-"),
            _ => {}
        }
        Some(input)
    }

    /// A failure shows at the next read.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes);
    }
}

impl AsFd for Gdb {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn parse_all(bytes: &[u8], chunk: usize) -> Vec<Input> {
        let (mut unread, mut all) = (Vec::new(), Vec::new());
        for part in bytes.chunks(chunk) {
            unread.extend(part);
            all.extend(std::iter::from_fn(|| parse(&mut unread)));
            assert!(unread.len() < 2 * PACKET_SIZE + 2);
        }
        all
    }

    #[test]
    fn a_packet_with_no_end_is_dropped() {
        let bytes = [b"$", &[b'x'; 5 * PACKET_SIZE][..], &frame(b"g")].concat();
        assert_eq!(parse_all(&bytes, 4096), [Input::Spoilt, Input::Packet(b"g".into())]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn packets_come_out_however_they_are_cut(bodies: Vec<Vec<u8>>, chunk in 1..50usize) {
            let bodies = Vec::from_iter(bodies.iter().map(|it| escape(it)));
            let sent = bodies.iter().flat_map(|it| [b"+", &frame(it)[..], &[CTRL_C]].concat());
            let expected = bodies.iter().flat_map(|it| [Input::Packet(it.clone()), Input::Interrupt]);
            prop_assert_eq!(parse_all(&Vec::from_iter(sent), chunk), Vec::from_iter(expected));
        }

        #[test]
        fn a_changed_byte_spoils_a_packet(body in "[a-y]{1,40}", at: prop::sample::Index) {
            let mut packet = frame(body.as_bytes());
            packet[1 + at.index(body.len())] += 1;
            prop_assert_eq!(parse_all(&packet, 7), [Input::Spoilt]);
        }
    }
}
