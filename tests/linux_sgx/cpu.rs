//! The functions of `cpu.h`, which says what their callers must pass.

use std::ffi::c_void;
use std::io;
use std::sync::OnceLock;

use libc::{siginfo_t, ucontext_t};
use ratel_driver::bare::{self, BareEnclave, Fault, Model, Outcome, SignalHooks};
use ratel_driver::device::request;
use ratel_driver::{Platform, SgxVersion, SimOptions};
use sgx_isa::{ErrorCode, Secs, Sigstruct};

const LEAF_FAULTED: i32 = 0x4000_0000;
const RIGHTS: u64 = 7;

static PLATFORM: OnceLock<Platform> = OnceLock::new();

fn faulted(fault: Fault) -> i32 {
    LEAF_FAULTED | i32::from(fault.vector)
}

fn status(outcome: Outcome<()>) -> i32 {
    outcome.map_or_else(faulted, |status| status.map_or_else(|code| code as i32, |()| 0))
}

fn negated_errno(outcome: io::Result<()>) -> i32 {
    outcome.map_or_else(|error| -error.raw_os_error().unwrap_or(libc::ENOMEM), |()| 0)
}

/// The kernel's copies need not be aligned as the types are.
fn secs(bytes: &[u8; 4096]) -> Secs {
    Secs::try_copy_from(bytes).expect("that is its size")
}

fn sigstruct(bytes: &[u8; 1808]) -> Sigstruct {
    Sigstruct::try_copy_from(bytes).expect("that is its size")
}

#[repr(C)]
struct Words<const N: usize>([u64; N]);

#[unsafe(no_mangle)]
extern "C" fn cpu_start(
    sgx2: bool,
    outside: unsafe extern "C" fn(i32, *const siginfo_t, *mut ucontext_t),
    defer: unsafe extern "C" fn(*const siginfo_t),
) -> Words<4> {
    let (version, options) =
        (if sgx2 { SgxVersion::Two } else { SgxVersion::One }, SimOptions::default());
    PLATFORM
        .get_or_init(|| Platform::simulated(version, options).expect("the simulator works here"));
    bare::start(SignalHooks { outside, defer }).expect("the fault signals can be caught");
    let model = Model::new(version, options).expect("the simulator works here");
    Words([model.max_enclave_size, model.xfrm, model.attributes, model.miscselect.into()])
}

#[unsafe(no_mangle)]
extern "C" fn cpu_catch(signal: i32) {
    bare::catch(signal).expect("the signal can be caught");
}

#[unsafe(no_mangle)]
extern "C" fn cpu_new_enclave() -> Box<BareEnclave> {
    Box::new(
        BareEnclave::new(PLATFORM.get().expect("`cpu_start` has run")).expect("it needs no file"),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cpu_free_enclave(_: Box<BareEnclave>) {}

#[unsafe(no_mangle)]
extern "C" fn cpu_ecreate(enclave: &mut BareEnclave, bytes: &[u8; 4096]) -> i32 {
    if enclave.ecreate(&secs(bytes)) { 0 } else { faulted(Fault::GENERAL_PROTECTION) }
}

#[unsafe(no_mangle)]
extern "C" fn cpu_eadd(
    enclave: &BareEnclave,
    address: u64,
    flags: u64,
    source: &[u8; 4096],
) -> i32 {
    status(enclave.eadd(address, flags, source).map(Ok))
}

#[unsafe(no_mangle)]
extern "C" fn cpu_eextend(enclave: &BareEnclave, address: u64) {
    enclave.eextend(address);
}

#[unsafe(no_mangle)]
extern "C" fn cpu_einit(enclave: &BareEnclave, bytes: &[u8; 1808]) -> i32 {
    if enclave.einit(&sigstruct(bytes)) { 0 } else { ErrorCode::InvalidSigStruct as i32 }
}

#[unsafe(no_mangle)]
extern "C" fn cpu_eaug(enclave: &BareEnclave, address: u64) {
    enclave.eaug(address);
}

#[unsafe(no_mangle)]
extern "C" fn cpu_emodpr(enclave: &BareEnclave, address: u64, flags: u64) -> i32 {
    status(enclave.emodpr(address, flags & RIGHTS))
}

#[unsafe(no_mangle)]
extern "C" fn cpu_emodt(enclave: &BareEnclave, address: u64, flags: u64) -> i32 {
    status(enclave.emodt(address, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cpu_eremove(enclave: &BareEnclave, address: u64) {
    enclave.eremove(address);
}

#[unsafe(no_mangle)]
extern "C" fn cpu_insert_entry(enclave: &BareEnclave, address: u64, prot: u64) {
    enclave.insert_entry(address, prot);
}

#[unsafe(no_mangle)]
extern "C" fn cpu_protect_entries(enclave: &BareEnclave, start: u64, end: u64, prot: u64) {
    enclave.change_entries(&(start..end), Some(prot));
}

#[unsafe(no_mangle)]
extern "C" fn cpu_remove_entries(enclave: &BareEnclave, start: u64, end: u64) {
    enclave.change_entries(&(start..end), None);
}

#[unsafe(no_mangle)]
extern "C" fn cpu_enclu(
    enclave: &BareEnclave,
    registers: &mut [i64; 23],
    mask: u64,
    into: &mut Words<3>,
) -> bool {
    let describe = |it: Fault| *into = Words([it.vector.into(), it.error_code.into(), it.address]);
    enclave.enclu(registers, mask).map(describe).is_some()
}

/// # Safety
/// `argument` must be that of the request.
#[unsafe(no_mangle)]
unsafe extern "C" fn simulator_ioctl(
    enclave: &mut BareEnclave,
    number: libc::Ioctl,
    argument: *mut c_void,
) -> i32 {
    let driver = enclave.simulated_driver();
    // SAFETY: the caller vouches for the argument. The first two hold an address.
    negated_errno(unsafe {
        match number {
            request::CREATE => driver.create(&secs(*argument.cast())),
            request::INIT => driver.init(&sigstruct(*argument.cast())),
            request::ADD_PAGES => driver.add_pages(&mut *argument.cast()),
            request::RESTRICT_PERMISSIONS => driver.restrict_permissions(&mut *argument.cast()),
            request::MODIFY_TYPES => driver.modify_types(&mut *argument.cast()),
            request::REMOVE_PAGES => driver.remove_pages(&mut *argument.cast()),
            _ => Err(io::Error::from_raw_os_error(libc::ENOTTY)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn simulator_map(
    enclave: &mut BareEnclave,
    start: u64,
    end: u64,
    prot: i32,
    is_new: bool,
) -> i32 {
    let driver = enclave.simulated_driver();
    negated_errno(if is_new {
        driver.mmap(start..end, prot)
    } else {
        driver.mprotect(start..end, prot)
    })
}
