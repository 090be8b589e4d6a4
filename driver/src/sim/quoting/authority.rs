//! Stands in for Intel: the certificates in a simulated quote, and the collateral that goes with it.

use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertificateRevocationListParams,
    CertifiedIssuer, CustomExtension, DnType, IsCa, KeyIdMethod, KeyUsagePurpose, date_time_ymd,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use yasna::DERWriter;
use yasna::models::ObjectIdentifier;
use zerocopy::IntoBytes;

use super::IDENTITY;
use crate::sim::keys::{SIMULATED_CPUSVN, cpusvn};

pub const PCE_SVN: u16 = 1;
const FMSPC: [u8; 6] = *b"RATELS";
const SGX_EXTENSION: [u64; 7] = [1, 2, 840, 113741, 1, 13, 1];
const FIRST_YEAR: i32 = 2020;
const LAST_YEAR: i32 = 2100;
const WELL_FORMED: &str = "the contents are fixed, and well formed";

/// Derived from its name alone.
pub struct Key {
    secret: SigningKey,
    /// Uncompressed, with its tag.
    public: Vec<u8>,
}

impl Key {
    pub fn named(name: &str) -> Self {
        let seed = Sha256::new_with_prefix(SIMULATED_CPUSVN).chain_update(name).finalize();
        let secret = SigningKey::from_slice(&seed).expect("these few hashes are in range");
        Self { public: secret.verifying_key().to_sec1_point(false).as_bytes().into(), secret }
    }

    /// X and Y.
    pub fn point(&self) -> &[u8] {
        &self.public[1..]
    }

    /// R and S.
    pub fn signature(&self, message: &[u8]) -> Vec<u8> {
        Signer::<Signature>::sign(&self.secret, message).to_vec()
    }
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Signer::<Signature>::sign(&self.secret, message).to_der().as_bytes().into())
    }
}

type Issuer = CertifiedIssuer<'static, Key>;

pub struct Authority {
    root: Issuer,
    processor: Issuer,
}

impl Authority {
    pub fn new() -> Self {
        let issuer = |name, serial| {
            let mut params = subject(name, serial);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            params
        };
        let root = Issuer::self_signed(issuer("Root CA", 1), Key::named("root"));
        let root = root.expect(WELL_FORMED);
        let processor =
            Issuer::signed_by(issuer("PCK Processor CA", 2), Key::named("processor"), &root);
        Self { processor: processor.expect(WELL_FORMED), root }
    }

    pub fn platform_key(&self) -> Key {
        Key::named("platform")
    }

    /// In PEM, from the platform's certificate to the root.
    pub fn platform_chain(&self, cpusvn: [u8; 16]) -> String {
        let mut params = subject("PCK Certificate", 3);
        params.custom_extensions =
            vec![CustomExtension::from_oid_content(&SGX_EXTENSION, platform_description(cpusvn))];
        let leaf = params.signed_by(&self.platform_key(), &self.processor).expect(WELL_FORMED);
        leaf.pem() + &self.chain_of(self.processor.as_ref())
    }

    fn chain_of(&self, certificate: &Certificate) -> String {
        certificate.pem() + &self.root.pem()
    }
}

fn subject(name: &str, serial: u64) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Ratel Simulator {name}"));
    params.serial_number = Some(serial.into());
    params.key_identifier_method = KeyIdMethod::PreSpecified(Sha256::digest(name)[..20].into());
    params.not_before = date_time_ymd(FIRST_YEAR, 1, 1);
    params.not_after = date_time_ymd(LAST_YEAR, 1, 1);
    params
}

/// The SGX extension of a PCK certificate.
fn platform_description(cpusvn: [u8; 16]) -> Vec<u8> {
    fn field(writer: DERWriter, arcs: &[u64], value: impl FnOnce(DERWriter)) {
        writer.write_sequence(|pair| {
            pair.next().write_oid(&ObjectIdentifier::new([&SGX_EXTENSION, arcs].concat()));
            value(pair.next());
        });
    }
    let versions = |writer: DERWriter| {
        writer.write_sequence(|fields| {
            for (arc, version) in (1..).zip(cpusvn) {
                field(fields.next(), &[2, arc], |value| value.write_u8(version));
            }
            field(fields.next(), &[2, 17], |value| value.write_u16(PCE_SVN));
            field(fields.next(), &[2, 18], |value| value.write_bytes(&cpusvn));
        });
    };
    yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            // The platform's id, its versions, the PCE's id, the model, and "standard" SGX.
            field(fields.next(), &[1], |value| value.write_bytes(&[0; 16]));
            field(fields.next(), &[2], versions);
            field(fields.next(), &[3], |value| value.write_bytes(&[0; 2]));
            field(fields.next(), &[4], |value| value.write_bytes(&FMSPC));
            field(fields.next(), &[5], |value| value.write_enum(0));
        });
    })
}

fn empty_revocation_list(issuer: &Issuer) -> String {
    let params = CertificateRevocationListParams {
        this_update: date_time_ymd(FIRST_YEAR, 1, 1),
        next_update: date_time_ymd(LAST_YEAR, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: Vec::new(),
        key_identifier_method: KeyIdMethod::PreSpecified(Vec::new()),
    };
    hex::encode(params.signed_by(issuer).expect(WELL_FORMED).der())
}

/// Adds what the TCB info and the quoting enclave's identity have in common.
fn statement(mut fields: Value, levels: &[(Value, &str, &[&str])]) -> String {
    let new_year = |year| Value::from(format!("{year}-01-01T00:00:00Z"));
    fields["issueDate"] = new_year(FIRST_YEAR);
    fields["nextUpdate"] = new_year(LAST_YEAR);
    fields["tcbEvaluationDataNumber"] = 1.into();
    let date = new_year(FIRST_YEAR);
    let level = |(tcb, status, advisories): &_| json!({ "tcb": tcb, "tcbDate": date, "tcbStatus": status, "advisoryIDs": advisories });
    fields["tcbLevels"] = levels.iter().map(level).collect();
    fields.to_string()
}

/// The test root's certificate, in DER.
pub fn simulated_root() -> Vec<u8> {
    Authority::new().root.der().to_vec()
}

/// In the form of a collateral file.
pub fn simulated_collateral() -> Value {
    let (authority, key) = (Authority::new(), Key::named("collateral"));
    let signer = subject("TCB Signing", 4).signed_by(&key, &authority.root).expect(WELL_FORMED);
    let level = |steps| {
        let components = cpusvn(steps).map(|version| json!({ "svn": version }));
        json!({ "sgxtcbcomponents": components, "pcesvn": PCE_SVN })
    };
    let platform = statement(
        json!({
            "id": "SGX", "version": 3, "fmspc": hex::encode(FMSPC), "pceId": "0000", "tcbType": 0,
        }),
        &[
            // What Intel says of real platforms that have all updates.
            (level(6), "SWHardeningNeeded", &["INTEL-SA-00334", "INTEL-SA-00615"]),
            (level(5), "SWHardeningNeeded", &["INTEL-SA-00615"]),
            (level(0), "UpToDate", &[]),
            (level(-1), "OutOfDate", &[]),
        ],
    );
    let quoting_enclave = statement(
        json!({
            "id": "QE",
            "version": 2,
            "miscselect": hex::encode(IDENTITY.miscselect.as_bytes()),
            "miscselectMask": "ff".repeat(4),
            "attributes": hex::encode([IDENTITY.flags, IDENTITY.xfrm].as_bytes()),
            "attributesMask": "ff".repeat(16),
            "mrsigner": hex::encode(IDENTITY.mrsigner),
            "isvprodid": IDENTITY.isvprodid,
        }),
        &[(json!({ "isvsvn": IDENTITY.isvsvn }), "UpToDate", &[])],
    );
    json!({
        "root_ca_crl": empty_revocation_list(&authority.root),
        "pck_crl": empty_revocation_list(&authority.processor),
        "pck_crl_issuer_chain": authority.chain_of(authority.processor.as_ref()),
        "tcb_info_signature": hex::encode(key.signature(platform.as_bytes())),
        "tcb_info": platform,
        "tcb_info_issuer_chain": authority.chain_of(&signer),
        "qe_identity_signature": hex::encode(key.signature(quoting_enclave.as_bytes())),
        "qe_identity": quoting_enclave,
        "qe_identity_issuer_chain": authority.chain_of(&signer),
    })
}
