//! Which signals the host may deliver to a signed image: those that one of the run's processes has
//! announced, those that the process has given the kernel cause for, and those that the manifest lists.

use super::{SigAction, SigInfo, Signal};
use crate::{Task, children};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use linux_raw_sys::{ioctl::FIOASYNC, prctl::PR_SET_PDEATHSIG};
use ratel_abi::config::defence;
use ratel_abi::manifest::SIGNAL_NAMES;
use ratel_coordinator::members::Reaping;
use ratel_coordinator::signals::{Announce, Claim, Claimed, HasOutlivedParent};
use ratel_syscalls::{Call, ProgramMemory};
use zerocopy::{FromBytes, IntoBytes};

fn bit(number: u32) -> u64 {
    Signal::new(number.into()).map_or(0, Signal::bit)
}

/// Comes before the call, since the signal may come before its result.
pub fn note(task: Task, call: &Call) {
    let [first, second, third, ..] = call.args;
    let by_event = || task.memory().read_value(second.wrapping_add(8)).unwrap_or(SIGALRM);
    let signals: &[u32] = match (call.number as u32, first as u32, second as u32) {
        (__NR_alarm, ..) | (__NR_setitimer, ITIMER_REAL, _) => &[SIGALRM],
        (__NR_setitimer, ..) => &[SIGVTALRM, SIGPROF],
        (__NR_timer_create | __NR_mq_notify, ..) => &[by_event()],
        (__NR_prctl, PR_SET_PDEATHSIG, signal) => {
            return task.process().kept.lock(task.host).death_signals |= bit(signal);
        }
        (__NR_fcntl, _, F_SETSIG) => &[third as u32],
        (__NR_fcntl, _, F_SETOWN | F_SETOWN_EX | F_SETLEASE | F_NOTIFY) => &[SIGIO, SIGURG],
        (__NR_ioctl, _, FIOASYNC) => &[SIGIO],
        (__NR_setrlimit, RLIMIT_CPU, _) | (__NR_prlimit64, _, RLIMIT_CPU) => &[SIGXCPU],

        _ => return,
    };
    task.process().kept.lock(task.host).expected_signals |=
        signals.iter().fold(0, |all, it| all | bit(*it));
}

/// The same for a new child. After an `execve`, Linux sends SIGCHLD in any case.
pub fn note_child(task: Task, exit_signal: u32) {
    let (kept, signals) =
        (&mut task.process().kept.lock(task.host), bit(exit_signal) | bit(SIGCHLD));
    kept.expected_signals |= signals;
    kept.exit_signals |= signals;
}

pub fn has_asked_to_die_with_parent(task: Task) -> bool {
    task.process().kept.lock(task.host).death_signals & Signal::KILL.bit() != 0
}

/// Comes before the host is asked to send it to the process that has the thread `target`.
pub(crate) fn announce(task: Task, target: i32, info: &SigInfo) {
    if task.kernel.run.is_signed() {
        task.link().tell(Announce {
            target,
            signal: info.number,
            info: info.as_bytes().to_vec().into(),
        });
    }
}

/// For one that the host's kernel is to hold for a while.
pub(super) fn announce_return(task: Task, info: &SigInfo) {
    if !is_expected(task, info) {
        announce(task, task.pid(), info);
    }
}

/// The host decides when the kernel sends these, but cannot make one seem to be a process's.
fn is_expected(task: Task, info: &SigInfo) -> bool {
    let is_kernels = info.code > 0 || matches!(info.code, SI_TIMER | SI_MESGQ | SI_SIGIO);
    is_kernels && task.process().kept.lock(task.host).expected_signals & info.signal().bit() != 0
}

/// If the process dies of a signal that is the host's, what it has written does not seem whole.
pub(super) fn blame_host(task: Task, signal: Signal, is_hosts: bool) {
    let hosts = &task.process().fresh.hosts_signals;
    _ = if is_hosts {
        hosts.fetch_or(signal.bit(), Relaxed)
    } else {
        hosts.fetch_and(!signal.bit(), Relaxed)
    };
}

/// A program that ignores the signal has not heard of it.
pub(crate) fn was_asked_to_end_by(task: Task, number: u32) -> bool {
    let is_ignored = |signal: Signal| {
        super::state(task).actions[signal.index()].handler == SigAction::IGNORE.handler
    };
    matches!(number, SIGINT | SIGQUIT | SIGTERM)
        && task.process().fresh.hosts_signals.load(Relaxed) & bit(number) != 0
        && !Signal::new(number.into()).is_some_and(is_ignored)
}

/// Gives the signal as the program is to see it.
pub fn admit(task: Task, info: SigInfo) -> Option<SigInfo> {
    let (Some(manifest), signal) = (task.kernel.run.signed(), info.signal()) else {
        return Some(info);
    };
    if is_expected(task, &info) {
        let exit_signals = task.process().kept.lock(task.host).exit_signals | Signal::CHLD.bit();
        return Some(match info.code as u32 {
            _ if signal.bit() & exit_signals == 0 || signal != Signal::CHLD && info.code < 0 => {
                info
            }
            CLD_STOPPED | CLD_CONTINUED => {
                SigInfo { fields: children::with_a_signal(info), ..info }
            }
            _ => children::check_ending(task, info, Reaping::WasSignalled),
        });
    }
    let (hint, is_for_thread) = (info.as_bytes().to_vec().into(), info.code == SI_TKILL);
    let claimed =
        task.link().get(Claim { pid: task.pid(), signal: info.number, hint, is_for_thread });
    let is_parents_death = task.process().kept.lock(task.host).death_signals & signal.bit() != 0;
    // These come with a failed write, and the host can make a write fail.
    let is_for_a_write = matches!(info.number, SIGPIPE | SIGXFSZ) && info.sender() == task.pid();
    let (info, is_hosts) = match claimed {
        Claimed::Info(bytes) => {
            (SigInfo::read_from_bytes(&bytes).expect("that is its size"), false)
        }
        _ if is_parents_death => (info, !task.link().get(HasOutlivedParent(task.pid()))),
        _ if manifest.host_signals & signal.bit() != 0 || is_for_a_write => (info, true),
        Claimed::Merged if !task.host.defends(defence::SIGNAL_SENDERS) => (info, true),
        Claimed::Merged => return None,
        Claimed::NeverSent => {
            let name: &dyn core::fmt::Display = match SIGNAL_NAMES.get(signal.index()) {
                Some(name) => name,
                None => &signal.number(),
            };
            task.host.log_once(format_args!(
                "the manifest denies the signal {name} from the host\n\
                 help: this line would allow it: signals = [\"{name}\"]"
            ));
            return None;
        }
    };
    blame_host(task, signal, is_hosts);
    Some(info)
}
