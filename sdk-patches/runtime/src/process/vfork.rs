//! `vfork`: the parent lends its thread to the child, which has a host process of its own. The
//! translator sees one thread throughout. At `execve` the child gets an enclave, and nothing of the
//! parent's memory is copied.

use super::fork::Request;
use super::{Process, own};
use crate::arch::lock::Mutex;
use crate::host::{self, Area};
use crate::signals::{self, LocalHeritage};
use crate::threads::{self, Local};
use crate::{files, memory, report};
use alloc::{boxed::Box, format};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ratel_abi::ocall::{Op, area};
use ratel_core::context::Context;
use ratel_syscalls::{Call, Errno, Failure};
use spin::Once;

/// The part of a loan that belongs to the thread's shared record.
#[derive(Default)]
pub struct Loan {
    is_open: AtomicBool,
    borrower: Once<Box<Process>>,
    lender: Mutex<Option<Lender>>,
}

/// What the child's values have taken the place of, in that record.
struct Lender {
    area: Area,
    mask: u64,
    host_mask: u64,
    mail_taken: u64,
    robust_list: u64,
}

/// The same, of what only the thread itself touches.
pub struct Suspended {
    request: Request,
    child: i32,
    context: Context,
    signals: LocalHeritage,
    clear_tid_address: u64,
    announced: Option<Call>,
    /// Were the child the last to drop one of these, Ratel's descriptors for it would close only there.
    _files: files::Heritage,
}

impl Loan {
    pub fn borrower(&self) -> Option<&Process> {
        self.borrower.get().filter(|_| self.is_open.load(Relaxed)).map(Box::as_ref)
    }
}

pub fn is_child() -> bool {
    threads::current().loan.is_open.load(Relaxed)
}

pub fn refuse_in_child(errno: Errno, what: &str) -> Result<(), Failure> {
    let what = || format!("{what} between vfork and execve");
    if is_child() { Err(Failure::Unsupported { errno, what: what() }) } else { Ok(()) }
}

fn move_to_lent_area() {
    let (thread, [start, size]) = (threads::current(), Area::current().value(area::SERVICE));
    let lent = Area::new(start, size).unwrap_or_else(|| host::lied("a child's area"));
    // No other thread takes this lock, so it cannot need an OCALL.
    *thread.loan.lender.lock() = Some(Lender {
        area: Area::current(),
        mask: thread.mask(),
        host_mask: thread.host_mask.load(SeqCst),
        mail_taken: thread.mail_taken.swap(0, Relaxed),
        robust_list: thread.robust_list.swap(0, Relaxed),
    });
    lent.assign_to(thread);
    thread.publish_mask();
}

pub(super) fn begin(local: &mut Local, request: Request) -> Result<u64, Failure> {
    memory::lock().write_back_file(None);
    let (heritage, child) = own().fork_on_host(Some(move_to_lent_area))?;
    signals::take_signals(false);
    local.suspended = Some(Box::new(Suspended {
        request,
        child,
        context: local.context.clone(),
        signals: LocalHeritage::of(local),
        clear_tid_address: local.clear_tid_address,
        announced: local.announced.take(),
        _files: heritage.descriptors.clone(),
    }));
    let loan = &threads::current().loan;
    let borrower = loan.borrower.call_once(|| Box::new(Process::new()));
    borrower.set_pid(child);
    borrower.inherit(heritage);
    loan.is_open.store(true, Relaxed);
    request.begin_child(local);
    Ok(0)
}

/// Takes the thread back from the child, if it is lent. The child's host then builds its enclave.
pub fn reclaim() {
    let thread = threads::current();
    let Some(lender) = thread.loan.lender.lock().take() else { return };
    host::request(Op::EndVfork, &[]);
    lender.area.assign_to(thread);
    thread.loan.is_open.store(false, Relaxed);
    thread.mask.store(lender.mask, SeqCst);
    thread.host_mask.store(lender.host_mask, SeqCst);
    thread.mail_taken.store(lender.mail_taken, Relaxed);
    thread.robust_list.store(lender.robust_list, Relaxed);
    signals::take_signals(true);
    thread.attention.store(true, SeqCst);
}

/// After [`reclaim`]: makes the context the parent's, and gives the result of its call.
pub(super) fn resume_parent(local: &mut Local) -> u64 {
    let parent = *local.suspended.take().expect("the thread was lent");
    if let Some(child) = threads::current().loan.borrower.get() {
        *child.descriptors.lock() = files::Table::new(0);
    }
    if local.clear_tid_address != 0 {
        threads::lifecycle::clear_tid(local);
    }
    parent.signals.restore(local);
    (local.context, local.clear_tid_address) = (parent.context, parent.clear_tid_address);
    local.announced = parent.announced;
    parent.request.tell_parent(local, parent.child);
    parent.child as u64
}

/// Ends the child, and goes on as the parent.
pub fn exit(local: &mut Local, wait_status: u64) -> u64 {
    host::request(Op::Exit, &[wait_status, 0]);
    reclaim();
    host::request(Op::HangUp, &[0]);
    let child = resume_parent(local);
    local.context.registers.rax = child;
    report::trace_call(local, Some(child as i64));
    child
}
