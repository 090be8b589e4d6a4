//! How threads and the process begin and end.

use super::{Local, current, futex, robust, tcs};
use crate::arch::task::Unstarted;
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::{enclave, report, signals};
use alloc::format;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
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

static PID: AtomicI32 = AtomicI32::new(0);
static EXIT_BEGUN: AtomicBool = AtomicBool::new(false);
static LIVE_THREADS: AtomicUsize = AtomicUsize::new(1);

pub fn pid() -> i32 {
    PID.load(Relaxed)
}

pub fn set_pid(pid: i32) {
    PID.store(pid, Relaxed);
}

/// Refuses a `clone` that asks for anything but a thread.
pub fn check_clone_flags(flags: u64) -> Result<(), Failure> {
    let flags = flags as u32;
    let lacks = |flag, needed| flags & flag != 0 && flags & needed == 0;
    if lacks(CLONE_THREAD, CLONE_SIGHAND) || lacks(CLONE_SIGHAND, CLONE_VM) {
        Err(Errno::EINVAL.into())
    } else if flags & CLONE_THREAD == 0 {
        Err(Failure::Unsupported { errno: Errno::ENOSYS, what: "clone of a process".into() })
    } else if flags & !OPTIONAL_FLAGS != THREAD_FLAGS {
        Err(Failure::Unsupported { errno: Errno::EINVAL, what: format!("clone flags {flags:#x}") })
    } else {
        Ok(())
    }
}

pub fn clone(parent: &Local, memory: GuestMemory, args: [u64; 6]) -> Result<u64, Failure> {
    let [flags, stack, parent_tid_address, child_tid_address, tls, _] = args;
    check_clone_flags(flags)?;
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
    // A lock's word has room for only so large an owner.
    let tid = i32::try_from(tid).ok().filter(|tid| (1..=FUTEX_TID_MASK as i32).contains(tid));
    let tid = tid.unwrap_or_else(|| host::lied("a thread id out of range"));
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

pub fn has_begun_exit() -> bool {
    EXIT_BEGUN.load(Relaxed)
}

pub fn exit_thread(local: &Local, code: u64) -> ! {
    if LIVE_THREADS.fetch_sub(1, SeqCst) == 1 {
        exit_with_code(code);
    }
    signals::remove_thread();
    robust::release_all(current());
    let address = local.clear_tid_address;
    if address != 0 && GuestMemory::Program.write_value(address, &0u32).is_ok() {
        futex::wake_one(address);
    }
    host::last_request(Op::ExitThread, &[])
}

pub fn exit_with_code(code: u64) -> ! {
    exit_process((code & 0xff) << 8)
}

pub fn exit_by_signal(signal: Signal) -> ! {
    exit_process(signal.number().into())
}

fn exit_process(wait_status: u64) -> ! {
    memory::lock().write_back_file(None);
    let report = report::finish();
    let area = Area::current();
    let length = (report.len() as u64).min(area.call_buffer_size());
    area.put(area::CALL, &report[..length as usize]);
    crate::arch::entry::refuse_entries();
    host::last_request(Op::Exit, &[wait_status, length])
}
