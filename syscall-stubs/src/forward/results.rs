//! The rules for results and errnos, and their effect on the table of descriptors.

use super::{Outcome, Stage, require};
use crate::shape::Returns;
use crate::{Errno, Guest, Lie};
use linux_raw_sys::general::WNOHANG;

/// A bad argument, a seccomp filter, a security module or a lack of memory can fail any call.
const ANY_CALL: [Errno; 5] =
    [Errno::EINVAL, Errno::EPERM, Errno::EACCES, Errno::ENOSYS, Errno::ENOMEM];

/// ENOTSUPP and its neighbours are meant for the kernel's own use, but drivers and NFS let them
/// out. The restart codes below them never reach a program.
const LEAKED: core::ops::RangeInclusive<u16> = 517..=531;

const CLOSE_RANGE_UNSHARE: u64 = 2;

impl<G: Guest> Stage<'_, G> {
    /// Keeps `close_range` below Ratel's own descriptors.
    pub(super) fn spare_own_descriptors(&mut self, returns: Returns) {
        let [first, last, ..] = &mut self.request.args;
        if matches!(returns, Returns::ClosedRange) && first <= last {
            let limit = self.guest.descriptor_limit() as u64;
            if *first < limit {
                *last = (limit - 1).min(*last);
            } else {
                (*first, *last) = (u32::MAX.into(), u32::MAX.into());
            }
        }
    }

    /// Comes before the call, since another thread may be given the numbers before the reply is
    /// back. Linux releases them even when it reports an error. True if the call must now be made.
    pub(super) fn release_descriptors(&mut self, returns: Returns) -> bool {
        let [first, last, flags, ..] = self.request.args;
        let last = match returns {
            Returns::ClosedFd => first,
            Returns::ClosedRange if flags & !CLOSE_RANGE_UNSHARE == 0 => last,
            _ => return false,
        };
        if first <= last && first < self.guest.descriptor_limit() as u64 {
            self.guest.closing(first as i32..=last as i32);
        }
        true
    }

    pub(super) fn screen(&mut self, returns: Returns, reply: i64) -> Result<Outcome, Lie> {
        let outcome = Errno::from_result(reply);
        match (returns, outcome) {
            (Returns::Raw, _) => {}
            (_, Ok(value)) => {
                require(self.allows(returns, value), "a result that the call cannot return")?;
                self.record_descriptors(returns, value as i32)?;
            }
            (_, Err(errno)) => {
                require(self.can_fail_with(errno), "an errno that the call cannot give")?
            }
        }
        Ok(outcome)
    }

    pub(super) fn check_ready(&self, returns: Returns, outcome: Outcome) -> Result<(), Lie> {
        let agrees = !matches!(returns, Returns::Ready) || outcome.unwrap_or(0) == self.ready;
        require(agrees, "a count that differs from the number of ready descriptors")
    }

    fn can_fail_with(&self, errno: Errno) -> bool {
        match self.row.errnos {
            None => errno.name().is_some() || LEAKED.contains(&errno.0),
            Some([]) => false,
            Some(_) if errno == Errno::EFAULT => self.may_fault,
            Some(own) => own.contains(&errno) || ANY_CALL.contains(&errno),
        }
    }

    fn allows(&self, returns: Returns, value: u64) -> bool {
        let args = &self.request.args;
        let is_int = i32::try_from(value).is_ok();
        match returns {
            Returns::Zero | Returns::ClosedFd | Returns::ClosedRange => value == 0,
            Returns::Between(low, high) => (low..=high).contains(&(value as i64)),
            Returns::AtMost(at) => value <= args[usize::from(at)] && value as i64 >= 0,
            Returns::Count => value <= self.most,
            // A few devices have unsigned offsets.
            Returns::Offset => value as i64 >= 0 || value == args[1],
            Returns::Child if value == 0 => args[2] as u32 & WNOHANG != 0,
            Returns::Child => is_int && (args[0] as i64 <= 0 || value == args[0]),
            Returns::Ready | Returns::FreshFd => is_int,
            Returns::CopiedFd => is_int && value >= args[2],
            Returns::ReplacedFd => value == args[1],
            Returns::Address | Returns::Raw => true,
        }
    }

    fn record_descriptors(&mut self, returns: Returns, fd: i32) -> Result<(), Lie> {
        let first = self.request.args[0];
        match returns {
            Returns::FreshFd => self.guest.opened(fd, None)?,
            Returns::CopiedFd => self.guest.opened(fd, Some(first as i32))?,
            Returns::ReplacedFd if fd != first as i32 => self.guest.replaced(fd, first as i32),
            _ => {}
        }
        Ok(())
    }
}
