//! Has an enclave's report made into a quote: by `aesmd`, or by a platform that needs none.

mod aesmd;

use super::{Context, RunConfig};
use crate::os::errno;
use aesmd::Aesmd;
use ratel_abi::ocall::{Quote, QuoteTarget, REPORT_SIZE};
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

pub fn target(cx: &mut Context, _: QuoteTarget) -> io::Result<()> {
    let target = obtain(cx.host, |own| Some(own.target()), Aesmd::target)?;
    cx.buffer.leave(&target);
    Ok(())
}

pub fn quote(cx: &mut Context, _: Quote) -> io::Result<u64> {
    let report = cx.buffer.read_service(REPORT_SIZE)?;
    let quote = obtain(cx.host, |own| own.quote(&report), |aesmd| aesmd.quote(&report))?;
    cx.buffer.leave(&quote);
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
