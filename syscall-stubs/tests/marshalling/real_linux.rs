//! Round trips through both halves to the running kernel.

use crate::mock::*;
use libc::*;
use proptest::prelude::*;
use ratel_syscalls::{Errno, Failure, Interruption};

fn file(mock: &mut Mock) -> u64 {
    let name = mock.place(b"test\0");
    mock.ok(call!(SYS_memfd_create, name))
}

fn socket_pair(mock: &mut Mock, kind: i32) -> [i32; 2] {
    let ends = mock.room(8);
    mock.ok(call!(SYS_socketpair, AF_UNIX, kind | SOCK_NONBLOCK, 0, ends));
    mock.value(ends)
}

fn close_all(mut mock: Mock) {
    for fd in mock.open.clone() {
        mock.ok(call!(SYS_close, fd));
    }
    assert!(mock.open.is_empty());
}

#[test]
fn a_signal_on_the_way_out_ends_a_wait_unless_a_descriptor_is_ready() {
    let mut mock = Mock::on_linux();
    let [near, far] = socket_pair(&mut mock, SOCK_STREAM);
    let (epoll, interest) = (mock.ok(call!(SYS_epoll_create1, 0)), mock.place(&[EPOLLIN, 0, 0]));
    mock.ok(call!(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, near, interest));
    let (list, events) = (mock.place(&[near, POLLIN.into()]), mock.room(12));
    let mut bits = [0u64; 16];
    bits[near as usize / 64] = 1 << (near % 64);
    let set = mock.place(&bits);
    let signalled = |mock: &mut Mock, call| {
        let mut signal = Some(Err(Interruption::NotBegun));
        mock.host = Box::new(move |request, buffer| {
            signal.take().unwrap_or_else(|| linux(request, buffer))
        });
        mock.run(call)
    };
    let waits = [
        call!(SYS_poll, list, 1, -1),
        call!(SYS_ppoll, list, 1, 0, 0, 0),
        call!(SYS_select, near + 1, set, 0, 0, 0),
        call!(SYS_pselect6, near + 1, set, 0, 0, 0, 0),
        call!(SYS_epoll_wait, epoll, events, 1, -1),
        call!(SYS_epoll_pwait, epoll, events, 1, -1, 0, 0),
    ];
    for wait in waits {
        assert!(
            matches!(signalled(&mut mock, wait), Err(Failure::Errno(Errno::EINTR))),
            "{wait:?}"
        );
    }
    let look = signalled(&mut mock, call!(SYS_epoll_wait, epoll, events, 1, 0));
    assert!(matches!(look, Err(Failure::Interrupted(Interruption::NotBegun))));

    mock.ok(call!(SYS_write, far, events, 1));
    for wait in waits {
        assert!(matches!(signalled(&mut mock, wait), Ok(1)), "{wait:?}");
    }
    close_all(mock);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn vectors_carry_the_same_bytes_however_they_are_cut(
        pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..600), 0..20),
        sizes in prop::collection::vec(0..600_u64, 0..20),
    ) {
        let mut mock = Mock::on_linux();
        let fd = file(&mut mock);
        let from: Vec<_> = pieces.iter().map(|it| [mock.place(&it[..]), it.len() as u64]).collect();
        let into: Vec<_> = sizes.iter().map(|&len| [mock.room(len), len]).collect();
        let (from_at, into_at) = (mock.place(&from[..]), mock.place(&into[..]));
        let mut sent = pieces.concat();
        prop_assert_eq!(mock.ok(call!(SYS_writev, fd, from_at, from.len())), sent.len() as u64);

        let room = sent.len().min(sizes.iter().sum::<u64>() as usize);
        prop_assert_eq!(mock.ok(call!(SYS_preadv, fd, into_at, into.len(), 0)), room as u64);
        let got: Vec<_> = into.iter().flat_map(|&[at, len]| mock.bytes(at, len)).collect();
        sent.resize(got.len(), 0);
        prop_assert_eq!(got, sent);
        close_all(mock);
    }
}

#[test]
fn a_bad_page_means_what_it_means_to_linux() {
    let mut mock = Mock::on_linux();
    let fd = file(&mut mock);
    assert_eq!(mock.ok(call!(SYS_read, fd, END, 10)), 0, "nothing to read, so no fault");
    assert_eq!(mock.errno(call!(SYS_write, fd, END, 10)), Errno::EFAULT);
    assert_eq!(mock.ok(call!(SYS_write, fd, READ_ONLY, 2 * PAGE)), PAGE);
    assert_eq!(mock.ok(call!(SYS_pread64, fd, READ_ONLY - 100, PAGE, 0)), 100);
    assert_eq!(mock.errno(call!(SYS_pread64, fd, READ_ONLY, 1, 0)), Errno::EFAULT);
    assert_eq!(mock.errno(call!(SYS_pread64, fd, START, -1, 0)), Errno::EFAULT);

    let [near, far] = socket_pair(&mut mock, SOCK_DGRAM);
    assert_eq!(mock.errno(call!(SYS_write, near, END - 4, 8)), Errno::EFAULT);
    assert_eq!(mock.errno(call!(SYS_read, far, START, 8)), Errno::EAGAIN, "no half of a datagram");
    assert_eq!(mock.errno(call!(SYS_pipe, READ_ONLY)), Errno::EFAULT);
    assert_eq!(mock.open.len(), 3);
    close_all(mock);
}

#[test]
fn a_message_carries_a_descriptor() {
    let mut mock = Mock::on_linux();
    let (fd, [near, far]) = (file(&mut mock), socket_pair(&mut mock, SOCK_DGRAM));
    let (text, room, control) = (mock.place(b"hello"), mock.room(3), mock.room(64));
    let rights = mock.place(&[20, 0, SOL_SOCKET, SCM_RIGHTS, fd as i32, 0]);
    let (from, into) = (mock.place(&[text, 5]), mock.place(&[room, 3]));
    let sent = mock.place(&[0, 0, from, 1, rights, 24, 0]);
    let received = mock.place(&[0, 0, into, 1, control, 64, 0]);

    assert_eq!(mock.ok(call!(SYS_sendmsg, near, sent)), 5);
    assert_eq!(mock.ok(call!(SYS_recvmsg, far, received, MSG_TRUNC)), 5);
    assert_eq!(mock.bytes(room, 4), b"hel\0");
    assert_eq!(mock.value::<[u64; 7]>(received), [0, 0, into, 1, control, 24, MSG_TRUNC as u64]);
    let copy: i32 = mock.value(control + 16);
    assert_eq!(mock.ok(call!(SYS_write, copy, text, 5)), 5);
    assert_eq!(mock.ok(call!(SYS_lseek, fd, 0, SEEK_CUR)), 5);

    mock.set(rights + 16, &1);
    assert_eq!(mock.errno(call!(SYS_sendmsg, near, sent)), Errno::EBADF, "open, but not ours");
    close_all(mock);
}

#[test]
fn the_three_ways_to_poll_agree() {
    let mut mock = Mock::on_linux();
    let [near, far] = socket_pair(&mut mock, SOCK_STREAM);
    mock.ok(call!(SYS_write, near, START, 1));
    let (zero, mask) = (mock.place(&[0_u64; 2]), mock.place(&0x42_u64));

    let entries = mock.place(&[near, 1, far, 1, -1, 1, 1, 1]);
    assert_eq!(mock.ok(call!(SYS_ppoll, entries, 4, zero, mask, 8)), 2);
    assert_eq!(mock.value::<[i32; 8]>(entries), [near, 1, far, 0x1_0001, -1, 1, 1, 0x20_0001]);
    assert_eq!((mock.mask, mock.requests.last().unwrap().args[3]), (Some(0x42), 0));

    let set_of = |fds: &[i32]| {
        let mut words = [0_u64; 16];
        fds.iter().for_each(|&fd| words[fd as usize / 64] |= 1 << (fd % 64));
        words
    };
    let set = mock.place(&set_of(&[near, far]));
    assert_eq!(mock.ok(call!(SYS_select, 1 << 20, set, 0, 0, zero)), 1);
    assert_eq!(mock.value::<[u64; 16]>(set), set_of(&[far]));

    let epoll = mock.ok(call!(SYS_epoll_create1, 0));
    let (event, events) = (mock.place(&[EPOLLIN, 7, 9]), mock.room(24));
    mock.ok(call!(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, far, event));
    assert_eq!(mock.errno(call!(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, far, event)), Errno::EEXIST);
    assert_eq!(mock.ok(call!(SYS_epoll_wait, epoll, events, 2, 0)), 1);
    assert_eq!(mock.value::<[i32; 3]>(events), [EPOLLIN, 7, 9]);
    close_all(mock);
}

#[test]
fn both_kinds_of_directory_entry_pass_their_checks() {
    let mut mock = Mock::on_linux();
    let path = mock.place(concat!(env!("CARGO_MANIFEST_DIR"), "\0").as_bytes());
    let fd = mock.ok(call!(SYS_openat, 12345, path, O_DIRECTORY));
    let room = mock.room(PAGE);
    for call in [call!(SYS_getdents64, fd, room, PAGE), call!(SYS_getdents, fd, room, PAGE)] {
        mock.ok(call!(SYS_lseek, fd, 0, SEEK_SET));
        let len = mock.ok(call);
        assert!(mock.bytes(room, len).windows(11).any(|name| name == b"Cargo.toml\0"));
    }
    close_all(mock);
}

#[test]
fn lengths_come_back_through_their_pointers() {
    let mut mock = Mock::on_linux();
    let fd = mock.ok(call!(SYS_socket, AF_INET, SOCK_DGRAM));
    let (value, len) = (mock.room(16), mock.place(&3));
    mock.ok(call!(SYS_getsockname, fd, value, len));
    assert_eq!((mock.value(len), mock.written.borrow()[0].clone()), (16, value..value + 3));
    mock.ok(call!(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, value, len));
    assert_eq!((mock.value(len), mock.value(value)), (4, SOCK_DGRAM));

    let room = mock.room(40);
    let list = mock.place(&[79, room]);
    mock.ok(call!(SYS_ioctl, fd, SIOCGIFCONF, list));
    assert_eq!((mock.value(list), mock.bytes(room, 3)), ([40, room], b"lo\0".to_vec()));
    close_all(mock);
}
