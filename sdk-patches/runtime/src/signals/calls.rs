//! The program's calls that change or wait on its signal state.

use super::deliver::force_segmentation_fault;
use super::{ends_wait, mailbox, set_mask, state};
use crate::enclave;
use crate::host::{self, Area};
use crate::memory::GuestMemory;
use crate::threads::wait::{self, Timeout};
use crate::threads::{self, Local};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Op, area, timeout};
use ratel_core::signal::{SigAction, SigInfo, Signal, UNBLOCKABLE};
use ratel_core::signal_frame::{self, AlternateStack};
use ratel_syscalls::{Errno, ProgramMemory};

const MEMORY: GuestMemory = GuestMemory::Program;
const SET_SIZE: u64 = 8;

/// Linux clears the other flags, so that a program can tell which it knows.
const KNOWN_FLAGS: u32 = SA_NOCLDSTOP
    | SA_NOCLDWAIT
    | SA_SIGINFO
    | SA_EXPOSE_TAGBITS
    | SA_RESTORER
    | SA_ONSTACK
    | SA_RESTART
    | SA_NODEFER
    | SA_RESETHAND;

fn read_set(memory: GuestMemory, address: u64, size: u64) -> Result<u64, Errno> {
    if size != SET_SIZE {
        return Err(Errno::EINVAL);
    }
    Ok(memory.read_value::<u64>(address)? & !UNBLOCKABLE)
}

/// `rt_sigaction` for either layer. `swap` gives the old action, and sets the new one if any.
pub(super) fn exchange_action(
    memory: GuestMemory,
    [number, new, old, set_size, ..]: [u64; 6],
    swap: impl FnOnce(Signal, Option<SigAction>) -> SigAction,
) -> Result<u64, Errno> {
    if set_size != SET_SIZE {
        return Err(Errno::EINVAL);
    }
    let new = (new != 0).then(|| memory.read_value::<SigAction>(new)).transpose()?;
    let may_change = |signal: &Signal| new.is_none() || signal.bit() & UNBLOCKABLE == 0;
    let signal = Signal::new(number).filter(may_change).ok_or(Errno::EINVAL)?;
    let tidy = |new: SigAction| SigAction {
        flags: new.flags & u64::from(KNOWN_FLAGS),
        mask: new.mask & !UNBLOCKABLE,
        ..new
    };
    let previous = swap(signal, new.map(tidy));
    if old != 0 {
        memory.write_value(old, &previous)?;
    }
    Ok(0)
}

/// `rt_sigprocmask` for either layer.
pub(super) fn exchange_mask(
    memory: GuestMemory,
    [how, new, old, set_size, ..]: [u64; 6],
    mask: u64,
    set: impl FnOnce(u64),
) -> Result<u64, Errno> {
    if set_size != SET_SIZE {
        return Err(Errno::EINVAL);
    }
    if new != 0 {
        let signals = read_set(memory, new, set_size)?;
        set(match how as u32 {
            SIG_BLOCK => mask | signals,
            SIG_UNBLOCK => mask & !signals,
            SIG_SETMASK => signals,
            _ => return Err(Errno::EINVAL),
        });
    }
    if old != 0 {
        memory.write_value(old, &mask)?;
    }
    Ok(0)
}

/// `sigaltstack` for either layer.
pub(super) fn exchange_stack(
    memory: GuestMemory,
    [new, old, ..]: [u64; 6],
    stack: &mut AlternateStack,
    rsp: u64,
) -> Result<u64, Errno> {
    let previous = stack.seen_from(rsp);
    if new != 0 {
        stack.replace(memory.read_value(new)?, rsp)?;
    }
    if old != 0 {
        memory.write_value(old, &previous)?;
    }
    Ok(0)
}

pub fn rt_sigaction(args: [u64; 6]) -> Result<u64, Errno> {
    exchange_action(MEMORY, args, |signal, new| {
        let mut state = state();
        let old = state.actions[signal.index()];
        new.inspect(|new| state.set_action(signal, *new));
        old
    })
}

pub fn rt_sigprocmask(args: [u64; 6]) -> Result<u64, Errno> {
    exchange_mask(MEMORY, args, threads::current().mask(), set_mask)
}

pub fn sigaltstack(local: &mut Local, args: [u64; 6]) -> Result<u64, Errno> {
    exchange_stack(MEMORY, args, &mut local.signals.stack, local.context.registers.rsp)
}

/// Gives the restored RAX.
pub fn rt_sigreturn(local: &mut Local) -> u64 {
    let call = local.context.registers.rip.wrapping_sub(super::deliver::SYSCALL_LENGTH);
    let stack = &mut local.signals.stack;
    match signal_frame::pop(&MEMORY, &mut local.context, stack, enclave::xfrm()) {
        Ok(mask) => {
            set_mask(mask);
            crate::monitors::note_transfer(local, "`sigreturn`", call);
        }
        Err(_) => force_segmentation_fault(local),
    }
    local.context.registers.rax
}

pub fn rt_sigpending(address: u64, size: u64) -> Result<u64, Errno> {
    if size > SET_SIZE {
        return Err(Errno::EINVAL);
    }
    let thread = threads::current();
    thread.publish_mask();
    let outside = host::request(Op::PendingSignals, &[]) as u64;
    mailbox::empty();
    let mut state = state();
    let pending = (outside | state.me().pending.set() | state.shared.set()) & thread.mask();
    drop(state);
    MEMORY.write(address, &pending.to_ne_bytes()[..size as usize])?;
    Ok(0)
}

/// Uses `mask` until the call ends, and any handler that it lets run has returned.
pub fn wait_under(local: &mut Local, mask: u64) {
    local.signals.saved_mask = Some(threads::current().mask());
    set_mask(mask);
}

pub fn rt_sigsuspend(local: &mut Local, address: u64, size: u64) -> Result<u64, Errno> {
    wait_under(local, read_set(MEMORY, address, size)?);
    pause(local)
}

pub fn pause(local: &Local) -> Result<u64, Errno> {
    wait::prepare();
    wait::wait(Timeout::NEVER, || ends_wait(local, MEMORY));
    Err(Errno::EINTR)
}

pub fn rt_sigtimedwait(
    local: &Local,
    [set, out, limit, set_size, ..]: [u64; 6],
) -> Result<u64, Errno> {
    let set = read_set(MEMORY, set, set_size)?;
    let limit = Timeout::read(&MEMORY, limit, timeout::RELATIVE)?;
    state().me().waiting_for = set;
    let outcome = wait_for(local, set, limit);
    state().me().waiting_for = 0;
    // Whatever else arrived meanwhile is still to be delivered.
    threads::current().attention.store(true, SeqCst);
    let info = outcome?;
    if out != 0 {
        MEMORY.write_value(out, &info)?;
    }
    Ok(info.number.into())
}

fn wait_for(local: &Local, set: u64, limit: Timeout) -> Result<SigInfo, Errno> {
    loop {
        threads::current().attention.store(false, SeqCst);
        mailbox::empty();
        let mut state = state();
        if let Some(info) = state.me().pending.take(set).or_else(|| state.shared.take(set)) {
            return Ok(info);
        }
        drop(state);
        if ends_wait(local, MEMORY) {
            return Err(Errno::EINTR);
        }
        match host::wait(Op::WaitSignal, &[set, limit.nanoseconds as u64]).map(Errno::from_result) {
            Ok(Ok(_)) => {
                let Some(info) = mailbox::screen(Area::current().value(area::SERVICE)) else {
                    continue;
                };
                if info.signal().bit() & set == 0 {
                    host::lied("a signal that was not waited for");
                }
                return Ok(info);
            }
            Ok(Err(Errno::EAGAIN)) if limit.is_set() => return Err(Errno::EAGAIN),
            _ => {}
        }
    }
}

/// Notes the signals that a `signalfd` is about to read.
pub fn watch_by_descriptor(address: u64, size: u64) -> Result<(), Errno> {
    let set = read_set(MEMORY, address, size)?;
    state().read_by_descriptor |= set;
    mailbox::hand_back_for_descriptors();
    Ok(())
}
