//! The errno of a `getsockopt` that is not forwarded. On Linux it depends on the socket's family.

use linux_raw_sys::net::{AF_INET, AF_UNIX, SO_DOMAIN, SO_PROTOCOL, SOL_IP, SOL_SOCKET};
use ratel_platform::Host;
use ratel_syscalls::{Call, Errno, Failure};

pub fn refine(host: &Host, call: &Call, failure: Failure) -> Failure {
    let Failure::Unsupported { errno: Errno::ENOPROTOOPT, what } = failure else { return failure };
    let (fd, level) = (call.args[0] as i32, call.args[1] as u32);
    let ask = |option| host.socket_option(fd, option);
    let errno = match ask(SO_DOMAIN) {
        Err(errno) => return errno.into(),
        _ if level == SOL_SOCKET => Errno::ENOPROTOOPT,
        Ok(AF_UNIX) => Errno::EOPNOTSUPP,
        Ok(AF_INET) if level != SOL_IP && ask(SO_PROTOCOL) != Ok(level) => Errno::EOPNOTSUPP,
        Ok(_) => Errno::ENOPROTOOPT,
    };
    Failure::Unsupported { errno, what }
}
