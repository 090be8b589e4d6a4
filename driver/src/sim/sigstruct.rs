//! EINIT's checks of a SIGSTRUCT.

use num_bigint::BigUint;
use sgx_isa::{SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2, Sigstruct};
use sha2::{Digest, Sha256};

use super::keys::Identity;

/// The DER DigestInfo that precedes a SHA-256 hash in PKCS #1 v1.5.
const SHA256_INFO: [u8; 19] =
    [0x30, 0x31, 0x30, 0x0d, 6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1, 5, 0, 4, 0x20];

pub fn authorises(sigstruct: &Sigstruct, enclave: &Identity) -> bool {
    is_well_formed(sigstruct) && matches(sigstruct, enclave) && is_signed(sigstruct)
}

fn is_well_formed(it: &Sigstruct) -> bool {
    // The last two are reserved without KSS.
    let reserved =
        [&it._reserved1[..], &it._reserved3, &it._reserved4, &it.isvfamilyid, &it.isvextprodid];
    it.header == SIGSTRUCT_HEADER1
        && it.header2 == SIGSTRUCT_HEADER2
        && it.exponent == 3
        && (it.cet_attributes, it.cet_attributes_mask, it._reserved2) == (0, 0, 0)
        && reserved.into_iter().flatten().all(|&byte| byte == 0)
}

fn matches(it: &Sigstruct, enclave: &Identity) -> bool {
    let misc = it.miscselect.bits();
    it.enclavehash == enclave.mrenclave
        && (it.attributes.flags.bits() ^ enclave.flags) & it.attributemask[0] == 0
        && (it.attributes.xfrm ^ enclave.xfrm) & it.attributemask[1] == 0
        && misc == enclave.miscselect & it.miscmask
}

fn is_signed(it: &Sigstruct) -> bool {
    let [modulus, signature, q1, q2] =
        [&it.modulus, &it.signature, &it.q1, &it.q2].map(|bytes| BigUint::from_bytes_le(bytes));
    if signature >= modulus {
        return false;
    }
    let (header, body) = it.signature_data();
    let hash = Sha256::new_with_prefix(header).chain_update(body).finalize();
    let message = [&[0, 1][..], &[0xff; 330], &[0], &SHA256_INFO, &hash].concat();
    let square = &signature * &signature;
    let cube = &square % &modulus * &signature;
    q1 == square / &modulus
        && q2 == &cube / &modulus
        && cube % &modulus == BigUint::from_bytes_be(&message)
}
