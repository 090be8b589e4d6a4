//! The arguments of `clone`, `clone3`, `fork` and `vfork`, in one form.

use crate::{Task, ThreadState, signals, vfork};
use alloc::format;
use linux_raw_sys::general::*;
use ratel_abi::ocall::Fork;
use ratel_mm::{ProgramAddress, UserMemory, calls::END_OF_USER_SPACE};
use ratel_platform::{SysResult, call_of};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::{HostCall, path_calls::read_extensible};
use serde::{Deserialize, Serialize};

/// What makes the new task a thread of this process.
const THREAD: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
const VFORK: u32 = CLONE_VM | CLONE_VFORK;
/// A thread and a process can both have these.
const COMMON: u32 = CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_SYSVSEM
    | CLONE_PARENT
    | CLONE_IO
    | CLONE_DETACHED
    | CLONE_PTRACE
    | CLONE_UNTRACED;
/// Linux nests no more PID namespaces than this.
const MOST_IDS: u64 = 32;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CloneRequest {
    /// Without the signal.
    flags: u32,
    pub exit_signal: u32,
    clears_handlers: bool,
    /// Its top, or 0.
    stack: u64,
    parent_address: u64,
    child_address: u64,
    pidfd_address: u64,
    pub(crate) tls: u64,
}

impl CloneRequest {
    /// Makes Linux's checks on the call's own form. `call` is one of the four.
    pub fn read(memory: &UserMemory, call: &Call) -> Result<Self, Failure> {
        let [flags, stack, parent_address, child_address, tls, _] = match call.number as u32 {
            __NR_clone3 => return Self::read_structure(memory, call.args[0], call.args[1]),
            __NR_fork => [SIGCHLD.into(), 0, 0, 0, 0, 0],
            __NR_vfork => [(VFORK | SIGCHLD).into(), 0, 0, 0, 0, 0],
            _ => call.args,
        };
        Ok(Self {
            flags: flags as u32 & !CSIGNAL,
            exit_signal: flags as u32 & CSIGNAL,
            clears_handlers: false,
            stack,
            parent_address,
            child_address,
            pidfd_address: parent_address,
            tls,
        })
    }

    fn read_structure(memory: &UserMemory, address: u64, size: u64) -> Result<Self, Failure> {
        // Older programs leave out the last three words, or the last one.
        let mut later = [0u64; 3];
        let known = size.clamp(CLONE_ARGS_SIZE_VER0.into(), CLONE_ARGS_SIZE_VER2.into());
        if size >= known && size <= 4096 {
            let part = &mut zerocopy::IntoBytes::as_mut_bytes(&mut later)[..known as usize - 64];
            read_extensible::<0>(memory, address.wrapping_add(known), size - known)?;
            memory.read(address.wrapping_add(64), part)?;
        }
        let first =
            read_extensible(memory, address, if size > 4096 { size } else { size.min(64) })?;
        let [flags, pidfd_address, child_address, parent_address, signal, stack, room, tls] = first;
        let ([ids, id_count, cgroup], has) = (later, |wanted: u32| flags as u32 & wanted != 0);
        let [clears_handlers, has_cgroup] =
            [CLONE_CLEAR_SIGHAND, CLONE_INTO_CGROUP].map(|flag| flags & flag != 0);
        let is_invalid = id_count > MOST_IDS
            || (ids == 0) != (id_count == 0)
            || signal > _NSIG.into()
            || has_cgroup && (cgroup > i32::MAX as u64 || size < CLONE_ARGS_SIZE_VER2.into())
            || flags & !(u64::from(u32::MAX) | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP) != 0
            || has(CLONE_DETACHED | CSIGNAL & !CLONE_NEWTIME)
            || has(CLONE_SIGHAND) && clears_handlers
            || has(CLONE_THREAD | CLONE_PARENT) && signal != 0
            || (stack == 0) != (room == 0)
            || stack.saturating_add(room) > END_OF_USER_SPACE;
        match () {
            _ if is_invalid => Err(Errno::EINVAL.into()),
            _ if ids != 0 => Err(Failure::unsupported(Errno::EPERM, "clone3 with set_tid")),
            _ if has_cgroup => Err(Failure::unsupported(Errno::EOPNOTSUPP, "CLONE_INTO_CGROUP")),
            _ => Ok(Self {
                flags: flags as u32,
                exit_signal: signal as u32,
                clears_handlers,
                stack: stack + room,
                parent_address,
                child_address,
                pidfd_address,
                tls,
            }),
        }
    }

    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Refuses the flags that Linux does, and then those that Ratel does.
    pub fn check(&self, task: Task) -> Result<(), Failure> {
        let has = |flags| self.has(flags);
        let shares_address = has(CLONE_PARENT_SETTID) && self.pidfd_address == self.parent_address;
        let is_invalid = has(CLONE_PIDFD) && (shares_address || has(CLONE_DETACHED))
            || has(CLONE_FS) && has(CLONE_NEWNS | CLONE_NEWUSER)
            || has(CLONE_THREAD) && (!has(CLONE_SIGHAND) || has(CLONE_NEWUSER | CLONE_NEWPID))
            || has(CLONE_SIGHAND) && !has(CLONE_VM);
        let own = self.flags & !COMMON;
        let (is_served, what) = match has(CLONE_THREAD) {
            _ if is_invalid => return Err(Errno::EINVAL.into()),
            true => (own & !CLONE_SETTLS == THREAD, "a new thread"),
            false => (matches!(own & !(CLONE_PIDFD | Fork::FLAGS), 0 | VFORK), "a new process"),
        };
        if !is_served {
            let what = format!("{what} with the clone flags {:#x}", self.flags);
            return Err(Failure::unsupported(Errno::EINVAL, what));
        } else if has(CLONE_PIDFD) && task.memory().writable(self.pidfd_address, 4) < 4 {
            return Err(Errno::EFAULT.into());
        }
        // With no room for the descriptor, there is to be no child.
        if let Some(trial) = self.open_pidfd(task, task.pid()).transpose()? {
            HostCall::new(task.caller()).go_to_the_end().close(trial);
        }
        refuse_pid_namespace(task, self.flags)?;
        vfork::refuse_in_child(task, Errno::EAGAIN, what)
    }

    /// The `clone` that a policy is to judge in its place.
    pub fn as_clone(&self) -> Call {
        let flags = (self.flags | self.exit_signal).into();
        call_of(__NR_clone, &[flags, self.stack, self.parent_address, self.child_address, self.tls])
    }

    /// See [`Fork::changes`].
    pub fn changes_to_fork(&self) -> u32 {
        (self.flags & Fork::FLAGS | self.exit_signal) ^ SIGCHLD
    }

    /// Linux ignores a bad address here.
    pub(crate) fn leave_id(&self, memory: UserMemory, flag: u32, id: i32) {
        let address = match flag {
            CLONE_PARENT_SETTID => self.parent_address,
            CLONE_CHILD_SETTID => self.child_address,
            _ => self.pidfd_address,
        };
        if self.has(flag) {
            let _ = memory.write_value(address, &id);
        }
    }

    /// For the new thread, or the only one of the new process.
    pub(crate) fn set_up(&self, local: &mut ThreadState) {
        local.context.registers.rax = 0;
        if self.stack != 0 {
            local.context.registers.rsp = self.stack;
        }
        local.clear_tid_address =
            ProgramAddress(if self.has(CLONE_CHILD_CLEARTID) { self.child_address } else { 0 });
    }

    pub fn begin_child(&self, task: Task, local: &mut ThreadState) {
        self.set_up(local);
        self.leave_id(task.memory(), CLONE_CHILD_SETTID, task.pid());
        if self.clears_handlers {
            signals::forget_handlers(task);
        }
    }

    /// For a child that cannot have ended yet. Linux may forget it as soon as it has.
    pub fn open_pidfd(&self, task: Task, child: i32) -> Option<SysResult> {
        let open = call_of(__NR_pidfd_open, &[child as u64]);
        self.has(CLONE_PIDFD).then(|| HostCall::new(task.caller()).go_to_the_end().forward(&open))
    }

    pub fn tell_parent(&self, task: Task, child: i32, pidfd: Option<SysResult>) {
        self.leave_id(task.memory(), CLONE_PARENT_SETTID, child);
        let pidfd = pidfd.and_then(Result::ok).map_or(-1, |fd| fd as i32);
        self.leave_id(task.memory(), CLONE_PIDFD, pidfd);
    }
}

/// The coordinator knows each process by one id.
pub fn refuse_pid_namespace(task: Task, flags: u32) -> Result<(), Failure> {
    if flags & CLONE_NEWPID == 0 || !task.kernel.run.is_coordinated() {
        return Ok(());
    }
    let what = "a PID namespace in a signed image, or with private shared memory";
    Err(Failure::unsupported(Errno::EINVAL, what))
}
