//! Requests that the enclave half would never make. None of them is given to Linux.

use crate::mock::{numbers::*, *};
use proptest::prelude::*;
use ratel_syscalls::host::{self, Descriptor};
use ratel_syscalls::{Call, Errno, rows};

const SIZE: u64 = 2 * PAGE;

fn word() -> impl Strategy<Value = u64> {
    any::<u64>().prop_map(|random| match (random % 16, random / 16) {
        (0..6, rest) => rest % 3,
        (6..12, rest) => 8 * (rest % 32),
        (12..14, rest) => SIZE + 8 - rest % 300,
        (14, rest) => (rest % 300).wrapping_neg(),
        _ => random,
    })
}

/// Reads the host's own copy of a structure, as Linux would. `None` on page zero.
fn follow<T: Copy>(pointer: u64, index: u64) -> Option<T> {
    // SAFETY: callers pass a pointer from a live `Resolved`, which owns at least `index + 1`
    // aligned elements there.
    (pointer >= PAGE).then(|| unsafe { (pointer as *const T).add(index as usize).read() })
}

fn pieces(vector: u64, count: u64) -> Vec<[u64; 2]> {
    (0..count).map_while(|index| follow(vector, index)).collect()
}

fn messages(headers: u64, count: u64) -> Vec<[u64; 2]> {
    (0..count)
        .map_while(|index| follow::<[u64; 8]>(headers, index))
        .flat_map(|it| [vec![[it[0], int(it[1])], [it[4], it[5]]], pieces(it[2], it[3])].concat())
        .collect()
}

fn int(register: u64) -> u64 {
    register & 0xffff_ffff
}

/// A call, the arguments that it needs fixed, and the ranges that Linux would touch.
type Case = (i64, &'static [(usize, u64)], fn([u64; 6]) -> Vec<[u64; 2]>);

const CASES: &[Case] = &[
    (SYS_read, &[], |a| vec![[a[1], a[2]]]),
    (SYS_stat, &[], |a| vec![[a[1], 144]]),
    (SYS_poll, &[], |a| vec![[a[0], int(a[1]) * 8]]),
    (SYS_select, &[], |a| vec![[a[2], int(a[0]).div_ceil(8)], [a[4], 16]]),
    (SYS_pselect6, &[], |a| vec![[a[5], u64::MAX]]),
    (SYS_epoll_wait, &[], |a| vec![[a[1], int(a[2]) * 12]]),
    (SYS_msgrcv, &[], |a| vec![[a[1], a[2].saturating_add(8)]]),
    (SYS_writev, &[], |a| pieces(a[1], a[2])),
    (SYS_recvmsg, &[], |a| messages(a[1], 1)),
    (SYS_recvmmsg, &[], |a| messages(a[1], a[2])),
    (SYS_sendmsg, &[], |a| follow(a[1], 0).map_or(vec![], |it: [u64; 4]| pieces(it[2], it[3]))),
    (SYS_accept, &[], |a| vec![[a[1], follow::<u32>(a[2], 0).map_or(u64::MAX, u64::from)]]),
    (SYS_ioctl, &[(1, SIOCGIFCONF)], |a| {
        pieces(a[2], 1).iter().map(|it| [it[1], int(it[0])]).collect()
    }),
    (SYS_getxattrat, &[(5, 16)], |a| {
        pieces(a[4], 1).iter().map(|it| [it[0], int(it[1])]).collect()
    }),
    (SYS_vmsplice, &[], |a| pieces(a[1], a[2])),
    (SYS_listmount, &[], |a| vec![[a[1], a[2].saturating_mul(8)]]),
    (SYS_keyctl, &[(0, KEYCTL_READ as u64)], |a| vec![[a[2], a[3]]]),
    (SYS_setsockopt, &[(1, 1), (2, SO_ATTACH_FILTER as u64), (4, 16)], |a| {
        pieces(a[3], 1).iter().map(|it| [it[1], (it[0] & 0xffff) * 8]).collect()
    }),
];

fn buffer_of(words: [u64; 32]) -> Vec<u8> {
    let mut buffer = vec![0; SIZE as usize];
    poke(&mut buffer, 0, words);
    buffer
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn every_pointer_stays_in_the_buffer(
        case in 0..CASES.len(),
        mut args in prop::array::uniform6(word()),
        words in prop::array::uniform32(word()),
    ) {
        let (number, fixed, touched) = CASES[case];
        fixed.iter().for_each(|&(at, value)| args[at] = value);
        let mut buffer = buffer_of(words);
        let start = buffer.as_ptr() as u64;
        if let Ok(resolved) = host::resolve(&Call { number: number as u64, args }, &mut buffer) {
            // The enclave may change the buffer once it has been checked.
            buffer.fill(0x7f);
            for [pointer, len] in touched(resolved.call().args) {
                let is_inside = pointer >= start && pointer.saturating_add(len) <= start + SIZE;
                prop_assert!(is_inside || pointer < 16, "{pointer:#x} + {len:#x}");
            }
        }
    }

    #[test]
    fn no_request_causes_a_panic_or_changes_its_number(
        row in 0..rows().len(),
        args in prop::array::uniform6(word()),
        words in prop::array::uniform32(word()),
    ) {
        let (row, mut buffer) = (&rows()[row], buffer_of(words));
        if let Ok(resolved) = host::resolve(&Call { number: row.number, args }, &mut buffer) {
            prop_assert!(row.reaches_host() && resolved.call().number == row.number);
            resolved.finish(&mut buffer);
        }
    }
}

#[test]
fn the_host_refuses_hidden_pointers_itself() {
    let mut buffer = vec![0; SIZE as usize];
    // Its cookie would end beyond the buffer.
    poke(&mut buffer, 16, [SIZE as i32 - 8, 0, 0, SIGEV_THREAD]);
    for (request, errno) in [
        (call!(SYS_mq_notify, 3, 16), Errno::EFAULT),
        (call!(SYS_ioctl, 3, SIOCETHTOOL, 16), Errno::EOPNOTSUPP),
        (call!(SYS_semctl, 1, 0, GETALL, 16, 1), Errno::EFAULT),
        (call!(SYS_setxattrat, 3, 0, 0, 0, 16, 24), Errno::EINVAL),
        (call!(SYS_prctl, PR_SET_SECCOMP, 2, 16), Errno::EINVAL),
        (call!(SYS_setsockopt, 3, SOL_SOCKET, SO_ATTACH_FILTER, 16, 32), Errno::EINVAL),
        (call!(SYS_mprotect, 0, 4096, 7), Errno::ENOSYS),
    ] {
        assert_eq!(host::resolve(&request, &mut buffer).err(), Some(errno));
    }
}

#[test]
fn the_count_in_a_header_is_read_once() {
    let mut buffer = vec![0; SIZE as usize];
    let request = call!(SYS_ioctl, 3, FS_IOC_FIEMAP, 16);
    poke(&mut buffer, 16 + 24, 2);
    let resolved = host::resolve(&request, &mut buffer).unwrap();
    poke(&mut buffer, 16 + 24, 1000);
    assert_eq!(follow::<u32>(resolved.call().args[2], 6), Some(2));
    assert_eq!(resolved.extent(), 16 + 32 + 2 * 56);
    assert_eq!(host::resolve(&request, &mut buffer).err(), Some(Errno::EFAULT));
}

#[test]
fn names_and_descriptors_are_those_of_a_copy() {
    let mut buffer = vec![0; SIZE as usize];
    let name = u64::from_le_bytes(*b"/a/file\0");
    poke(&mut buffer, 16, name);
    let opening = host::resolve(&call!(SYS_openat, 7, 16), &mut buffer).unwrap();

    // A header with the same bytes as its address, and with SCM_RIGHTS for 8 and 9.
    poke(&mut buffer, 64, [16, 8, 0, 0, 128, 24, 0_u64]);
    poke(&mut buffer, 128, [24, 1 << 32 | 1, 9 << 32 | 8_u64]);
    let sending = host::resolve(&call!(SYS_sendmsg, 3, 64), &mut buffer).unwrap();
    let cloning = host::resolve(&call!(SYS_ioctl, 3, FICLONERANGE, 144), &mut buffer).unwrap();
    buffer.fill(0x7f);

    assert_eq!(opening.descriptors(), [Descriptor::Named(7)]);
    assert_eq!(follow(opening.call().args[1], 0), Some(name));
    assert_eq!(sending.descriptors(), [3, 8, 9].map(Descriptor::Used));
    let header: [u64; 7] = follow(sending.call().args[1], 0).unwrap();
    assert_eq!([follow(header[0], 0), follow(header[4], 2)], [Some(name), Some(9 << 32 | 8)]);
    assert_eq!(cloning.descriptors(), [3, 8].map(Descriptor::Used));
    assert_eq!(follow(cloning.call().args[2], 0), Some(8_u32));
}
