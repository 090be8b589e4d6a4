//! ECREATE, EADD, EINIT and the mapping rules of the driver.

use std::io::ErrorKind;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{EACCES, EBUSY, EINVAL, EIO, PROT_READ};
use num_bigint::BigUint;
use ratel_driver::device::{AddPages, RemovePages};
use ratel_driver::{Backend, Exit, SgxVersion};
use ratel_sgx_arch::secinfo::{PENDING, R, REG, TCS, TRIM, W};
use sgx_isa::{AttributesFlags, Miscselect, Secs, Sigstruct};
use sgxs::sigstruct::{EnclaveHash, Signer};

use crate::fixture::*;
use crate::signer;

fn builder() -> Builder {
    Builder::new(SgxVersion::Two, "", code!("inc rdi"))
}

#[test]
fn ecreate_refuses_a_size_beyond_the_cpus() {
    simulator_only("the hardware backend first reserves the addresses, and so many are never free");
    let builder = builder().with(|it| (it.secs.baseaddr, it.secs.size) = (1 << 46, 1 << 46));
    assert_eq!(errno(builder.open_device().create(&builder.secs)), EIO);
}

#[test]
fn ecreate_checks_the_secs() {
    let cases: [fn(&mut Secs); 11] = [
        |secs| secs.size = 4096,
        |secs| secs.baseaddr += 4096,
        |secs| secs.ssaframesize = 0,
        |secs| secs.attributes.xfrm = 1,
        |secs| secs.attributes.xfrm = 0x27,
        |secs| secs.attributes.xfrm = 3 | 1 << 40,
        |secs| secs.attributes.flags |= AttributesFlags::INIT,
        |secs| secs.attributes.flags |= AttributesFlags::KSS,
        |secs| secs._reserved1[0] = 1,
        |secs| secs._reserved3[40] = 1,
        |secs| secs.padding[0] = 1,
    ];
    for (index, spoil) in cases.into_iter().enumerate() {
        let builder = builder().with(|it| spoil(&mut it.secs));
        let mut device = builder.open_device();
        assert_eq!(errno(device.create(&builder.secs)), EIO, "case {index}");
    }
    let builder = builder();
    let mut device = builder.open_device();
    assert_eq!(errno(device.create(&Secs { size: 3 << 20, ..builder.secs.clone() })), EINVAL);
    // Even where the CPU has AMX, its state does not fit an SSA frame of one page.
    let mut with_amx = builder.secs.clone();
    with_amx.attributes.xfrm |= 0x6_0000;
    assert!(device.create(&with_amx).is_err());
    device.create(&builder.secs).unwrap();
    assert_eq!(errno(device.create(&builder.secs)), EINVAL);
}

#[test]
fn sgx1_has_no_exinfo_and_a_smaller_limit() {
    let cases: [fn(&mut Secs); 2] = [
        |secs| secs.miscselect = Miscselect::EXINFO,
        |secs| (secs.baseaddr, secs.size) = (1 << 45, 1 << 36),
    ];
    for spoil in cases {
        let it = Builder::new(SgxVersion::One, "", &[]).with(|it| spoil(&mut it.secs));
        let error = it.create().err().unwrap();
        assert!(error.to_string().contains("ECREATE refused"));
    }
}

#[test]
fn a_terabyte_at_address_zero_works_and_is_freed() {
    simulator_only("it accepts a terabyte");
    let builder = builder().with(|it| (it.secs.baseaddr, it.secs.size) = (0, 1 << 40));
    let guest = builder.build();
    assert_eq!(guest.accept(FRESH, HEAP, ((1 << 40) - HEAP) / PAGE), 0);
    guest.poke((1 << 40) - 8, &7u64);
    assert_eq!(guest.peek::<u64>((1 << 40) - 8), 7);
    assert_eq!(guest.try_read(8), guest.page_fault(0, 4));
    assert_eq!(guest.enclave.map(0..PAGE, RW).unwrap_err().kind(), ErrorKind::PermissionDenied);

    let taken = builder.create().err().unwrap();
    assert!(taken.to_string().contains("something is mapped there"));
    drop(guest);
    assert_eq!(results(builder.build().run(1))[0], 2);
}

#[test]
fn add_pages_checks_its_arguments() {
    let (guest, mut sigstruct) = builder().load();
    let add = |offset, size, flags| guest.enclave.add_pages(offset, size, flags, Some(&[]));
    for flags in [REG | W, TCS | R, TRIM, R, REG | PENDING, REG | 1 << 20] {
        assert_eq!(errno(add(HEAP, PAGE, flags)), EINVAL, "{flags:#x}");
    }
    for (offset, size) in [(HEAP + 8, PAGE), (HEAP, 8), (HEAP, 0), (1 << 32, PAGE)] {
        assert_eq!(errno(add(offset, size, REG | R)), EINVAL);
    }
    assert_eq!(errno(add(DATA, PAGE, REG | R)), EBUSY);
    assert_eq!(errno(guest.enclave.add_pages(HEAP, PAGE, TCS, Some(&[1; 100]))), EIO);
    assert_eq!(errno(guest.enclave.add_pages(HEAP, PAGE, REG, Some(&[1; 4097]))), EINVAL);

    signer::sign(&mut sigstruct, 0);
    guest.enclave.init(&sigstruct).unwrap();
    assert_eq!(errno(add(HEAP, PAGE, REG | R)), EINVAL);
    assert_eq!(errno(guest.enclave.init(&sigstruct)), EINVAL);
}

#[test]
fn the_source_must_be_aligned() {
    let builder = builder();
    let mut device = builder.open_device();
    device.create(&builder.secs).unwrap();
    let (source, secinfo) = (vec![0u8; 8192], [REG, 0, 0, 0, 0, 0, 0, 0]);
    let (src, secinfo) = (source.as_ptr() as u64 | 1, secinfo.as_ptr() as u64);
    let mut arguments = AddPages { src, length: PAGE, secinfo, ..AddPages::default() };
    // SAFETY: both addresses are those of locals that are large enough.
    assert_eq!(errno(unsafe { device.add_pages(&mut arguments) }), EINVAL);
}

#[test]
fn concurrent_ioctls_collide() {
    let builder = builder();
    let mut device = builder.open_device();
    device.create(&builder.secs).unwrap();
    let collided = AtomicBool::new(false);
    let hammer = || {
        for _ in (0..100_000_000).take_while(|_| !collided.load(SeqCst)) {
            let code = errno(device.remove_pages(&mut RemovePages::default()));
            collided.fetch_or(code == EBUSY, SeqCst);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(hammer);
        hammer();
    });
    assert!(collided.into_inner());
}

#[test]
fn long_contents_arrive_whole_and_padded() {
    let contents: Vec<u8> = (0..300_001u32).map(|at| (at % 251) as u8).collect();
    let builder = Builder::new(SgxVersion::Two, "flaky-ioctls", &[]);
    let (guest, mut measurement) = builder.add_pages();
    guest.enclave.add_pages(HEAP, 200 * PAGE, REG | R, Some(&contents)).unwrap();
    guest.enclave.map(guest.pages(HEAP, 200), PROT_READ).unwrap();
    let mut padded = contents;
    padded.resize(200 * PAGE as usize, 0);
    for (index, page) in (0..).zip(padded.as_chunks().0) {
        measurement.add_page(HEAP + index * PAGE, REG | R, Some(page));
    }
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    guest.enclave.init(&sigstruct).unwrap();
    let mut inside = vec![1; padded.len()];
    results(guest.copy(inside.as_mut_ptr() as u64, guest.base + HEAP, inside.len()));
    assert!(inside == padded);
}

#[test]
fn einit_checks_what_was_signed() {
    let (guest, good) = builder().load();
    let init = |before: fn(&mut Sigstruct), after: fn(&mut Sigstruct)| {
        let mut sigstruct = good.clone();
        before(&mut sigstruct);
        signer::sign(&mut sigstruct, 0);
        after(&mut sigstruct);
        guest.enclave.init(&sigstruct).map_err(|error| error.kind())
    };
    let signed_wrongly: [fn(&mut Sigstruct); 9] = [
        |it| it.enclavehash[0] ^= 1,
        |it| it.header[0] = 7,
        |it| it.header2[0] = 7,
        |it| it._reserved1[0] = 1,
        |it| it.isvfamilyid[0] = 1,
        |it| it.attributes.flags |= AttributesFlags::DEBUG,
        |it| it.attributes.xfrm = 1,
        |it| it.miscselect = Miscselect::empty(),
        |it| it.miscmask = 0,
    ];
    let changed_later: [fn(&mut Sigstruct); 7] = [
        |it| it.q1[0] ^= 1,
        |it| it.q2[0] ^= 1,
        |it| it.exponent = 65537,
        |it| it.isvsvn += 1,
        |it| it.date += 1,
        |it| it.signature.reverse(),
        |it| it.modulus.fill(0),
    ];
    for (index, spoil) in signed_wrongly.into_iter().enumerate() {
        assert_eq!(init(spoil, |_| ()), Err(ErrorKind::PermissionDenied), "case {index}");
    }
    for (index, spoil) in changed_later.into_iter().enumerate() {
        assert_eq!(init(|_| (), spoil), Err(ErrorKind::PermissionDenied), "case {index}");
    }
    assert_eq!(init(|it| it.vendor = 1, |_| ()), Err(ErrorKind::InvalidInput));
    assert_eq!(init(|it| it.attributes.xfrm |= 1 << 40, |_| ()), Err(ErrorKind::InvalidInput));
    assert_eq!(guest.run(0), ENTRY_GP);
    let unmasked = |it: &mut Sigstruct| {
        it.attributes.flags |= AttributesFlags::DEBUG;
        it.attributemask[0] = !AttributesFlags::DEBUG.bits();
    };
    assert_eq!(init(unmasked, |_| ()), Ok(()));
}

#[test]
fn the_order_of_pages_is_measured() {
    let builder = builder();
    let (guest, mut measurement) = builder.add_pages();
    for (added, signed) in [(HEAP, HEAP + PAGE), (HEAP + PAGE, HEAP)] {
        guest.enclave.add_pages(added, PAGE, REG | R, None).unwrap();
        measurement.add_page(signed, REG | R, None);
    }
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    assert!(guest.enclave.init(&sigstruct).unwrap_err().to_string().contains("EINIT refused"));
}

#[test]
fn the_provisioning_key_is_not_granted() {
    let builder = builder().with(|it| it.secs.attributes.flags |= AttributesFlags::PROVISIONKEY);
    let (guest, mut sigstruct) = builder.load();
    signer::sign(&mut sigstruct, 0);
    assert_eq!(errno(guest.enclave.init(&sigstruct)), EACCES);
}

#[test]
fn einit_takes_a_sigstruct_from_sgxs_signed_by_openssl() {
    if Command::new("openssl").arg("version").output().is_err() {
        skip("openssl is not installed");
    }
    let openssl = |arguments: &str| {
        let mut command = Command::new("openssl");
        command.args(arguments.split(' ')).current_dir(env!("CARGO_TARGET_TMPDIR"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    let builder = builder();
    let (guest, ours) = builder.load();
    let mut sigstruct = Signer::new(EnclaveHash::new(ours.enclavehash))
        .miscselect(ours.miscselect, !0)
        .attributes_xfrm(ours.attributes.xfrm, !0)
        .unsigned_sig();
    let (header, body) = sigstruct.signature_data();
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/signed"), [header, body].concat())
        .unwrap();
    openssl("genrsa -3 -out key.pem 3072");
    let modulus = openssl("rsa -in key.pem -noout -modulus");
    let modulus = BigUint::parse_bytes(modulus["Modulus=".len()..].trim_ascii(), 16).unwrap();
    let signature = BigUint::from_bytes_be(&openssl("dgst -sha256 -sign key.pem signed"));
    signer::attach(&mut sigstruct, &modulus, &signature);
    guest.enclave.init(&sigstruct).unwrap();
    assert_eq!(results(guest.run(1))[0], 2);
}

#[test]
fn a_mapping_cannot_exceed_the_rights_a_page_was_added_with() {
    let guest = builder().build();
    for offset in [CODE, DATA, FIRST_TCS] {
        assert_eq!(errno(guest.enclave.map(guest.pages(offset, 1), RWX)), EACCES);
        assert_eq!(errno(guest.enclave.protect(guest.pages(offset, 1), RWX)), EACCES);
    }
    assert_eq!(errno(guest.enclave.map(guest.pages(1 << 32, 1), RW)), EACCES);
    assert_eq!(errno(guest.enclave.map(guest.pages(HEAP + 1, 1), RW)), EINVAL);
}

#[test]
fn max_prot_is_checked_again_at_each_fault() {
    let builder = builder();
    let (guest, mut measurement) = builder.add_pages();
    // The page lands under the heap's RWX mapping.
    guest.enclave.add_pages(HEAP, PAGE, REG | R | W, None).unwrap();
    measurement.add_page(HEAP, REG | R | W, None);
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    guest.enclave.init(&sigstruct).unwrap();
    assert_eq!(guest.try_read(HEAP), guest.page_fault(HEAP, 4));
    guest.enclave.protect(guest.pages(HEAP, 1), RW).unwrap();
    assert!(matches!(guest.try_read(HEAP), Exit::Exited(_)));
}

#[test]
fn mapping_again_keeps_the_contents() {
    let guest = builder().build();
    guest.poke(DATA, &7u64);
    guest.enclave.map(guest.pages(DATA, 1), libc::PROT_NONE).unwrap();
    assert_eq!(guest.try_read(DATA), guest.page_fault(DATA, 4));
    guest.enclave.map(guest.pages(DATA, 1), PROT_READ).unwrap();
    assert_eq!(guest.peek::<u64>(DATA), 7);
    assert_eq!(guest.try_write(DATA), guest.page_fault(DATA, 7));
}

#[test]
fn mappings_never_merge_but_do_not_run_out() {
    const PAGES: u64 = 70_000;
    let toggle = |protect: &dyn Fn(u64, i32) -> std::io::Result<()>| {
        (0..PAGES)
            .map(|page| HEAP + page * PAGE)
            .try_for_each(|at| protect(at, PROT_READ).and(protect(at, RWX)))
    };
    let build = || in_mode(if backend() == Backend::Sim { "max-map-count=65530" } else { "" }, &[]);
    let guest = build();
    toggle(&|at, prot| guest.enclave.protect(guest.pages(at, 1), prot)).unwrap();
    assert_eq!(guest.accept(FRESH, HEAP, 2), 0);

    // On hardware, the other tests of this process would run out too.
    if backend() == Backend::Sim {
        let guest = build();
        let unaided = toggle(&|at, prot| guest.enclave.device().mprotect(guest.pages(at, 1), prot));
        assert_eq!(errno(unaided), libc::ENOMEM);
    }
}
