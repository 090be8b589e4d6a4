//! Changes the enclave's pages, which takes the SGX driver.

use super::{Host, Ocall};
use crate::os::errno;
use ratel_abi::ocall::Op;
use ratel_sgx_arch::secinfo;
use std::io;
use std::ops::Range;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, op, args: [first, second, third, ..], .. } = *ocall;
    let enclave = &host.runner()?.enclave;
    match op {
        Op::Protect => enclave.protect(in_enclave(host, first, second)?, third as i32)?,
        Op::Restrict => enclave.restrict_permissions(in_enclave(host, first, second)?, third)?,
        Op::Retype => {
            let range = in_enclave(host, first, second)?;
            enclave.modify_types(range.clone(), third)?;
            if third == secinfo::TCS {
                enclave.protect(range, libc::PROT_READ | libc::PROT_WRITE)?;
            }
        }
        Op::Remove => enclave.remove_pages(in_enclave(host, first, second)?)?,
        Op::AddTcs => host.runner()?.tcs_pool.give(first),
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

fn in_enclave(host: &Host, start: u64, size: u64) -> io::Result<Range<u64>> {
    match start.checked_add(size) {
        Some(end) if end <= host.image.config.enclave_size => Ok(start..end),
        _ => errno(libc::EINVAL),
    }
}
