//! `--jail`: the enclave lives in a process of its own, which can do next to nothing. The process
//! that the user started is its broker, and has a thread for each of its threads.

mod broker;
mod filter;
mod jailed;
mod usage;

pub use broker::{Broker, map_for_both};

use crate::os::error::{Error, SPACE, failed};
use crate::os::jail_queue::InterruptRequests;
use crate::os::{buffer_pool::BufferPool, death_watch, ocall_buffer::OcallBuffer, process};
use crate::services::RunConfig;
use ratel_abi::messages::Start;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

pub const HELP: &str = "--jail needs seccomp filters, one more process and four more descriptors";

/// The calling thread must be the process's only one.
pub fn begin(
    run_config: &'static RunConfig,
    start: &Start,
    device: OwnedFd,
) -> Result<(Broker, OcallBuffer), Error> {
    let pool =
        BufferPool::reserve().map_err(failed("reserve the jail's parameter buffers", SPACE))?;
    let mut buffer = OcallBuffer::from_pool(pool).expect("the pool is full");
    buffer.leave_start_message(start);

    let pair = || run_config.hidden.open(|| UnixStream::pair().map(<[_; 2]>::from));
    let forked =
        pair().and_then(|watch_socket| Ok((watch_socket, pair()?, process::fork_hidden()?)));
    let ([watch_socket, jails_watch_socket], [fd_socket, jails_fd_socket], jail) =
        forked.map_err(failed("start the jail", HELP))?;
    let Some(jail) = jail else {
        jailed::main(
            run_config,
            pool,
            buffer.extent()[0],
            start,
            device,
            [jails_watch_socket, jails_fd_socket],
        )
    };
    pool.keep_from_children();
    Ok((Broker::new(pool, jail, [watch_socket, fd_socket]), buffer))
}

/// In a broker's forked child.
pub fn leave_to_parent() {
    InterruptRequests::connect(None);
    death_watch::leave_to_parent();
}
