use crate::mock::*;
use ratel_syscalls::{Action, Call, Errno, Failure, host, row, rows};

#[test]
fn every_call_of_the_system_header_has_its_row() {
    let header = std::fs::read_to_string("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")
        .or_else(|_| std::fs::read_to_string("/usr/include/asm/unistd_64.h"))
        .unwrap();
    let calls: Vec<(&str, u64)> = (header.lines())
        .filter_map(|line| line.strip_prefix("#define __NR_")?.split_once(' '))
        .map(|(name, number)| (name, number.parse().unwrap()))
        // The header may be newer than the table.
        .filter(|(_, number)| matches!(number, 0..=335 | 424..=469))
        .collect();
    assert!(calls.len() > 330);
    for (name, number) in calls {
        assert_eq!(row(number).map(|row| row.name), Some(name));
    }
}

#[test]
fn the_rows_cover_all_numbers_in_order() {
    let last = u64::from(linux_raw_sys::general::__NR_file_setattr);
    assert!(rows().iter().map(|row| row.number).eq((0..=335).chain(424..=last)));
    for number in [336, 400, 423, last + 1, 0x4000_0001, u64::MAX] {
        assert!(row(number).is_none());
    }
}

#[test]
fn a_refused_call_has_a_reason_and_reaches_no_host() {
    for row in rows() {
        let Action::Refuse { errno, .. } = row.action else { continue };
        let (mut mock, call) =
            (Mock::with_host(|_, _| Ok(0)), Call { number: row.number, args: [0; 6] });
        assert!(!row.note.is_empty());
        assert_eq!(mock.run(call), Err(Failure::Unsupported { errno, what: row.name.into() }));
        assert_eq!(host::resolve(&call, &mut mock.buffer).err(), Some(Errno::ENOSYS));
    }
}

#[test]
fn only_assisted_emulations_reach_the_host() {
    let assisted = rows().iter().filter(|row| row.status() == "emulated" && row.reaches_host());
    assert_eq!(
        assisted.map(|row| row.name).collect::<Vec<_>>().join(" "),
        "kill semctl rt_sigqueueinfo tkill tgkill vmsplice signalfd signalfd4 rt_tgsigqueueinfo \
         prlimit64 close_range"
    );
}

#[test]
fn an_unknown_shape_is_named_and_never_sent() {
    let mut mock = Mock::with_host(|_, _| Ok(0));
    let by_thread = mock.place(&[0, 0, 0, libc::SIGEV_THREAD]);
    let rds_message = mock.place(&[16_u32, 0, 276, 1]);
    let message = mock.place(&[0, 0, 0, 0, rds_message, 16, 0]);
    for (call, errno, what) in [
        (call!(SYS_ioctl, 3, 0x8946, START), Errno::EOPNOTSUPP, "ioctl 0x8946"),
        (call!(SYS_ioctl, 3, 0x8947, START), Errno::ENOTTY, "ioctl 0x8947"),
        (call!(SYS_keyctl, 23, START), Errno::EOPNOTSUPP, "keyctl 0x17"),
        (call!(SYS_request_key, START, START, START), Errno::ENOKEY, "request_key 0x1"),
        (call!(SYS_fcntl, 3, 999, START), Errno::EINVAL, "fcntl 0x3e7"),
        (call!(SYS_prctl, libc::PR_SET_MM), Errno::EINVAL, "prctl 0x23"),
        (call!(SYS_setsockopt, 3, 1, 60, START, 4), Errno::ENOPROTOOPT, "setsockopt 1:60"),
        (call!(SYS_getsockopt, 3, 6, 35, START, START), Errno::ENOPROTOOPT, "getsockopt 6:35"),
        (call!(SYS_sendmsg, 3, message), Errno::EINVAL, "control message 276:1"),
    ] {
        assert_eq!(mock.run(call), Err(Failure::Unsupported { errno, what: what.into() }));
    }
    assert_eq!(mock.errno(call!(SYS_mq_notify, 3, by_thread)), Errno::EFAULT);
    assert_eq!(mock.errno(call!(SYS_ioctl, 9, 0x8946)), Errno::EBADF);
    assert_eq!(mock.errno(call!(SYS_kcmp, 1, 1, 0, 3, LIMIT)), Errno::EBADF);
    assert!(mock.requests.is_empty());
}

#[test]
fn descriptors_follow_the_command() {
    let of = |call: Call| row(call.number).unwrap().descriptors(&call).collect::<Vec<_>>();
    assert_eq!(of(call!(SYS_renameat, libc::AT_FDCWD, 1, 7, 2)), [7]);
    assert_eq!(of(call!(SYS_ioctl, 3, libc::FICLONE, 5)), [3, 5]);
    assert_eq!(of(call!(SYS_ioctl, 3, libc::TCFLSH, 5)), [3]);
}
