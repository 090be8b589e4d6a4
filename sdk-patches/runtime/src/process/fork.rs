//! `fork`: the child is a second enclave, with a copy of the program and of the translator.

use super::channel::{Broken, Channel};
use super::handover::{self, Handover, Work};
use super::{own, vfork, world};
use crate::calls::link::Link;
use crate::launch::{self, Running};
use crate::memory::{self, GuestMemory, view};
use crate::signals::LocalHeritage;
use crate::threads::{self, Local};
use crate::{arch::cpu, clocks, translator};
use alloc::{boxed::Box, format, sync::Arc};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_core::context::Context;
use ratel_core::memory::Outline;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};

pub const VFORK_FLAGS: u32 = CLONE_VM | CLONE_VFORK;
const OPTIONAL_FLAGS: u32 = CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_PIDFD
    | CLONE_PTRACE
    | CLONE_UNTRACED
    | CLONE_DETACHED;

/// The arguments of a `clone` that makes a process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Request {
    flags: u32,
    stack: u64,
    parent_address: u64,
    child_address: u64,
}

impl Request {
    pub fn new([flags, stack, parent_address, child_address, ..]: [u64; 6]) -> Self {
        Self { flags: flags as u32, stack, parent_address, child_address }
    }

    pub fn with_flags(flags: u32) -> Self {
        Self::new([(flags | SIGCHLD).into(), 0, 0, 0, 0, 0])
    }

    fn has(&self, flags: u32) -> bool {
        self.flags & flags == flags
    }

    /// Linux ignores a bad address here.
    fn leave_id(&self, flag: u32, address: u64, id: i32) {
        if self.has(flag) {
            let _ = GuestMemory::Program.write_value(address, &id);
        }
    }

    pub(super) fn begin_child(&self, local: &mut Local) {
        local.context.registers.rax = 0;
        if self.stack != 0 {
            local.context.registers.rsp = self.stack;
        }
        local.clear_tid_address =
            if self.has(CLONE_CHILD_CLEARTID) { self.child_address } else { 0 };
        self.leave_id(CLONE_CHILD_SETTID, self.child_address, super::pid());
    }

    pub(super) fn tell_parent(&self, local: &mut Local, child: i32) {
        self.leave_id(CLONE_PARENT_SETTID, self.parent_address, child);
        if self.has(CLONE_PIDFD) {
            let open = Call { number: __NR_pidfd_open.into(), args: [child as u64, 0, 0, 0, 0, 0] };
            let opened = ratel_syscalls::forward(&mut Link::to_the_end(local), &open);
            self.leave_id(CLONE_PIDFD, self.parent_address, opened.map_or(-1, |fd| fd as i32));
        }
    }
}

pub fn clone(local: &mut Local, request: Request) -> Result<u64, Failure> {
    if request.has(CLONE_PIDFD) && request.flags & (CLONE_PARENT_SETTID | CLONE_DETACHED) != 0 {
        return Err(Errno::EINVAL.into());
    }
    vfork::refuse_in_child(Errno::EAGAIN, "a new process")?;
    match (request.flags & !(OPTIONAL_FLAGS | CSIGNAL), request.flags & CSIGNAL) {
        (0, SIGCHLD) => fork(local, request),
        (VFORK_FLAGS, SIGCHLD) => vfork::begin(local, request),
        _ => {
            let what = format!("clone flags {:#x}", request.flags);
            Err(Failure::Unsupported { errno: Errno::EINVAL, what })
        }
    }
}

/// The calling thread and the address space.
#[derive(Serialize, Deserialize)]
pub(super) struct Copy {
    request: Request,
    /// As the gate is to return it.
    context: Context,
    bases: [u64; 2],
    signals: LocalHeritage,
    translator: translator::Heritage,
    running: Arc<Running>,
    memory: Outline,
}

fn fork(local: &mut Local, request: Request) -> Result<u64, Failure> {
    let alone = world::stop_others(local)?;
    let (thread, mut context) = (threads::current(), local.context.clone());
    context.registers.rip = local.gate_return;
    let (translator, running) = (translator::Heritage::now(), launch::running());

    let mut memory = memory::lock();
    memory.write_back_file(None);
    let (heritage, child) = own().fork_on_host(None)?;
    let copy = Copy {
        request,
        context,
        bases: [local.fs_base, thread.gs_base.load(Relaxed)],
        signals: LocalHeritage::of(local),
        translator,
        running,
        memory: memory.outline(),
    };
    let handover =
        Handover { heritage, blocked_signals: thread.mask(), work: Work::GoOn(Box::new(copy)) };
    let Work::GoOn(copy) = &handover.work else { unreachable!("it was just made") };
    handover::give(&handover, |channel| {
        memory.copy_out(&copy.memory, |address, page| {
            channel.push(&[&address.to_ne_bytes(), page])
        })?;
        channel.finish()
    })?;
    drop((memory, alone));
    request.tell_parent(local, child);
    Ok(child as u64)
}

pub(super) fn receive_pages(copy: &Copy, channel: &mut Channel) -> Result<(), Broken> {
    let mut memory = memory::lock();
    memory.begin_copy(&copy.memory, view::inherited);
    channel.receive_all(|record| {
        for entry in record.as_chunks::<{ 8 + PAGE_SIZE as usize }>().0 {
            let (address, page) = entry.split_first_chunk().expect("an entry starts with a word");
            memory.copy_in(u64::from_ne_bytes(*address), page);
        }
    })
}

impl Copy {
    pub fn go_on(self, local: &mut Local) {
        memory::lock().finish_copy(&self.memory);
        launch::set_running(self.running);
        self.translator.take_over();
        self.signals.take_over(local);
        let [fs_base, gs_base] = self.bases;
        (local.context, local.fs_base) = (self.context, fs_base);
        threads::current().gs_base.store(gs_base, Relaxed);
        cpu::set_gs_base(gs_base);
        self.request.begin_child(local);
        clocks::forget();
    }
}
