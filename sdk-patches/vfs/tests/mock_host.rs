//! A new kind of file, which is all that is written here, gets the rest from this layer.
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

use linux_raw_sys::general::*;
use ratel_mock::{Mock, stops};
use ratel_platform::{Loader, Save, Saver, Stat};
use ratel_syscalls::{Action, Errno, rows};
use ratel_vfs::{Caller, Descriptor, File, HostCall, io};
use std::sync::Arc;
use zerocopy::IntoBytes;

const TEXT: &[u8] = b"words that stay inside";

struct Text;

impl Save for Text {
    fn save(&self, _: &mut Saver) {}

    fn load(_: &mut Loader) -> Self {
        Self
    }
}

impl File for Text {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(Stat::inside(1, S_IFREG | 0o444, TEXT.len() as u64))
    }

    fn read_at(
        &self,
        _: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        Ok(io::part_of(TEXT, at, length))
    }
}

fn open(mock: &Mock, file: Arc<Text>, flags: u32) -> u64 {
    HostCall::new(mock.task.caller()).open_inside(file, b"/text", flags).unwrap()
}

#[test]
fn two_methods_give_reading_vectors_positions_and_copies() {
    let mock = Mock::plain();
    let (fd, buffer) = (open(&mock, Arc::new(Text), O_RDONLY), mock.put([0; 64]));
    let copy = mock.call(__NR_dup, &[fd]).unwrap();
    assert_eq!(mock.call(__NR_read, &[fd, buffer, 6]), Ok(6));
    let vector = mock.put([buffer + 6, 2, buffer + 8, 3].as_bytes());
    assert_eq!(mock.call(__NR_readv, &[copy, vector, 2]), Ok(5));
    assert_eq!(mock.get(buffer, 11), TEXT[..11]);
    assert_eq!(mock.call(__NR_lseek, &[fd, -6i64 as u64, SEEK_END.into()]), Ok(16));
    assert_eq!(mock.call(__NR_sendfile, &[1, fd, 0, 100]), Ok(6));
    assert!(mock.host.has_seen("inside") && !mock.host.has_seen("words"));
}

#[test]
fn flags_and_buffers_are_checked_before_the_file_is_asked() {
    let mock = Mock::plain();
    let [fd, path_only] = [O_RDONLY, O_PATH].map(|flags| open(&mock, Arc::new(Text), flags));
    let buffer = mock.put([0; 256]);
    assert_eq!(mock.call(__NR_write, &[fd, buffer, 1]), Err(Errno::EBADF));
    assert_eq!(mock.call(__NR_read, &[path_only, buffer, 1]), Err(Errno::EBADF));
    assert_eq!(mock.call(__NR_fstat, &[path_only, buffer]), Ok(0));
    assert_eq!(mock.call(__NR_read, &[fd, 8, 1]), Err(Errno::EFAULT));
    assert_eq!(mock.call(__NR_readv, &[fd, buffer, 1025]), Err(Errno::EINVAL));
    assert_eq!(
        mock.call(__NR_readv, &[fd, mock.put([buffer, u64::MAX].as_bytes()), 1]),
        Err(Errno::EINVAL)
    );
    assert_eq!(mock.call(__NR_pread64, &[fd, buffer, 1, u64::MAX]), Err(Errno::EINVAL));
}

#[test]
fn a_file_is_dropped_with_its_last_descriptor() {
    let (mock, file) = (Mock::plain(), Arc::new(Text));
    let fd = open(&mock, file.clone(), O_RDONLY);
    let copy = mock.call(__NR_dup, &[fd]).unwrap();
    for (fd, holders) in [(fd, 2), (copy, 1)] {
        assert_eq!(mock.call(__NR_close, &[fd]), Ok(0));
        assert_eq!(Arc::strong_count(&file), holders);
    }
}

#[test]
fn the_host_cannot_give_out_a_descriptor_that_is_open() {
    let mock = Mock::plain();
    let fd = open(&mock, Arc::new(Text), O_RDONLY);
    mock.host.lie(fd as i64);
    assert!(stops(|| mock.call(__NR_dup, &[0])).unwrap().contains("open already"));
}

/// Each call is made with the file as each of its descriptors in turn, and the host's as the
/// others.
#[test]
fn no_call_takes_a_placeholder_to_the_host_unless_it_moves_no_bytes() {
    const HARMLESS: [&str; 17] = [
        "close",
        "dup",
        "dup2",
        "dup3",
        "epoll_ctl",
        "fadvise64",
        "fanotify_mark",
        "fcntl",
        "flock",
        "fstatfs",
        "inotify_add_watch",
        "kcmp",
        "open_by_handle_at",
        "readahead",
        "sync_file_range",
        "syncfs",
        "fstat",
    ];
    const FD: u64 = 3;
    let mut tried = 0;
    for row in rows().iter().filter(|row| row.action == Action::Forward) {
        for place in 0..6 {
            let mut args = [1; 6];
            args[place] = FD;
            let call = ratel_platform::call_of(row.number as u32, &args);
            if !row.descriptors(&call).any(|fd| fd == FD as i32) {
                continue;
            }
            let mock = Mock::plain();
            assert_eq!(open(&mock, Arc::new(Text), O_RDWR), FD);
            let buffer = mock.put([0; 256]);
            let is_descriptor = |at: usize| {
                let mut probe = call;
                probe.args[at] = 77;
                row.descriptors(&probe).any(|fd| fd == 77)
            };
            let args = std::array::from_fn::<_, 6, _>(|at| match at {
                _ if is_descriptor(at) => args[at],
                1 => buffer,
                _ => 0,
            });
            mock.host.take_requests();
            // The mock answers 0 to most calls, which for some is a lie.
            stops(|| mock.call(row.number as u32, &args));
            let mut made = mock.host.take_syscalls().into_iter();
            let reached = made.any(|words| words[0] == call.number && words[1 + place] == FD);
            assert!(!reached || HARMLESS.contains(&row.name), "{} {place}", row.name);
            tried += 1;
        }
    }
    assert!(tried > 80, "{tried}");
}
