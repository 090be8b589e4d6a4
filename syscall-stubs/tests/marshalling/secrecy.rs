//! Nothing leaves but what Linux reads, and nothing is written but what Linux writes.

use crate::mock::*;
use libc::*;
use proptest::prelude::*;
use ratel_syscalls::Call;
use std::ops::Range;

/// Sets the bytes that Linux reads, and returns the call and the ranges that Linux may write.
/// `junk` is for the registers and halves of registers that Linux ignores.
type Case = fn(&mut Mock, junk: u64) -> (Call, Vec<Range<u64>>);

const A: u64 = START;
const B: u64 = START + 0x200;
const C: u64 = START + 0x400;
const D: u64 = START + 0x600;

fn ranges(list: &[(u64, u64)]) -> Vec<Range<u64>> {
    list.iter().map(|&(start, len)| start..start + len).collect()
}

fn message(mock: &Mock) {
    mock.set(A, &B);
    mock.set(A + 8, &16_u32);
    mock.set(A + 16, &[A + 0x100, 2, C, 24]);
    mock.set(A + 0x100, &[D, 3, D + 16, 5]);
}

const MESSAGE_RESULTS: [(u64, u64); 7] =
    [(A + 8, 4), (A + 40, 12), (B, 16), (C, 24), (D, 3), (D + 16, 5), (A + 56, 4)];

const CASES: &[Case] = &[
    |_, junk| (call!(SYS_read, junk << 32 | 3, A, 9, junk, junk, junk), ranges(&[(A, 9)])),
    |_, junk| (call!(SYS_fcntl, 3, F_GETFL, junk), vec![]),
    |_, junk| (call!(SYS_ioctl, 3, FIOCLEX, junk), vec![]),
    |_, _| (call!(SYS_fstat, 3, A), ranges(&[(A, 144)])),
    |_, _| (call!(SYS_getdents64, 3, A, 48), ranges(&[(A, 48)])),
    |_, _| (call!(SYS_getcwd, A, 8), ranges(&[(A, 8)])),
    |_, _| (call!(SYS_getgroups, 0, A), vec![]),
    |_, _| (call!(SYS_getgroups, 3, A), ranges(&[(A, 12)])),
    |_, _| (call!(SYS_msgrcv, 1, A, 5), ranges(&[(A, 13)])),
    |_, _| (call!(SYS_wait4, -1, A, WNOHANG, B), ranges(&[(A, 4), (B, 144)])),
    |_, _| (call!(SYS_epoll_ctl, 3, EPOLL_CTL_DEL, 4, A), vec![]),
    |mock, _| {
        mock.set(A + 1, b"abc");
        (call!(SYS_write, 3, A + 1, 3), vec![])
    },
    |mock, junk| {
        mock.set(A, b"name\0");
        (call!(SYS_open, A, O_RDONLY, junk), vec![])
    },
    |mock, _| {
        mock.set(A, b"fifteen letters");
        (call!(SYS_prctl, PR_SET_NAME, A), vec![])
    },
    |mock, _| {
        mock.set(A, b"\x01\0path\0");
        (call!(SYS_connect, 3, A, 110), vec![])
    },
    |mock, _| {
        mock.set(A, &[F_WRLCK as i16, 0]);
        mock.set(A + 8, &[0_u64, 10]);
        (call!(SYS_fcntl, 3, F_GETLK, A), ranges(&[(A, 32)]))
    },
    |mock, _| {
        mock.set(A, b"lo\0");
        (call!(SYS_ioctl, 3, SIOCGIFMTU, A), ranges(&[(A, 40)]))
    },
    |mock, _| {
        mock.set(A, &80_u32);
        mock.set(A + 8, &B);
        (call!(SYS_ioctl, 3, SIOCGIFCONF, A), ranges(&[(A, 4), (B, 80)]))
    },
    |mock, _| {
        mock.set(A, &[0, 0, 9, 0, 0]);
        mock.set(A + 24, &2);
        (call!(SYS_ioctl, 3, FS_IOC_FIEMAP, A), ranges(&[(A + 16, 8), (A + 32, 112)]))
    },
    |mock, _| {
        mock.set(A, &[0_u64, 9, 1, 4, 0]);
        mock.set(A + 52, &0);
        (call!(SYS_ioctl, 3, FIDEDUPERANGE, A), ranges(&[(A + 40, 12)]))
    },
    |mock, _| {
        mock.set(A, &12);
        mock.set(B, b"\0");
        (call!(SYS_name_to_handle_at, 3, B, A, C), ranges(&[(A, 20), (C, 4)]))
    },
    |mock, _| {
        mock.set(A, &[C, 7]);
        mock.set(B, b"\0");
        (call!(SYS_getxattrat, 3, B, 0, B, A, 16), ranges(&[(C, 7)]))
    },
    |mock, _| {
        mock.set(A, &[24_u64, 1, 1]);
        (call!(SYS_statmount, A, B, 520), ranges(&[(B, 520)]))
    },
    |_, junk| (call!(SYS_keyctl, KEYCTL_READ, 1, A, 9, junk), ranges(&[(A, 9)])),
    |_, junk| (call!(SYS_semctl, 1, 0, GETALL, A, 3, junk), ranges(&[(A, 6)])),
    |mock, _| {
        mock.set(A, &1_u16);
        mock.set(A + 8, &B);
        mock.set(B, &6_u64);
        (call!(SYS_setsockopt, 3, SOL_SOCKET, SO_ATTACH_FILTER, A, 16), vec![])
    },
    |mock, _| {
        mock.set(A, &[7, 0, SIGALRM, SIGEV_SIGNAL]);
        (call!(SYS_timer_create, 0, A, B), ranges(&[(B, 4)]))
    },
    |mock, _| {
        mock.set(A, &[3_u16, 0, 0xffff]);
        (call!(SYS_poll, A, 1, 0), ranges(&[(A + 6, 2)]))
    },
    |mock, _| {
        mock.set(A, &0x18_u8);
        mock.set(B, &[1_u64, 0]);
        (call!(SYS_select, 8, A, 0, 0, B), ranges(&[(A, 8), (B, 16)]))
    },
    |mock, _| {
        mock.set(C, &5);
        (call!(SYS_recvfrom, 3, A, 4, MSG_TRUNC, B, C), ranges(&[(A, 4), (B, 5), (C, 4)]))
    },
    |mock, _| {
        mock.set(C, &6);
        (call!(SYS_getsockopt, 3, SOL_SOCKET, SO_PEERSEC, B, C), ranges(&[(B, 6), (C, 4)]))
    },
    |mock, _| {
        message(mock);
        mock.set(B, &[2_u8, 0, 0, 80, 127, 0, 0, 1]);
        mock.set(C, &[20, 0, SOL_SOCKET, SCM_RIGHTS, 4]);
        mock.set(D, b"abc");
        mock.set(D + 16, b"defgh");
        (call!(SYS_sendmsg, 3, A), vec![])
    },
    |mock, _| {
        message(mock);
        (call!(SYS_recvmsg, 3, A, MSG_TRUNC), ranges(&MESSAGE_RESULTS[..6]))
    },
    |mock, _| {
        message(mock);
        (call!(SYS_recvmmsg, 3, A, 1), ranges(&MESSAGE_RESULTS))
    },
];

/// What the host sees of a case when every other byte of the program is `secret`.
fn exposure(case: Case, secret: u8) -> (Vec<Call>, Vec<u8>) {
    let mut mock = Mock::with_host(|_, _| Ok(-i64::from(EINVAL)));
    mock.memory.borrow_mut().fill(secret);
    let (call, _) = case(&mut mock, u64::from_ne_bytes([secret; 8]));
    mock.errno(call);
    assert_eq!(mock.requests.len(), 1, "{call:x?} did not reach the host");
    (mock.requests, mock.buffer)
}

#[test]
fn the_host_sees_nothing_that_linux_would_not_read() {
    for (index, &case) in CASES.iter().enumerate() {
        assert!(exposure(case, 0x11) == exposure(case, 0xee), "case {index}");
    }
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn a_lying_host_writes_only_where_linux_may(
        case in 0..CASES.len(),
        changes in prop::collection::vec(
            (prop_oneof![4..8_u64, 4..48_u64], prop_oneof![4 => 0..50_u32, 1 => any::<u32>()]),
            0..4,
        ),
        result in prop_oneof![0..2_i64, -40..60_i64, any::<i64>()],
    ) {
        let mut mock = Mock::with_host(move |_, buffer| {
            changes.iter().for_each(|&(word, value)| poke(buffer, 4 * word, value));
            Ok(result)
        });
        mock.buffer[..256].fill(0);
        let (call, allowed) = CASES[case](&mut mock, 0);
        let _ = mock.run(call);
        for write in mock.written.borrow().iter() {
            let is_inside = |it: &Range<u64>| it.start <= write.start && write.end <= it.end;
            prop_assert!(allowed.iter().any(is_inside), "{write:x?}");
        }
    }
}
