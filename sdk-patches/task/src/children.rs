//! Child processes: how the host makes one, and what is believed of how it has ended.

use crate::lifecycle::CORE_FLAG;
use crate::signals::{self, SigInfo, Signal};
use crate::{CloneRequest, ProcessSnapshot, Task, checked_id, stop_the_world};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_abi::exit_status::{CANNOT_EXECUTE, RATEL_FAILED};
use ratel_abi::ocall::{self, Extent};
use ratel_coordinator::members::{Abandon, Admit, HasChild, Inherit, Reap, Reaping};
use ratel_platform::{Saver, SysResult};
use ratel_syscalls::{Call, Errno, Failure, Interruption, ProgramMemory};
use ratel_vfs::{HostCall, SCRATCH, list_for_host};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// About two seconds.
const PATIENCE: u32 = 200;
const STOPPED: u32 = 0x7f;
const CONTINUED: u32 = 0xffff;

#[derive(Clone, Copy)]
pub struct Child {
    pub pid: i32,
    /// Its id with the coordinator, or 0 if there is none.
    pub member: u64,
}

impl Child {
    fn known_as(self, task: Task) -> i32 {
        if task.kernel.run.is_coordinated() { self.pid } else { 0 }
    }

    pub fn saver(self, task: Task) -> Saver {
        let mut to = Saver::new(task.host);
        to.handles = (self.member != 0).then(Vec::new);
        to
    }

    /// Gives it the objects that have been saved for it.
    pub fn inherit(self, task: Task, to: &mut Saver) {
        if let Some(handles) = to.handles.take() {
            task.link().tell(Inherit { child: self.member, pid: self.known_as(task), handles });
        }
    }

    pub fn abandon(self, task: Task) {
        if self.member != 0 {
            task.link().tell(Abandon { child: self.member, pid: self.known_as(task) });
        }
    }
}

/// With `on_vfork`, that is given the child's area before any other OCALL.
pub fn fork_on_host(
    task: Task,
    request: &CloneRequest,
    on_vfork: Option<fn(Task, Extent)>,
) -> Result<(ProcessSnapshot, Child), Failure> {
    let host = task.host;
    let member = task.link().coordinator().map_or(0, |_| host.random_id());
    let (is_vfork, changes) = (on_vfork.is_some(), request.changes_to_fork());
    let user = request.has(CLONE_NEWUSER).then(|| task.caller().user());
    let (mut snapshot, outcome) = task.kernel.process.snapshot(task, |open| {
        let count = list_for_host(host, open);
        let (pid, extent) = host.fetch(ocall::Fork { is_vfork, count, member, changes })?;
        on_vfork.inspect(|on_vfork| on_vfork(task, extent));
        Ok(pid)
    });
    let child = match outcome {
        Ok(pid) => Child { pid: checked_id(host, pid), member },
        Err(Errno::EBUSY) => {
            stop_the_world::sleep(task, stop_the_world::LONG_SLEEP);
            return Err(Interruption::NotBegun.into());
        }
        Err(Errno::ENOMEM) => return Err(Errno::ENOMEM.into()),
        Err(errno @ (Errno::EPERM | Errno::EINVAL | Errno::ENOSPC | Errno::EACCES))
            if changes != 0 =>
        {
            return Err(errno.into());
        }
        Err(_) => return Err(Errno::EAGAIN.into()),
    };
    if !request.has(CLONE_FS) {
        snapshot.files.unshare_directory();
    }
    snapshot.files.outer_user = user.or(snapshot.files.outer_user);
    if member != 0 {
        task.link().tell(Admit { child: member, pid: child.known_as(task), changes });
    }
    Ok((snapshot, child))
}

/// A child that has not told of its end seems killed, unless Ratel itself has failed in it.
fn wait_status(task: Task, pid: i32, how: Reaping, alleged: u32) -> u32 {
    let is_ratels = [RATEL_FAILED, CANNOT_EXECUTE].iter().any(|it| alleged == u32::from(*it) << 8);
    match task.link().get(Reap { pid, how }) {
        _ if !task.host.defends(defence::STATUSES) => alleged,
        Some(told) => told,
        None if is_ratels => alleged,
        None => SIGKILL,
    }
}

/// For the `siginfo_t` of a child that is said to have ended.
pub(crate) fn check_ending(task: Task, mut info: SigInfo, how: Reaping) -> SigInfo {
    let alleged =
        (info.fields[1] as u32 & 0xff) << if info.code as u32 == CLD_EXITED { 8 } else { 0 };
    (info.code, info.fields[1]) = match wait_status(task, info.sender(), how, alleged) {
        status if status & STOPPED == 0 => (CLD_EXITED as i32, u64::from(status >> 8)),
        status if u64::from(status) & CORE_FLAG != 0 => {
            (CLD_DUMPED as i32, u64::from(status & STOPPED))
        }
        status => (CLD_KILLED as i32, u64::from(status & STOPPED)),
    };
    info
}

/// Has the host write the child's status at [`SCRATCH`]. Programs take ECHILD for a child's success,
/// so that is checked too. `selector` is a child's id, or -1 for any.
fn on_host(
    task: Task,
    host_call: &mut HostCall,
    call: &Call,
    selector: Option<i32>,
    options: u32,
) -> Result<(u64, Vec<u8>), Failure> {
    let is_checked = options & (__WCLONE | __WNOTHREAD) == 0
        && !task.is_vfork_child()
        && task.host.defends(defence::STATUSES);
    // Another thread may be halfway through a `fork` or a wait.
    for attempt in 0..PATIENCE {
        let mut bytes = Vec::from(SigInfo::new_zeroed().as_bytes());
        match host_call.forward_with(call, &mut bytes) {
            Err(Failure::Errno(Errno::ECHILD))
                if is_checked
                    && !signals::has_ignored_children(task)
                    && selector.is_some_and(|it| task.link().get(HasChild(it, options))) =>
            {
                task.host.pause(attempt)
            }
            Err(Failure::Errno(errno))
                if !matches!(
                    errno,
                    Errno::ECHILD
                        | Errno::EINTR
                        | Errno::EINVAL
                        | Errno::EFAULT
                        | Errno::EAGAIN
                        | Errno::EBADF
                        | Errno::ESRCH
                ) =>
            {
                break;
            }
            outcome => return Ok((outcome?, bytes)),
        }
    }
    task.host.lied("it does not let a process wait for its child")
}

fn check_selected(task: Task, pid: i32, selector: Option<i32>, options: u32) {
    if pid < 0
        || pid == 0 && options & WNOHANG == 0
        || pid > 0 && selector.is_some_and(|it| it > 0 && it != pid)
    {
        task.host.lied("a child that was not waited for");
    }
}

pub fn wait4(task: Task, host_call: &mut HostCall, mut call: Call) -> SysResult {
    let address = core::mem::replace(&mut call.args[1], SCRATCH);
    let (selector, options) =
        (Some(call.args[0] as i32).filter(|it| *it > 0 || *it == -1), call.args[2] as u32);
    let (pid, bytes) = on_host(task, host_call, &call, selector, options)?;
    check_selected(task, pid as i32, selector, options);
    let status = match u32::read_from_prefix(&bytes).expect("it is longer").0 {
        _ if pid == 0 => return Ok(0),
        CONTINUED if options & WCONTINUED != 0 => CONTINUED,
        status if status & 0xff == STOPPED && options & WUNTRACED != 0 => status,
        status => wait_status(task, pid as i32, Reaping::Reaps, status),
    };
    if address != 0 {
        task.memory().write_value(address, &status)?;
    }
    Ok(pid)
}

pub fn waitid(task: Task, host_call: &mut HostCall, mut call: Call) -> SysResult {
    let address = core::mem::replace(&mut call.args[2], SCRATCH);
    let (id, options) = (call.args[1] as i32, call.args[3] as u32);
    let selector = match call.args[0] as u32 {
        P_ALL => Some(-1),
        P_PID => Some(id),
        P_PIDFD => task.caller().table().process(id),
        _ => None,
    };
    // Without WEXITED, Linux overlooks a child that has ended.
    let (_, bytes) =
        on_host(task, host_call, &call, selector.filter(|_| options & WEXITED != 0), options)?;
    let mut info = SigInfo::read_from_bytes(&bytes).expect("that is its size");
    check_selected(task, info.sender(), selector, options);
    info.number = Signal::CHLD.number();
    info = match info.code as u32 {
        _ if info.sender() == 0 => SigInfo::new_zeroed(),
        CLD_STOPPED if options & WSTOPPED != 0 => SigInfo { fields: with_a_signal(info), ..info },
        CLD_CONTINUED if options & WCONTINUED != 0 => {
            SigInfo { fields: with_a_signal(info), ..info }
        }
        _ => check_ending(
            task,
            info,
            if options & WNOWAIT == 0 { Reaping::Reaps } else { Reaping::Looks },
        ),
    };
    if address != 0 {
        // Linux leaves the padding and the rest as they are.
        task.memory().write(address, &info.as_bytes()[..12])?;
        task.memory().write(address + 16, &info.as_bytes()[16..28])?;
    }
    Ok(0)
}

/// The fields of a child that has stopped or continued. Its status must not be 0.
pub(crate) fn with_a_signal(SigInfo { mut fields, .. }: SigInfo) -> [u64; 14] {
    fields[1] = Signal::new(fields[1]).unwrap_or(Signal::STOP).number().into();
    fields
}
