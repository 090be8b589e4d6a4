//! EREPORT and EGETKEY. The keys depend on what hardware's do, but on no secret: anyone can compute
//! them.

use aes::Aes128;
use cmac::{Cmac, KeyInit, Mac};
use sgx_isa::{Attributes, Miscselect};
use sgx_isa::{ErrorCode, Keyname, Keypolicy, Keyrequest, Report, Targetinfo};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::fault::{Fault, require};
use super::model::attribute;

/// The usual CPUSVN of a simulated REPORT. Only its last byte ever differs.
pub const SIMULATED_CPUSVN: [u8; 16] = *b"RATEL SIMULATION";
const REPORT_KEY_ID: [u8; 32] = *b"simulated key, known to everyone";

/// How a verifier can tell a simulated REPORT from hardware's.
pub fn is_simulated_cpusvn(cpusvn: &[u8; 16]) -> bool {
    cpusvn[..15] == SIMULATED_CPUSVN[..15]
}

pub fn cpusvn(steps: i8) -> [u8; 16] {
    let mut cpusvn = SIMULATED_CPUSVN;
    cpusvn[15] = cpusvn[15].wrapping_add_signed(steps);
    cpusvn
}

/// The fields of the SECS that name an enclave, and the CPU that it is on.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    pub flags: u64,
    pub xfrm: u64,
    pub miscselect: u32,
    pub mrenclave: [u8; 32],
    pub mrsigner: [u8; 32],
    pub isvprodid: u16,
    pub isvsvn: u16,
    pub cpusvn_steps: i8,
    pub machine: u64,
}

impl Identity {
    /// From bytes, since `AttributesFlags` would drop AEXNOTIFY, for which it has no name.
    pub fn attributes(&self) -> Attributes {
        Attributes::try_copy_from([self.flags, self.xfrm].as_bytes()).expect("they are two words")
    }

    pub fn report(&self, target: &Targetinfo, data: &[u8; 64]) -> Report {
        let mut report = Report {
            cpusvn: cpusvn(self.cpusvn_steps),
            miscselect: Miscselect::from_bits_truncate(self.miscselect),
            attributes: self.attributes(),
            mrenclave: self.mrenclave,
            mrsigner: self.mrsigner,
            isvprodid: self.isvprodid,
            isvsvn: self.isvsvn,
            reportdata: *data,
            keyid: REPORT_KEY_ID,
            ..Report::default()
        };
        let target = Self {
            flags: target.attributes.flags.bits(),
            xfrm: target.attributes.xfrm,
            miscselect: target.miscselect.bits(),
            mrenclave: target.measurement,
            ..Self::default()
        };
        report.mac = target.mac_of(&report).finalize().into_bytes().into();
        report
    }

    /// Whether a report was addressed to this enclave.
    pub fn accepts(&self, report: &Report) -> bool {
        self.mac_of(report).verify_slice(&report.mac).is_ok()
    }

    fn mac_of(&self, report: &Report) -> Cmac<Aes128> {
        Cmac::new(&self.report_key(&report.keyid).into()).chain_update(report.mac_data())
    }

    pub fn key(&self, request: &Keyrequest) -> Result<Result<[u8; 16], ErrorCode>, Fault> {
        require(request._reserved1 == 0 && request._reserved2.iter().all(|&byte| byte == 0))?;
        require(request.keypolicy.bits() & !Keypolicy::all().bits() == 0)?;
        Ok(match Keyname::try_from(request.keyname) {
            Ok(Keyname::Report) => Ok(self.report_key(&request.keyid)),
            Ok(Keyname::Seal) => self.seal_key(request),
            // The driver grants no enclave the attributes that the other keys need.
            Ok(_) => Err(ErrorCode::InvalidAttribute),
            Err(_) => Err(ErrorCode::InvalidKeyname),
        })
    }

    fn report_key(&self, key_id: &[u8; 32]) -> [u8; 16] {
        let attributes = [self.flags, self.xfrm, self.miscselect.into()];
        derive(&[b"report", attributes.as_bytes(), &self.mrenclave, key_id])
    }

    fn seal_key(&self, request: &Keyrequest) -> Result<[u8; 16], ErrorCode> {
        if request
            .cpusvn
            .iter()
            .zip(cpusvn(self.cpusvn_steps))
            .any(|(&asked, actual)| asked > actual)
        {
            return Err(ErrorCode::InvalidCpusvn);
        }
        if request.isvsvn > self.isvsvn {
            return Err(ErrorCode::InvalidIsvsvn);
        }
        let [flags_mask, xfrm_mask] = request.attributemask;
        let attributes = [
            self.flags & (flags_mask | attribute::INIT | attribute::DEBUG),
            self.xfrm & xfrm_mask,
            (self.miscselect & request.miscmask).into(),
        ];
        let if_named =
            |policy, hash| if request.keypolicy.contains(policy) { hash } else { [0; 32] };
        Ok(derive(&[
            b"seal",
            self.machine.as_bytes(),
            // The versions, masks and key ID that were asked for.
            request.as_ref(),
            attributes.as_bytes(),
            self.isvprodid.as_bytes(),
            &if_named(Keypolicy::MRENCLAVE, self.mrenclave),
            &if_named(Keypolicy::MRSIGNER, self.mrsigner),
        ]))
    }
}

fn derive(parts: &[&[u8]]) -> [u8; 16] {
    let hash = parts.iter().fold(Sha256::new_with_prefix(SIMULATED_CPUSVN), Sha256::chain_update);
    let hash = hash.finalize();
    std::array::from_fn(|index| hash[index])
}
