//! What this layer needs of those above it.

use crate::signals::{SigInfo, Signal};
use crate::{Task, Thread, ThreadState};
use alloc::{boxed::Box, vec::Vec};
use ratel_abi::messages::Report;
use ratel_mm::map::{Memory, Pager};
use ratel_platform::{Loader, Saver, SysResult};
use ratel_syscalls::Call;
use ratel_x86::context::{Context, Registers};
use ratel_x86::tiles::Tiles;

/// The entry code, which owns each thread's stack and registers.
pub trait Cpu: Sync {
    fn current(&self) -> &'static Thread;
    /// The threads that are running, parked or being set up.
    fn threads(&self) -> Vec<&'static Thread>;
    /// `None` at the limit of threads or of the runtime's heap.
    fn new_thread(&self, state: ThreadState) -> Option<Box<dyn NewThread>>;
    /// There are now so many threads, and another TCS may help.
    fn provide_tcs(&self, threads: usize);
    /// A gate saves only the XMM registers. Call this before the rest is read or replaced.
    fn save_whole_context(&self, context: &mut Context);
    /// The calling thread's, unless they are in their initial state.
    fn tiles(&self) -> Option<Box<Tiles>>;
    fn set_tiles(&self, new: Option<&Tiles>);
    /// `base` is canonical.
    fn set_gs_base(&self, base: u64);
    /// The host's answer, checked.
    fn cpuid(&self, leaf: u32, ecx: u32) -> [u32; 4];
    /// The sum of what translated code has counted.
    fn instructions_run(&self) -> u64;
    /// At a clean exit. If the enclave can serve another child, this wipes the memory, and the last
    /// OCALL wipes the rest.
    fn wipe_for_reuse(&self, _memory: &mut Memory<dyn Pager>) {}
    /// The ELF image of the program's vDSO.
    fn vdso(&self) -> &'static [u8];
}

/// A thread that has not run yet.
pub trait NewThread {
    fn thread(&self) -> &'static Thread;
    /// Lets the host enter it.
    fn start(self: Box<Self>);
    /// The same, for one that runs [`crate::service::run`] in place of the program.
    fn start_as_service(self: Box<Self>);
    fn abandon(self: Box<Self>);
}

/// DynamoRIO and its clients.
pub trait Translator: Sync {
    /// Maps it afresh from its measured copy, and gives its entry point.
    fn load(&self, task: Task) -> u64;
    /// As opposed to the code cache, which holds the program's.
    fn holds_code_at(&self, address: u64) -> bool;
    /// Whether the user has given any.
    fn has_clients(&self) -> bool;
    /// Whether it has set its profiling timer.
    fn is_profiling(&self) -> bool;
    /// The host's descriptors for the files that it has open.
    fn host_descriptors(&self) -> Vec<i32>;
    /// What a forked child needs besides its memory.
    fn save(&self, to: &mut Saver);
    fn restore(&self, from: &mut Loader);
    /// For `execve`.
    fn reset(&self);
}

/// Watches the program, and changes nothing: a trace, statistics, a profile, receipts.
#[allow(unused_variables, reason = "each observer wants only a few of these")]
pub trait Observer: Sync {
    /// The program asks for a call. It `is_repeat` if the call was cut short and starts over.
    fn on_call(&self, task: Task, call: &Call, is_repeat: bool) {}
    /// The runtime begins to serve a call that the program made at `pc`.
    fn before_serving(&self, task: Task, registers: &Registers, pc: u64, call: &Call) {}
    fn after_serving(&self, task: Task, call: &Call, outcome: &SysResult) {}
    /// It has no result if it does not return, or was cut short.
    fn on_result(&self, task: Task, call: &Call, result: Option<i64>) {}
    /// `what` names a use of a call that Ratel refuses.
    fn on_unsupported(&self, task: Task, what: &str, call: Option<&Call>) {}
    /// A signal is delivered to the program.
    fn on_signal(&self, task: Task, info: &SigInfo) {}
    /// The thread's context is exactly the program's.
    fn on_stop(&self, task: Task, state: &mut ThreadState) {}
    /// Whether it wants [`Self::on_fatal_signal`] for this signal, which takes the translator's
    /// help.
    fn wants_fatal_signal(&self, signal: Signal) -> bool {
        false
    }
    fn on_fatal_signal(&self, task: Task, signal: Signal, registers: &Registers) {}
    /// The thread has been set up, or begins to end or to run another program.
    fn on_phase(&self, task: Task, is_working: bool) {}
    /// The host asks for a receipt.
    fn on_receipt_tick(&self, task: Task) {}
    fn on_exec(&self, task: Task) {}
    /// The process ends. The host is given the report.
    fn on_exit(&self, task: Task, wait_status: u64, report: &mut Report) {}
}
