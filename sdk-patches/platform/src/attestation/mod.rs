//! What the enclave can prove about itself, and the keys that only it can derive.

pub mod handshake;
pub mod peer;
pub mod same_identity;

use crate::Host;
use aes::Aes128;
use alloc::vec::Vec;
use cmac::{Cmac, KeyInit, Mac};
use ratel_abi::ocall::{Quote, QuoteTarget, REPORT_SIZE};
use ratel_syscalls::Errno;
use sgx_isa::{Keyname, Keypolicy, Keyrequest, Targetinfo};
use zeroize::Zeroizing;

/// A REPORT as it travels. [`parse`] gives its fields.
pub type Report = [u8; REPORT_SIZE];
pub type Key = Zeroizing<[u8; 16]>;

/// ISVSVN and CPUSVN: the security versions of the enclave and of the CPU.
pub type Versions = (u16, [u8; 16]);

/// In a quote, the report's body follows a header of this size.
const QUOTE_HEADER_SIZE: usize = 48;

// Those of Intel's SDK: a key does not depend on XFRM, so it survives a change of CPU features.
const ATTRIBUTE_MASK: [u64; 2] = [0xff00_0000_0000_000b, 0];
const MISC_MASK: u32 = 0xf000_0000;

/// What the enclave's own report says, and the measurement does not cover.
pub(crate) struct Identity {
    versions: Versions,
    xfrm: u64,
}

fn parse(report: &Report) -> sgx_isa::Report {
    sgx_isa::Report::try_copy_from(report).expect("that is its size")
}

/// The TARGETINFO of the enclave that wrote a report.
pub fn target_of(report: &Report) -> Vec<u8> {
    let report = parse(report);
    let (version, id) = (report.configsvn.to_le_bytes(), report.configid);
    let mut target = Targetinfo::from(report);
    // The crate has no names for CONFIGSVN and CONFIGID.
    target._reserved1[2..].copy_from_slice(&version);
    target._reserved2[8..][..id.len()].copy_from_slice(&id);
    AsRef::<[u8]>::as_ref(&target).into()
}

impl Host {
    /// Says what this enclave is, with no proof, so that another can address a report to it.
    pub fn self_report(&self) -> Report {
        self.hardware.report(&[], &[])
    }

    fn identity(&self) -> &Identity {
        self.identity.call_once(|| {
            let own = parse(&self.self_report());
            Identity { versions: (own.isvsvn, own.cpusvn), xfrm: own.attributes.xfrm }
        })
    }

    pub fn versions(&self) -> Versions {
        self.identity().versions
    }

    /// The state components that the host built the enclave with.
    pub fn xfrm(&self) -> u64 {
        self.identity().xfrm
    }

    /// The host has said why, if this fails. Only a remote party can tell whether it is genuine.
    pub fn quote(&self, data: &[u8]) -> Result<Vec<u8>, Errno> {
        let (_, target) = self.fetch(QuoteTarget {}).or(Err(Errno::EIO))?;
        let report = self.hardware.report(&target, data);
        self.put(&report);
        let quote = self.fetch_bytes(Quote {}).or(Err(Errno::EIO))?;
        let body = &report[..sgx_isa::Report::TRUNCATED_SIZE];
        if !quote.get(QUOTE_HEADER_SIZE..).is_some_and(|rest| rest.starts_with(body)) {
            self.lied("a quote of another report");
        }
        Ok(quote)
    }

    /// Each purpose has keys of its own. `None` for versions above the present ones.
    pub fn seal_key(&self, policy: u16, versions: Versions, purpose: &[u8; 32]) -> Option<Key> {
        self.key(&Keyrequest {
            keyname: Keyname::Seal as u16,
            keypolicy: Keypolicy::from_bits_truncate(policy),
            isvsvn: versions.0,
            cpusvn: versions.1,
            attributemask: ATTRIBUTE_MASK,
            keyid: *purpose,
            miscmask: MISC_MASK,
            ..Default::default()
        })
    }

    fn key(&self, request: &Keyrequest) -> Option<Key> {
        self.hardware.key(request.as_ref()).map(Zeroizing::new)
    }

    /// Under one of this enclave's report keys.
    fn report_mac(&self, keyid: &[u8; 32], message: &[u8]) -> Cmac<Aes128> {
        let request =
            Keyrequest { keyname: Keyname::Report as u16, keyid: *keyid, ..Default::default() };
        let key = self.key(&request).expect("no report key is refused");
        Cmac::new(&(*key).into()).chain_update(message)
    }

    /// Whether an enclave on this machine has addressed it to this one.
    fn is_genuine(&self, report: &sgx_isa::Report) -> bool {
        self.report_mac(&report.keyid, report.mac_data()).verify_slice(&report.mac).is_ok()
    }
}
