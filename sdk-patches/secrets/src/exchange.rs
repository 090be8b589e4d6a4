//! Version 1 of the exchange with a key server, which is still served to the images that have it.
//!
//! The enclave's quote vouches for a fresh key. The reply is encrypted under what that key agrees
//! on with the server's certified one, so only that server can write it, and only this run can read
//! it.

use crate::SecretKey;
use aegis::aegis128l::Aegis128L;
use alloc::{string::String, vec::Vec};
use p256::{PublicKey, ecdh::diffie_hellman};
use ratel_abi::messages::{decode, encode};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const VERSION: u32 = 1;
/// The version, and the length of the first key.
pub const START: [u8; 2] = [VERSION as u8, 65];

const LABEL: &[u8; 32] = b"Ratel: a request for keys, no. 1";

#[derive(Serialize, Deserialize)]
pub struct Request {
    version: u32,
    enclave_key: Vec<u8>,
    pub server_key: Vec<u8>,
    pub names: Vec<String>,
    pub quote: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// Why. Anyone could have written it.
    Refused(String),
    Granted {
        nonce: [u8; 16],
        keys: Vec<u8>,
        tag: [u8; 32],
    },
}

impl Request {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        decode(bytes).filter(|request: &Self| request.version == VERSION)
    }

    pub fn report_data(&self) -> [u8; 64] {
        crate::labelled(LABEL, &(&self.enclave_key, &self.server_key, &self.names))
    }

    fn cipher(&self, own: &SecretKey, other: &[u8], nonce: &[u8; 16]) -> Option<Aegis128L<32>> {
        let other = PublicKey::from_sec1_bytes(other).ok()?;
        let (shared, mut key) =
            (diffie_hellman(own.to_nonzero_scalar(), other.as_affine()), [0; 16]);
        shared.extract::<Sha256>(None).expand(&self.report_data(), &mut key).ok()?;
        Some(Aegis128L::new(&key, nonce))
    }

    /// `keys` has one for each name. The nonce must be fresh.
    pub fn grant(&self, server: &SecretKey, keys: &[&[u8]], nonce: [u8; 16]) -> Option<Reply> {
        let mut keys = encode(&keys);
        let tag = self.cipher(server, &self.enclave_key, &nonce)?.encrypt_in_place(&mut keys, &[]);
        Some(Reply::Granted { nonce, keys, tag })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{new_key, public_point};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    // The enclave's side.
    impl Request {
        /// Without its quote.
        fn new(own: &SecretKey, server_key: &[u8], names: &[String]) -> Self {
            let (enclave_key, server_key) = (public_point(own), server_key.into());
            Self {
                version: VERSION,
                enclave_key,
                server_key,
                names: names.into(),
                quote: Vec::new(),
            }
        }

        /// `None` unless the pinned server has granted this very request.
        fn keys_from(&self, own: &SecretKey, reply: Reply) -> Option<Vec<Vec<u8>>> {
            let Reply::Granted { nonce, mut keys, tag } = reply else { return None };
            self.cipher(own, &self.server_key, &nonce)?
                .decrypt_in_place(&mut keys, &tag, &[])
                .ok()?;
            decode(&keys).filter(|keys: &Vec<_>| keys.len() == self.names.len())
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn only_the_pinned_servers_reply_to_this_request_counts(key: Vec<u8>, junk: Vec<u8>, bit: usize) {
            let [enclave, server, other] = [1, 2, 3].map(|byte| new_key(|| [byte; 32]));
            let ask = |own| Request::new(own, &public_point(&server), &["data".into()]);
            let reply = |request: &Request, by| encode(&request.grant(by, &[&key], [0; 16]).unwrap());
            let (request, earlier) = (ask(&enclave), ask(&other));
            let accepted = |reply: &[u8]| request.keys_from(&enclave, decode(reply)?);

            let mut honest = reply(&Request::parse(&encode(&request)).unwrap(), &server);
            prop_assert_eq!(accepted(&honest), Some(vec![key.clone()]));
            let at = bit / 8 % honest.len();
            honest[at] ^= 1 << (bit % 8);
            for wrong in [honest, reply(&request, &other), reply(&earlier, &server), junk] {
                prop_assert_eq!(accepted(&wrong), None);
            }
        }
    }
}
