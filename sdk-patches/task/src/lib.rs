//! The runtime's fifth layer: the process, its threads, their signals, futexes and clocks.
//!
//! A [`Task`] is the calling thread, with the way to everything else. What only that thread
//! touches, such as its registers, is a [`ThreadState`] that is passed beside it.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

mod by_thread;
pub mod children;
pub mod clocks;
mod clone_request;
pub mod code_changes;
mod core_dump;
pub mod debugger;
pub mod exit_events;
mod forced_access;
pub mod futex;
mod hooks;
mod lease_faults;
pub mod lifecycle;
pub mod limits;
pub mod names;
mod process;
mod program;
pub mod remote_memory;
pub mod seccomp;
pub mod service;
pub mod signals;
pub mod stop_the_world;
mod thread;
pub mod vfork;
pub mod wait;
pub mod xstate;

pub use clone_request::{CloneRequest, refuse_pid_namespace};
pub use hooks::{Cpu, NewThread, Observer, Translator};
pub use lease_faults::LeaseFaults;
pub use process::{AioContext, Image, Kept, Process, ProcessSnapshot, checked_id};
pub use program::Program;
pub use thread::{Interrupt, Thread, ThreadSnapshot, ThreadState};

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use linux_raw_sys::general::SI_USER;
use ratel_mm::{AddressSpace, Owner, UserMemory};
use ratel_platform::{Host, Link, Run};
use ratel_vfs::{Caller, CallingTask, Vfs};
use signals::{SigInfo, Signal, admission};

/// All that the threads of an enclave have in common.
pub struct Kernel {
    pub host: &'static Host,
    pub run: &'static Run,
    pub space: &'static AddressSpace,
    pub vfs: &'static Vfs,
    pub cpu: &'static dyn Cpu,
    pub translator: &'static dyn Translator,
    /// Only those that are at work in this run.
    pub observers: Vec<&'static dyn Observer>,
    /// The process whose enclave this is.
    pub process: Process,
}

impl Kernel {
    pub fn current(&'static self) -> Task {
        Task { kernel: self, host: self.host, thread: self.cpu.current() }
    }
}

#[derive(Clone, Copy)]
pub struct Task {
    pub kernel: &'static Kernel,
    pub host: &'static Host,
    pub thread: &'static Thread,
}

impl Task {
    /// The process whose code the thread is running: the enclave's own, or a `vfork` child of it.
    #[inline]
    pub fn process(self) -> &'static Process {
        self.thread.vfork_child().unwrap_or(&self.kernel.process)
    }

    pub fn pid(self) -> i32 {
        self.process().pid()
    }

    pub fn link(self) -> &'static Link {
        self.kernel.run.link
    }

    /// The thread's id, as the program sees it.
    pub fn tid(self) -> i32 {
        self.thread.vfork_child().map_or(self.thread.tid(), Process::pid)
    }

    pub fn is_vfork_child(self) -> bool {
        self.thread.host.vfork_child.load(Relaxed) != 0
    }

    /// As the program may use it.
    #[inline]
    pub fn memory(self) -> UserMemory {
        UserMemory { space: self.kernel.space, thread: &self.thread.memory, owner: Owner::Program }
    }

    pub fn translator_memory(self) -> UserMemory {
        UserMemory { owner: Owner::Translator, ..self.memory() }
    }

    /// For the program's calls on files.
    #[inline]
    pub fn caller(self) -> Caller {
        let (kernel, files) = (self.kernel, &self.process().files);
        Caller { host: self.host, vfs: kernel.vfs, memory: self.memory(), files, task: kernel }
    }

    /// `None` before the first is launched.
    pub fn loaded_program(self) -> Option<Arc<Program>> {
        self.kernel.process.image.lock(self.host).program.clone()
    }

    pub fn program(self) -> Arc<Program> {
        self.loaded_program().expect("nothing asks before the launch")
    }

    pub fn set_program(self, program: Program) {
        let _old = self.kernel.process.image.lock(self.host).program.replace(Arc::new(program));
    }

    #[inline]
    pub fn observe(self, mut tell: impl FnMut(&dyn Observer)) {
        self.kernel.observers.iter().for_each(|observer| tell(*observer));
    }
}

impl CallingTask for Kernel {
    fn real_uid(&'static self) -> u32 {
        self.current().real_uid()
    }

    fn pid(&'static self) -> i32 {
        self.current().pid()
    }

    fn member(&'static self) -> u64 {
        match self.current().process().fresh.member.load(Relaxed) {
            0 => self.run.link.member,
            of_vfork_child => of_vfork_child,
        }
    }

    fn expect_sigpipe(&'static self) {
        let task = self.current();
        let info = SigInfo::sent(Signal::PIPE, SI_USER as i32, task.pid(), task.real_uid());
        admission::announce(task, task.pid(), &info);
    }

    fn raise(&'static self, signal: u32) {
        signals::send::raise(self.current(), Signal::new(signal.into()).expect("it is a constant"));
    }

    fn tell_of_lease(&'static self, pid: i32, signal: u32, fd: i32) {
        signals::outward::tell_of_lease(self.current(), pid, signal, fd);
    }

    fn tell_of_message(&'static self, pid: i32, signal: u32, value: u64) {
        signals::outward::tell_of_message(self.current(), pid, signal, value);
    }

    fn now(&'static self) -> [u64; 2] {
        clocks::coarse_time(self.current())
    }

    fn was_asked_to_end_by(&'static self, signal: u32) -> bool {
        admission::was_asked_to_end_by(self.current(), signal)
    }

    fn kill(&'static self) {
        signals::kill_for_host(self.current());
    }

    fn must_stop_waiting(&'static self) -> bool {
        let task = self.current();
        task.thread.host.work_pending.store(false, SeqCst);
        let must_stop = signals::ends_wait(task, task.memory());
        task.thread.host.work_pending.fetch_or(must_stop, SeqCst);
        must_stop
    }

    fn wait_under(&'static self, mask: u64) {
        signals::calls::wait_under(self.current(), mask);
    }

    fn index_among_threads(&'static self) -> Option<usize> {
        let task = self.current();
        (lifecycle::has_siblings(task) && !task.is_vfork_child()).then_some(task.thread.index)
    }

    fn table_number(&'static self) -> u32 {
        let task = self.current();
        if task.is_vfork_child() { 0 } else { task.thread.table_number.load(Relaxed) }
    }

    fn may_lack_descriptors(&'static self) -> bool {
        limits::may_lack_descriptors(self.current())
    }

    fn soft_descriptor_limit(&'static self) -> u64 {
        limits::soft_descriptor_limit(self.current())
    }
}
