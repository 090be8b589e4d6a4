//! The kernel's own entry function, which exists even on a CPU without SGX.

use ratel_driver::{VdsoEntry, device::Run};
use ratel_sgx_arch::leaf;

use crate::harness::skip;

#[test]
fn the_real_vdso_reports_a_failed_entry() {
    let Some(entry) = VdsoEntry::find() else { skip("the kernel lacks SGX") };
    let mut run = Run::new(0x1000);
    assert_eq!(entry.call(leaf::EEXIT, &mut [0; 5], &mut run), -libc::EINVAL);
    assert_eq!(entry.call(leaf::EENTER, &mut [0; 5], &mut run), 0);
    assert!(run.function == leaf::EENTER && run.exception_vector != 0, "{run:?}");
}
