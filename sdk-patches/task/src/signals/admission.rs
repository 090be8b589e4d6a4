//! Which signals the host may deliver: those that the manifest lists, and those that the run's own
//! processes have given cause for.

use super::Signal;
use crate::Task;
use linux_raw_sys::general::*;
use linux_raw_sys::{ioctl::FIOASYNC, prctl::PR_SET_PDEATHSIG};
use ratel_abi::manifest::SIGNAL_NAMES;
use ratel_platform::Secrets;
use ratel_syscalls::{Call, ProgramMemory};
use ratel_vault::FileIo;

pub(super) fn expect(task: Task, number: u64) {
    if let Some(signal) = Signal::new(number) {
        task.process().kept.lock(task.host).expected_signals |= signal.bit();
    }
}

/// Comes before the call, since the signal may come before its result.
pub fn note(task: Task, call: &Call) {
    let [first, second, third, ..] = call.args;
    let by_event = || task.memory().read_value(second.wrapping_add(8)).unwrap_or(SIGALRM);
    let signals: &[u32] = match (call.number as u32, first as u32, second as u32) {
        (__NR_fork | __NR_vfork, ..) => &[SIGCHLD],
        (__NR_clone, flags, _) => &[flags & CSIGNAL],
        (__NR_alarm, ..) | (__NR_setitimer, ITIMER_REAL, _) => &[SIGALRM],
        (__NR_setitimer, ..) => &[SIGVTALRM, SIGPROF],
        (__NR_timer_create | __NR_mq_notify, ..) => &[by_event()],
        (__NR_prctl, PR_SET_PDEATHSIG, signal) => &[signal],
        (__NR_fcntl, _, F_SETSIG) => &[third as u32],
        (__NR_fcntl, _, F_SETOWN | F_SETOWN_EX | F_SETLEASE | F_NOTIFY) => &[SIGIO, SIGURG],
        (__NR_ioctl, _, FIOASYNC) => &[SIGIO],
        (__NR_setrlimit, RLIMIT_CPU, _) | (__NR_prlimit64, _, RLIMIT_CPU) => &[SIGXCPU],
        (__NR_pidfd_send_signal, ..) => return announce(task, second),
        _ => return,
    };
    signals.iter().for_each(|signal| expect(task, (*signal).into()));
}

/// Its place in the run's file, and what only this run can write there.
fn notice(secrets: &Secrets, signal: Signal) -> (u64, [u8; 32]) {
    (32 * u64::from(signal.number()), *secrets.run_key(&signal.number().to_le_bytes()))
}

/// Tells the run's other processes that one of them sends this signal.
pub(super) fn announce(task: Task, number: u64) {
    if let (Some(secrets), Some(signal)) =
        (task.kernel.run.signed().map(|_| task.kernel.run.secrets()), Signal::new(number))
    {
        let (offset, token) = notice(secrets, signal);
        let _ =
            task.host.io_batch(secrets.run_file.number(), 0, &mut [FileIo::Write(offset, &token)]);
    }
}

/// `sender` is the process that the host says has sent it.
pub fn admits(task: Task, signal: Signal, sender: i32) -> bool {
    let Some(manifest) = task.kernel.run.signed() else { return true };
    let expected = task.process().kept.lock(task.host).expected_signals;
    // These come with a failed write, and the host can make a write fail.
    let is_for_a_write = matches!(signal.number(), SIGPIPE | SIGXFSZ) && sender == task.pid();
    let is_announced = |secrets: &Secrets| {
        let ((offset, token), mut found) = (notice(secrets, signal), [0; 32]);
        let _ = task.host.io_batch(
            secrets.run_file.number(),
            0,
            &mut [FileIo::Read(offset, &mut found)],
        );
        blake3::Hash::from(found) == token
    };
    let is_admitted = (manifest.host_signals | expected) & signal.bit() != 0
        || is_for_a_write
        || is_announced(task.kernel.run.secrets());
    if !is_admitted {
        let name: &dyn core::fmt::Display = match SIGNAL_NAMES.get(signal.index()) {
            Some(name) => name,
            None => &signal.number(),
        };
        task.host.log_once(format_args!(
            "the manifest denies the signal {name} from the host\n\
             help: this line would allow it: signals = [\"{name}\"]"
        ));
    }
    is_admitted
}
