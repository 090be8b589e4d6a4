//! Replies that Linux could never give.

use crate::mock::*;
use libc::*;
use proptest::prelude::*;
use ratel_syscalls::{Call, Errno, Failure, Interruption, host, rows, trace};
use zerocopy::IntoBytes;

const A: u64 = START;
const B: u64 = START + 0x200;

/// Runs a call on a host that writes `bytes` where argument `at` points, and returns `result`.
fn answered(
    setup: &[u32],
    call: Call,
    at: usize,
    bytes: &[u8],
    result: i64,
) -> Result<u64, Failure> {
    let bytes = bytes.to_vec();
    let mut mock = Mock::with_host(move |request, buffer| {
        if !bytes.is_empty() {
            buffer[request.args[at] as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(result)
    });
    mock.buffer.fill(0);
    mock.set(A, setup);
    mock.run(call)
}

#[track_caller]
fn tells_apart(truth: Result<u64, Failure>, lie: Result<u64, Failure>) {
    assert!(matches!(truth, Ok(_) | Err(Failure::Errno(_))), "{truth:?}");
    assert!(matches!(lie, Err(Failure::HostLied(_))), "{lie:?}");
}

#[test]
fn results_and_errnos_are_screened() {
    for (call, truth, lie) in [
        (call!(SYS_read, 3, A, 10), 10, 11),
        (call!(SYS_read, 3, END, 10), 0, 1),
        (call!(SYS_write, 3, A, 10), 10, -5000),
        (call!(SYS_sendto, 3, A, 1, 0, B, 16), 1, 16),
        (call!(SYS_sendfile, 3, 4, 0, 10), 10, 11),
        (call!(SYS_fsync, 3), 0, 1),
        (call!(SYS_lseek, 3, 0, SEEK_END), 1 << 40, i64::MIN),
        (call!(SYS_open, A, 0), 5, 4),
        (call!(SYS_open, A, 0), 5, LIMIT.into()),
        (call!(SYS_open, A, 0), 5, (1 << 32) + 5),
        (call!(SYS_dup2, 3, 7), 7, 8),
        (call!(SYS_fcntl, 3, F_DUPFD, 10), 10, 9),
        (call!(SYS_wait4, 77), 77, 78),
        (call!(SYS_wait4, -1), 77, 0),
        (call!(SYS_poll, A, 0), 0, 1),
        (call!(SYS_getuid), 1000, -1),
        (call!(SYS_read, 3, A, 10), -5, -512),
        (call!(SYS_nanosleep, A, B), -4, -2),
        (call!(SYS_uname, A), -12, -14),
    ] {
        tells_apart(answered(&[], call, 0, &[], truth), answered(&[], call, 0, &[], lie));
    }
}

#[test]
fn what_the_host_writes_is_screened() {
    let check = |setup: &[u32], call, at, result, truth: &[u8], lie: &[u8]| {
        tells_apart(
            answered(setup, call, at, truth, result),
            answered(setup, call, at, lie, result),
        );
    };
    let (latest, overfull) = ([1_u64, 999_999_999], [1_u64, 1_000_000_000]);
    check(&[], call!(SYS_clock_gettime, 0, B), 1, 0, latest.as_bytes(), overfull.as_bytes());
    check(&[], call!(SYS_pipe, B), 0, 0, [5, 6].as_bytes(), [5, 5].as_bytes());
    check(&[], call!(SYS_getcwd, B, 9), 0, 2, b"/\0", b"/x");
    check(&[], call!(SYS_flistxattr, 3, B, 9), 1, 2, b"a\0", b"ab");
    check(&[], call!(SYS_uname, B), 0, 0, &[b'x'; 64], &[b'x'; 65]);
    check(&[16], call!(SYS_getsockname, 3, B, A), 2, 0, 128.as_bytes(), 129.as_bytes());
    check(&[4], call!(SYS_getsockopt, 3, 1, SO_TYPE, B, A), 4, 0, 4.as_bytes(), 5.as_bytes());
    check(&[3, 1], call!(SYS_poll, A, 1), 0, 1, [3, 0x1_0001].as_bytes(), [3, 0x4_0004].as_bytes());
    check(
        &[9, 1],
        call!(SYS_poll, A, 1),
        0,
        1,
        [9, 0x20_0001].as_bytes(),
        [9, 0x1_0001].as_bytes(),
    );
    check(&[8], call!(SYS_select, 5, A), 1, 1, &[8], &[16]);
    check(&[24], call!(SYS_select, 5, A), 1, 1, &[8], &[24]);

    let entry = |len: u8, name: &[u8; 5]| [&[1; 16][..], &[len, 0, DT_REG], name].concat();
    let (list, good) = (call!(SYS_getdents64, 3, B, 64), entry(24, b"name\0"));
    for bad in [(0, b"name\0"), (32, b"name\0"), (24, b"names"), (24, b"../x\0"), (24, &[0; 5])] {
        check(&[], list, 1, 24, &good, &entry(bad.0, bad.1));
    }
}

#[test]
fn counts_and_offsets_within_a_reply_are_screened() {
    let check = |setup: &[u32], call, at, result, truth: &[u32], lie: &[u32]| {
        tells_apart(
            answered(setup, call, at, truth.as_bytes(), result),
            answered(setup, call, at, lie.as_bytes(), result),
        );
    };
    let (handle, overflow) = (call!(SYS_name_to_handle_at, 3, B, A, B), -i64::from(EOVERFLOW));
    check(&[8], handle, 2, 0, &[8], &[9]);
    check(&[8], handle, 2, overflow, &[128], &[129]);
    let extents = call!(SYS_ioctl, 3, FS_IOC_FIEMAP, A);
    check(&[0, 0, 0, 0, 0, 0, 2], extents, 2, 0, &[0, 0, 0, 0, 0, 2], &[0, 0, 0, 0, 0, 3]);
    let shared = |bytes, status| [&[0; 10][..], &[bytes, 0, status]].concat();
    for lie in [shared(10, 0), shared(9, 2)] {
        let share = call!(SYS_ioctl, 3, FIDEDUPERANGE, A);
        check(&[0, 0, 9, 0, 1, 0, 4], share, 2, 0, &shared(9, 0), &lie);
    }
    check(&[], call!(SYS_keyctl, KEYCTL_DESCRIBE, 1, B, 9), 2, 4, &[0x61], &[0x6161_6161]);
    check(&[4], call!(SYS_getsockopt, 3, SOL_SOCKET, SO_PEERPIDFD, B, A), 3, 0, &[5], &[4]);

    // Four bytes of strings, "a" and "b", follow the fixed part.
    let mount = |changes: &[(usize, u32)]| {
        let mut words = [0; 129];
        (words[0], words[128]) = (516, 0x62_0061);
        changes.iter().for_each(|&(at, value)| words[at / 4] = value);
        words
    };
    for lie in [(0, 601), (0, 511), (108, 4), (128, 3), (512, 0x6200_0061)] {
        let truth = mount(&[(108, 2), (128, 2)]);
        check(&[24], call!(SYS_statmount, A, B, 600), 1, 0, &truth, &mount(&[lie]));
    }
}

#[test]
fn each_target_of_a_shared_range_gets_its_own_outcome() {
    let mut mock = Mock::with_host(|request, buffer| {
        let targets = request.args[2] + 24;
        assert_eq!([0, 32].map(|at| peek::<i64>(buffer, targets + at)), [4, -1]);
        poke(buffer, targets + 16, 9_u64);
        poke(buffer, targets + 32 + 24, -EBADF);
        Ok(0)
    });
    mock.set(A, &[0, 9, 2, 4, 0, 7, 7, LIMIT.into(), 0, 7, 7_i64]);
    mock.ok(call!(SYS_ioctl, 3, FIDEDUPERANGE, A));
    let failed = u64::from(-EBADF as u32);
    assert_eq!(mock.value::<[u64; 8]>(A + 24), [4, 0, 9, 0, LIMIT as u64, 0, 0, failed]);
}

#[test]
fn control_messages_are_screened() {
    let receive = |len: u64, control: [i32; 5]| {
        let mut mock = Mock::with_host(move |request, buffer| {
            let header = request.args[1];
            poke(buffer, header + 40, len);
            poke(buffer, peek(buffer, header + 32), control);
            Ok(0)
        });
        mock.set(A, &[0, 0, 0, 0, B, 24, 0]);
        mock.run(call!(SYS_recvmsg, 3, A))
    };
    let rights = |len, fd| [len, 0, SOL_SOCKET, SCM_RIGHTS, fd];
    for (len, control) in
        [(32, rights(20, 5)), (24, rights(28, 5)), (24, rights(0, 5)), (24, rights(20, 4))]
    {
        tells_apart(receive(24, rights(20, 5)), receive(len, control));
    }
}

#[test]
fn epoll_returns_only_what_is_registered() {
    let mut mock = Mock::with_host(|request, buffer| {
        if request.number != SYS_epoll_wait as u64 {
            return Ok(0);
        }
        poke(buffer, request.args[1], [EPOLLIN, 666, 0, EPOLLIN | EPOLLOUT, 7, 0]);
        Ok(2)
    });
    mock.set(A, &[EPOLLIN, 7, 0]);
    mock.ok(call!(SYS_epoll_ctl, 3, EPOLL_CTL_ADD, 4, A));
    assert_eq!(mock.ok(call!(SYS_epoll_wait, 3, B, 2, -1)), 1);
    assert_eq!(mock.value::<[i32; 6]>(B), [EPOLLIN, 7, 0, 0, 0, 0]);
    mock.ok(call!(SYS_epoll_ctl, 3, EPOLL_CTL_DEL, 4));
    assert_eq!(mock.errno(call!(SYS_epoll_wait, 3, B, 2, -1)), Errno::EINTR);
}

#[test]
fn a_close_goes_on_to_its_end_and_always_frees_the_number() {
    let mut replies = [Err(Interruption::NotBegun), Ok(-i64::from(EIO))].into_iter();
    let mut mock = Mock::with_host(move |_, _| replies.next().unwrap());
    assert_eq!(mock.errno(call!(SYS_close, 3)), Errno::EIO);
    assert_eq!(mock.open, [4].into());

    mock.host = Box::new(|_, _| Ok(0));
    mock.ok(call!(SYS_close_range, 4, u32::MAX));
    assert_eq!(mock.requests.last(), Some(&call!(SYS_close_range, 4, LIMIT - 1)));
    assert!(mock.open.is_empty());
    assert_eq!(mock.errno(call!(SYS_dup2, 3, LIMIT)), Errno::EBADF);
}

/// A register or a word of memory that is often meaningful.
fn word() -> impl Strategy<Value = u64> {
    const COMMANDS: [u64; 7] =
        [TCGETS, TIOCSWINSZ, SIOCGIFCONF, FICLONERANGE, FS_IOC_FIEMAP, FIDEDUPERANGE, 1 << 31];
    const EDGES: [u64; 4] = [READ_ONLY - 4, END - 4, u64::MAX, u64::MAX - 9];
    any::<u64>().prop_map(|random| match (random % 12, random / 12) {
        (0..3, rest) => rest % 6,
        (3..5, rest) => rest % 70,
        (5..9, rest) => START + 8 * (rest % 24),
        (9, rest) => COMMANDS[rest as usize % COMMANDS.len()],
        (10, rest) => EDGES[rest as usize % EDGES.len()],
        _ => random,
    })
}

proptest! {
    #![proptest_config(seeded(if std::env::var_os("RATEL_TEST_FULL").is_some() { 100_000 } else { 10_000 }))]

    #[test]
    fn no_call_or_reply_causes_a_panic_and_the_halves_agree(
        row in 0..rows().len(),
        mut args in prop::array::uniform6(word()),
        memory in prop::array::uniform24(word()),
        changes in prop::collection::vec((0..32_u64, word()), 0..6),
        result in prop_oneof![word().prop_map(|word| word as i64), -140..0_i64],
    ) {
        let mut mock = Mock::with_host(move |request, buffer| {
            // The host wants more room for a set of semaphores than this buffer has.
            let is_for_set = request.number == SYS_semctl as u64
                && [GETALL, SETALL].contains(&(request.args[2] as i32));
            assert!(is_for_set || host::resolve(request, buffer).is_ok(), "{request:x?}");
            changes.iter().for_each(|&(index, value)| poke(buffer, 8 * index, value));
            Ok(result)
        });
        mock.set(START, &memory);
        let row = &rows()[row];
        let probe = Call { number: row.number, args: [3, 9, 9, 9, 9, 9] };
        if row.descriptors(&probe).next() == Some(3) {
            args[0] = 3;
        }
        let call = Call { number: row.number, args };
        let _ = mock.run(call);
        prop_assert!(trace::call(&mock, &call, Some(result)).starts_with(row.name));
    }
}
