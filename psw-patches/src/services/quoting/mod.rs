//! Has an enclave's report made into a quote: by `aesmd`, or by a platform that needs none.

mod aesmd;

use super::{Ocall, RunConfig};
use crate::os::{errno, ocall_buffer::OcallBuffer};
use aesmd::Aesmd;
use ratel_abi::ocall::{Op, REPORT_SIZE};
use ratel_driver::{Finding, QuotingEnclave};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

const USUAL_SOCKET: &str = "/var/run/aesmd/aesm.socket";

pub fn finding() -> Finding {
    Finding::new(
        "aesmd",
        "the socket of aesmd, which only quotes need",
        Path::new(USUAL_SOCKET).metadata().is_ok_and(|found| found.file_type().is_socket()),
        &format!(
            "install Intel's sgx-aesm-service and libsgx-aesm-ecdsa-plugin, and run `sudo systemctl start aesmd`; \
             in a container, mount {USUAL_SOCKET}"
        ),
    )
}

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    match ocall.op {
        Op::QuoteTarget => leave_target(ocall.host, ocall.buffer).map(|()| 0),
        Op::Quote => leave_quote(ocall.host, ocall.buffer),
        _ => errno(libc::EINVAL),
    }
}

fn leave_target(host: &RunConfig, buffer: &mut OcallBuffer) -> io::Result<()> {
    let target = obtain(host, |own| Some(own.target()), Aesmd::target)?;
    buffer.leave(&target);
    Ok(())
}

fn leave_quote(host: &RunConfig, buffer: &mut OcallBuffer) -> io::Result<u64> {
    let report = buffer.service(REPORT_SIZE as u64)?.to_vec();
    let quote = obtain(host, |own| own.quote(&report), |aesmd| aesmd.quote(&report))?;
    buffer.leave(&quote);
    Ok(quote.len() as u64)
}

/// The program gets only an errno, so the cause is told here.
fn obtain<'a>(
    host: &'a RunConfig,
    from_platform: impl FnOnce(QuotingEnclave) -> Option<Vec<u8>>,
    from_aesmd: impl FnOnce(&Aesmd<'a>) -> Result<Vec<u8>, aesmd::Error>,
) -> io::Result<Vec<u8>> {
    if let (None, Some(own)) = (&host.aesmd, host.platform.quoting_enclave()) {
        return from_platform(own).map_or(errno(libc::EINVAL), Ok);
    }
    let socket = host.aesmd.as_deref().unwrap_or(Path::new(USUAL_SOCKET));
    Aesmd::choose_key(host.hidden, socket).and_then(|aesmd| from_aesmd(&aesmd)).or_else(|error| {
        let (socket, help) = (socket.display(), error.help());
        host.hidden.say(&format!("cannot get a quote from {socket}: {error}\nhelp: {help}"));
        errno(libc::EIO)
    })
}
