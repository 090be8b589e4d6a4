//! Signal numbers, sets, actions and queues, as Linux has them.

use alloc::collections::VecDeque;
use linux_raw_sys::general as linux;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const FIRST_REAL_TIME: u32 = 32;
const LAST: u32 = 64;

/// A valid signal number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signal(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultAction {
    Terminate,
    Ignore,
    Stop,
}

impl Signal {
    pub const ILL: Self = Self(linux::SIGILL);
    pub const TRAP: Self = Self(linux::SIGTRAP);
    pub const BUS: Self = Self(linux::SIGBUS);
    pub const FPE: Self = Self(linux::SIGFPE);
    pub const KILL: Self = Self(linux::SIGKILL);
    pub const SEGV: Self = Self(linux::SIGSEGV);
    pub const PIPE: Self = Self(linux::SIGPIPE);
    pub const CHLD: Self = Self(linux::SIGCHLD);
    pub const STOP: Self = Self(linux::SIGSTOP);
    pub const SYS: Self = Self(linux::SIGSYS);

    /// From a register, of which Linux reads the low half.
    pub fn new(number: u64) -> Option<Self> {
        (1..=LAST).contains(&(number as u32)).then_some(Self(number as u32))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=LAST).map(Self)
    }

    pub const fn number(self) -> u32 {
        self.0
    }

    pub const fn index(self) -> usize {
        self.0 as usize - 1
    }

    /// Its place in a `sigset_t`.
    pub const fn bit(self) -> u64 {
        1 << self.index()
    }

    pub fn dumps_core(self) -> bool {
        use linux::*;
        self.bit() & SYNCHRONOUS != 0 || matches!(self.0, SIGQUIT | SIGABRT | SIGXCPU | SIGXFSZ)
    }

    pub fn default_action(self) -> DefaultAction {
        use linux::*;
        match self.0 {
            SIGCHLD | SIGCONT | SIGURG | SIGWINCH => DefaultAction::Ignore,
            SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU => DefaultAction::Stop,
            _ => DefaultAction::Terminate,
        }
    }
}

pub const UNBLOCKABLE: u64 = Signal::KILL.bit() | Signal::STOP.bit();

/// The signals that an instruction can raise. Linux delivers them before others.
pub const SYNCHRONOUS: u64 = Signal::ILL.bit()
    | Signal::TRAP.bit()
    | Signal::BUS.bit()
    | Signal::FPE.bit()
    | Signal::SEGV.bit()
    | Signal::SYS.bit();

/// `siginfo_t`
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize,
)]
#[repr(C)]
pub struct SigInfo {
    pub number: u32,
    pub errno: i32,
    pub code: i32,
    pub padding: u32,
    pub fields: [u64; 14],
}

impl SigInfo {
    pub fn fault(signal: Signal, code: u32, address: u64) -> Self {
        let mut info = Self { number: signal.0, code: code as i32, ..Self::new_zeroed() };
        info.fields[0] = address;
        info
    }

    pub fn sent(signal: Signal, code: i32, pid: i32, uid: u32) -> Self {
        Self { code, ..Self::fault(signal, 0, u64::from(uid) << 32 | u64::from(pid as u32)) }
    }

    pub fn sender(&self) -> i32 {
        self.fields[0] as i32
    }

    /// Panics unless `number` was set from a [`Signal`] or has been checked.
    pub fn signal(&self) -> Signal {
        Signal::new(self.number.into()).expect("only checked signals are queued")
    }
}

/// The kernel's `struct sigaction`.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    Serialize,
    Deserialize,
)]
#[repr(C)]
pub struct SigAction {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

impl SigAction {
    pub const DEFAULT: Self = Self { handler: 0, flags: 0, restorer: 0, mask: 0 };
    pub const IGNORE: Self = Self { handler: 1, ..Self::DEFAULT };

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// What happens to `signal` if no handler is to run.
    pub fn without_handler(&self, signal: Signal) -> Option<DefaultAction> {
        match self.handler {
            0 => Some(signal.default_action()),
            1 => Some(DefaultAction::Ignore),
            _ => None,
        }
    }
}

/// The signals that wait for a thread or a process.
#[derive(Default, Serialize, Deserialize)]
pub struct PendingSignals {
    queue: VecDeque<SigInfo>,
    set: u64,
}

impl PendingSignals {
    /// RLIMIT_SIGPENDING's part: it bounds what a flood can take from the runtime's heap.
    pub const CAPACITY: usize = 16384;

    pub const fn new() -> Self {
        Self { queue: VecDeque::new(), set: 0 }
    }

    pub fn set(&self) -> u64 {
        self.set
    }

    /// A standard signal merges with one that is pending. False if a real-time one found no room.
    pub fn push(&mut self, info: SigInfo) -> bool {
        let signal = info.signal();
        if signal.0 >= FIRST_REAL_TIME && self.queue.len() >= Self::CAPACITY {
            return false;
        }
        if signal.0 >= FIRST_REAL_TIME || self.set & signal.bit() == 0 {
            self.queue.push_back(info);
        }
        self.set |= signal.bit();
        true
    }

    /// For one that has been taken already, so that it neither merges nor loses its place.
    pub fn put_back(&mut self, info: SigInfo) {
        self.queue.push_front(info);
        self.set |= info.signal().bit();
    }

    /// Takes the oldest instance of the signal in `wanted` that Linux would deliver first.
    pub fn take(&mut self, wanted: u64) -> Option<SigInfo> {
        let ready = self.set & wanted;
        let first = [ready & SYNCHRONOUS, ready].into_iter().find(|set| *set != 0)?;
        let number = first.trailing_zeros() + 1;
        let info = self.queue.remove(self.queue.iter().position(|info| info.number == number)?)?;
        if !self.queue.iter().any(|other| other.number == number) {
            self.set &= !info.signal().bit();
        }
        Some(info)
    }

    pub fn discard(&mut self, signal: Signal) {
        self.queue.retain(|info| info.number != signal.0);
        self.set &= !signal.bit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(number: u64, value: u64) -> SigInfo {
        SigInfo::fault(Signal::new(number).unwrap(), 0, value)
    }

    #[test]
    fn standard_signals_merge_and_real_time_ones_queue_in_order() {
        let mut pending = PendingSignals::new();
        for (number, value) in [(40, 1), (10, 2), (40, 3), (10, 4), (11, 5)] {
            assert!(pending.push(info(number, value)));
        }
        let taken = core::iter::from_fn(|| pending.take(u64::MAX));
        let taken: Vec<_> = taken.map(|info| (info.number, info.fields[0])).collect();
        assert_eq!(taken, [(11, 5), (10, 2), (40, 1), (40, 3)]);
        assert_eq!(pending.set(), 0);
    }

    #[test]
    fn a_flood_is_refused_but_standard_signals_still_arrive() {
        let mut pending = PendingSignals::new();
        assert_eq!((0..20_000).filter(|_| pending.push(info(40, 0))).count(), 16384);
        assert!(pending.push(info(15, 0)));
        assert_eq!(pending.take(!(1 << 39)), Some(info(15, 0)));
    }
}
