//! What this layer does with the host's answers, true and false.

use linux_raw_sys::general::{__NR_read, O_RDONLY};
use ratel_abi::ocall::{ReadView, Yield, area};
use ratel_mock::{DESCRIPTOR_LIMIT, Mock, stops};
use ratel_platform::{HostFd, Loader, Saver, syscall};
use ratel_syscalls::Errno;
use std::sync::Arc;

#[test]
fn a_result_that_breaks_its_requests_rule_stops_the_enclave() {
    let (mock, request) = (Mock::plain(), ReadView { view: 1, offset: 0, size: 4096 });
    mock.host.lie(4096);
    assert_eq!(mock.task.host.call(request), Ok(4096));
    for lie in [8192, 100, -5000] {
        mock.host.lie(lie);
        assert!(stops(|| mock.task.host.call(request)).is_some(), "{lie}");
    }
}

#[test]
fn an_errno_that_linux_lacks_becomes_eio() {
    let mock = Mock::plain();
    mock.host.lie(-3000);
    assert_eq!(mock.task.host.call(Yield {}), Err(Errno::EIO));
}

#[test]
fn the_runtimes_own_calls_are_checked_as_the_programs_are() {
    let mock = Mock::plain();
    mock.host.lie(9);
    assert!(stops(|| syscall!(mock.task.host, __NR_read, 0, &mut [0u8; 8][..], 8)).is_some());
}

#[test]
fn a_hidden_descriptor_closes_when_dropped_and_is_never_among_the_programs() {
    let mock = Mock::plain();
    let open = || HostFd::open(mock.task.host, b"/file", O_RDONLY, 0).unwrap();
    let (file, number) = (open(), DESCRIPTOR_LIMIT);
    assert!(file.number() == number && mock.host.has_open(number));
    drop(file);
    assert!(!mock.host.has_open(number));
    mock.host.lie(1);
    assert!(stops(open).unwrap().contains("a hidden descriptor among the program's"));
}

#[test]
fn an_area_lies_wholly_above_the_enclave_and_its_public_window() {
    let host = Mock::plain().task.host;
    let (lowest, size) = (2 * host.config.enclave_size, area::CALL + area::MIN_CALL_SIZE);
    assert!(host.checked_area([lowest, size]).is_some());
    for extent in [[lowest - 8, size], [lowest + 4, size], [lowest, size - 1], [lowest, u64::MAX]] {
        assert!(host.checked_area(extent).is_none(), "{extent:x?}");
    }
}

#[test]
fn copies_of_one_value_are_still_one_in_a_child() {
    let host = Mock::plain().task.host;
    let (first, equal, mut to) = (Arc::new(5u32), Arc::new(5u32), Saver::new(host));
    to.each([&first, &equal, &first], Saver::shared);
    let loaded: Vec<Arc<u32>> = Loader::new(host, to.bytes().into()).each(Loader::shared);
    assert_eq!(loaded, [5, 5, 5].map(Arc::new));
    assert!(Arc::ptr_eq(&loaded[0], &loaded[2]) && !Arc::ptr_eq(&loaded[0], &loaded[1]));
}
