//! Makes a SIGSTRUCT.

use crate::confinement;
use crypto_bigint::{BoxedUint, ConcatenatingMul};
use ratel_driver::SgxVersion;
use ratel_sgx_arch::xfrm;
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding};
use rsa::sha2::Sha256;
use rsa::traits::PublicKeyParts;
use sgx_isa::{
    Attributes, AttributesFlags, Miscselect, SIGSTRUCT_HEADER1, SIGSTRUCT_HEADER2, Sigstruct,
};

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
    pub fn from_pem(pem: &str) -> Result<Self, &'static str> {
        let key = rsa::PrivateKey::from_pkcs8_pem(pem)
            .or_else(|_| rsa::PrivateKey::from_pkcs1_pem(pem))
            .map_err(|_| "it is not an RSA private key in PEM format")?;
        if key.n().bit_width() != KEY_BITS || *key.e() != BoxedUint::from(EXPONENT) {
            return Err("SGX needs a key of 3072 bits with the exponent 3");
        }
        Ok(Self(key))
    }

    pub fn to_pem(&self) -> String {
        self.0.to_pkcs8_pem(LineEnding::LF).expect("a valid key has an encoding").to_string()
    }

    pub fn sign(&self, unsigned: Sigstruct) -> Sigstruct {
        assert!(confinement::check_signature(&unsigned).is_ok(), "no enclave may have XFRM bit 9");
        let (head, body) = unsigned.signature_data();
        let signature =
            self.0.pkcs1v15_sign::<Sha256>(&[head, body].concat()).expect("a valid key signs");
        let signature = BoxedUint::from_be_slice(&signature, KEY_BITS).expect("as long as the key");

        // The quotients let the CPU cube the signature without dividing. All of this is public.
        let modulus = self.0.n();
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
}

/// What to sign for an enclave that a debugger may read. It has no date, so the result is repeatable.
pub fn debug_enclave(mrenclave: [u8; 32], version: SgxVersion) -> Sigstruct {
    Sigstruct {
        header: SIGSTRUCT_HEADER1,
        header2: SIGSTRUCT_HEADER2,
        miscselect: match version {
            SgxVersion::One => Miscselect::empty(),
            SgxVersion::Two => Miscselect::EXINFO,
        },
        miscmask: !0,
        attributes: Attributes {
            flags: AttributesFlags::DEBUG | AttributesFlags::MODE64BIT,
            xfrm: xfrm::X87_SSE,
        },
        // The host picks the vector extensions that its CPU has. PKRU and AMX stay off.
        attributemask: [!0, !(xfrm::AVX | xfrm::AVX512)],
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
    fn sigstruct_agrees_with_the_sgxs_crate() {
        let key = SigningKey::generate();
        let same_in_openssl = Rsa::private_key_from_pem(key.to_pem().as_bytes()).unwrap();
        assert!(same_in_openssl.check_key().unwrap());

        for (version, miscselect) in [(SgxVersion::One, 0), (SgxVersion::Two, 1)] {
            let mrenclave = [0xa0 + miscselect as u8; 32];
            let mut signer = Signer::new(EnclaveHash::new(mrenclave));
            signer
                .date(0, 0, 0)
                .miscselect(Miscselect::from_bits(miscselect).unwrap(), !0)
                .attributes_flags(AttributesFlags::from_bits(0x6).unwrap(), !0)
                .attributes_xfrm(0x3, !0xe4);
            let expected = signer.sign::<_, Hasher>(&*same_in_openssl).unwrap();
            let ours = key.sign(debug_enclave(mrenclave, version));
            confinement::check_signature(&ours).unwrap();
            assert_eq!(AsRef::<[u8]>::as_ref(&ours), AsRef::<[u8]>::as_ref(&expected));
        }
    }

    #[test]
    fn only_keys_that_einit_takes_are_read() {
        let pkcs1 = |bits, exponent| {
            let key = Rsa::generate_with_e(bits, &BigNum::from_u32(exponent).unwrap()).unwrap();
            String::from_utf8(key.private_key_to_pem().unwrap()).unwrap()
        };
        assert!(SigningKey::from_pem(&pkcs1(3072, 3)).is_ok());
        for pem in [pkcs1(2048, 3), pkcs1(3072, 65537)] {
            assert!(SigningKey::from_pem(&pem).err().unwrap().contains("3072 bits"));
        }
        assert!(SigningKey::from_pem("junk").err().unwrap().contains("PEM"));
    }
}
