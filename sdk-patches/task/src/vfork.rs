//! `vfork`: the child runs on its parent's thread, and has a host process of its own. The
//! translator sees one thread throughout. At `execve` the child gets an enclave, and nothing of the
//! parent's memory is copied.

use crate::children::{self, Child};
use crate::signals::{self, frame::AlternateStack};
use crate::{CloneRequest, Process, Task, ThreadState, debugger, lifecycle};
use alloc::{boxed::Box, format};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ratel_abi::debugger::Reason;
use ratel_abi::ocall::{EndVfork, Exit, Extent, HangUp};
use ratel_coordinator::members::Leave;
use ratel_mm::ProgramAddress;
use ratel_platform::{Mutex, OcallArea, SysResult};
use ratel_syscalls::{Call, Errno, Failure};
use ratel_vfs::FilesSnapshot;
use ratel_x86::context::Context;
use spin::Once;

/// The part that belongs to a [`crate::Thread`].
#[derive(Default)]
pub(crate) struct VforkState {
    child: Once<Box<Process>>,
    /// No other thread takes this lock, so it cannot need an OCALL.
    parent: Mutex<Option<ParentState>>,
}

impl VforkState {
    pub fn child(&self) -> &Process {
        self.child.call_once(Box::default)
    }
}

/// What the child's values have taken the place of, in the [`crate::Thread`].
struct ParentState {
    area: OcallArea,
    mask: u64,
    host_mask: u64,
    mail_taken: u64,
    robust_list: u64,
}

/// The same, of the [`ThreadState`].
pub(crate) struct Suspended {
    request: CloneRequest,
    child: Child,
    context: Context,
    signal_stack: AlternateStack,
    clear_tid_address: ProgramAddress,
    announced: Option<Call>,
    /// Were the child the last to drop one of these, Ratel's descriptors for it would close only
    /// there.
    _files: FilesSnapshot,
}

pub fn refuse_in_child(task: Task, errno: Errno, what: &str) -> Result<(), Failure> {
    match task.is_vfork_child() {
        true => Err(Failure::unsupported(errno, format!("{what} between vfork and execve"))),
        false => Ok(()),
    }
}

fn move_to_childs_area(Task { host, thread, .. }: Task, extent: Extent) {
    let area = host.checked_area(extent).unwrap_or_else(|| host.lied("a child's area"));
    *thread.vfork.parent.lock(host) = Some(ParentState {
        area: host.area(),
        mask: thread.mask(),
        host_mask: thread.host.host_mask.load(SeqCst),
        mail_taken: thread.mail_taken.swap(0, Relaxed),
        robust_list: thread.robust_list.swap(0, Relaxed),
    });
    thread.host.set_area(area);
    host.publish_mask();
}

pub fn begin(task: Task, local: &mut ThreadState, request: CloneRequest) -> SysResult {
    task.kernel.space.lock().write_back_file(None);
    let (snapshot, child) = children::fork_on_host(task, &request, Some(move_to_childs_area))?;
    signals::take_signals(task, false);
    local.suspended = Some(Box::new(Suspended {
        request,
        child,
        context: local.context.clone(),
        signal_stack: local.signal_stack,
        clear_tid_address: local.clear_tid_address,
        announced: local.announced.take(),
        _files: snapshot.files.clone(),
    }));
    task.thread.vfork.child().begin(task, child.pid, snapshot);
    task.thread.vfork.child().fresh.member.store(child.member, Relaxed);
    task.thread.host.vfork_child.store(child.pid, Relaxed);
    debugger::note_vfork(task, local, child.pid);
    request.begin_child(task, local);
    Ok(0)
}

/// Takes the thread back from the child, if it runs one. The child's host then builds its enclave.
pub fn reclaim(task: Task) {
    let thread = task.thread;
    let Some(parent) = thread.vfork.parent.lock(task.host).take() else { return };
    task.host.call_unchecked(EndVfork {});
    thread.host.set_area(parent.area);
    thread.host.vfork_child.store(0, Relaxed);
    thread.host.mask.store(parent.mask, SeqCst);
    thread.host.host_mask.store(parent.host_mask, SeqCst);
    thread.mail_taken.store(parent.mail_taken, Relaxed);
    thread.robust_list.store(parent.robust_list, Relaxed);
    signals::take_signals(task, true);
    thread.host.note_work();
}

/// After [`reclaim`]: makes the context the parent's, and gives the result of its call.
pub fn resume_parent(task: Task, local: &mut ThreadState) -> u64 {
    let parent = *local.suspended.take().expect("the thread ran a child");
    task.thread.vfork.child().files.restore(task.host, FilesSnapshot::default());
    lifecycle::clear_tid(task, local);
    task.thread.take_saved_mask();
    (local.context, local.signal_stack) = (parent.context, parent.signal_stack);
    (local.clear_tid_address, local.announced) = (parent.clear_tid_address, parent.announced);
    let pidfd = parent.request.open_pidfd(task, parent.child.pid);
    parent.request.tell_parent(task, parent.child.pid, pidfd);
    debugger::note(task, local, Reason::VforkDone);
    parent.child.pid as u64
}

/// The one that the thread is running.
pub fn child(local: &ThreadState) -> Child {
    local.suspended.as_ref().expect("the thread runs a child").child
}

fn leave(task: Task, child: Child, wait_status: u64) {
    let is_hosts_doing = lifecycle::is_hosts_doing(task, wait_status);
    if is_hosts_doing {
        // So that the streams which it could have written are known.
        let (files, to) = (task.process().snapshot(task, |_| ()).0.files, &mut child.saver(task));
        to.provide(task.kernel.vfs);
        to.put(&files);
        child.inherit(task, to);
    }
    task.link().tell(Leave {
        member: child.member,
        wait_status: wait_status as u32,
        is_hosts_doing,
    });
}

/// Ends the child, and goes on as the parent.
pub fn exit(task: Task, local: &mut ThreadState, wait_status: u64) -> u64 {
    if child(local).member != 0 {
        leave(task, child(local), wait_status);
    }
    task.host.call_unchecked(Exit { wait_status, report_length: 0 });
    reclaim(task);
    task.host.call_unchecked(HangUp { kills_child: false });
    let child = resume_parent(task, local);
    local.context.registers.rax = child;
    local.finish_call(task, Some(child as i64));
    child
}
