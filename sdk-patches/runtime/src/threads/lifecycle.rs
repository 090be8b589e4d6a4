//! How threads and the process begin and end.

use super::{Local, current, futex, robust, tcs};
use crate::arch::{cpu, task::Unstarted};
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::process::{self, vfork, world};
use crate::{enclave, policy, report, signals};
use alloc::format;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use linux_raw_sys::general::*;
use ratel_abi::config::flags;
use ratel_abi::ocall::{Op, area};
use ratel_core::signal::Signal;
use ratel_syscalls::{Errno, Failure, ProgramMemory};

/// What makes the new task a thread of this process.
const THREAD_FLAGS: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
const OPTIONAL_FLAGS: u32 = CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_DETACHED
    | CLONE_PTRACE
    | CLONE_UNTRACED
    | CSIGNAL;

static EXIT_BEGUN: AtomicBool = AtomicBool::new(false);
static LIVE_THREADS: AtomicUsize = AtomicUsize::new(1);

/// Whether a `clone` asks for a thread. It refuses one that is not like those of a thread library.
pub fn is_for_thread(flags: u64) -> Result<bool, Failure> {
    let flags = flags as u32;
    let lacks = |flag, needed| flags & flag != 0 && flags & needed == 0;
    if lacks(CLONE_THREAD, CLONE_SIGHAND) || lacks(CLONE_SIGHAND, CLONE_VM) {
        Err(Errno::EINVAL.into())
    } else if flags & CLONE_THREAD == 0 {
        Ok(false)
    } else if flags & !OPTIONAL_FLAGS != THREAD_FLAGS {
        Err(Failure::Unsupported { errno: Errno::EINVAL, what: format!("clone flags {flags:#x}") })
    } else {
        vfork::refuse_in_child(Errno::EAGAIN, "a new thread").map(|()| true)
    }
}

pub fn clone(parent: &Local, memory: GuestMemory, args: [u64; 6]) -> Result<u64, Failure> {
    let [flags, stack, parent_tid_address, child_tid_address, tls, _] = args;
    if !is_for_thread(flags)? {
        return Err(Errno::EINVAL.into());
    }
    let has = |flag: u32| flags & u64::from(flag) != 0;

    let mut local = Local::new(parent.context.clone());
    local.context.registers.rax = 0;
    if stack != 0 {
        local.context.registers.rsp = stack;
    }
    local.signals = parent.signals.for_new_thread();
    local.fs_base = if has(CLONE_SETTLS) { tls } else { parent.fs_base };
    local.clear_tid_address = if has(CLONE_CHILD_CLEARTID) { child_tid_address } else { 0 };

    let child = Unstarted::new(local).ok_or(Errno::EAGAIN)?;
    let thread = child.thread();
    current().publish_mask();
    let Ok(tid) = host::try_request(Op::Spawn, &[thread.index as u64]) else {
        child.abandon();
        return Err(Errno::EAGAIN.into());
    };
    let [start, size] = Area::current().value(area::SERVICE);
    let area = Area::new(start, size).unwrap_or_else(|| host::lied("a thread's area"));
    let tid = process::checked_id(tid);
    thread.bind(tid, area, current().mask());
    thread.gs_base.store(current().gs_base.load(Relaxed), Relaxed);
    signals::add_thread(thread);
    tcs::provide_for(LIVE_THREADS.fetch_add(1, SeqCst) + 1);

    for (flag, address) in
        [(CLONE_PARENT_SETTID, parent_tid_address), (CLONE_CHILD_SETTID, child_tid_address)]
    {
        if has(flag) {
            // Linux ignores a bad address here.
            let _ = memory.write_value(address, &tid);
        }
    }
    child.start(signals::attend);
    host::request(Op::Wake, &[thread.index as u64]);
    Ok(tid as u64)
}

/// The program has asked to end this thread, or all of them.
pub fn begin_exit(only_this_thread: bool, code: u64) {
    EXIT_BEGUN.store(true, Relaxed);
    if only_this_thread {
        signals::retire_thread();
    } else if !enclave::has(flags::TRANSLATOR_EXIT) {
        // The translator would first stop every other thread, which is slow and can wait for ever.
        exit_with_code(code);
    }
}

pub fn has_siblings() -> bool {
    LIVE_THREADS.load(Relaxed) > 1
}

pub fn has_begun_exit() -> bool {
    EXIT_BEGUN.load(Relaxed)
}

pub fn exit_thread(local: &Local, code: u64) -> ! {
    if LIVE_THREADS.fetch_sub(1, SeqCst) == 1 {
        exit_with_code(code);
    }
    signals::remove_thread();
    robust::release_all(current());
    clear_tid(local);
    host::last_request(Op::ExitThread, &[])
}

pub fn clear_tid(local: &Local) {
    let address = local.clear_tid_address;
    if address != 0 && GuestMemory::Program.write_value(address, &0u32).is_ok() {
        futex::wake_one(address);
    }
}

/// Ends this thread without the translator, because another is replacing or ending the process.
pub fn vanish() -> ! {
    if vfork::is_child() {
        vfork::reclaim();
        host::request(Op::HangUp, &[0]);
    }
    signals::retire_thread();
    signals::remove_thread();
    robust::release_all(current());
    LIVE_THREADS.fetch_sub(1, SeqCst);
    host::last_request(Op::ExitThread, &[])
}

/// Makes the last thread like the first of a new process, for `execve`.
pub fn begin_anew() {
    let (thread, pid) = (current(), process::pid());
    robust::release_all(thread);
    thread.robust_list.store(0, Relaxed);
    thread.gs_base.store(0, Relaxed);
    cpu::set_gs_base(0);
    EXIT_BEGUN.store(false, Relaxed);
    if thread.tid() != pid {
        host::request(Op::BecomeLeader, &[]);
        signals::rename_thread(pid);
    }
}

pub fn exit_with_code(code: u64) -> ! {
    exit_process((code & 0xff) << 8)
}

pub fn exit_by_signal(signal: Signal) -> ! {
    exit_process(signal.number().into())
}

fn exit_process(wait_status: u64) -> ! {
    vfork::reclaim();
    // Other processes may be waiting for these locks, which must not pass on while still in use.
    let _alone = world::others().any(robust::holds_any).then(world::end_others);
    robust::release_all(current());
    memory::lock().write_back_file(None);
    policy::evidence::end(wait_status);
    let report = report::finish();
    let area = Area::current();
    let length = (report.len() as u64).min(area.call_buffer_size());
    area.put(area::CALL, &report[..length as usize]);
    crate::arch::entry::refuse_entries();
    host::last_request(Op::Exit, &[wait_status, length])
}
