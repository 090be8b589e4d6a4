//! The translator's own calls. Its housekeeping is answered inside, without an exit.

use super::{DYNAMORIO, clients, monitors};
use crate::arch::entry::save_whole_context;
use crate::{instructions, linux, observers::profile};
use alloc::string::String;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_abi::gate::{self, verdict};
use ratel_abi::ocall;
use ratel_linux::calls::{SyscallContext, announce};
use ratel_linux::exec;
use ratel_mm::{MapSource, calls as memory_calls, map::Zone};
use ratel_platform::{SysResult, syscall};
use ratel_syscalls::{Action, Call, Emulated, Errno, Failure, ProgramMemory, row};
use ratel_task::debugger::{self, points};
use ratel_task::signals::translator as signals;
use ratel_task::{CloneRequest, Task, ThreadState, code_changes, exit_events, lifecycle};
use ratel_x86::{context::Registers, opaque};
use zerocopy::{IntoBytes, transmute};

const LONGEST_INSTRUCTION: usize = 15;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;
const ARCH_GET_GS: u64 = 0x1004;

pub fn call(task: Task, local: &mut ThreadState, call: &Call) -> Result<u64, Errno> {
    let outcome = match row(call.number).map(|row| row.action) {
        None => private_call(task, local, call).map_err(Failure::from),
        Some(Action::Emulate(kind)) => emulated_call(task, local, kind, call.args),
        Some(_) => other_call(task, call),
    };
    outcome.map_err(|failure| task.host.errno_of(failure))
}

fn private_call(task: Task, local: &mut ThreadState, call: &Call) -> Result<u64, Errno> {
    let [first, second, third, ..] = call.args;
    match call.number {
        gate::PROGRAM_CALL => {
            let [number, args @ .., pc]: [u64; 8] = task.translator_memory().read_value(first)?;
            local.announced_at = pc;
            let answer = announce(
                &mut SyscallContext { linux: linux(), task, local },
                &Call { number, args },
            );
            if let Some(result) = answer {
                let at = core::mem::offset_of!(gate::ProgramCall, result) as u64;
                task.translator_memory().write_value(first + at, &result)?;
            }
            let traced =
                if task.kernel.run.settings.trace_calls { verdict::WANTS_RESULT } else { 0 };
            return Ok(traced | answer.map_or(0, |_| verdict::ANSWERED));
        }
        gate::PROGRAM_RESULT => local.finish_call(task, Some(first as i64)),
        gate::CPUID => task
            .translator_memory()
            .write_value(third, &instructions::cpuid(task.host, first as u32, second as u32))?,
        gate::DESCRIBE_OPAQUE => {
            let (memory, mut code) = (task.translator_memory(), [0; LONGEST_INSTRUCTION]);
            let code = &mut code[..memory.readable(first, LONGEST_INSTRUCTION as u64) as usize];
            memory.read(first, code)?;
            let Some(description) = opaque::describe(code, second) else { return Ok(0) };
            return memory.write_value(third, &description).map(|()| 1);
        }
        gate::TIMESTAMP => {
            let (counter, aux) = instructions::timestamp(task.host);
            if first != 0 {
                task.translator_memory().write_value(first, &aux)?;
            }
            return Ok(counter);
        }
        gate::GETENV => {
            return Ok(
                match &task.translator_memory().read_c_string(first, 256).unwrap_or_default()[..] {
                    b"DYNAMORIO_OPTIONS" => task.host.config.translator_options.start,
                    b"DYNAMORIO_EXE_PATH" => task.program().path_address.0,
                    b"RATEL_ENDING" => exit_events::is_ending(task).into(),
                    _ => 0,
                },
            );
        }
        gate::UNSUPPORTED => {
            let text = task.translator_memory().read_c_string(first, 256)?;
            let what = String::from_utf8_lossy(&text);
            task.observe(|observer| observer.on_unsupported(task, &what, None));
        }
        // A client's events must see every call, and each instruction once.
        gate::SIGNAL_TRAMPOLINE if clients::are_present() => {}
        // A stopped thread must not be left in code that a new breakpoint discards.
        gate::SIGNAL_TRAMPOLINE if task.kernel.run.settings.is_debugged => {}
        gate::IS_DEBUGGED => return Ok(task.kernel.run.settings.is_debugged.into()),
        gate::NEXT_INSTRUCTION => {
            return Ok(debugger::next_instruction(
                task,
                local,
                registers_at(task, first)?,
                second != 0,
            ));
        }
        gate::CHECK_POINTS => {
            return Ok(points::check(task, local, &registers_at(task, first)?).into());
        }
        gate::NEXT_BREAKPOINT => return Ok(points::next_breakpoint(task, first)),
        gate::WATCHPOINT => {
            let Some(watchpoint) = points::watchpoint(task, first) else { return Ok(0) };
            return task.translator_memory().write_value(second, &watchpoint).map(|()| 1);
        }
        gate::SIGNAL_TRAMPOLINE => return Ok(signals::trampoline_address(task)),
        gate::HAS_TIMESTAMP => return Ok(task.host.is_sgx2().into()),
        gate::COUNTS_INSTRUCTIONS => return Ok(linux().policy.usage.counts_instructions.into()),
        gate::CHANGES_THREADS => return Ok(local.changes_threads.into()),
        gate::CHANGED_MEMORY => return code_changes::next(task, first),
        gate::CODE_CHANGED => return Ok(profile::faults::note_code_change(task, first).into()),
        gate::MEMORY_AT => {
            let Some((range, prot)) = task.kernel.space.lock().extent_at(first) else {
                return Ok(0);
            };
            let prot = prot.map_or(gate::UNMAPPED, |prot| prot.bits());
            return task
                .translator_memory()
                .write_value(second, &[range.start, range.end, prot])
                .map(|()| 1);
        }
        gate::THREAD_READY => {
            signals::thread_ready(task, local, [first, second, third]);
            exec::finish_launch(task, local);
            task.observe(|observer| observer.on_phase(task, true));
        }
        gate::PROGRAM_STATE => return signals::take_program_state(task, local, first, second),
        gate::SIGNALS_DRAINED => signals::recall_stop(task, local),
        _ => return monitors::call(task, local, call),
    }
    Ok(0)
}

/// DynamoRIO keeps the first eight in the reverse order of their encoding.
fn registers_at(task: Task, address: u64) -> Result<Registers, Errno> {
    let mut words: [u64; 18] = task.translator_memory().read_value(address)?;
    words[..8].reverse();
    Ok(transmute!(words))
}

fn emulated_call(task: Task, local: &mut ThreadState, kind: Emulated, args: [u64; 6]) -> SysResult {
    use Emulated::*;
    let [first, second, third, fourth, fifth, _] = args;
    if matches!(kind, clone | rt_sigreturn | exit_group) {
        save_whole_context(&mut local.context);
    }
    match kind {
        gettid => Ok(task.thread.tid() as u64),
        getpid => Ok(task.kernel.process.pid() as u64),
        mmap => {
            let anonymous = fourth & u64::from(MAP_ANONYMOUS) != 0;
            let mapped =
                if anonymous { MapSource::Anonymous } else { DYNAMORIO.files.map(task, fifth)? };
            // It loads the program by reserving the whole image first, with the file open.
            let for_program = third == 0 && DYNAMORIO.files.is_loading_program(task.host);
            let area = if for_program { Zone::Program } else { Zone::Translator };
            let outcome = ratel_mm::mmap(task.translator_memory(), area, mapped, args);
            // It would go on without that part of the program.
            if let (Err(Failure::Errno(errno)), true) =
                (&outcome, third != 0 && DYNAMORIO.files.is_loading_program(task.host))
            {
                task.host
                    .abort(format_args!("cannot load the program: a part of it gives {errno}"));
            }
            outcome
        }
        mprotect
            if !DYNAMORIO.files.is_loading_program(task.host)
                && profile::faults::around_watch(task, || {
                    code_changes::watch(task, first, second, third)
                }) =>
        {
            Ok(0)
        }
        mprotect => {
            memory_calls::mprotect(task.translator_memory(), first, second, third)?;
            if third & u64::from(PROT_EXEC) != 0 {
                DYNAMORIO.clients.note(task, first);
            }
            Ok(0)
        }
        brk if first == 0 => Ok(task.kernel.space.lock().set_heap_end(0)),
        munmap => memory_calls::munmap(task.translator_memory(), first, second),
        mremap => memory_calls::mremap(task.translator_memory(), args),
        futex => ratel_task::futex::futex(task, task.translator_memory(), args),
        clone => {
            let (memory, call) =
                (task.translator_memory(), Call { number: __NR_clone.into(), args });
            lifecycle::clone(task, local, memory, CloneRequest::read(&memory, &call)?)
        }
        // It asks for nothing, to learn whether the call exists.
        clone3 => Err(Errno::EINVAL.into()),
        arch_prctl => Ok(segment_base(task, local, first, second)?),
        // A client may end the process. DynamoRIO's own failures have the code -1.
        exit | exit_group
            if !lifecycle::has_begun_exit(task)
                && (!clients::are_present() || first as i32 == -1) =>
        {
            task.host.abort(format_args!("DynamoRIO could not go on"))
        }
        exit => lifecycle::exit_thread(task, local, first),
        exit_group => match exit_events::take_deferred(task) {
            Some(action) => {
                action(task, local);
                Ok(0)
            }
            None => lifecycle::exit_with_code(task, first),
        },
        rt_sigaction | rt_sigprocmask | rt_sigreturn | sigaltstack | kill | tkill | tgkill
        | rt_sigqueueinfo | rt_tgsigqueueinfo => Ok(signals::call(task, local, kind, args)?),
        _ => Err(Errno::ENOSYS.into()),
    }
}

fn segment_base(
    task: Task,
    local: &mut ThreadState,
    code: u64,
    address: u64,
) -> Result<u64, Errno> {
    let gs_base = &task.thread.gs_base;
    match code {
        ARCH_SET_GS | ARCH_SET_FS if address >= 1 << 47 => return Err(Errno::EPERM),
        ARCH_SET_GS => task.set_gs_base(address),
        ARCH_SET_FS => local.fs_base = address,
        ARCH_GET_GS => task.translator_memory().write_value(address, &gs_base.load(Relaxed))?,
        ARCH_GET_FS => task.translator_memory().write_value(address, &local.fs_base)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn other_call(task: Task, call: &Call) -> SysResult {
    let (host, memory, [first, second, ..]) = (task.host, task.translator_memory(), call.args);
    Ok(match call.number as u32 {
        __NR_sched_yield => host.call_unchecked(ocall::Yield {}).min(0) as u64,
        __NR_getppid => syscall!(host, __NR_getppid)?,
        __NR_gettimeofday => {
            let mut time = [0u64; 2];
            syscall!(host, __NR_gettimeofday, time.as_mut_bytes(), 0)?;
            memory.write_value(first, &time).map(|()| 0)?
        }
        __NR_uname => memory.write_value(first, &host.uname()?).map(|()| 0)?,
        __NR_nanosleep => sleep(task, first, second)?,
        // The program's timers are the host's. The translator has this one to itself.
        __NR_setitimer if first == ITIMER_VIRTUAL.into() => {
            let [seconds, microseconds]: [i64; 2] = memory.read_value(second)?;
            let nanoseconds = (seconds * 1_000_000 + microseconds) * 1000;
            DYNAMORIO.is_profiling.store(nanoseconds != 0, Relaxed);
            host.call(ocall::SetProfileTimer { nanoseconds }).map(|_| 0)?
        }
        __NR_getitimer => memory.write_value(second, &[0u64; 4]).map(|()| 0)?,
        _ => DYNAMORIO.files.call(task, call)?,
    })
}

/// After a signal the translator sleeps again, for whatever it finds at `rest`.
fn sleep(task: Task, length: u64, rest: u64) -> Result<u64, Errno> {
    let memory = task.translator_memory();
    let (length, mut left): ([u64; 2], _) = (memory.read_value(length)?, [0u64; 2]);
    let outcome = syscall!(task.host, __NR_nanosleep, length.as_bytes(), left.as_mut_bytes());
    if outcome == Err(Errno::EINTR) && rest != 0 {
        memory.write_value(rest, &left)?;
    }
    outcome
}
