//! `--jail`: the enclave lives in a process of its own, which can do next to nothing. The process
//! that the user started is its broker, and has a twin for each of its threads.

mod broker;
mod cell;
mod filter;
mod usage;

pub use broker::{Broker, map_for_both};

use crate::os::door::Bell;
use crate::os::error::{Error, SPACE, failed};
use crate::os::{area::Area, lifeline, pool::Pool, process};
use crate::services::Lineage;
use ratel_abi::messages::Start;
use std::os::unix::net::UnixStream;

pub const HELP: &str = "--jail needs seccomp filters, one more process and four more descriptors";

/// The calling thread must be the process's only one.
pub fn begin(lineage: &'static Lineage, start: &Start) -> Result<(Broker, Area), Error> {
    let pool = Pool::reserve().map_err(failed("reserve the jail's parameter buffers", SPACE))?;
    let mut area = Area::from_pool(pool).expect("the pool is full");
    area.leave_start_message(start);

    let pair = || lineage.hidden.open(|| UnixStream::pair().map(<[_; 2]>::from));
    let forked = pair().and_then(|lifeline| Ok((lifeline, pair()?, process::fork_unseen()?)));
    let ([lifeline, jails_lifeline], [post, jails_post], jail) =
        forked.map_err(failed("start the jail", HELP))?;
    let Some(jail) = jail else {
        cell::live(lineage, pool, area.extent()[0], start, [jails_lifeline, jails_post])
    };
    pool.keep_from_children();
    Ok((Broker::new(pool, jail, [lifeline, post]), area))
}

/// In a broker's forked child.
pub fn leave_to_parent() {
    Bell::connect(None);
    lifeline::leave_to_parent();
}
