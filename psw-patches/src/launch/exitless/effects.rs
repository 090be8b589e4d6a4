//! What a request that came by an exit means for helpers.

use crate::os::area::Area;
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
    /// The thread's area goes, or moves to another host thread.
    EndsThread,
    /// It changes what a helper has inherited, or it could fail because of one more thread.
    Disturbs,
    /// From now on the program could tell that another thread makes its calls.
    RulesOut,
}

pub fn of(op: Option<Op>, request: &Call) -> Effect {
    match op {
        Some(Op::Syscall | Op::WholeSyscall) => of_call(request),
        Some(Op::ExitThread | Op::BecomeLeader) => Effect::EndsThread,
        Some(Op::Fork | Op::Spawn | Op::CloseOnExec | Op::ForgetProgram) => Effect::Disturbs,
        Some(Op::SetProfileTimer) => Effect::RulesOut,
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

        SYS_setuid | SYS_setreuid | SYS_setresuid | SYS_setfsuid | SYS_capset => Effect::Disturbs,
        SYS_setgid | SYS_setregid | SYS_setresgid | SYS_setfsgid | SYS_setgroups => {
            Effect::Disturbs
        }
        SYS_unshare | SYS_setns | SYS_close_range | SYS_prctl | SYS_personality | SYS_keyctl => {
            Effect::Disturbs
        }
        SYS_sched_setaffinity | SYS_sched_setattr | SYS_sched_setparam => Effect::Disturbs,
        SYS_sched_setscheduler | SYS_setpriority | SYS_ioprio_set => Effect::Disturbs,
        SYS_prlimit64 if second == RLIMIT_CPU && third != 0 => Effect::Disturbs,

        // A helper's time would make these timers run fast.
        SYS_setitimer if first as i32 != ITIMER_REAL => Effect::RulesOut,
        SYS_timer_create if counts_cpu_time(first as i32) => Effect::RulesOut,
        // A transfer may now signal the process, and Linux runs the handler before it returns.
        SYS_fcntl if matches!(second as i32, F_SETOWN | F_SETOWN_EX | F_NOTIFY) => Effect::RulesOut,
        SYS_ioctl if matches!(second, FIOSETOWN | SIOCSPGRP) => Effect::RulesOut,
        _ => Effect::None,
    }
}

/// Whether the call has given the status of what could be `/proc/PID/task`, which has a link for
/// each thread.
#[allow(non_upper_case_globals)]
pub fn may_have_counted_threads(op: Option<Op>, request: &Call, area: &mut Area) -> bool {
    const STAT: [usize; 2] = [offset_of!(stat, st_mode), offset_of!(stat, st_size)];
    const STATX: [usize; 2] = [offset_of!(statx, stx_mode), offset_of!(statx, stx_size)];
    let (at, [mode, size]) = match request.number as i64 {
        _ if op != Some(Op::Syscall) || area.get(area::RESULT) != 0 => return false,
        SYS_stat | SYS_lstat | SYS_fstat => (1, STAT),
        SYS_newfstatat => (2, STAT),
        SYS_statx => (4, STATX),
        _ => return false,
    };
    let status = area.call_buffer().get(request.args[at] as usize..);
    status.and_then(<[u8]>::first_chunk::<64>).is_some_and(|status| {
        status[mode..].starts_with(&(S_IFDIR as u16 | 0o555).to_ne_bytes())
            && status[size..].starts_with(&[0; 8])
    })
}
