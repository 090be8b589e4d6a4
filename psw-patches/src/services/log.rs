//! The enclave's messages for the user, and its last one.

use super::profile::symbols;
use super::{Ocall, abort};
use crate::os::{errno, ocall_buffer::OcallBuffer};
use ratel_abi::ocall::Op;
use std::io;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut buffer, op, args: [first, second, third, ..], .. } = *ocall;
    match op {
        Op::Abort if third == 1 => abort::end_run(host, &text(buffer, second)?),
        Op::Abort => abort::end_process(host, first as u8, &text(buffer, second)?),
        Op::Log => host.hidden.say(&text(buffer, first)?),
        Op::LogPlace => {
            let both = buffer.service(first.saturating_add(second))?.to_vec();
            let (text, path) = both.split_at(first as usize);
            let place =
                symbols::describe(host.hidden, &host.image_settings.base_directory, path, third);
            host.hidden.say(&(String::from_utf8_lossy(text).into_owned() + &place));
        }
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

fn text(buffer: &mut OcallBuffer, length: u64) -> io::Result<String> {
    let copy = buffer.service(length)?.to_vec();
    Ok(String::from_utf8_lossy(&copy).into_owned())
}
