//! Makes a SIGSTRUCT.

use crate::util::failure::Failure;
use crate::util::whole_files;
use crypto_bigint::{BoxedUint, ConcatenatingMul};
use ratel_abi::config::Config;
use ratel_sgx_arch::{aex_notify, xfrm};
use rsa::pkcs1::{DecodeRsaPrivateKey, DecodeRsaPublicKey};
use rsa::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePrivateKey, LineEnding};
use rsa::sha2::{Digest, Sha256};
use rsa::traits::PublicKeyParts;
use sgx_isa::{
    Attributes, AttributesFlags, Miscselect, SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2, Sigstruct,
};
use std::path::Path;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

const KEY_BITS: u32 = 3072;
const KEY_BYTES: usize = KEY_BITS as usize / 8;
const EXPONENT: u32 = 3;

/// An RSA key of the one kind that EINIT accepts.
pub struct SigningKey(rsa::PrivateKey);

impl SigningKey {
    pub fn generate() -> Self {
        let key = rsa::PrivateKey::new_with_exp(
            &mut getrandom::SysRng,
            KEY_BITS as usize,
            EXPONENT.into(),
        );
        Self(key.expect("the kernel gives random bytes"))
    }

    /// Takes what `openssl genrsa -3 3072` writes: PKCS #8 or, before OpenSSL 3, PKCS #1.
    pub fn from_pem(pem: &[u8]) -> Result<Self, &'static str> {
        let pem = whole_files::pem_block(pem, "PRIVATE KEY");
        if pem.contains("ENCRYPTED") {
            return Err("it is under a passphrase");
        }
        let key = rsa::PrivateKey::from_pkcs8_pem(&pem)
            .or_else(|_| rsa::PrivateKey::from_pkcs1_pem(&pem))
            .map_err(|_| "it is not an RSA private key in PEM format")?;
        check_size(&key).map(|()| Self(key))
    }

    pub fn read(path: &Path) -> Result<Self, Failure> {
        const WHAT: &str = "a key such as `openssl genrsa -3 -out FILE 3072` writes";
        Self::from_pem(&whole_files::read_secret(path, WHAT, whole_files::LARGEST_MIB)?).map_err(
            |cause| {
                Failure::new(
                    format_args!("cannot sign with {}: {cause}", path.display()),
                    format_args!("name {WHAT}, or keep the key elsewhere and use --prepare"),
                )
            },
        )
    }

    pub fn to_pem(&self) -> Zeroizing<String> {
        self.0.to_pkcs8_pem(LineEnding::LF).expect("a valid key has an encoding")
    }

    pub fn sign(&self, unsigned: Sigstruct) -> Sigstruct {
        assert!(check_confinable(&unsigned).is_ok(), "no enclave may have XFRM bit 9");
        let signature = self.0.pkcs1v15_sign::<Sha256>(&data_to_sign(&unsigned));
        with_signature(unsigned, &self.0, &signature.expect("a valid key signs"))
    }
}

/// Of a key that is kept elsewhere.
pub struct PublicKey(rsa::PublicKey);

impl PublicKey {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        const WHAT: &str = "the signer's public key, as `openssl rsa -pubout` writes it";
        let pem = whole_files::pem_block(&whole_files::read(path, WHAT)?, "PUBLIC KEY");
        let key = rsa::PublicKey::from_public_key_pem(&pem)
            .or_else(|_| rsa::PublicKey::from_pkcs1_pem(&pem))
            .map_err(|_| "it is not an RSA public key in PEM format");
        key.and_then(|key| check_size(&key).map(|()| Self(key))).map_err(|cause| {
            let path = path.display();
            Failure::new(format_args!("cannot use {path}: {cause}"), format_args!("name {WHAT}"))
        })
    }

    /// `None` unless this key has made that signature of [`data_to_sign`].
    pub fn attach(&self, unsigned: Sigstruct, signature: &[u8]) -> Option<Sigstruct> {
        (signature.len() == KEY_BYTES).then_some(())?;
        self.0.pkcs1v15_verify::<Sha256>(&data_to_sign(&unsigned), signature).ok()?;
        Some(with_signature(unsigned, &self.0, signature))
    }
}

fn check_size(key: &impl PublicKeyParts) -> Result<(), &'static str> {
    let fits = key.n().bit_width() == KEY_BITS && *key.e() == BoxedUint::from(EXPONENT);
    if fits { Ok(()) } else { Err("SGX needs a key of 3072 bits with the exponent 3") }
}

/// The same 256 bytes as `sgx_sign gendata` writes.
pub fn data_to_sign(unsigned: &Sigstruct) -> Vec<u8> {
    let (head, body) = unsigned.signature_data();
    [head, body].concat()
}

fn with_signature(unsigned: Sigstruct, key: &impl PublicKeyParts, signature: &[u8]) -> Sigstruct {
    let signature = BoxedUint::from_be_slice(signature, KEY_BITS).expect("as long as the key");
    // The quotients let the CPU cube the signature without dividing. All of this is public.
    let modulus = key.n();
    let (q1, remainder) = signature.concatenating_mul(&signature).div_rem_vartime(modulus);
    let (q2, _) = signature.concatenating_mul(&remainder).div_rem_vartime(modulus);
    Sigstruct {
        modulus: little_endian(modulus),
        exponent: EXPONENT,
        signature: little_endian(&signature),
        q1: little_endian(&q1),
        q2: little_endian(&q2),
        ..unsigned
    }
}

/// With XFRM bit 9, XRSTOR would load PKRU. The host may set any bit that the mask leaves out.
pub fn check_confinable(sigstruct: &Sigstruct) -> Result<(), Failure> {
    let [_, xfrm_mask] = sigstruct.attributemask;
    if (sigstruct.attributes.xfrm | !xfrm_mask) & xfrm::PKRU == 0 {
        return Ok(());
    }
    Err(Failure::new(
        "cannot confine the enclave: its SIGSTRUCT allows XFRM bit 9, with which XRSTOR would open \
         every protection key",
        "sign it with that bit clear in XFRM and set in the mask",
    ))
}

/// `None` before it is signed.
pub fn mrsigner(sigstruct: &Sigstruct) -> Option<[u8; 32]> {
    (sigstruct.exponent != 0).then(|| Sha256::digest(sigstruct.modulus).into())
}

pub fn is_debug(sigstruct: &Sigstruct) -> bool {
    sigstruct.attributes.flags.contains(AttributesFlags::DEBUG)
}

/// What to sign for an enclave that a debugger may read. It has no date, so the result is repeatable.
pub fn debug_enclave(mrenclave: [u8; 32], config: &Config) -> Sigstruct {
    let notifies = if config.has_aex_notify() { aex_notify::ATTRIBUTE } else { 0 };
    let tiles = if config.allows_amx() { xfrm::AMX } else { 0 };
    // The crate has no name for that bit.
    let attributes =
        [(AttributesFlags::DEBUG | AttributesFlags::MODE64BIT).bits() | notifies, xfrm::X87_SSE];
    Sigstruct {
        header: SIGSTRUCT_HEADER1,
        header2: SIGSTRUCT_HEADER2,
        miscselect: if config.sgx_version == 1 { Miscselect::empty() } else { Miscselect::EXINFO },
        miscmask: !0,
        attributes: Attributes::try_copy_from(attributes.as_bytes()).expect("they are two words"),
        // The host picks the vector extensions that its CPU has. PKRU stays off.
        attributemask: [!0, !(xfrm::AVX | xfrm::AVX512 | tiles)],
        enclavehash: mrenclave,
        ..Sigstruct::default()
    }
}

/// For a number no greater than the modulus.
fn little_endian(number: &BoxedUint) -> [u8; KEY_BYTES] {
    *number.to_le_bytes().first_chunk().expect("at least the key's precision")
}

#[cfg(test)]
mod tests {
    use super::*;
    use openssl::bn::BigNum;
    use openssl::hash::Hasher;
    use openssl::rsa::Rsa;
    use sgxs::sigstruct::{EnclaveHash, Signer};

    #[test]
    fn bit_9_must_be_both_clear_and_checked() {
        for (bits, mask, passes) in
            [(0x3, !0xe4, true), (0x203, !0xe4, false), (0x3, !0x2e4, false), (0x3, 0, false)]
        {
            let mut sigstruct = Sigstruct { attributemask: [!0, mask], ..Sigstruct::default() };
            sigstruct.attributes.xfrm = bits;
            assert_eq!(check_confinable(&sigstruct).is_ok(), passes, "{bits:#x} {mask:#x}");
        }
    }

    #[test]
    fn sigstruct_agrees_with_the_sgxs_crate() {
        let key = SigningKey::generate();
        let same_in_openssl = Rsa::private_key_from_pem(key.to_pem().as_bytes()).unwrap();
        assert!(same_in_openssl.check_key().unwrap());

        for (version, miscselect) in [(1, 0), (2, 1)] {
            let mrenclave = [0xa0 + miscselect as u8; 32];
            let mut signer = Signer::new(EnclaveHash::new(mrenclave));
            signer
                .date(0, 0, 0)
                .miscselect(Miscselect::from_bits(miscselect).unwrap(), !0)
                .attributes_flags(AttributesFlags::from_bits(0x6).unwrap(), !0)
                .attributes_xfrm(0x3, !0xe4);
            let expected = signer.sign::<_, Hasher>(&*same_in_openssl).unwrap();
            let ours = key.sign(debug_enclave(
                mrenclave,
                &Config { sgx_version: version, ..Config::default() },
            ));
            check_confinable(&ours).unwrap();
            assert_eq!(AsRef::<[u8]>::as_ref(&ours), AsRef::<[u8]>::as_ref(&expected));
        }
    }

    #[test]
    fn only_keys_that_einit_takes_are_read() {
        let pkcs1 = |bits, exponent| {
            let key = Rsa::generate_with_e(bits, &BigNum::from_u32(exponent).unwrap()).unwrap();
            String::from_utf8(key.private_key_to_pem().unwrap()).unwrap()
        };
        assert!(SigningKey::from_pem(pkcs1(3072, 3).as_bytes()).is_ok());
        for pem in [pkcs1(2048, 3), pkcs1(3072, 65537)] {
            assert!(SigningKey::from_pem(pem.as_bytes()).err().unwrap().contains("3072 bits"));
        }
        assert!(SigningKey::from_pem(b"junk").err().unwrap().contains("PEM"));
    }
}
