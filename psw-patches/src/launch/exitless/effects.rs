//! What a request that came by an exit means for helpers.

use crate::os::ocall_buffer::OcallBuffer;
use libc::*;
use ratel_abi::ocall::{Op, area};
use ratel_syscalls::Call;
use std::mem::offset_of;
use std::ops::RangeInclusive;

const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;

#[derive(PartialEq)]
pub enum Effect {
    None,
    /// These numbers may come to stand for other files.
    Closes(RangeInclusive<u32>),
    /// The thread's buffer goes, or moves to another host thread.
    EndsThread,
    /// It changes what a helper has inherited, or it could fail because of one more thread.
    StopsHelpers,
    /// From now on the program could tell that another thread makes its calls.
    DisablesHelpers,
}

pub fn of(op: Option<Op>, request: &Call) -> Effect {
    match op {
        Some(Op::Syscall | Op::WholeSyscall) => of_call(request),
        Some(Op::ExitThread | Op::BecomeLeader) => Effect::EndsThread,
        Some(Op::Fork | Op::Spawn | Op::CloseOnExec | Op::ForgetProgram) => Effect::StopsHelpers,
        Some(Op::StartCoordinator) => Effect::StopsHelpers,
        Some(Op::SetProfileTimer) => Effect::DisablesHelpers,
        _ => Effect::None,
    }
}

#[allow(non_upper_case_globals)]
fn of_call(request: &Call) -> Effect {
    let [first, second, third, ..] = request.args.map(|argument| argument as u32);
    let counts_cpu_time =
        |clock| matches!(clock, ..0 | CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID);
    match request.number as i64 {
        SYS_close => Effect::Closes(first..=first),
        SYS_dup2 | SYS_dup3 => Effect::Closes(second..=second),
        SYS_close_range if third & CLOSE_RANGE_UNSHARE == 0 => Effect::Closes(first..=second),

        SYS_setuid | SYS_setreuid | SYS_setresuid | SYS_setfsuid | SYS_capset => {
            Effect::StopsHelpers
        }
        SYS_setgid | SYS_setregid | SYS_setresgid | SYS_setfsgid | SYS_setgroups => {
            Effect::StopsHelpers
        }
        SYS_unshare | SYS_setns | SYS_close_range | SYS_prctl | SYS_personality | SYS_keyctl => {
            Effect::StopsHelpers
        }
        SYS_sched_setaffinity | SYS_sched_setattr | SYS_sched_setparam => Effect::StopsHelpers,
        SYS_sched_setscheduler | SYS_setpriority | SYS_ioprio_set => Effect::StopsHelpers,
        SYS_prlimit64 if second == RLIMIT_CPU && third != 0 => Effect::StopsHelpers,

        // A helper's time would make these timers run fast.
        SYS_setitimer if first as i32 != ITIMER_REAL => Effect::DisablesHelpers,
        SYS_timer_create if counts_cpu_time(first as i32) => Effect::DisablesHelpers,
        // A transfer may now signal the process, and Linux runs the handler before it returns.
        SYS_fcntl if matches!(second as i32, F_SETOWN | F_SETOWN_EX | F_NOTIFY) => {
            Effect::DisablesHelpers
        }
        SYS_ioctl if matches!(second, FIOSETOWN | SIOCSPGRP) => Effect::DisablesHelpers,
        _ => Effect::None,
    }
}

/// Whether the call has given the status of what could be `/proc/PID/task`, which has a link for
/// each thread.
#[allow(non_upper_case_globals)]
pub fn may_have_counted_threads(op: Option<Op>, request: &Call, buffer: &mut OcallBuffer) -> bool {
    const STAT: [usize; 2] = [offset_of!(stat, st_mode), offset_of!(stat, st_size)];
    const STATX: [usize; 2] = [offset_of!(statx, stx_mode), offset_of!(statx, stx_size)];
    let (at, [mode, size]) = match request.number as i64 {
        _ if op != Some(Op::Syscall) || buffer.get(area::RESULT) != 0 => return false,
        SYS_stat | SYS_lstat | SYS_fstat => (1, STAT),
        SYS_newfstatat => (2, STAT),
        SYS_statx => (4, STATX),
        _ => return false,
    };
    let status = buffer.call_buffer().get(request.args[at] as usize..);
    status.and_then(<[u8]>::first_chunk::<64>).is_some_and(|status| {
        status[mode..].starts_with(&(S_IFDIR as u16 | 0o555).to_ne_bytes())
            && status[size..].starts_with(&[0; 8])
    })
}
