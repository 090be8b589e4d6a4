//! The calls that the runtime answers for the program.

use super::own_process::{self, Direction};
use super::{SyscallContext, aio, cloning, host_ipc, numa, process_state, semaphores};
use crate::{exec, signalfd as signal_files};
use alloc::format;
use core::iter::once;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_abi::{ocall::Note, profile::note};
use ratel_fs::{ipc, memory::segments};
use ratel_mm::calls::{self as memory_calls, Locking};
use ratel_mm::map::{Prot, Zone};
use ratel_mm::{MapSource, ProgramAddress, public_segments};
use ratel_platform::SysResult;
use ratel_syscalls::{Call, Emulated, Errno, Failure, ProgramMemory};
use ratel_task::futex::futex2;
use ratel_task::signals::{self, calls as signal_calls};
use ratel_task::vfork::refuse_in_child;
use ratel_task::{Task, lifecycle, limits, service, xstate};
use ratel_vfs::{HostCall, MAX_TRANSFER, descriptor_calls};

const ROBUST_LIST_HEAD_SIZE: u64 = 24;

/// `ratel init` hears of these, to choose the enclave's size.
const LARGE_MAPPING: u64 = 1 << 30;

/// ARCH_CET_STATUS, which glibc tries in every run.
const OLD_CET_QUERY: u64 = 0x3001;

pub fn call(cx: &mut SyscallContext, kind: Emulated, call: &Call) -> SysResult {
    use Emulated::*;
    let args @ [first, second, third, fourth, ..] = call.args;
    let (task, local) = (cx.task, &mut *cx.local);
    match kind {
        mmap if fourth as u32 & MAP_SHARED != 0 && task.kernel.run.is_coordinated() => with_leases(
            task,
            || map(cx, call),
            |at| memory_calls::munmap(task.memory(), at, second),
        ),
        mmap => map(cx, call),
        munmap => memory_calls::munmap(task.memory(), first, second),
        mprotect => memory_calls::mprotect(task.memory(), first, second, third),
        mremap => memory_calls::mremap(task.memory(), args),
        brk => Ok(task.kernel.space.lock().set_heap_end(first)),
        madvise => memory_calls::madvise(task.memory(), first, second, third),
        msync => memory_calls::msync(task.memory(), first, second, third),
        mincore => memory_calls::mincore(task.memory(), first, second, third),
        mlock => memory_calls::mlock(task.memory(), first, second, Locking::Lock),
        mlock2 if third as u32 & !MLOCK_ONFAULT != 0 => Err(Errno::EINVAL.into()),
        mlock2 if third as u32 == 0 => {
            memory_calls::mlock(task.memory(), first, second, Locking::Lock)
        }
        mlock2 => memory_calls::mlock(task.memory(), first, second, Locking::LockOnFault),
        munlock => memory_calls::mlock(task.memory(), first, second, Locking::Unlock),
        mlockall => memory_calls::mlockall(task.memory(), first as u32),
        munlockall => {
            memory_calls::munlockall(task.memory());
            Ok(0)
        }
        mseal => memory_calls::mseal(task.memory(), first, second, third),
        get_mempolicy => numa::get_policy(task, args),
        set_mempolicy => numa::set_policy(task, args),
        mbind => numa::bind(task, args),
        move_pages => numa::move_pages(task, args),
        seccomp => super::seccomp::seccomp(task, first as u32, second as u32, third),
        sysfs => super::sysfs::sysfs(task, first as i32, second, third),
        shmat if task.kernel.run.has_private_memory() => {
            let attach = || segments::attach(&task.caller(), first, second, third);
            with_leases(task, attach, |at| Ok(public_segments::detach(task.memory(), at)?))
        }
        shmat => public_segments::attach(task.kernel.space, first, second, third),
        shmdt => Ok(public_segments::detach(task.memory(), first)?),
        process_vm_readv => own_process::copy_memory(task, args, Direction::FromRemote),
        process_vm_writev => own_process::copy_memory(task, args, Direction::ToRemote),
        process_madvise => own_process::advise(task, args),

        vmsplice => super::vmsplice::vmsplice(cx, args),
        io_setup => aio::set_up(task, first as u32, second),
        io_destroy => aio::destroy(task, first),
        io_submit => aio::submit(cx, first, second as i64, third),
        io_cancel => Err(aio::cancel(task, second).into()),
        io_getevents => Ok(aio::get_events(task, args)?),
        io_pgetevents => Ok(aio::get_events_under_mask(task, args)?),
        pidfd_getfd => own_process::copy_descriptor(cx, args),
        semctl if host_ipc::is_private(task, call) => {
            ipc::semaphores::control(&task.caller(), args)
        }
        semctl => semaphores::control(task, call),

        rt_sigaction => Ok(signal_calls::rt_sigaction(task, args)?),
        rt_sigprocmask => Ok(signal_calls::rt_sigprocmask(task, args)?),
        rt_sigreturn => Ok(signal_calls::rt_sigreturn(task, local)),
        rt_sigpending => Ok(signal_calls::rt_sigpending(task, first, second)?),
        rt_sigtimedwait => Ok(signal_calls::rt_sigtimedwait(task, args)?),
        rt_sigsuspend => Ok(signal_calls::rt_sigsuspend(task, first, second)?),
        pause => Ok(signal_calls::pause(task)?),
        sigaltstack => Ok(signal_calls::sigaltstack(task, local, args)?),
        signalfd | signalfd4 => signal_files::open(task, call),
        kill | tkill | tgkill | rt_sigqueueinfo | rt_tgsigqueueinfo => {
            signals::send::send(task, kind, call)
        }

        clone | clone3 | fork | vfork => cloning::make(cx, call),
        execve => exec::execute(cx, [AT_FDCWD as u64, first, second, third, 0, 0]),
        execveat => exec::execute(cx, args),
        exit | exit_group if task.host.is_vfork_child() => {
            Ok(ratel_task::vfork::exit(task, local, (first & 0xff) << 8))
        }
        exit => lifecycle::exit_thread(task, local, first),
        exit_group => lifecycle::exit_with_code(task, first),
        futex => ratel_task::futex::futex(task, task.memory(), args),
        futex_wake => futex2::wake(task, args),
        futex_wait => futex2::wait(task, args),
        futex_requeue => futex2::requeue(task, args),
        futex_waitv => futex2::wait_for_any(task, args),
        set_tid_address => {
            local.clear_tid_address = ProgramAddress(first);
            Ok(task.tid() as u64)
        }
        set_robust_list if second != ROBUST_LIST_HEAD_SIZE => Err(Errno::EINVAL.into()),
        set_robust_list => {
            task.thread.robust_list.store(first, Relaxed);
            Ok(0)
        }
        get_robust_list => {
            let owner = if first as i32 == 0 {
                Some(task.thread)
            } else {
                signals::thread_with_id(task, first as i32)
            };
            let head = owner.ok_or(Errno::ESRCH)?.robust_list.load(Relaxed);
            task.memory().write_value(third, &ROBUST_LIST_HEAD_SIZE)?;
            Ok(task.memory().write_value(second, &head).map(|()| 0)?)
        }
        getpid => Ok(task.pid() as u64),
        gettid => Ok(task.tid() as u64),

        getrandom => {
            let (flags, exclusive) = (third as u32, GRND_RANDOM | GRND_INSECURE);
            if flags & !(GRND_NONBLOCK | exclusive) != 0 || flags & exclusive == exclusive {
                return Err(Errno::EINVAL.into());
            }
            Ok(give_random(task, first, second)?)
        }
        // The monitors answer the calls on FS and GS. Linux no longer knows the CET query either.
        arch_prctl if first == OLD_CET_QUERY => Err(Errno::EINVAL.into()),
        arch_prctl => xstate::arch_prctl(task, local, first as u32, second).unwrap_or_else(|| {
            Err(Failure::unsupported(Errno::EINVAL, format!("arch_prctl {first:#x}")))
        }),
        getrlimit if second == 0 && (first as u32) < RLIM_NLIMITS => Err(Errno::EFAULT.into()),
        getrlimit => limits::exchange(task, first as u32, 0, second),
        setrlimit if second == 0 => Err(Errno::EFAULT.into()),
        setrlimit => set_limit(task, first as u32, second, 0),
        prlimit64 if first as i32 == 0 || signals::is_own_id(task, first as i32) => {
            set_limit(task, second as u32, third, fourth)
        }
        prlimit64 => HostCall::new(task.caller()).forward(call),
        close_range => descriptor_calls::close_range(&mut HostCall::new(task.caller()), call),
    }
}

fn set_limit(task: Task, resource: u32, new: u64, old: u64) -> SysResult {
    let is_low = |soft: u64| soft < ratel_volume::LARGEST_HOST_FILE;
    if resource == RLIMIT_FSIZE && new != 0 && task.memory().read_value(new).is_ok_and(is_low) {
        process_state::keep_size_limit_from_volumes(task)?;
    }
    limits::exchange(task, resource, new, old)
}

/// For a new mapping whose pages another may want.
fn with_leases(
    task: Task,
    map: impl FnOnce() -> SysResult,
    unmap: impl FnOnce(u64) -> SysResult,
) -> SysResult {
    refuse_in_child(task, Errno::ENOMEM, "a shared mapping")?;
    let address = map()?;
    service::start_if_needed(task)
        .map(|()| address)
        .or_else(|_| unmap(address).and(Err(Errno::ENOMEM.into())))
}

fn map(cx: &SyscallContext, call: &Call) -> SysResult {
    let (task, [_, length, _, flags, ..]) = (cx.task, call.args);
    if flags as u32 & MAP_GROWSDOWN != 0 {
        let limit = limits::stack_limit(task);
        task.kernel.space.lock().stack_limit = limit;
    }
    let address = map_source(cx, call)?;
    if length >= LARGE_MAPPING && task.host.allows_diagnostics() {
        let argument = task.kernel.space.lock().mapped_bytes();
        task.host.call_unchecked(Note { note: note::ADDRESS_SPACE, argument });
    }
    Ok(address)
}

fn map_source(cx: &SyscallContext, call: &Call) -> SysResult {
    let (task, args @ [_, length, prot, flags, fd, _]) = (cx.task, call.args);
    if flags & u64::from(MAP_ANONYMOUS) != 0 {
        return ratel_mm::mmap(task.memory(), Zone::Program, MapSource::Anonymous, args);
    }
    refuse_in_child(task, Errno::ENODEV, "mmap of a file")?;
    let (caller, prot) = (task.caller(), Prot::from_bits_truncate(prot));
    let _in_use = caller.use_descriptors(call, || once(fd as i32));
    let fd = caller.descriptor(fd as i32)?;
    let mapped = ratel_mm::mmap(task.memory(), Zone::Program, fd.map(&caller, prot)?, args);
    mapped.inspect(|_| cx.linux.policy.usage.count_mapping(length))
}

fn give_random(task: Task, address: u64, count: u64) -> Result<u64, Errno> {
    let length = task.memory().writable(address, count.min(MAX_TRANSFER));
    if length == 0 && count != 0 || address > memory_calls::END_OF_USER_SPACE {
        return Err(Errno::EFAULT);
    }
    let mut buffer = [0; 512];
    for done in (0..length).step_by(buffer.len()) {
        let part = &mut buffer[..512.min(length - done) as usize];
        task.host.fill_with_random(part);
        task.memory().write(address + done, part)?;
    }
    Ok(length)
}
