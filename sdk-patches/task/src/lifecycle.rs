//! How threads and the process begin and end.

use crate::futex::{self, robust};
use crate::signals::{self, Signal};
use crate::{
    CloneRequest, NewThread, Task, ThreadState, core_dump, service, stop_the_world, vfork,
};
use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::*;
use ratel_abi::config::flags;
use ratel_abi::messages::{self, Report};
use ratel_abi::ocall::{self, area};
use ratel_coordinator::members::SetThread;
use ratel_mm::UserMemory;
use ratel_platform::SysResult;
use ratel_syscalls::Errno;

/// In a wait status.
pub(crate) const CORE_FLAG: u64 = 0x80;

/// Has the host start a thread that blocks these signals.
pub(crate) fn spawn(
    task: Task,
    local: ThreadState,
    mask: u64,
) -> Result<Box<dyn NewThread>, Errno> {
    let (new, host) = (task.kernel.cpu.new_thread(local).ok_or(Errno::EAGAIN)?, task.host);
    host.area().set_word(area::BLOCKED, mask);
    let spawned = host.fetch(ocall::Spawn { thread: new.thread().index });
    host.publish_mask();
    let Ok((tid, extent)) = spawned else {
        new.abandon();
        return Err(Errno::EAGAIN);
    };
    let area = host.checked_area(extent).unwrap_or_else(|| host.lied("a thread's area"));
    new.thread().bind(tid as i32, area, mask);
    Ok(new)
}

pub(crate) fn provide_tcs(task: Task) {
    let others = task.kernel.process.fresh.other_threads.load(SeqCst);
    task.kernel.cpu.provide_tcs(others + 1 + usize::from(service::exists(task)));
}

/// Other processes name a thread in signals and in the words of locks.
fn note_thread(task: Task, tid: i32, is_alive: bool) {
    if task.kernel.run.is_coordinated() {
        task.link().tell(SetThread { tid, is_alive });
    }
}

/// `memory` is that of whoever has asked for the thread.
pub fn clone(
    task: Task,
    parent: &ThreadState,
    memory: UserMemory,
    request: CloneRequest,
) -> SysResult {
    request.check(task)?;
    if !request.has(CLONE_THREAD) {
        return Err(Errno::EINVAL.into());
    }
    let mut local = ThreadState::new(parent.context.clone());
    request.set_up(&mut local);
    local.fs_base = if request.has(CLONE_SETTLS) { request.tls } else { parent.fs_base };

    let child = spawn(task, local, task.thread.mask())?;
    let (thread, tid) = (child.thread(), child.thread().tid());
    thread.gs_base.store(task.thread.gs_base.load(Relaxed), Relaxed);
    thread.translator_mask.store(task.thread.translator_mask.load(Relaxed), Relaxed);
    thread.table_number.store(task.thread.table_number.load(Relaxed), Relaxed);
    signals::add_thread(task, thread);
    crate::seccomp::inherit(task, thread);
    crate::names::inherit(task, thread);
    note_thread(task, tid, true);
    task.kernel.process.fresh.other_threads.fetch_add(1, SeqCst);
    provide_tcs(task);

    request.leave_id(memory, CLONE_PARENT_SETTID, tid);
    request.leave_id(memory, CLONE_CHILD_SETTID, tid);
    child.start();
    task.host.call_unchecked(ocall::Wake { thread: thread.index, others: 0 });
    Ok(tid as u64)
}

/// The program has asked to end this thread, or all of them.
pub fn begin_exit(task: Task, only_this_thread: bool, code: u64) {
    task.kernel.process.transient.has_begun_exit.store(true, Relaxed);
    if only_this_thread {
        signals::retire_thread(task);
    } else if !task.host.has(flags::TRANSLATOR_EXIT) {
        // The translator would first stop every other thread, which is slow and can wait for ever.
        exit_with_code(task, code);
    }
}

pub fn has_siblings(task: Task) -> bool {
    task.kernel.process.fresh.other_threads.load(Relaxed) != 0
}

pub fn has_begun_exit(task: Task) -> bool {
    task.kernel.process.transient.has_begun_exit.load(Relaxed)
}

/// Says whether another thread is left.
fn count_down(task: Task) -> bool {
    let others = &task.kernel.process.fresh.other_threads;
    others.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok()
}

pub fn exit_thread(task: Task, local: &ThreadState, code: u64) -> ! {
    if !count_down(task) {
        exit_with_code(task, code);
    }
    signals::remove_thread(task);
    task.caller().keep_only_tables(|| signals::tables_in_use(task));
    robust::release_all(task, task.thread);
    note_thread(task, task.thread.tid(), false);
    clear_tid(task, local);
    task.host.call_last(ocall::ExitThread {})
}

pub(crate) fn clear_tid(task: Task, local: &ThreadState) {
    let address = local.clear_tid_address;
    if address.0 != 0 && task.memory().store(address, &0u32).is_ok() {
        futex::wake_one(task, address.0);
    }
}

/// Ends this thread without the translator, because another is replacing or ending the process.
pub(crate) fn end_thread_at_once(task: Task) -> ! {
    if task.host.is_vfork_child() {
        vfork::reclaim(task);
        task.host.call_unchecked(ocall::HangUp { kills_child: false });
    }
    signals::retire_thread(task);
    signals::remove_thread(task);
    robust::release_all(task, task.thread);
    note_thread(task, task.thread.tid(), false);
    count_down(task);
    task.host.call_last(ocall::ExitThread {})
}

/// Makes the last thread like the first of a new process, for `execve`.
pub fn become_first_thread(task: Task) {
    let (thread, pid) = (task.thread, task.pid());
    robust::release_all(task, thread);
    thread.robust_list.store(0, Relaxed);
    service::stop(task);
    task.caller().keep_only_tables(|| signals::tables_in_use(task));
    task.set_gs_base(0);
    task.kernel.cpu.set_tiles(None);
    if thread.tid() != pid {
        note_thread(task, thread.tid(), false);
        task.host.call_unchecked(ocall::BecomeLeader {});
        signals::rename_thread(task, pid);
    }
}

pub fn exit_with_code(task: Task, code: u64) -> ! {
    exit_process(task, (code & 0xff) << 8, || ())
}

pub fn exit_by_signal(task: Task, signal: Signal) -> ! {
    exit_process(task, signal.number().into(), || ())
}

/// Whether the process is to die of a signal that only the host has vouched for.
pub(crate) fn is_hosts_doing(task: Task, wait_status: u64) -> bool {
    let hosts = task.process().fresh.hosts_signals.load(Relaxed);
    Signal::new(wait_status & !CORE_FLAG).is_some_and(|signal| signal.bit() & hosts != 0)
}

/// `last` runs once the rest of the run knows of the end.
pub(crate) fn exit_process(task: Task, wait_status: u64, last: impl FnOnce()) -> ! {
    vfork::reclaim(task);
    core_dump::before_exit(task, wait_status);
    // Other processes may be waiting for these locks, which must not pass on while still in use.
    let is_any_held = stop_the_world::others(task).any(|thread| robust::holds_any(task, thread));
    let _stopped = is_any_held.then(|| stop_the_world::end_others(task));
    robust::release_all(task, task.thread);
    task.kernel.space.lock().write_back_file(None);
    let is_hosts_doing = is_hosts_doing(task, wait_status);
    if !is_hosts_doing {
        task.caller().prepare_exit();
        signals::outward::kill_dependents(task, task.pid());
    }
    let mut report = Report::default();
    task.observe(|observer| observer.on_exit(task, wait_status, &mut report));
    // It stays locked, so that no other thread gets a page again.
    let mut memory =
        (task.kernel.run.is_signed() || task.link().coordinator().is_some()).then(|| {
            let mut memory = task.kernel.space.lock();
            memory.return_all_pages();
            task.link().leave(wait_status as u32, is_hosts_doing);
            memory
        });
    last();
    if wait_status & 0xff == 0 && !has_siblings(task) {
        task.kernel.cpu.wipe_for_reuse(memory.get_or_insert_with(|| task.kernel.space.lock()));
    }
    let report = messages::encode(&report);
    let area = task.host.area();
    let report_length = report.len().min(area.call_buffer_size() as usize);
    area.put(area::CALL, &report[..report_length]);
    task.host.hardware.refuse_entries();
    task.host.call_last(ocall::Exit { wait_status, report_length })
}
