//! The small Linux that the translator sees. Its housekeeping is answered inside, without an exit.

pub mod changes;
pub mod clients;
mod files;
pub mod image;

pub use files::FIRST_DESCRIPTOR;

use crate::arch::{cpu, entry::whole_context, image as measured};
use crate::calls::{self, link};
use crate::files::hidden::HiddenFile;
use crate::memory::calls::{self as memory_calls, Mapped};
use crate::memory::{self, GuestMemory};
use crate::signals::translator as signals;
use crate::threads::{self, Local, lifecycle};
use crate::{enclave, host, instructions, launch, process, profile, report, stack};
use alloc::{string::String, sync::Arc, vec::Vec};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_abi::gate::{self, verdict};
use ratel_abi::ocall::Op;
use ratel_core::memory::Area;
use ratel_syscalls::{Action, Call, Emulated, Errno, Failure, ProgramMemory, row};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

const MEMORY: GuestMemory = GuestMemory::Translator;
const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;
const ARCH_GET_FS: u64 = 0x1003;
const ARCH_GET_GS: u64 = 0x1004;

static PROFILING: AtomicBool = AtomicBool::new(false);

/// What a forked child needs besides the translator's memory.
#[derive(Serialize, Deserialize)]
pub struct Heritage {
    clients_code: clients::Code,
    logs: Vec<(i32, Arc<HiddenFile>)>,
}

impl Heritage {
    pub fn now() -> Self {
        Self { clients_code: clients::code(), logs: files::logs() }
    }

    pub fn take_over(self) {
        clients::begin_with(self.clients_code);
        files::keep_only(self.logs);
    }
}

/// For `execve`.
pub fn forget() {
    Heritage { clients_code: Default::default(), logs: Vec::new() }.take_over();
    PROFILING.store(false, Relaxed);
    threads::current().changed_memory.lock().clear();
    signals::forget();
    stack::forget(0..u64::MAX);
    profile::note_phase(false);
}

/// The host's descriptors.
pub fn log_descriptors() -> Vec<i32> {
    files::logs().iter().map(|(_, log)| log.descriptor()).collect()
}

pub fn holds_code_at(address: u64) -> bool {
    enclave::config().translator_image.range().contains(&address) || clients::hold_code_at(address)
}

pub fn is_profiling() -> bool {
    PROFILING.load(Relaxed)
}

pub fn call(local: &mut Local, call: &Call) -> Result<u64, Errno> {
    let outcome = match row(call.number).map(|row| row.action) {
        None => private_call(local, call).map_err(Failure::from),
        Some(Action::Emulate(kind)) => emulated_call(local, kind, call.args),
        Some(_) => other_call(call).map_err(Failure::from),
    };
    outcome.map_err(|failure| match failure {
        Failure::Errno(errno) | Failure::Unsupported { errno, .. } => errno,
        Failure::Interrupted(_) => Errno::EINTR,
        Failure::HostLied(lie) => host::lied(lie),
    })
}

fn private_call(local: &mut Local, call: &Call) -> Result<u64, Errno> {
    let [first, second, third, ..] = call.args;
    match call.number {
        gate::PROGRAM_CALL => {
            let [number, args @ ..]: [u64; 7] = MEMORY.read_value(first)?;
            let answer = calls::announce(local, &Call { number, args });
            if let Some(result) = answer {
                let at = core::mem::offset_of!(gate::ProgramCall, result) as u64;
                MEMORY.write_value(first + at, &result)?;
            }
            let traced = if report::is_tracing() { verdict::WANTS_RESULT } else { 0 };
            let profiled = if profile::is_on() { verdict::WANTS_PC } else { 0 };
            return Ok(traced | profiled | answer.map_or(0, |_| verdict::ANSWERED));
        }
        gate::PROGRAM_RESULT => report::trace_call(local, Some(first as i64)),
        gate::PROGRAM_PC => local.profile.pc = first,
        gate::CPUID => {
            MEMORY.write_value(third, &instructions::cpuid(first as u32, second as u32))?
        }
        gate::TIMESTAMP => {
            let (counter, aux) = instructions::timestamp();
            if first != 0 {
                MEMORY.write_value(first, &aux)?;
            }
            return Ok(counter);
        }
        gate::GETENV => {
            return Ok(match &MEMORY.read_c_string(first, 256).unwrap_or_default()[..] {
                b"DYNAMORIO_OPTIONS" => measured::config().translator_options.start,
                b"DYNAMORIO_EXE_PATH" => launch::running().path_address,
                b"RATEL_ENDING" => clients::is_ending().into(),
                _ => 0,
            });
        }
        gate::UNSUPPORTED => {
            let what = String::from_utf8_lossy(&MEMORY.read_c_string(first, 256)?).into();
            report::count_unsupported(what, None);
        }
        // A client's events must see every call, and each instruction once.
        gate::DETOUR if clients::are_present() => {}
        gate::DETOUR => return Ok(signals::detour_address()),
        gate::HAS_TIMESTAMP => return Ok(enclave::is_sgx2().into()),
        gate::COUNTS_INSTRUCTIONS => return Ok(crate::policy::usage::counts_instructions().into()),
        gate::CHANGES_THREADS => return Ok(local.changes_threads.into()),
        gate::CHANGED_MEMORY => return changes::next(first),
        gate::MEMORY_AT => {
            let Some((range, prot)) = memory::lock().extent_at(first) else { return Ok(0) };
            let prot = prot.map_or(gate::UNMAPPED, |prot| prot.bits());
            return MEMORY.write_value(second, &[range.start, range.end, prot]).map(|()| 1);
        }
        gate::THREAD_READY => {
            launch::keep_auxiliary_vector();
            signals::thread_ready(local, first);
            profile::note_phase(true);
        }
        gate::PROGRAM_STATE => return signals::take_program_state(local, first, second),
        gate::SIGNALS_DRAINED => signals::recall_summons(local),
        _ => return crate::monitors::call(local, call),
    }
    Ok(0)
}

fn emulated_call(local: &mut Local, kind: Emulated, args: [u64; 6]) -> Result<u64, Failure> {
    use Emulated::*;
    let [first, second, third, fourth, fifth, _] = args;
    if matches!(kind, clone | rt_sigreturn | exit_group) {
        whole_context(local);
    }
    match kind {
        gettid => Ok(threads::current().tid() as u64),
        getpid => Ok(process::own().pid() as u64),
        mmap => {
            let anonymous = fourth & u64::from(MAP_ANONYMOUS) != 0;
            let mapped = if anonymous { Mapped::Nothing } else { files::mappable(fifth)? };
            // It loads the program by reserving the whole image first, with the file open.
            let for_program = third == 0 && files::is_loading_program();
            let area = if for_program { Area::Program } else { Area::Translator };
            let outcome = memory_calls::mmap(MEMORY, area, mapped, args);
            // It would go on without that part of the program.
            if let (Err(Failure::Errno(errno)), true) =
                (&outcome, third != 0 && files::is_loading_program())
            {
                host::abort(format_args!("cannot load the program: a part of it gives {errno}"));
            }
            outcome
        }
        mprotect if !files::is_loading_program() && changes::watch(first, second, third) => Ok(0),
        mprotect => {
            memory_calls::mprotect(MEMORY, first, second, third)?;
            if third & u64::from(PROT_EXEC) != 0 {
                clients::note_code(first);
            }
            Ok(0)
        }
        brk if first == 0 => Ok(memory::lock().set_heap_end(0)),
        munmap => memory_calls::munmap(MEMORY, first, second),
        mremap => memory_calls::mremap(MEMORY, args),
        futex => threads::futex::futex(local, MEMORY, args),
        clone => lifecycle::clone(local, MEMORY, args),
        arch_prctl => Ok(segment_base(local, first, second)?),
        // A client may end the process. DynamoRIO's own failures have the code -1.
        exit | exit_group
            if !lifecycle::has_begun_exit() && (!clients::are_present() || first as i32 == -1) =>
        {
            host::abort(format_args!("DynamoRIO could not go on"))
        }
        exit => lifecycle::exit_thread(local, first),
        exit_group => match clients::take_last_act() {
            Some(act) => {
                act(local);
                Ok(0)
            }
            None => lifecycle::exit_with_code(first),
        },
        rt_sigaction | rt_sigprocmask | rt_sigreturn | sigaltstack | kill | tkill | tgkill
        | rt_sigqueueinfo | rt_tgsigqueueinfo => Ok(signals::call(local, kind, args)?),
        _ => Err(Errno::ENOSYS.into()),
    }
}

fn segment_base(local: &mut Local, code: u64, address: u64) -> Result<u64, Errno> {
    let gs_base = &threads::current().gs_base;
    match code {
        ARCH_SET_GS | ARCH_SET_FS if address >= 1 << 47 => return Err(Errno::EPERM),
        ARCH_SET_GS => {
            gs_base.store(address, Relaxed);
            cpu::set_gs_base(address);
        }
        ARCH_SET_FS => local.fs_base = address,
        ARCH_GET_GS => MEMORY.write_value(address, &gs_base.load(Relaxed))?,
        ARCH_GET_FS => MEMORY.write_value(address, &local.fs_base)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn other_call(call: &Call) -> Result<u64, Errno> {
    let [first, second, ..] = call.args;
    match call.number as u32 {
        __NR_sched_yield => Ok(host::request(Op::Yield, &[]).min(0) as u64),
        __NR_getppid => link::own_call(__NR_getppid, &[], &mut []),
        __NR_gettimeofday => relay(call, 0, size_of::<timeval>()),
        __NR_uname => relay(call, 0, 6 * 65),
        __NR_nanosleep => sleep(first, second),
        // The program's timers are the host's. The translator has this one to itself.
        __NR_setitimer if first == ITIMER_VIRTUAL.into() => {
            let [seconds, microseconds]: [u64; 2] = MEMORY.read_value(second)?;
            let interval = (seconds * 1_000_000 + microseconds) * 1000;
            PROFILING.store(interval != 0, Relaxed);
            host::try_request(Op::SetProfileTimer, &[interval]).map(|_| 0)
        }
        __NR_getitimer => MEMORY.write_value(second, &[0u64; 4]).map(|()| 0),
        _ => files::call(call),
    }
}

/// After a signal the translator sleeps again, for whatever it finds at `rest`.
fn sleep(length: u64, rest: u64) -> Result<u64, Errno> {
    let mut times: [[u64; 2]; 2] = [MEMORY.read_value(length)?, [0; 2]];
    let args = [link::OWN, link::OWN + size_of::<timespec>() as u64];
    let outcome = link::own_call(__NR_nanosleep, &args, times.as_mut_bytes());
    if outcome == Err(Errno::EINTR) && rest != 0 {
        MEMORY.write_value(rest, &times[1])?;
    }
    outcome
}

/// Has the host make a call that fills `size` bytes at argument `at`. Later ones are dropped.
fn relay(call: &Call, at: usize, size: usize) -> Result<u64, Errno> {
    let (mut args, mut buffer) = (call.args, alloc::vec![0; size]);
    args[at] = link::OWN;
    let result = link::own_call(call.number as u32, &args[..=at], &mut buffer)?;
    MEMORY.write(call.args[at], &buffer).map(|()| result)
}
