//! Changes the enclave's pages, which takes the SGX driver.

use super::{Context, Host};
use crate::os::errno;
use ratel_abi::ocall::{AddTcs, Protect, Remove, Restrict, Retype};
use ratel_driver::costs::Cost;
use ratel_sgx_arch::{PAGE_SIZE, secinfo};
use std::io;
use std::ops::Range;

pub fn protect(cx: &mut Context, Protect { start, size, prot }: Protect) -> io::Result<()> {
    cx.host.runner()?.enclave.protect(in_enclave(cx.host, start, size)?, prot as i32)
}

pub fn restrict(cx: &mut Context, Restrict { start, size, rights }: Restrict) -> io::Result<()> {
    cx.host.totals.add(Cost::PagesNarrowed, size / PAGE_SIZE);
    cx.host.runner()?.enclave.restrict_permissions(in_enclave(cx.host, start, size)?, rights)
}

pub fn retype(cx: &mut Context, Retype { start, size, page_type }: Retype) -> io::Result<()> {
    let (enclave, range) = (&cx.host.runner()?.enclave, in_enclave(cx.host, start, size)?);
    enclave.modify_types(range.clone(), page_type)?;
    if page_type == secinfo::TCS {
        enclave.protect(range, libc::PROT_READ | libc::PROT_WRITE)?;
    }
    Ok(())
}

pub fn remove(cx: &mut Context, Remove { start, size }: Remove) -> io::Result<()> {
    cx.host.totals.add(Cost::PagesRemoved, size / PAGE_SIZE);
    cx.host.runner()?.enclave.remove_pages(in_enclave(cx.host, start, size)?)
}

pub fn add_tcs(cx: &mut Context, AddTcs { address }: AddTcs) -> io::Result<()> {
    cx.host.runner().map(|runner| runner.tcs_pool.give(address))
}

fn in_enclave(host: &Host, start: u64, size: u64) -> io::Result<Range<u64>> {
    match start.checked_add(size) {
        Some(end) if end <= host.image.config.enclave_size => Ok(start..end),
        _ => errno(libc::EINVAL),
    }
}
