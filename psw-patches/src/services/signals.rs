//! Keeps the kernel's view of the program's signals in step with the enclave's.

use super::Context;
use crate::os::{call::Outcome, relay, timers};
use ratel_abi::ocall::{PendingSignals, Raise, SetDisposition, SetProfileTimer, WaitSignal, area};
use std::io;

pub fn set_disposition(cx: &mut Context, request: SetDisposition) -> io::Result<()> {
    relay::set_disposition(&cx.host.platform, request.signal, request.disposition, request.flags)
}

pub fn raise(cx: &mut Context, Raise { to_this_thread }: Raise) -> io::Result<()> {
    relay::raise(&cx.buffer.read_service(area::SIGINFO_SIZE as usize)?, to_this_thread)
}

pub fn pending(_: &mut Context, _: PendingSignals) -> io::Result<u64> {
    Ok(relay::pending_now())
}

pub fn wait(cx: &mut Context, WaitSignal { set, nanoseconds }: WaitSignal) -> io::Result<Outcome> {
    Ok(relay::wait_for(cx.buffer, set, nanoseconds))
}

pub fn set_profile_timer(_: &mut Context, request: SetProfileTimer) -> io::Result<()> {
    timers::PROFILE.repeat_every(request.nanoseconds)
}
