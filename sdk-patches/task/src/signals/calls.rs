//! The program's calls that change or wait on its signal state.

use super::deliver::force_segmentation_fault;
use super::frame::{self, AlternateStack};
use super::{SigAction, SigInfo, Signal, UNBLOCKABLE, ends_wait, mailbox, set_mask, state};
use crate::wait::{self, Timeout};
use crate::{Task, ThreadState};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::*;
use ratel_abi::ocall::{self, area, timeout};
use ratel_mm::UserMemory;
use ratel_syscalls::{Errno, ProgramMemory};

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

fn read_set(memory: UserMemory, address: u64, size: u64) -> Result<u64, Errno> {
    if size != SET_SIZE {
        return Err(Errno::EINVAL);
    }
    Ok(memory.read_value::<u64>(address)? & !UNBLOCKABLE)
}

/// `rt_sigaction` for either layer. `swap` gives the old action, and sets the new one if any.
pub(super) fn exchange_action(
    memory: UserMemory,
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
    memory: UserMemory,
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
    memory: UserMemory,
    [new, old, ..]: [u64; 6],
    stack: &mut AlternateStack,
    rsp: u64,
    least_size: u64,
) -> Result<u64, Errno> {
    let previous = stack.seen_from(rsp);
    if new != 0 {
        let mut changed = *stack;
        changed.replace(memory.read_value(new)?, rsp)?;
        *stack =
            if (1..least_size).contains(&changed.size) { Err(Errno::ENOMEM)? } else { changed };
    }
    if old != 0 {
        memory.write_value(old, &previous)?;
    }
    Ok(0)
}

pub fn rt_sigaction(task: Task, args: [u64; 6]) -> Result<u64, Errno> {
    exchange_action(task.memory(), args, |signal, new| {
        let mut state = state(task);
        let old = state.actions[signal.index()];
        new.inspect(|new| state.set_action(task, signal, *new));
        old
    })
}

pub fn rt_sigprocmask(task: Task, args: [u64; 6]) -> Result<u64, Errno> {
    exchange_mask(task.memory(), args, task.thread.mask(), |mask| set_mask(task, mask))
}

pub fn sigaltstack(task: Task, local: &mut ThreadState, args: [u64; 6]) -> Result<u64, Errno> {
    let (stack, rsp) = (&mut local.signal_stack, local.context.registers.rsp);
    exchange_stack(task.memory(), args, stack, rsp, crate::xstate::least_stack_size(task))
}

/// Gives the restored RAX.
pub fn rt_sigreturn(task: Task, local: &mut ThreadState) -> u64 {
    let call = local.context.registers.rip.wrapping_sub(super::deliver::SYSCALL_LENGTH);
    let stack = &mut local.signal_stack;
    match frame::pop(&task.memory(), &mut local.context, stack, task.host.xfrm()) {
        Ok((mask, tiles)) => {
            task.kernel.cpu.set_tiles(tiles.as_deref());
            set_mask(task, mask);
            local.note_transfer("`sigreturn`", call);
        }
        Err(_) => force_segmentation_fault(task, local),
    }
    local.context.registers.rax
}

pub fn rt_sigpending(task: Task, address: u64, size: u64) -> Result<u64, Errno> {
    if size > SET_SIZE {
        return Err(Errno::EINVAL);
    }
    let thread = task.thread;
    task.host.publish_mask();
    let outside = task.host.call_unchecked(ocall::PendingSignals {}) as u64;
    mailbox::empty(task);
    let mut state = state(task);
    let pending = (outside | state.me(task).pending.set() | state.shared.set()) & thread.mask();
    drop(state);
    task.memory().write(address, &pending.to_ne_bytes()[..size as usize])?;
    Ok(0)
}

/// Uses `mask` until the call ends, and any handler that it lets run has returned.
pub fn wait_under(task: Task, mask: u64) {
    task.thread.save_mask();
    set_mask(task, mask);
}

pub fn rt_sigsuspend(task: Task, address: u64, size: u64) -> Result<u64, Errno> {
    wait_under(task, read_set(task.memory(), address, size)?);
    pause(task)
}

pub fn pause(task: Task) -> Result<u64, Errno> {
    wait::prepare(task);
    wait::wait(task, Timeout::NEVER, || ends_wait(task, task.memory()));
    Err(Errno::EINTR)
}

pub fn rt_sigtimedwait(
    task: Task,
    [set, out, limit, set_size, ..]: [u64; 6],
) -> Result<u64, Errno> {
    let set = read_set(task.memory(), set, set_size)?;
    let limit = Timeout::read(&task.memory(), limit, timeout::RELATIVE)?;
    state(task).me(task).waiting_for = set;
    let outcome = wait_for(task, set, limit);
    state(task).me(task).waiting_for = 0;
    // Whatever else arrived meanwhile is still to be delivered.
    task.thread.host.note_work();
    let info = outcome?;
    if out != 0 {
        task.memory().write_value(out, &info)?;
    }
    Ok(info.number.into())
}

fn wait_for(task: Task, set: u64, limit: Timeout) -> Result<SigInfo, Errno> {
    loop {
        task.thread.host.work_pending.store(false, SeqCst);
        mailbox::empty(task);
        let mut state = state(task);
        if let Some(info) = state.me(task).pending.take(set).or_else(|| state.shared.take(set)) {
            return Ok(info);
        }
        drop(state);
        if ends_wait(task, task.memory()) {
            return Err(Errno::EINTR);
        }
        match task.host.wait(ocall::WaitSignal { set, nanoseconds: limit.nanoseconds }) {
            Ok(Ok(_)) => {
                let Some(info) = mailbox::screen(task, task.host.area().value(area::SERVICE))
                else {
                    continue;
                };
                if info.signal().bit() & set == 0 {
                    task.host.lied("a signal that was not waited for");
                }
                return Ok(info);
            }
            Ok(Err(Errno::EAGAIN)) if limit.is_set() => return Err(Errno::EAGAIN),
            _ => {}
        }
    }
}

/// Notes the signals that a `signalfd` is about to read.
pub fn watch_by_descriptor(task: Task, address: u64, size: u64) -> Result<(), Errno> {
    let set = read_set(task.memory(), address, size)?;
    state(task).read_by_descriptor |= set;
    mailbox::hand_back_for_descriptors(task);
    Ok(())
}
