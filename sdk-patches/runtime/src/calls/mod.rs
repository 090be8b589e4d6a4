//! The program's calls: each is forwarded, emulated or refused, as its row says.

pub mod aio;
mod emulated;
pub mod intent;
pub mod limits;
pub mod link;
mod own_process;
mod pipes;
pub mod restart;
mod semaphores;
pub mod short;

use crate::memory::GuestMemory;
use crate::memory::calls::{pages, touches_system};
use crate::process::{vfork, world};
use crate::signals::{self, Boundary, translator as handover};
use crate::threads::{Local, lifecycle};
use crate::translator::changes;
use crate::{clocks, files, host, manifest, policy, profile, report};
use alloc::format;
use core::mem::replace;
use link::Link;
use linux_raw_sys::general::*;
use ratel_abi::gate;
use ratel_syscalls::{Action, Call, Errno, Failure, Interruption, ProgramMemory, row};

const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

/// The translator shows each call before it acts on it. A result here answers the call, which the
/// translator then never sees.
pub fn announce(local: &mut Local, call: &Call) -> Option<i64> {
    if handover::is_on_detour(local) {
        return None;
    }
    if call.number == gate::TAKE_SIGNALS {
        return Some(Errno::ENOSYS.to_result());
    }
    count(local, call);
    // A forwarded call is judged later, on the copies that it uses, and so is `execve`.
    let is_forwarded = row(call.number).is_some_and(|row| row.action == Action::Forward);
    let is_judged_later = is_forwarded || matches!(call.number as u32, __NR_execve | __NR_execveat);
    if (!policy::ignores(call) && !is_judged_later || policy::refuses(call))
        && let Err(errno) = policy::check_call(&Link::to_the_end(local), call)
    {
        return Some(errno.to_result());
    }
    if matches!(call.number as u32, __NR_exit | __NR_exit_group) {
        report::trace_call(local, None);
        local.changes_threads = !vfork::is_child();
        if local.changes_threads {
            profile::note_phase(false);
            lifecycle::begin_exit(call.number as u32 == __NR_exit, call.args[0]);
        }
    } else if call.number == __NR_clone.into() {
        local.changes_threads = call.args[0] & u64::from(CLONE_THREAD) != 0;
    }
    screen(call).err().map(|failure| errno_of(failure, call).to_result())
}

/// The host can make a call start over, so a receipt counts only the first time.
fn count(local: &mut Local, call: &Call) {
    report::count_call(call.number);
    profile::note_use(call);
    local.announced = Some(*call);
    local.is_repeat = local.is_rewound && local.last_call == Some(*call);
    if !local.is_repeat {
        policy::usage::count_call(call.number);
    }
}

/// Keeps from the translator the calls that would have it act on memory that is not the program's,
/// or on what the runtime is going to refuse.
fn screen(call: &Call) -> Result<(), Failure> {
    let [first, second, third, fourth, fifth, _] = call.args;
    let unless =
        |is_foreign: bool, errno: Errno| if is_foreign { Err(errno.into()) } else { Ok(()) };
    let has = |flags: u32| fourth & u64::from(flags) != 0;
    match call.number as u32 {
        __NR_mmap if has(MAP_FIXED | MAP_FIXED_NOREPLACE) => {
            unless(touches_system(first, second), Errno::ENOMEM)
        }
        __NR_munmap => {
            let is_malformed = second == 0 || pages(first, second, Errno::EINVAL).is_err();
            unless(is_malformed || touches_system(first, second), Errno::EINVAL)
        }
        __NR_mprotect => {
            pages(first, second, Errno::ENOMEM)?;
            unless(touches_system(first, second), Errno::ENOMEM)
        }
        __NR_mremap => {
            unless(touches_system(first, second), Errno::EFAULT)?;
            unless(has(MREMAP_FIXED) && touches_system(fifth, third), Errno::ENOMEM)
        }
        __NR_arch_prctl if matches!(first as u32, ARCH_GET_FS | ARCH_GET_GS) => {
            // The translator writes the answer itself, so the page must be in and writable.
            Ok(GuestMemory::Program.write_value(second, &0u64)?)
        }
        __NR_clone => lifecycle::is_for_thread(first).map(drop),
        _ => match row(call.number).map(|row| row.action) {
            Some(Action::Forward | Action::Emulate(_)) => Ok(()),
            _ => Err(refusal(call)),
        },
    }
}

fn refusal(call: &Call) -> Failure {
    match row(call.number).map(|row| (row.name, row.action)) {
        Some((name, Action::Refuse { errno, .. })) => {
            Failure::Unsupported { errno, what: name.into() }
        }
        _ => {
            Failure::Unsupported { errno: Errno::ENOSYS, what: format!("syscall {}", call.number) }
        }
    }
}

fn errno_of(failure: Failure, call: &Call) -> Errno {
    match failure {
        Failure::Errno(errno) => errno,
        Failure::Unsupported { errno, what } => {
            report::count_unsupported(what, Some(call));
            errno
        }
        Failure::Interrupted(_) => Errno::EINTR,
        Failure::HostLied(lie) => host::lied(lie),
    }
}

pub fn make(local: &mut Local, call: &Call) {
    let Some(pc) = handover::program_pc(local) else {
        // The translator has a part in this call, and will look at its result. None of them waits.
        let result = profile::around(local, local.profile.pc, call, |local| dispatch(local, call));
        return finish(local, result.map_err(|failure| errno_of(failure, call)));
    };
    // For the length of the call, the context is exactly the program's.
    local.gate_return = replace(&mut local.context.registers.rip, pc);
    local.context.registers.rcx = pc;
    world::rest();
    let detour = (call.number == gate::TAKE_SIGNALS).then(|| handover::end_detour(local));
    let boundary = detour.flatten().unwrap_or_else(|| make_interruptible(local, call));
    signals::return_to_program(local, boundary);
    world::go_on(local);
    // After `execve`, the context is that in which the translator starts.
    if local.gate_return != 0 {
        let pc = replace(&mut local.context.registers.rip, local.gate_return);
        handover::set_program_pc(local, pc);
    }
}

fn make_interruptible(local: &mut Local, call: &Call) -> Boundary {
    handover::recall_summons(local);
    let make = |local: &mut Local| restart::with_time_left(local, call, dispatch);
    let boundary = match profile::around(local, local.context.registers.rip, call, make) {
        Err(Failure::Interrupted(Interruption::NotBegun)) => Boundary::not_begun(call.number),
        Err(Failure::Interrupted(Interruption::Restartable)) => Boundary::restartable(call.number),
        // An interrupted `close` has closed the descriptor all the same.
        Err(Failure::Errno(Errno::EINTR)) if call.number != __NR_close.into() => {
            Boundary::failed_by_a_handler(call.number)
        }
        outcome => {
            finish(local, outcome.map_err(|failure| errno_of(failure, call)));
            return Boundary::Clean;
        }
    };
    report::trace_call(local, None);
    boundary
}

fn finish(local: &mut Local, result: Result<u64, Errno>) {
    let result = result.map_or_else(Errno::to_result, |value| value as i64);
    local.context.registers.rax = result as u64;
    report::trace_call(local, Some(result));
}

/// A call by its number and its first arguments.
pub fn call_of(number: u32, args: &[u64]) -> Call {
    Call {
        number: number.into(),
        args: core::array::from_fn(|at| args.get(at).copied().unwrap_or(0)),
    }
}

fn dispatch(local: &mut Local, call: &Call) -> Result<u64, Failure> {
    if let Some(time) = clocks::answer(call) {
        return time;
    }
    if manifest::is_present() {
        manifest::signals::note(call);
    }
    let outcome = match row(call.number).map(|row| (row, row.action)) {
        Some((row, Action::Forward)) => files::forward(&mut Link::for_program(local), row, call)
            .inspect(|result| intent::note(call, *result)),
        Some((_, Action::Emulate(kind))) => {
            changes::around(call, || emulated::call(local, kind, call))
                .inspect(|result| profile::note_call(call, *result))
        }
        _ => Err(refusal(call)),
    };
    clocks::note(call, &outcome);
    outcome
}
