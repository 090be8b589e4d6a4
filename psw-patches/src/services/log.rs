//! The enclave's messages for the user, and its last one.

use super::profile::symbols;
use super::{Ocall, abort};
use crate::os::{area::Area, errno};
use ratel_abi::ocall::Op;
use std::io;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut area, op, args: [first, second, third, ..], .. } = *ocall;
    match op {
        Op::Abort if third == 1 => abort::end_run(host, &text(area, second)?),
        Op::Abort => abort::end_process(host, first as u8, &text(area, second)?),
        Op::Log => host.hidden.say(&text(area, first)?),
        Op::LogPlace => {
            let both = area.service(first.saturating_add(second))?.to_vec();
            let (text, path) = both.split_at(first as usize);
            let place =
                symbols::describe(host.hidden, &host.surroundings.base_directory, path, third);
            host.hidden.say(&(String::from_utf8_lossy(text).into_owned() + &place));
        }
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

fn text(area: &mut Area, length: u64) -> io::Result<String> {
    let copy = area.service(length)?.to_vec();
    Ok(String::from_utf8_lossy(&copy).into_owned())
}
