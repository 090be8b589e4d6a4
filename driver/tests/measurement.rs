//! MRENCLAVE agrees with the `sgxs` crate, and with a value worked out from Intel's manual.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_driver::Measurement;
use ratel_sgx_arch::secinfo::{R, REG, TCS, W};
use sgx_isa::SecinfoFlags;
use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
use sha2::{Digest, Sha256};

fn one_page(flags: u64, page: &[u8; 4096]) -> [u8; 32] {
    let mut measurement = Measurement::new(1, 8192);
    measurement.add_page(0, flags, Some(page));
    measurement.finish()
}

#[test]
fn check_value() {
    let hex = one_page(REG | R | W, &[0; 4096]).map(|byte| format!("{byte:02x}")).concat();
    assert_eq!(hex, "1f2cf80bd03ffd8bfac33f7cba128aff511c3af666b93bb66e7ef718418bdade");
}

#[test]
fn a_tcs_is_measured_as_eadd_leaves_it() {
    let with_byte = |offset| one_page(TCS | R, &std::array::from_fn(|at| (at == offset).into()));
    let blank = one_page(TCS, &[0; 4096]);
    assert_eq!([0, 8, 24, 40].map(with_byte), [blank; 4]);
    assert_ne!(with_byte(16), blank);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_sgxs(
        ssaframesize in 1..5u32,
        size_log2 in 30..41,
        pages in prop::collection::vec((0..1000u64, 0..8u64, any::<Option<u64>>()), 0..8),
    ) {
        let (size, mut stream, mut offset) = (1u64 << size_log2, Vec::new(), 0);
        let ecreate = MeasECreate { ssaframesize, size };
        let mut theirs = CanonicalSgxsWriter::new(&mut stream, ecreate, true).unwrap();
        let mut ours = Measurement::new(ssaframesize, size);
        for (gap, rights, seed) in pages {
            offset += (gap + 1) * 4096;
            let page = seed.map(|seed| {
                let mut page = [0; 4096];
                fastrand::Rng::with_seed(seed).fill(&mut page);
                page
            });
            ours.add_page(offset, REG | rights, page.as_ref());
            let secinfo = SecinfoTruncated { flags: SecinfoFlags::from_bits(REG | rights).unwrap() };
            let mut reader = page.as_ref().map(|page| &page[..]);
            theirs.write_page(reader.as_mut(), Some(offset), secinfo).unwrap();
        }
        prop_assert_eq!(ours.finish(), <[u8; 32]>::from(Sha256::digest(stream)));
    }
}
