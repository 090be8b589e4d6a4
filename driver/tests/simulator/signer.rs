//! SIGSTRUCTs for tests. The modulus is a product of small primes, so that no key has to be stored
//! or searched for; EINIT cannot tell.

use num_bigint::BigUint;
use sgx_isa::{SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2, Secs, Sigstruct};
use sha2::{Digest, Sha256};

const SHA256_INFO: &[u8] =
    b"\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20";

pub fn unsigned(secs: &Secs, enclavehash: [u8; 32]) -> Sigstruct {
    Sigstruct {
        header: SIGSTRUCT_HEADER1,
        header2: SIGSTRUCT_HEADER2,
        exponent: 3,
        miscselect: secs.miscselect,
        miscmask: !0,
        attributes: secs.attributes,
        attributemask: [!0; 2],
        enclavehash,
        ..Sigstruct::default()
    }
}

/// Each value of `signer` stands for another key.
pub fn sign(sigstruct: &mut Sigstruct, signer: u64) {
    let (header, body) = sigstruct.signature_data();
    let hash = Sha256::digest([header, body].concat());
    let message =
        BigUint::from_bytes_be(&[&[0, 1], &[0xff; 330][..], &[0], SHA256_INFO, &hash].concat());
    // Cubing is a bijection modulo these primes; the Chinese remainder theorem joins the roots.
    let is_prime = |n: &u64| (2..).take_while(|d| d * d <= *n).all(|d| !n.is_multiple_of(d));
    let (mut modulus, mut root) = (BigUint::from(1u8), BigUint::ZERO);
    for prime in (2 + 300 * signer..).step_by(3).filter(is_prime).filter(|&prime| prime > 2) {
        let (exponent, prime) = (BigUint::from((2 * prime - 1) / 3), BigUint::from(prime));
        if (&modulus * &prime).bits() > 3072 {
            break;
        }
        let wanted = (&message % &prime).modpow(&exponent, &prime);
        let inverse = (&modulus % &prime).modinv(&prime).unwrap();
        root += (wanted + &prime - &root % &prime) * inverse % &prime * &modulus;
        modulus *= prime;
    }
    assert!(modulus > message);
    attach(sigstruct, &modulus, &root);
}

pub fn attach(sigstruct: &mut Sigstruct, modulus: &BigUint, signature: &BigUint) {
    let bytes = |number: &BigUint| {
        let mut bytes = number.to_bytes_le();
        bytes.resize(384, 0);
        bytes.try_into().unwrap()
    };
    let q1 = signature.pow(2) / modulus;
    let q2 = (signature.pow(3) - &q1 * signature * modulus) / modulus;
    (sigstruct.modulus, sigstruct.signature) = (bytes(modulus), bytes(signature));
    (sigstruct.q1, sigstruct.q2) = (bytes(&q1), bytes(&q2));
}
