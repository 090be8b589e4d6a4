//! What each file system keeps from the host.

use linux_raw_sys::general::*;
use ratel_catalog::{Device, Mount};
use ratel_mock::Mock;
use ratel_syscalls::Errno;

const SECRET: &str = "a secret of the program's";

fn image() -> Mock {
    Mock::signed(&[
        ("/dev/null", Mount::Device(Device::Null)),
        ("/dev/full", Mount::Device(Device::Full)),
        ("/dev/urandom", Mount::Device(Device::Random)),
        ("/dev/attestation", Mount::Attestation),
    ])
}

#[test]
fn the_host_neither_sees_nor_chooses_a_devices_bytes() {
    let mock = image();
    let [null, full, random] =
        ["null", "full", "urandom"].map(|name| mock.open(&format!("/dev/{name}"), O_RDWR).unwrap());
    let buffer = mock.put(SECRET);
    mock.host.take_requests();
    assert_eq!(mock.call(__NR_write, &[null, buffer, 25]), Ok(25));
    assert_eq!(mock.call(__NR_write, &[full, buffer, 25]), Err(Errno::ENOSPC));
    assert_eq!(mock.call(__NR_read, &[random, buffer, 25]), Ok(25));
    assert_ne!(mock.get(buffer, 25), SECRET.as_bytes());
    assert_eq!(mock.host.take_requests(), []);
}

#[test]
fn what_is_not_listed_is_absent_and_its_name_stays_inside() {
    let mock = image();
    assert_eq!(mock.open("/home/diagnosis.txt", O_RDONLY), Err(Errno::ENOENT));
    assert_eq!(mock.open("/dev/diagnosis.txt", O_WRONLY | O_CREAT), Err(Errno::EACCES));
    assert!(!mock.host.has_seen("diagnosis"));
}

#[test]
fn report_data_goes_into_the_report_and_not_to_the_host() {
    for mock in [image(), Mock::plain()] {
        let data = mock.open("/dev/attestation/user_report_data", O_WRONLY).unwrap();
        assert_eq!(mock.call(__NR_write, &[data, mock.put(SECRET), 25]), Ok(25));
        let (report, buffer) =
            (mock.open("/dev/attestation/report", O_RDONLY).unwrap(), mock.put([0; 64]));
        assert_eq!(mock.call(__NR_pread64, &[report, buffer, 25, 320]), Ok(25));
        assert_eq!(mock.get(buffer, 25), SECRET.as_bytes());
        assert!(!mock.host.has_seen(SECRET));
    }
}

#[test]
fn a_memfd_of_a_signed_image_does_not_show_its_name() {
    let mock = image();
    let _ = mock.call(__NR_memfd_create, &[mock.put(SECRET), 0]);
    assert!(!mock.host.take_requests().is_empty() && !mock.host.has_seen(SECRET));
}
