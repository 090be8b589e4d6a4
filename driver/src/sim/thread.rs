//! What a host thread needs in order to run simulated enclaves. It is set up at the thread's first
//! entry and freed when the thread ends.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::{io, process};

use ratel_sgx_arch::PAGE_SIZE;

use super::guards::{self, Support};
use super::switch::{self, Session, StackLabel, Switch};
use super::{Model, stop};
use crate::device::check;
use crate::mapping::{Buffer, Stack};
use crate::signals::SignalStack;

/// The enclave may build on the host's stack, below the RSP that it was entered with.
const ENTRY_STACK_SIZE: u64 = 256 << 10;

thread_local! {
    static THREAD: RefCell<Option<Thread>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, PartialEq)]
struct Faulting {
    cpuid: bool,
    tsc: bool,
}

struct Thread {
    switch: Box<Switch>,
    signal_stack: SignalStack,
    _entry_stack: Stack,
    /// Starts with 1 while dispatch is on. `fork` turns that off, and wipes this page.
    armed: Buffer,
    process: u32,
    faulting: Option<Faulting>,
}

impl Thread {
    fn new() -> io::Result<Self> {
        let entry_stack = Stack::new(ENTRY_STACK_SIZE)?;
        let switch = Box::new(Switch::new(entry_stack.top() - 32)?);
        let (signal_stack, mut armed) = (SignalStack::new()?, Buffer::new(PAGE_SIZE)?);
        // SAFETY: both mappings are fresh, writable and page-aligned.
        unsafe {
            (signal_stack.spare_page() as *mut StackLabel).write(switch.label());
            let page = armed.bytes();
            check(libc::madvise(page.as_mut_ptr().cast(), page.len(), libc::MADV_WIPEONFORK))?;
        }
        Ok(Self {
            switch,
            signal_stack,
            _entry_stack: entry_stack,
            armed,
            process: 0,
            faulting: None,
        })
    }

    fn arm(&mut self, model: &Model) -> io::Result<()> {
        let support = Support::get();
        if self.armed.bytes()[0] == 0 {
            self.signal_stack.install()?;
            // SAFETY: `drop` takes back the selector before it is freed.
            unsafe {
                if support.syscall_dispatch
                    && !guards::start_syscall_dispatch(
                        switch::sigreturn_code(),
                        self.switch.selector(),
                    )
                {
                    return Err(io::Error::last_os_error());
                }
            }
            self.process = process::id();
            self.armed.bytes()[0] = 1;
        }
        let cpuid = support.cpuid_faulting && !model.options.no_cpuid_faulting;
        let wanted = Faulting { cpuid, tsc: !model.sgx2 };
        if self.faulting.replace(wanted) != Some(wanted) {
            guards::set_cpuid_faulting(wanted.cpuid);
            guards::set_tsc_faulting(wanted.tsc);
        }
        Ok(())
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        lift_guards();
        self.signal_stack.uninstall();
    }
}

fn lift_guards() {
    guards::stop_syscall_dispatch();
    guards::set_cpuid_faulting(false);
    guards::set_tsc_faulting(false);
}

/// Runs `action` with this thread ready for `model`, and tells it the process ID.
pub fn with_session<T>(
    model: &Model,
    interrupted: &AtomicBool,
    action: impl FnOnce(Session, u32) -> T,
) -> T {
    let failed = |error| -> ! { stop(format_args!("cannot prepare a thread: {error}")) };
    THREAD.with_borrow_mut(|thread| {
        let thread = thread.get_or_insert_with(|| Thread::new().unwrap_or_else(|it| failed(it)));
        thread
            .arm(model)
            .and_then(|()| thread.switch.key_launch_page())
            .unwrap_or_else(|it| failed(it));
        // SAFETY: `arm` installed the labelled stack, and the borrow excludes other sessions.
        action(unsafe { Session::new(&thread.switch, interrupted) }, thread.process)
    })
}

/// Lifts the simulator's restrictions from this thread until its next entry. Call it before `exec`:
/// RDTSC would go on faulting in the new program. It does no harm on hardware.
pub fn release_thread() {
    lift_guards();
    THREAD.with_borrow_mut(|thread| {
        if let Some(thread) = thread {
            thread.armed.bytes()[0] = 0;
            thread.faulting = None;
        }
    });
}
