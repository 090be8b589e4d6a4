//! Signals from and to the host's kernel.

use super::{SYNCHRONOUS, SigInfo, Signal, UNBLOCKABLE, admission, send, state, translator};
use crate::Task;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::fence;
use linux_raw_sys::general::{SI_TKILL, SI_USER};
use ratel_abi::config::defence;
use ratel_abi::ocall::{self, area, tick};
use zerocopy::IntoBytes;

/// Makes pending every signal that the host has left for this thread.
pub fn empty(task: Task) {
    let (thread, area) = (task.thread, task.host.area());
    area.set_word(area::ATTENTION, 0);
    fence(SeqCst);
    let (taken, posted) = (thread.mail_taken.load(Relaxed), area.word(area::POSTED));
    if posted == taken {
        return;
    }
    if posted.wrapping_sub(taken) > area::MAILBOX_SLOTS {
        task.host.lied("more signals than the mailbox holds");
    }
    for number in taken..posted {
        let info: SigInfo =
            area.value(area::MAILBOX + number % area::MAILBOX_SLOTS * area::SIGINFO_SIZE);
        if info.number == 0 {
            match info.code {
                tick::RECEIPT => task.observe(|observer| observer.on_receipt_tick(task)),
                tick::END => send::kill_for_host(task),
                tick::MEMORY => crate::remote_memory::note_tick(task),
                tick::STOP => crate::debugger::note_tick(task),
                _ => translator::profile_tick(task),
            }
            continue;
        }
        let Some(info) = screen(task, info) else { continue };
        // The kernel chose this thread, perhaps before it heard that the signal is now blocked.
        // A thread's own queue is emptied first, so there it would overtake those of its number
        // that wait in the process's.
        let must_wait = thread.mask() | state(task).shared.set();
        let stays = info.code == SI_TKILL || info.signal().bit() & must_wait == 0;
        // The host has accepted it, so a full queue can only lose it.
        let _ = send::post(task, info, stays.then(|| thread.tid()));
    }
    thread.mail_taken.store(posted, Relaxed);
    area.set_word(area::TAKEN, posted);
    // The host blocks every signal while the mailbox is nearly full.
    if posted - taken >= area::MAILBOX_SLOTS / 2 {
        task.host.call_unchecked(ocall::SyncSignals {});
    }
}

/// Checks a signal from the host. One that claims to be a fault is shown as merely sent.
pub(super) fn screen(task: Task, info: SigInfo) -> Option<SigInfo> {
    let info =
        match Signal::new(info.number.into()).filter(|signal| signal.bit() & UNBLOCKABLE == 0) {
            // The news that the child's host process is gone.
            None if info.number == Signal::KILL.number() && task.host.is_vfork_child() => {
                admission::blame_host(task, Signal::KILL, true);
                return Some(info);
            }
            None => task.host.lied("a signal that cannot be caught"),
            Some(_) => admission::admit(task, info)?,
        };
    let poses_as_fault = info.signal().bit() & SYNCHRONOUS != 0 && info.code > 0;
    match poses_as_fault && task.host.defends(defence::SIGNAL_CHECK) {
        true => Some(SigInfo::sent(info.signal(), SI_USER as i32, 0, 0)),
        false => Some(info),
    }
}

/// Gives a signal to the host's kernel, to hold or to act on.
pub(super) fn raise(task: Task, info: &SigInfo, to_this_thread: bool) {
    task.host.publish_mask();
    task.host.put(info.as_bytes());
    task.host.call_unchecked(ocall::Raise { to_this_thread });
}

/// Moves the blocked signals that a `signalfd` reads to where it can see them.
pub(super) fn hand_back_for_descriptors(task: Task) {
    loop {
        let mut state = state(task);
        let wanted = state.read_by_descriptor & task.thread.mask() & !SYNCHRONOUS;
        let own = state.me(task).pending.take(wanted).map(|info| (info, true));
        let Some((info, is_own)) =
            own.or_else(|| state.shared.take(wanted).map(|info| (info, false)))
        else {
            return;
        };
        drop(state);
        admission::announce_return(task, &info);
        raise(task, &info, is_own);
    }
}
