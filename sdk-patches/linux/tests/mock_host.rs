//! Which calls reach the host, and with what.

use linux_raw_sys::general::*;
use ratel_catalog::{Device, Mount};
use ratel_mock::{Mock, PID, stops};
use ratel_syscalls::Errno;
use zerocopy::IntoBytes;

#[test]
fn an_open_of_a_plain_run_is_one_ocall() {
    let mock = Mock::plain();
    assert_eq!(mock.open("/some/deep/../file", O_RDONLY), Ok(3));
    assert_eq!(mock.host.take_requests().len(), 1);
    assert!(mock.host.has_seen("/some/deep/../file"));
}

#[test]
fn the_host_cannot_choose_the_random_numbers_of_a_plain_run() {
    let mock = Mock::plain();
    let (fd, buffer) = (mock.open("/dev/urandom", O_RDONLY).unwrap(), mock.put([0; 32]));
    mock.host.take_requests();
    assert_eq!(mock.call(__NR_read, &[fd, buffer, 16]), Ok(16));
    assert_eq!(mock.call(__NR_getrandom, &[buffer + 16, 16, 0]), Ok(16));
    assert!(mock.get(buffer, 32).chunks(8).all(|word| word != [0; 8]));
    assert_eq!(mock.host.take_requests(), []);
}

#[test]
fn unknown_calls_and_closed_descriptors_never_reach_the_host() {
    let mock = Mock::plain();
    assert_eq!(mock.call(9999, &[]), Err(Errno::ENOSYS));
    assert_eq!(
        mock.call(__NR_write, &[ratel_mock::DESCRIPTOR_LIMIT as u64, 0, 0]),
        Err(Errno::EBADF)
    );
    assert_eq!(mock.call(__NR_getpid, &[]), Ok(PID as u64));
    assert_eq!(mock.host.take_requests(), []);
}

#[test]
fn a_read_longer_than_its_buffer_stops_the_enclave() {
    let mock = Mock::plain();
    let buffer = mock.put([0; 8]);
    mock.host.lie(9);
    assert!(stops(|| mock.call(__NR_read, &[0, buffer, 8])).is_some());
}

#[test]
fn openat2_keeps_to_its_rules_under_a_manifest() {
    let zero = Mount::Device(Device::Zero);
    let mock = Mock::signed(&[("/a/zero", zero.clone()), ("/b/zero", zero)]);
    let directory = mock.open("/a", O_PATH).unwrap();
    let open = |path: &str, rules: u32| {
        let how = mock.put([0, 0, u64::from(rules)].as_bytes());
        mock.call(__NR_openat2, &[directory, mock.put(path), how, 24]).map(drop)
    };
    assert_eq!(open("../b/zero", 0), Ok(()));
    assert_eq!(open("../b/zero", RESOLVE_BENEATH), Err(Errno::EXDEV));
    assert_eq!(open("/zero", RESOLVE_BENEATH), Err(Errno::EXDEV));
    assert_eq!(open("/../zero", RESOLVE_IN_ROOT), Ok(()));
    assert_eq!(open("zero", RESOLVE_BENEATH | RESOLVE_IN_ROOT), Err(Errno::EINVAL));
}
