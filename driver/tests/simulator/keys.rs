//! EREPORT and EGETKEY.

use aes::Aes128;
use cmac::{Cmac, KeyInit, Mac};
use ratel_driver::{SIMULATED_CPUSVN, SgxVersion};
use ratel_sgx_arch::leaf::{EGETKEY, EREPORT};
use sgx_isa::{AttributesFlags, Keyname, Keypolicy, Keyrequest, Report, Targetinfo};
use sha2::{Digest, Sha256};

use crate::fixture::*;
use crate::signer;

fn builder() -> Builder {
    Builder::new(SgxVersion::Two, "", &[1])
}

fn report(guest: &Guest, target: &Targetinfo) -> Report {
    guest.poke::<[u8]>(DATA, target.as_ref());
    guest.poke(DATA + 512, &[7u8; 64]);
    results(guest.enclu(EREPORT, [DATA, DATA + 512, DATA + 1024], 0));
    Report::try_copy_from(&guest.peek::<[u8; 432]>(DATA + 1024)).unwrap()
}

fn key(guest: &Guest, request: &Keyrequest) -> Result<[u8; 16], u64> {
    guest.poke::<[u8]>(DATA, request.as_ref());
    match results(guest.enclu(EGETKEY, [DATA, DATA + 512, 0], 0))[0] {
        0 => Ok(guest.peek(DATA + 512)),
        status => Err(status),
    }
}

fn verifies(guest: &Guest, report: &Report) -> bool {
    let request =
        Keyrequest { keyname: Keyname::Report as u16, keyid: report.keyid, ..Default::default() };
    let mac = Cmac::<Aes128>::new(&key(guest, &request).unwrap().into());
    mac.chain_update(report.mac_data()).verify_slice(&report.mac).is_ok()
}

fn seal(keypolicy: Keypolicy) -> Keyrequest {
    Keyrequest { keyname: Keyname::Seal as u16, keypolicy, ..Default::default() }
}

#[test]
fn a_report_names_the_enclave_and_the_simulator() {
    let builder = builder();
    let (guest, mut sigstruct) = builder.load();
    sigstruct.isvprodid = 9;
    signer::sign(&mut sigstruct, 0);
    guest.enclave.init(&sigstruct).unwrap();
    let report = report(&guest, &Targetinfo::default());
    assert_eq!((report.mrenclave, report.cpusvn), (sigstruct.enclavehash, SIMULATED_CPUSVN));
    assert_eq!(report.mrsigner[..], Sha256::digest(sigstruct.modulus)[..]);
    assert_eq!(report.attributes.flags, AttributesFlags::INIT | AttributesFlags::MODE64BIT);
    assert_eq!(report.attributes.xfrm, builder.secs.attributes.xfrm);
    assert_eq!(report.miscselect, builder.secs.miscselect);
    assert_eq!((report.isvprodid, report.isvsvn, report.reportdata), (9, 5, [7; 64]));
}

#[test]
fn only_the_target_can_verify_a_report() {
    let (sender, target) = (builder().build(), builder().with(|it| it.body = &[2]).build());
    let debug_twin = builder()
        .with(|it| it.body = &[2])
        .with(|it| it.secs.attributes.flags |= AttributesFlags::DEBUG);
    let good = report(&sender, &report(&target, &Targetinfo::default()).into());
    assert!(verifies(&target, &good));
    assert!(!verifies(&sender, &good) && !verifies(&debug_twin.build(), &good));
    assert!(!verifies(&target, &Report { reportdata: [8; 64], ..good.clone() }));
    assert!(!verifies(&target, &Report { keyid: [0; 32], ..good }));
}

#[test]
fn seal_keys_follow_the_policy() {
    let keys = |builder: Builder| {
        let guest = builder.build();
        [Keypolicy::MRENCLAVE, Keypolicy::MRSIGNER].map(|it| key(&guest, &seal(it)).unwrap())
    };
    let original = keys(builder());
    let same = |change: fn(&mut Builder)| {
        let changed = keys(builder().with(change));
        [changed[0] == original[0], changed[1] == original[1]]
    };
    assert_eq!(same(|it| it.isvsvn = 6), [true, true]);
    assert_eq!(same(|it| it.body = &[2]), [false, true]);
    assert_eq!(same(|it| it.signer = 1), [true, false]);
    assert_eq!(same(|it| it.secs.attributes.flags |= AttributesFlags::DEBUG), [false, false]);
}

#[test]
fn seal_keys_follow_the_masks() {
    let (with, without) = (builder(), builder().with(|it| it.secs.miscselect = Default::default()));
    let (with, without) = (with.build(), without.build());
    let request = |miscmask| Keyrequest { miscmask, ..seal(Keypolicy::MRENCLAVE) };
    assert_eq!(key(&with, &request(0)), key(&without, &request(0)));
    assert_ne!(key(&with, &request(1)), key(&without, &request(1)));
    assert_ne!(key(&without, &request(0)), key(&without, &request(1)));
}

#[test]
fn egetkey_refuses_newer_versions_and_other_keys() {
    let guest = builder().build();
    let ask = |change: fn(&mut Keyrequest)| {
        let mut request = seal(Keypolicy::MRSIGNER);
        change(&mut request);
        key(&guest, &request)
    };
    assert_ne!(ask(|it| it.isvsvn = 5).unwrap(), ask(|it| it.isvsvn = 4).unwrap());
    assert_ne!(ask(|it| it.cpusvn = SIMULATED_CPUSVN).unwrap(), ask(|_| ()).unwrap());
    assert_eq!(ask(|it| it.isvsvn = 6), Err(64));
    assert_eq!(ask(|it| it.cpusvn = [0xff; 16]), Err(32));
    assert_eq!(ask(|it| it.keyname = Keyname::Provision as u16), Err(2));
    assert_eq!(ask(|it| it.keyname = 5), Err(256));
}

#[test]
fn operands_are_checked() {
    let guest = builder().build();
    for operands in [
        [DATA + 128, DATA, DATA],
        [DATA, DATA + 64, DATA],
        [DATA, DATA, DATA + 256],
        [DATA, DATA, 1 << 32],
    ] {
        assert_eq!(guest.enclu(EREPORT, operands, 0), GP);
    }
    assert_eq!(guest.enclu(EREPORT, [DATA, DATA, CODE], 0), guest.page_fault(CODE, 7));
    assert_eq!(guest.enclu(EGETKEY, [DATA + 128, DATA, 0], 0), GP);
    assert_eq!(guest.enclu(EGETKEY, [DATA, DATA + 8, 0], 0), GP);
    // A policy that needs KSS, then reserved bytes.
    for (offset, byte) in [(2, 4u8), (6, 1), (500, 1)] {
        guest.poke(DATA + offset, &byte);
        assert_eq!(guest.enclu(EGETKEY, [DATA, DATA + 512, 0], 0), GP);
        guest.poke(DATA + offset, &0u8);
    }
}
