use crate::mock::*;
use libc::*;
use ratel_syscalls::{Call, trace};

#[test]
fn calls_read_as_in_strace() {
    let mut mock = Mock::with_host(linux);
    let path = mock.place(b"/etc/a path that is longer than thirty-two bytes\0");
    let data = mock.place(b"one\n\"two\"\x01 and a good deal more than is shown");
    let pieces = mock.place(&[data, 3, data + 4, 5]);
    let inet = mock.place(&[2_u8, 0, 0, 80, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
    let pair = mock.place(&[5, 6]);
    let check =
        |call: Call, result, line: &str| assert_eq!(trace::call(&mock, &call, result), line);

    check(
        call!(SYS_openat, AT_FDCWD, path, O_CLOEXEC, 0o777),
        Some(-2),
        r#"openat(AT_FDCWD, "/etc/a path that is longer than thirty-two bytes", O_RDONLY|O_CLOEXEC) = -1 ENOENT"#,
    );
    check(
        call!(SYS_open, 0, O_RDWR | O_CREAT, 0o644),
        None,
        "open(NULL, O_RDWR|O_CREAT, 0644) = ?",
    );
    check(
        call!(SYS_write, 1, data, 40),
        Some(40),
        r#"write(1, "one\n\"two\"\x01 and a good deal more "..., 40) = 40"#,
    );
    check(call!(SYS_read, 0, data, 40), Some(3), r#"read(0, "one", 40) = 3"#);
    check(call!(SYS_read, 0, START, 40), Some(-11), "read(0, 0x100000, 40) = -1 EAGAIN");
    check(call!(SYS_write, 1, 8, 1), Some(-14), "write(1, 0x8, 1) = -1 EFAULT");
    check(call!(SYS_readv, 0, pieces, 2), Some(5), r#"readv(0, ["one", "\"t"], 2) = 5"#);
    check(call!(SYS_connect, 3, inet, 16), Some(0), "connect(3, {AF_INET, 127.0.0.1:80}, 16) = 0");
    check(call!(SYS_pipe2, pair, O_CLOEXEC), Some(0), "pipe2([5, 6], O_CLOEXEC) = 0");
    check(call!(SYS_fcntl, 3, F_GETFD, 77), Some(1), "fcntl(3, F_GETFD) = 1");
    check(
        call!(SYS_mmap, 0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1),
        Some(0x7000),
        "mmap(0, 4096, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7000",
    );
    check(call!(SYS_io_uring_setup, 1), Some(-38), "io_uring_setup(...) = -1 ENOSYS");
    check(
        Call { number: 999, args: [16; 6] },
        None,
        "syscall_999(0x10, 0x10, 0x10, 0x10, 0x10, 0x10) = ?",
    );
}
