//! Keeps the kernel's view of the program's signals in step with the enclave's.

use super::Ocall;
use crate::os::{call::Outcome, errno, relay, timers};
use ratel_abi::ocall::{Op, area};
use std::io;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, ref mut buffer, op, args: [first, second, third, ..], .. } = *ocall;
    match op {
        Op::SetDisposition => relay::set_disposition(&host.platform, first as i32, second, third)?,
        Op::SyncSignals => {}
        Op::Raise => {
            let info = buffer.service(area::SIGINFO_SIZE)?.to_vec();
            relay::raise(&info, first != 0)?
        }
        Op::PendingSignals => return Ok(relay::pending_now()),
        Op::SetProfileTimer => timers::PROFILE.repeat_every(first as i64)?,
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}

pub fn wait(ocall: &mut Ocall) -> Outcome {
    relay::wait_for(ocall.buffer, ocall.args[0], ocall.args[1] as i64)
}
