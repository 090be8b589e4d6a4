//! A quoting enclave for the simulator. Its quotes have the DCAP format, version 3, under a test
//! root whose key anyone can compute.

mod authority;

use sgx_isa::{Report, Targetinfo};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::keys::{self, Identity};
use super::model::attribute;
use authority::{Authority, Key, PCE_SVN};

pub use authority::{simulated_collateral, simulated_root};

const QUOTE_VERSION: u16 = 3;
const ECDSA_P256: u16 = 2;
const PEM_CHAIN: u16 = 5;
/// Intel's, since verifiers know no other.
const VENDOR: u128 = 0x939a7233_f79c_4ca9_940a_0db3957f0607;
const AUTHENTICATION_DATA: [u8; 32] = [0; 32];

const IDENTITY: Identity = Identity {
    flags: attribute::INIT | attribute::MODE64BIT | attribute::PROVISIONKEY,
    xfrm: 3,
    miscselect: 0,
    mrenclave: *b"Ratel simulated quoting enclave.",
    mrsigner: *b"Ratel simulated enclave's signer",
    isvprodid: 1,
    isvsvn: 1,
    cpusvn_steps: 0,
    machine: 0,
};

#[derive(Clone, Copy)]
pub struct QuotingEnclave {
    pub(crate) cpusvn_steps: i8,
}

impl QuotingEnclave {
    /// Where a report must be addressed.
    pub fn target(self) -> Vec<u8> {
        let target = Targetinfo {
            measurement: IDENTITY.mrenclave,
            attributes: IDENTITY.attributes(),
            ..Targetinfo::default()
        };
        <[u8]>::to_vec(target.as_ref())
    }

    /// `None` unless an enclave addressed this very report here.
    pub fn quote(self, report: &[u8]) -> Option<Vec<u8>> {
        let report = &Report::try_copy_from(report)?;
        if !IDENTITY.accepts(report) {
            return None;
        }
        let (authority, key) = (Authority::new(), Key::named("attestation"));
        let signed = [
            [QUOTE_VERSION, ECDSA_P256, 0, 0, IDENTITY.isvsvn, PCE_SVN].as_bytes(),
            &VENDOR.to_be_bytes(),
            &[0; 20],
            report.mac_data(),
        ]
        .concat();

        let mut binding = [0; 64];
        let hash = Sha256::new_with_prefix(key.point()).chain_update(AUTHENTICATION_DATA);
        binding[..32].copy_from_slice(&hash.finalize());
        let own_report = IDENTITY.report(&Targetinfo::default(), &binding);
        let own_report = &own_report.mac_data()[..];
        let chain = authority.platform_chain(keys::cpusvn(self.cpusvn_steps));
        let proof = [
            &key.signature(&signed),
            key.point(),
            own_report,
            &authority.platform_key().signature(own_report),
            (AUTHENTICATION_DATA.len() as u16).as_bytes(),
            &AUTHENTICATION_DATA,
            PEM_CHAIN.as_bytes(),
            (chain.len() as u32).as_bytes(),
            chain.as_bytes(),
        ]
        .concat();
        Some([&signed, (proof.len() as u32).as_bytes(), &proof].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unaltered_report_for_the_quoting_enclave_is_quoted() {
        let (quoting, enclave) = (QuotingEnclave { cpusvn_steps: 0 }, Identity::default());
        let target = Targetinfo::try_copy_from(&quoting.target()).unwrap();
        let report_for = |target| <[u8]>::to_vec(enclave.report(target, &[7; 64]).as_ref());
        let (report, nobody) = (report_for(&target), Targetinfo::default());
        assert_eq!(quoting.quote(&report).unwrap()[48..432], report[..Report::TRUNCATED_SIZE]);

        assert_eq!(quoting.quote(&report_for(&nobody)), None);
        assert_eq!(quoting.quote(&report[1..]), None);
        for at in 0..report.len() {
            let mut altered = report.clone();
            altered[at] ^= 1;
            assert_eq!(quoting.quote(&altered), None, "byte {at}");
        }
    }
}
