//! `execve`. The enclave stays, and is emptied; the translator starts afresh from its measured
//! copy.

mod launch;
mod resolve;

pub(crate) use launch::launch;
pub use launch::{finish_launch, open_for_translator};
pub(crate) use resolve::{PreparedProgram, Target};

use crate::calls::SyscallContext;
use crate::fork::transfer::{self, Work};
use alloc::{format, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall;
use ratel_platform::{SysResult, saved_fields, syscall};
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_task::signals::{self, PendingSignals};
use ratel_task::{Task, ThreadState, exit_events, lifecycle, limits, stop_the_world, vfork};
use ratel_vfs::HostCall;

/// Linux's limits on one string with its NUL, and on all of them with their pointers.
const LONGEST_STRING: usize = 128 << 10;
const LEAST_ROOM: u64 = 128 << 10;
const MOST_ROOM: u64 = 6 << 20;

/// `execveat`
pub(crate) fn execute(
    cx: &mut SyscallContext,
    [directory, path, arguments, environment, flags, _]: [u64; 6],
) -> SysResult {
    let (task, policy) = (cx.task, cx.linux.policy);
    let (address, path) = (path, task.memory().read_c_string(path, PATH_MAX as usize - 1)?);
    if let Some(call) = cx.local.announced.filter(|call| !policy.ignores(call)) {
        let mut host_call = HostCall::new(task.caller());
        host_call.pin(address, path.clone());
        policy.check_call(&host_call, &call, cx.local.is_repeat)?;
    }
    let target = target(task, directory as i32, path, flags as u32)?;
    let mut program =
        PreparedProgram::find(task, policy, &target).map_err(|refusal| refusal.failure())?;

    // In a small enclave, the runtime's heap is the limit.
    let room = (limits::stack_limit(task) / 4).min(MOST_ROOM);
    let mut room = room.min(task.host.config.runtime_heap.size() / 8).max(LEAST_ROOM);
    room -= target.name.len() as u64 + 1;
    program.add_arguments(read_strings(task, arguments, &mut room)?);
    program.environment = read_strings(task, environment, &mut room)?;

    if task.host.is_vfork_child() {
        spawn(cx, program)
    } else if task.kernel.translator.has_clients() {
        // By then the translator has ended the other threads, so none can get in the way.
        exit_events::defer(task, |task, local| assert!(replace(task, local, program).is_ok()));
        Ok(0)
    } else {
        replace(task, cx.local, program)
    }
}

fn target(task: Task, directory: i32, path: Vec<u8>, flags: u32) -> Result<Target, Errno> {
    if path.is_empty() && flags & AT_EMPTY_PATH == 0 {
        return Err(Errno::ENOENT);
    }
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::EINVAL);
    }
    let follow = flags & AT_SYMLINK_NOFOLLOW == 0 || path.is_empty();
    if directory == AT_FDCWD || path.starts_with(b"/") {
        return Ok(Target { follow, ..Target::named(path) });
    }
    if !task.caller().is_open(directory) {
        return Err(Errno::EBADF);
    }
    let separator: &[u8] = if path.is_empty() { b"" } else { b"/" };
    let under = |root| [format!("{root}/fd/{directory}").as_bytes(), separator, &path].concat();
    let closes = syscall!(task.host, __NR_fcntl, directory, F_GETFD)? != 0;
    Ok(Target {
        name: under("/dev"),
        path: under("/proc/thread-self"),
        follow,
        name_lasts: !closes,
        is_nameless: path.is_empty(),
    })
}

fn read_strings(task: Task, list: u64, room: &mut u64) -> Result<Vec<Vec<u8>>, Errno> {
    let mut strings = Vec::new();
    if list == 0 {
        return Ok(strings);
    }
    loop {
        let address: u64 = task.memory().read_value(list.wrapping_add(8 * strings.len() as u64))?;
        if address == 0 {
            break;
        }
        let string = match task.memory().read_c_string(address, LONGEST_STRING - 1) {
            Err(Errno::ENAMETOOLONG) => return Err(Errno::E2BIG),
            outcome => outcome?,
        };
        *room = room.checked_sub(8 + string.len() as u64 + 1).ok_or(Errno::E2BIG)?;
        strings.push(string);
    }
    Ok(strings)
}

/// What `execve` does to the process, apart from its memory. There is no way back from this.
fn forget_program(task: Task, local: &mut ThreadState) {
    local.finish_call(task, Some(0));
    signals::forget_handlers(task);
    if let Err(errno) = task.host.call(ocall::ForgetProgram {})
        && !task.is_vfork_child()
    {
        task.host.abort(format_args!("cannot give the new program its credentials: {errno}"));
    }
    task.caller().forget_identity();
    // Last, since a parent may take the end of a pipe to mean that all is done.
    task.caller().close_on_exec();
}

fn replace(task: Task, local: &mut ThreadState, program: PreparedProgram) -> SysResult {
    let _alone = stop_the_world::end_others(task)?;
    lifecycle::become_first_thread(task);
    forget_program(task, local);
    task.kernel.process.reset_image(task.host);
    task.kernel.translator.reset();
    task.observe(|observer| observer.on_exec(task));
    task.kernel.space.lock().clear();
    ratel_task::code_changes::forget(task);
    *local = ThreadState::new(launch(task, program));
    Ok(0)
}

/// What a `vfork` child takes to its own enclave.
pub(crate) struct Spawn {
    program: PreparedProgram,
    pending: PendingSignals,
}

saved_fields!(Spawn { program, pending });

impl Spawn {
    pub fn launch(self, task: Task, local: &mut ThreadState) {
        signals::make_pending(task, self.pending);
        local.context = launch(task, self.program);
    }
}

fn spawn(cx: &mut SyscallContext, program: PreparedProgram) -> SysResult {
    let task = cx.task;
    forget_program(task, cx.local);
    // Only the child's copies of these close.
    for fd in
        task.kernel.translator.host_descriptors().into_iter().chain([task.program().file.number()])
    {
        let _ = syscall!(task.host, __NR_close, fd);
    }
    let blocked_signals = task.thread.mask();
    let pending = signals::withdraw_pending(task);
    let child = vfork::child(cx.local);
    if child.member != 0 {
        task.caller().share_files();
    }
    let (process, ()) = task.process().snapshot(task, |_| ());
    vfork::reclaim(task);

    let sent = transfer::send(
        cx,
        child,
        process,
        blocked_signals,
        Work::Execute(&Spawn { program, pending }),
    );
    let child = vfork::resume_parent(task, cx.local);
    Ok(sent.map(|()| child)?)
}
