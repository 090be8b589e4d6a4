//! Sends a marshalled system call: to a helper thread of the host's if one listens, or by an exit.

use crate::{Host, HostThread};
use core::hint::spin_loop;
use linux_raw_sys::general::__NR_close;
use ratel_abi::ocall::{Ocall, OfferedSyscall, Syscall, WholeSyscall, Words, area, step, turn};
use ratel_syscalls::{Call, Interruption, may_run_anywhere};

/// How often a thread looks for the helper's answer before it exits: for about 50 µs.
const HELPER_SPINS: u32 = 1600;

enum Offer {
    Answered(i64),
    /// Also if there is no helper, or the call is not for one.
    Declined,
    Unanswered,
}

fn words_of(call: &Call) -> Words {
    let [a, b, c, d, e, f] = call.args;
    [call.number, a, b, c, d, e, f]
}

impl Host {
    /// A signal cuts it short. The marshalling checks the result.
    #[inline]
    pub fn send_syscall(&self, call: &Call) -> Result<i64, Interruption> {
        let (thread, words) = (self.thread(), words_of(call));
        if thread.has_work() {
            return Err(Interruption::NotBegun);
        }
        match self.offer(thread, call) {
            Offer::Answered(result) => Ok(result),
            Offer::Declined if thread.has_work() => Err(Interruption::NotBegun),
            Offer::Declined => self.exit_and_wait(thread, Syscall::from_words(words)),
            // The call may be under way, so no signal can keep this exit from asking.
            Offer::Unanswered => self.exit_and_wait(thread, OfferedSyscall::from_words(words)),
        }
    }

    /// The same for a call that no signal cuts short.
    pub fn send_whole_syscall(&self, call: &Call) -> i64 {
        let (thread, words) = (self.thread(), words_of(call));
        let is_close = call.number == __NR_close.into();
        match if is_close { self.offer(thread, call) } else { Offer::Declined } {
            Offer::Answered(result) => result,
            Offer::Declined => self.exit(thread, WholeSyscall::from_words(words)),
            Offer::Unanswered => self.exit(thread, OfferedSyscall::from_words(words)),
        }
    }

    /// For short reads and writes, which are in the service buffer. Says whether a helper has done them.
    pub(crate) fn offer_steps(&self, fd: i32, count: usize) -> bool {
        let (thread, call) = (
            self.thread(),
            Call { number: step::OFFER, args: [fd as u64, count as u64, 0, 0, 0, 0] },
        );
        match self.offer(thread, &call) {
            Offer::Answered(result) => result == 0,
            Offer::Declined => false,
            Offer::Unanswered => {
                self.exit(thread, OfferedSyscall::from_words(words_of(&call))) == 0
            }
        }
    }

    #[inline]
    fn offer(&self, thread: &HostThread, call: &Call) -> Offer {
        let area = self.area_of(thread);
        if area.word(area::LISTENING) == 0
            || !(may_run_anywhere(call) || call.number == step::OFFER)
        {
            return Offer::Declined;
        }
        self.publish_cause(thread);
        area.set_words(area::OFFER, &words_of(call));
        area.set_word(area::TURN, turn::OFFERED);
        for _ in 0..HELPER_SPINS {
            match area.word(area::TURN) {
                turn::OFFERED => spin_loop(),
                turn::ANSWERED => return Offer::Answered(area.word(area::OFFER) as i64),
                turn::DECLINED => return Offer::Declined,
                _ => self.lied("an unknown turn of an exitless call"),
            }
        }
        Offer::Unanswered
    }
}
