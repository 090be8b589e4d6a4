//! The calls that the runtime answers for the program.

use super::link::Link;
use super::{aio, limits, own_process, pipes, semaphores};
use crate::memory::calls::{self as memory_calls, Mapped};
use crate::memory::{self, GuestMemory};
use crate::namespace::Description;
use crate::process::fork::{self as forking, Request};
use crate::process::{self, exec};
use crate::signals::{self, calls as signal_calls};
use crate::threads::{self, Local, futex2, lifecycle};
use crate::{files, manifest, policy};
use alloc::format;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_core::memory::Area;
use ratel_syscalls::{Call, Emulated, Errno, Failure, ProgramMemory, forward};

const MEMORY: GuestMemory = GuestMemory::Program;
const ROBUST_LIST_HEAD_SIZE: u64 = 24;

/// ARCH_CET_STATUS, which glibc tries in every run.
const OLD_CET_QUERY: u64 = 0x3001;

pub fn call(local: &mut Local, kind: Emulated, call: &Call) -> Result<u64, Failure> {
    use Emulated::*;
    let args @ [first, second, third, fourth, fifth, _] = call.args;
    let thread = threads::current();
    match kind {
        mmap => {
            let anonymous = fourth & u64::from(MAP_ANONYMOUS) != 0;
            let mapped = if anonymous {
                Mapped::Nothing
            } else {
                process::vfork::refuse_in_child(Errno::ENODEV, "mmap of a file")?;
                files::mappable(fifth as i32, third)?
            };
            let count = |_: &u64| policy::usage::count_mapping(if anonymous { 0 } else { second });
            memory_calls::mmap(MEMORY, Area::Program, mapped, args).inspect(count)
        }
        munmap => memory_calls::munmap(MEMORY, first, second),
        mprotect => memory_calls::mprotect(MEMORY, first, second, third),
        mremap => memory_calls::mremap(MEMORY, args),
        brk => Ok(memory::lock().set_heap_end(first)),
        madvise => memory_calls::madvise(MEMORY, first, second, third),
        msync => memory_calls::msync(MEMORY, first, second, third),
        mincore => memory_calls::mincore(MEMORY, first, second, third),
        mlock => memory_calls::mlock(MEMORY, first, second, true),
        mlock2 if third as u32 & !MLOCK_ONFAULT != 0 => Err(Errno::EINVAL.into()),
        mlock2 => memory_calls::mlock(MEMORY, first, second, third as u32 == 0),
        munlock => memory_calls::mlock(MEMORY, first, second, false),
        mlockall if first as u32 & !MCL_ONFAULT == 0 || first as u32 > 7 => {
            Err(Errno::EINVAL.into())
        }
        mlockall | munlockall => Ok(0),
        shmat => memory::segments::attach(first, second, third),
        shmdt => Ok(memory::segments::detach(first)?),
        process_vm_readv => own_process::copy_memory(args, own_process::Way::FromRemote),
        process_vm_writev => own_process::copy_memory(args, own_process::Way::ToRemote),
        process_madvise => own_process::advise(args),

        vmsplice => pipes::vmsplice(local, args),
        io_setup => aio::set_up(first as u32, second),
        io_destroy => aio::destroy(first),
        io_submit => aio::submit(local, first, second as i64, third),
        io_cancel => Err(aio::cancel(second).into()),
        io_getevents => Ok(aio::get_events(local, args)?),
        io_pgetevents => Ok(aio::get_events_under_mask(local, args)?),
        pidfd_getfd => own_process::copy_descriptor(local, args),
        semctl => semaphores::control(local, call),

        rt_sigaction => Ok(signal_calls::rt_sigaction(args)?),
        rt_sigprocmask => Ok(signal_calls::rt_sigprocmask(args)?),
        rt_sigreturn => Ok(signal_calls::rt_sigreturn(local)),
        rt_sigpending => Ok(signal_calls::rt_sigpending(first, second)?),
        rt_sigtimedwait => Ok(signal_calls::rt_sigtimedwait(local, args)?),
        rt_sigsuspend => Ok(signal_calls::rt_sigsuspend(local, first, second)?),
        pause => Ok(signal_calls::pause(local)?),
        sigaltstack => Ok(signal_calls::sigaltstack(local, args)?),
        signalfd | signalfd4 => {
            signal_calls::watch_by_descriptor(second, third)?;
            forward(&mut Link::for_program(local), call).inspect(|fd| {
                if manifest::is_present() {
                    files::describe(*fd, Description::Signals);
                }
            })
        }
        kill | tkill | tgkill | rt_sigqueueinfo | rt_tgsigqueueinfo => {
            signals::send::send(&mut Link::for_program(local), kind, call)
        }

        clone if local.changes_threads => lifecycle::clone(local, MEMORY, args),
        clone => forking::clone(local, Request::new(args)),
        fork => forking::clone(local, Request::with_flags(0)),
        vfork => forking::clone(local, Request::with_flags(forking::VFORK_FLAGS)),
        execve => exec::execute(local, [AT_FDCWD as u64, first, second, third, 0, 0]),
        execveat => exec::execute(local, args),
        exit | exit_group if process::vfork::is_child() => {
            Ok(process::vfork::exit(local, (first & 0xff) << 8))
        }
        exit => lifecycle::exit_thread(local, first),
        exit_group => lifecycle::exit_with_code(first),
        futex => threads::futex::futex(local, MEMORY, args),
        futex_wake => futex2::wake(local, args),
        futex_wait => futex2::wait(local, args),
        futex_requeue => futex2::requeue(local, args),
        futex_waitv => futex2::wait_for_any(local, args),
        set_tid_address => {
            local.clear_tid_address = first;
            Ok(process::tid() as u64)
        }
        set_robust_list if second != ROBUST_LIST_HEAD_SIZE => Err(Errno::EINVAL.into()),
        set_robust_list => {
            thread.robust_list.store(first, Relaxed);
            Ok(0)
        }
        get_robust_list => {
            let owner = if first as i32 == 0 {
                Some(thread)
            } else {
                signals::thread_with_id(first as i32)
            };
            let head = owner.ok_or(Errno::ESRCH)?.robust_list.load(Relaxed);
            MEMORY.write_value(third, &ROBUST_LIST_HEAD_SIZE)?;
            Ok(MEMORY.write_value(second, &head).map(|()| 0)?)
        }
        getpid => Ok(process::pid() as u64),
        gettid => Ok(process::tid() as u64),

        getrandom => {
            let (flags, exclusive) = (third as u32, GRND_RANDOM | GRND_INSECURE);
            if flags & !(GRND_NONBLOCK | exclusive) != 0 || flags & exclusive == exclusive {
                return Err(Errno::EINVAL.into());
            }
            Ok(files::fill_with_random(MEMORY, first, second)?)
        }
        // The monitors answer the calls on FS and GS. Linux no longer knows the CET query either.
        arch_prctl if first == OLD_CET_QUERY => Err(Errno::EINVAL.into()),
        arch_prctl => Err(Failure::Unsupported {
            errno: Errno::EINVAL,
            what: format!("arch_prctl {first:#x}"),
        }),
        getrlimit if second == 0 => Err(Errno::EFAULT.into()),
        getrlimit => limits::exchange(first as u32, 0, second),
        setrlimit if second == 0 => Err(Errno::EFAULT.into()),
        setrlimit => limits::exchange(first as u32, second, 0),
        prlimit64 if first as i32 == 0 || signals::is_own_id(first as i32) => {
            limits::exchange(second as u32, third, fourth)
        }
        prlimit64 | close_range => forward(&mut Link::for_program(local), call),
    }
}
