//! What an enclave and a key server say to each other. The host carries it, and can only delay it or
//! cut it off.
//!
//! The handshake is Noise's pattern NK, which proves the server and has forward secrecy. An enclave
//! that wants keys then vouches for the hash of that handshake in a quote.
//!
//! ```text
//! enclave: PREAMBLE, and a frame with the key that its manifest pins and e, es
//! server:  a frame with e, ee, or with a refusal
//! both:    frames with a Request, and with its Reply, in the same order
//! ```

use crate::noise::{self, HandshakeState, Source, TAG_SIZE};
use crate::{SecretKey, labelled, public_point};
use alloc::{string::String, vec, vec::Vec};
use core::fmt;
use ratel_abi::messages::{decode, encode};
use ratel_volume::{Commit, Record};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use zeroize::Zeroizing;

/// It is Noise's prologue too.
pub const PREAMBLE: &[u8; 8] = b"RATELKS2";
pub const HELLO_SIZE: usize = 2 + 2 * 65 + TAG_SIZE;
const PROTOCOL: &str = "Noise_NK_P256_AESGCM_SHA256";
const LABEL: &[u8; 32] = b"Ratel: a request for keys, no. 2";

pub const OTHER_SERVER: &str = "the manifest pins the certificate of another server";
pub const MALFORMED: &str = "this is no request that the server knows";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeName {
    pub key: String,
    /// From the manifest.
    pub name: String,
    /// From the host.
    pub replica: Option<String>,
    /// Its record is under this key until the first epoch under the other.
    pub previous_key: Option<String>,
}

impl fmt::Display for VolumeName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.key, self.name)?;
        self.replica.iter().try_for_each(|replica| write!(f, "/{replica}"))
    }
}

/// A run's random secret. Whoever has taken an epoch with it needs no other proof to commit.
pub type Holder = [u8; 32];

/// Each can be made again without harm. The next two after `Keys` need that to have been granted.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Keys { names: Vec<String>, quote: Vec<u8> },
    Look { volume: VolumeName, is_shared: bool },
    TakeEpoch { volume: VolumeName, seen: Record, holder: Holder },
    Advance { volume: VolumeName, commit: Commit, holder: Holder },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// One for each name.
    Keys(Zeroizing<Vec<Vec<u8>>>),
    Record(Record),
    Advanced,
    /// The epoch is no longer the asker's.
    Superseded,
}

/// Each says why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Denial {
    Refused(String),
    /// Another server, or this one later, may answer.
    Unavailable(String),
}

pub type Reply = Result<Answer, Denial>;

/// Its length comes first, in two bytes with the high one first.
pub fn frame(body: &[u8]) -> Vec<u8> {
    [&u16::try_from(body.len()).expect("Noise allows no longer one").to_be_bytes(), body].concat()
}

fn write(noise: &mut HandshakeState) -> Option<Vec<u8>> {
    let mut message = [0; HELLO_SIZE];
    noise.write_message(&[], &mut message).ok().map(|length| message[..length].into())
}

/// The enclave's side of a handshake that has begun.
pub struct Greeting(HandshakeState);

impl Greeting {
    /// Gives the bytes to send.
    pub fn new(server_key: &[u8], random: impl Source) -> (Self, Vec<u8>) {
        let builder = noise::builder(PROTOCOL, random).prologue(PREAMBLE);
        let built = builder.and_then(|it| it.remote_public_key(server_key)?.build_initiator());
        let mut noise = built.expect("it has all that it needs");
        let message = write(&mut noise).expect("the signer has checked the key");
        (Self(noise), [&PREAMBLE[..], &frame(&encode(&(server_key, message)))].concat())
    }

    /// `None` unless the pinned server has written the answer. Anyone could have written a refusal.
    pub fn finish(mut self, answer: &[u8]) -> Option<Result<Session, String>> {
        let message = match decode::<Result<Vec<u8>, String>>(answer)? {
            Ok(message) => message,
            Err(why) => return Some(Err(why)),
        };
        self.0.read_message(&message, &mut []).ok()?;
        Some(Ok(Session::after(self.0)))
    }
}

pub struct Session {
    noise: snow::TransportState,
    /// For the enclave's quote.
    pub report_data: [u8; 64],
}

impl Session {
    fn after(noise: HandshakeState) -> Self {
        let report_data = labelled(LABEL, &noise.get_handshake_hash());
        Self { noise: noise.into_transport_mode().expect("the handshake is over"), report_data }
    }

    /// The server's side. Gives the frame to answer with, too.
    pub fn accept(
        own: &SecretKey,
        hello: &[u8],
        random: impl Source,
    ) -> (Result<Self, &'static str>, Vec<u8>) {
        let attempt = || {
            let (pinned, message): (Vec<u8>, Vec<u8>) = decode(hello).ok_or(MALFORMED)?;
            if pinned != public_point(own) {
                return Err(OTHER_SERVER);
            }
            let secret = Zeroizing::new(own.to_bytes());
            let builder = noise::builder(PROTOCOL, random).prologue(PREAMBLE);
            let built = builder.and_then(|it| it.local_private_key(&secret)?.build_responder());
            let mut noise = built.expect("it has all that it needs");
            noise.read_message(&message, &mut []).or(Err(MALFORMED))?;
            let answer = write(&mut noise).ok_or(MALFORMED)?;
            Ok((Self::after(noise), answer))
        };
        let outcome = attempt();
        let answer = frame(&encode(&outcome.as_ref().map(|(_, answer)| answer)));
        (outcome.map(|(session, _)| session), answer)
    }

    /// Gives a frame, or `None` if the message is too long for one.
    pub fn seal(&mut self, message: &impl Serialize) -> Option<Vec<u8>> {
        let text = Zeroizing::new(encode(message));
        let mut sealed = vec![0; text.len() + TAG_SIZE];
        self.noise.write_message(&text, &mut sealed).ok().map(|_| frame(&sealed))
    }

    /// `None` unless it is the body of the other side's next frame.
    pub fn open<T: DeserializeOwned>(&mut self, body: &[u8]) -> Option<T> {
        let mut text = Zeroizing::new(vec![0; body.len()]);
        let length = self.noise.read_message(body, &mut text).ok()?;
        decode(&text[..length])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::new_key;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn greet(pinned: u8) -> (Greeting, Vec<u8>) {
        let key = public_point(&new_key(|| [pinned; 32]));
        let (greeting, hello) = Greeting::new(&key, fastrand::fill);
        assert_eq!(hello.len(), PREAMBLE.len() + 2 + HELLO_SIZE);
        (greeting, hello[PREAMBLE.len() + 2..].into())
    }

    fn accept(hello: &[u8]) -> (Result<Session, &'static str>, Vec<u8>) {
        let (session, answer) = Session::accept(&new_key(|| [1; 32]), hello, fastrand::fill);
        (session, answer[2..].into())
    }

    fn flipped(bytes: &[u8], bit: usize) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let at = bit / 8 % bytes.len();
        bytes[at] ^= 1 << (bit % 8);
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 12, ..Default::default() })]

        #[test]
        fn only_the_pinned_servers_answer_to_this_greeting_counts(seed: u64, bit: usize, junk: Vec<u8>) {
            fastrand::seed(seed);
            let (_, hello) = greet(1);
            prop_assert!(accept(&flipped(&hello, bit)).0.is_err() && accept(&junk).0.is_err());
            prop_assert_eq!(accept(&greet(2).1).0.err(), Some(OTHER_SERVER));
            for wrong in [accept(&hello).1, junk] {
                prop_assert!(!matches!(greet(1).0.finish(&wrong), Some(Ok(_))));
            }
            let (greeting, hello) = greet(1);
            prop_assert!(!matches!(greeting.finish(&flipped(&accept(&hello).1, bit)), Some(Ok(_))));
        }

        #[test]
        fn a_frame_opens_once_in_its_place_and_its_session(seed: u64, bit: usize) {
            fastrand::seed(seed);
            let (greeting, hello) = greet(1);
            let ((server, answer), (replayed, _)) = (accept(&hello), accept(&hello));
            let (mut server, mut replayed) = (server.unwrap(), replayed.unwrap());
            let mut enclave = greeting.finish(&answer).unwrap().unwrap();
            prop_assert!(enclave.report_data == server.report_data && server.report_data != replayed.report_data);
            let [first, second] = [1u8, 2].map(|it| enclave.seal(&it).unwrap().split_off(2));
            prop_assert_eq!([replayed.open::<u8>(&first), enclave.open(&first)], [None; 2]);
            let opened = [&flipped(&first, bit), &second, &first, &first, &second].map(|it| server.open::<u8>(it));
            prop_assert_eq!(opened, [None, None, Some(1), None, Some(2)]);
        }
    }
}
