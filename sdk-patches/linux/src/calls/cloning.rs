//! The calls that make a thread or a process, from their announcement to the request itself.

use super::SyscallContext;
use linux_raw_sys::general::*;
use ratel_abi::ocall::Fork;
use ratel_platform::{SysResult, call_of};
use ratel_syscalls::{Call, Errno, Failure};
use ratel_task::{CloneRequest, lifecycle};
use ratel_vfs::HostCall;

/// Comes before the translator acts on the call. What is checked here is what is used.
pub fn prepare(cx: &mut SyscallContext, call: &Call) -> Result<(), Failure> {
    let (task, policy) = (cx.task, cx.linux.policy);
    let request = CloneRequest::read(&task.memory(), call)?;
    let judge = |call| policy.check_call(&HostCall::new(task.caller()), &call, cx.local.is_repeat);
    if call.number == __NR_clone3.into() {
        judge(request.as_clone())?;
    }
    let unshared = request.changes_to_fork() & Fork::LEAVING;
    if unshared != 0 && !request.has(CLONE_THREAD) {
        judge(call_of(__NR_unshare, &[unshared.into()]))?;
    }
    request.check(task)?;
    (cx.local.clone_request, cx.local.changes_threads) = (request, request.has(CLONE_THREAD));
    Ok(())
}

pub fn make(cx: &mut SyscallContext, call: &Call) -> SysResult {
    let (task, request) = (cx.task, cx.local.clone_request);
    if !request.has(CLONE_THREAD) {
        return crate::fork::clone(cx, request);
    }
    // The translator has put in a stack of its own, in a copy of the structure. It makes no copy if
    // another thread has changed the flags meanwhile, and the new thread must not start then.
    let is_programs = |announced: Call| announced.args[0] == call.args[0];
    if call.number == __NR_clone3.into() && cx.local.announced.is_none_or(is_programs) {
        return Err(Errno::EINVAL.into());
    }
    let request = CloneRequest::read(&task.translator_memory(), call)?;
    lifecycle::clone(task, cx.local, task.memory(), request)
}
