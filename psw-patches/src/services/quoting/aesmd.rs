//! A client of the PSW's `aesmd`. The `aesm-client` crate would open its sockets among the
//! program's descriptors.
//!
//! Each request takes a connection. A message is a 32-bit length and a protocol buffer with one
//! field, whose number names the request.

use crate::os::descriptors::HiddenFds;
use prost::Message;
use prost::encoding::{WireType, decode_key, message};
use ratel_abi::ocall::{MAX_QUOTE_SIZE, TARGET_SIZE};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// The first quote after a boot waits for the platform's certificate to be fetched.
const TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_REPLY: u32 = 1 << 20;

const INIT_QUOTE: u32 = 15;
const QUOTE_SIZE: u32 = 16;
const QUOTE: u32 = 17;
const KEY_COUNT: u32 = 21;
const KEYS: u32 = 22;

const KEY_ID_SIZE: usize = 256;
const ALGORITHM_IN_KEY_ID: usize = 154;
const ECDSA_P256: u32 = 2;
/// After a quote's header of 48 bytes and its report comes the length of the rest.
const LENGTH_IN_QUOTE: usize = 48 + sgx_isa::Report::TRUNCATED_SIZE;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unreachable(#[from] io::Error),
    #[error("aesmd answered with error {0}")]
    Refused(u32),
    #[error("aesmd has no ECDSA key")]
    NoKey,
    #[error("the reply is malformed")]
    Malformed,
}

impl Error {
    pub fn help(&self) -> &'static str {
        match self {
            Self::Unreachable(_) | Self::Malformed => {
                "start the PSW's aesmd service, or name its socket with --aesmd"
            }
            Self::NoKey => "install libsgx-aesm-ecdsa-plugin and libsgx-aesm-quote-ex-plugin",
            // It lacks the platform's certificate, or finds it invalid.
            Self::Refused(43 | 44) => {
                "register this machine with a PCCS, and name that in /etc/sgx_default_qcnl.conf"
            }
            Self::Refused(_) => "see aesmd's log",
        }
    }
}

#[derive(Message)]
struct KeysRequest {
    #[prost(uint32, required, tag = "1")]
    room: u32,
}

#[derive(Message)]
struct InitRequest {
    #[prost(bytes, required, tag = "1")]
    key_id: Vec<u8>,
    #[prost(bool, required, tag = "3")]
    wants_public_id: bool,
    #[prost(uint64, optional, tag = "4")]
    room: Option<u64>,
}

#[derive(Message)]
struct SizeRequest {
    #[prost(bytes, required, tag = "1")]
    key_id: Vec<u8>,
}

#[derive(Message)]
struct QuoteRequest {
    #[prost(bytes, required, tag = "1")]
    report: Vec<u8>,
    #[prost(bytes, required, tag = "2")]
    key_id: Vec<u8>,
    #[prost(uint32, required, tag = "4")]
    room: u32,
}

/// How every reply starts.
#[derive(Message)]
struct Status {
    #[prost(uint32, optional, tag = "1")]
    error: Option<u32>,
}

#[derive(Message)]
struct NumberReply {
    #[prost(uint32, tag = "2")]
    number: u32,
}

#[derive(Message)]
struct BytesReply {
    #[prost(bytes, tag = "2")]
    bytes: Vec<u8>,
}

#[derive(Message)]
struct IdSizeReply {
    #[prost(uint64, tag = "3")]
    size: u64,
}

pub struct Aesmd<'a> {
    hidden: &'a HiddenFds,
    socket: &'a Path,
    key_id: Vec<u8>,
}

impl<'a> Aesmd<'a> {
    pub fn choose_key(hidden: &'a HiddenFds, socket: &'a Path) -> Result<Self, Error> {
        let aesmd = Self { hidden, socket, key_id: Vec::new() };
        let NumberReply { number } = aesmd.ask(KEY_COUNT, ())?;
        let room = number.checked_mul(KEY_ID_SIZE as u32).ok_or(Error::Malformed)?;
        let BytesReply { bytes } = aesmd.ask(KEYS, KeysRequest { room })?;
        let key_id = (bytes.chunks_exact(KEY_ID_SIZE))
            .find(|id| id[ALGORITHM_IN_KEY_ID..].starts_with(&ECDSA_P256.to_le_bytes()));
        Ok(Self { key_id: key_id.ok_or(Error::NoKey)?.into(), ..aesmd })
    }

    /// The quoting enclave's TARGETINFO. It is given only along with the public key's id.
    pub fn target(&self) -> Result<Vec<u8>, Error> {
        let request = |room: Option<u64>| InitRequest {
            key_id: self.key_id.clone(),
            wants_public_id: room.is_some(),
            room,
        };
        let IdSizeReply { size } = self.ask(INIT_QUOTE, request(None))?;
        let BytesReply { bytes } = self.ask(INIT_QUOTE, request(Some(size)))?;
        if bytes.len() == TARGET_SIZE { Ok(bytes) } else { Err(Error::Malformed) }
    }

    pub fn quote(&self, report: &[u8]) -> Result<Vec<u8>, Error> {
        let key_id = || self.key_id.clone();
        let NumberReply { number: room } =
            self.ask(QUOTE_SIZE, SizeRequest { key_id: key_id() })?;
        let request = QuoteRequest { report: report.into(), key_id: key_id(), room };
        let BytesReply { bytes } = self.ask(QUOTE, request)?;
        without_padding(&bytes).map(Vec::from).ok_or(Error::Malformed)
    }

    fn ask<R: Message + Default>(&self, kind: u32, request: impl Message) -> Result<R, Error> {
        let mut bytes = Vec::new();
        message::encode(kind, &request, &mut bytes);
        let mut stream = self.connect()?;
        stream.write_all(&[&(bytes.len() as u32).to_ne_bytes(), &bytes[..]].concat())?;

        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let length = Some(u32::from_ne_bytes(length)).filter(|length| *length <= LONGEST_REPLY);
        bytes.resize(length.ok_or(Error::Malformed)? as usize, 0);
        stream.read_exact(&mut bytes)?;
        decode_reply(kind, &bytes)
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let new = || Ok([rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?]);
        let [socket] = self.hidden.open(new)?;
        let (stream, address) = (UnixStream::from(socket), SocketAddrUnix::new(self.socket)?);
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))?;
        Ok(stream)
    }
}

fn decode_reply<R: Message + Default>(kind: u32, mut bytes: &[u8]) -> Result<R, Error> {
    if decode_key(&mut bytes).ok() != Some((kind, WireType::LengthDelimited)) {
        return Err(Error::Malformed);
    }
    match Status::decode_length_delimited(bytes).ok().and_then(|status| status.error) {
        Some(0) => R::decode_length_delimited(bytes).map_err(|_| Error::Malformed),
        Some(code) => Err(Error::Refused(code)),
        None => Err(Error::Malformed),
    }
}

fn without_padding(quote: &[u8]) -> Option<&[u8]> {
    let rest = u32::from_le_bytes(*quote.get(LENGTH_IN_QUOTE..)?.first_chunk()?);
    quote.get(..LENGTH_IN_QUOTE + 4 + rest as usize).filter(|it| it.len() <= MAX_QUOTE_SIZE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_whole_reply_of_the_right_kind_is_taken(
            payload in prop::collection::vec(any::<u8>(), 0..100),
            code in 0..3u8,
        ) {
            let length = payload.len() as u8;
            let reply = [&[0x8a, 1, length + 4, 0x08, code, 0x12, length], &payload[..]].concat();
            match decode_reply::<BytesReply>(QUOTE, &reply) {
                Ok(BytesReply { bytes }) => prop_assert_eq!((code, bytes), (0, payload)),
                Err(error) => prop_assert!(matches!(error, Error::Refused(it) if it == u32::from(code))),
            }
            let is_malformed =
                |kind, bytes| matches!(decode_reply::<BytesReply>(kind, bytes), Err(Error::Malformed));
            prop_assert!(is_malformed(KEYS, &reply));
            prop_assert!((0..reply.len()).all(|cut| is_malformed(QUOTE, &reply[..cut])));
        }
    }
}
