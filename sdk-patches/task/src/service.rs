//! The service thread, which gives up pages of shared memory whatever the program's threads are
//! doing, and writes mapped files back. A process has one only while it may need that. It runs no
//! code of the program's, and the translator does not know of it.

use crate::{Task, Thread, ThreadState, lifecycle, signals};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::__NR_getpgid;
use ratel_abi::ocall::{self, timeout};
use ratel_abi::profile::note;
use ratel_coordinator::members::{Notice, Notices};
use ratel_coordinator::signals::Continued;
use ratel_platform::{
    Guard,
    link::{Deadline, NEVER},
    syscall,
};
use ratel_syscalls::Errno;
use ratel_x86::context::Context;

/// About a tenth of a second.
const PATIENCE: u32 = 20;
/// For stores to the mappings of encrypted files.
const WRITE_BACK_INTERVAL: Deadline = (timeout::RELATIVE, 500_000_000);

fn current(task: Task) -> Guard<'static, Option<&'static Thread>> {
    task.kernel.process.fresh.service.lock(task.host)
}

pub(crate) fn exists(task: Task) -> bool {
    current(task).is_some()
}

pub fn start_if_needed(task: Task) -> Result<(), Errno> {
    let memory = task.kernel.space.lock();
    let (has_leases, writes_back) = (memory.may_have_leases(), memory.has_durable_mappings());
    drop(memory);
    let mut service = current(task);
    if let Some(thread) = service.filter(|_| writes_back) {
        // It may be waiting with no deadline.
        thread.interrupt(task);
    } else if service.is_none() && (has_leases || writes_back) {
        let new = lifecycle::spawn(task, ThreadState::new(Context::starting_at(0, 0)), u64::MAX)?;
        let thread = *service.insert(new.thread());
        thread.host.is_service.store(true, SeqCst);
        drop(service);
        lifecycle::provide_tcs(task);
        new.start_as_service();
        task.host.call_unchecked(ocall::Wake { thread: thread.index, others: 0 });
    }
    Ok(())
}

/// Returns once its host thread is gone too.
pub(crate) fn stop(task: Task) {
    let service = current(task);
    let Some(thread) = service.filter(|_| !task.is_vfork_child()) else { return };
    let tid = thread.tid();
    thread.must_end.store(true, SeqCst);
    thread.interrupt(task);
    drop(service);
    task.host.spin_until(|| current(task).is_none_or(|it| it.tid() != tid).then_some(()));
    for attempt in (0..PATIENCE).take_while(|_| syscall!(task.host, __NR_getpgid, tid).is_ok()) {
        task.host.pause(attempt);
    }
}

/// For a call that changes a thread's credentials, or that a process with several must not make.
pub fn without<T>(task: Task, action: impl FnOnce() -> T) -> T {
    stop(task);
    let outcome = action();
    if !task.is_vfork_child() {
        require(task);
    }
    outcome
}

/// For a process that cannot do without the mappings that it has.
pub fn require(task: Task) {
    if start_if_needed(task).is_err() {
        task.host.abort(format_args!(
            "cannot start the thread that shares this process's memory\nhelp: raise `ulimit -u`, or the limit on threads"
        ));
    }
}

pub fn run(task: Task) -> ! {
    let (link, thread, space, mut due) = (task.link(), task.thread, task.kernel.space, NEVER);
    let mut may_have_new_mappings = true;
    if task.kernel.run.settings.is_profiled {
        task.host.call_unchecked(ocall::Note { note: note::SERVICE_THREAD, argument: 0 });
    }
    loop {
        may_have_new_mappings |= thread.host.take_work();
        signals::empty_mailbox(task);
        if thread.must_end.load(SeqCst) {
            *current(task) = None;
            task.host.call_last(ocall::ExitThread {});
        }
        if due == NEVER
            && core::mem::take(&mut may_have_new_mappings)
            && space.lock().has_durable_mappings()
        {
            due = link.fix(WRITE_BACK_INTERVAL);
        }
        let notices = link.begin(Notices).wait(due);
        // A process whose pages others keep asking for never waits until the deadline.
        if due != NEVER && link.fix((timeout::RELATIVE, 0)) >= due {
            space.lock_without_aliases().write_back_durable_mappings();
            (due, may_have_new_mappings) = (NEVER, true);
        }
        for notice in notices.unwrap_or_default() {
            match notice {
                Notice::Recall { mapping, pages, keeps_reading, after } => {
                    space.recall(mapping, pages, keeps_reading, after)
                }
                Notice::EndTurn { after } => space.end_turn(after),
                Notice::Kill => signals::kill_process(task),
                Notice::Continue => link.tell(Continued),
            }
        }
    }
}
