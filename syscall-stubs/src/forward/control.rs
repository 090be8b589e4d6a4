//! The control messages of a socket message, which can carry descriptors.

use super::{Slot, Stage, require, sockets::MAX_ANCILLARY, unsupported};
use crate::wire::field;
use crate::{Errno, Failure, Guest, Lie};
use alloc::vec::Vec;
use linux_raw_sys::net::*;

const HEADER_SIZE: usize = size_of::<cmsghdr>();
const SCM_PIDFD: u32 = 4;

/// Visits each message's level, type and data, and clears the padding. Fails with `malformed` if a
/// message does not fit.
fn walk(
    mut bytes: &mut [u8],
    malformed: Failure,
    mut visit: impl FnMut(u32, u32, &[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    while bytes.len() >= HEADER_SIZE {
        let len: usize = field(bytes, 0);
        if !(HEADER_SIZE..=bytes.len()).contains(&len) {
            return Err(malformed);
        }
        let (message, rest) = bytes.split_at_mut(len.next_multiple_of(8).min(bytes.len()));
        message[len..].fill(0);
        visit(field(message, 8), field(message, 12), &message[HEADER_SIZE..len])?;
        bytes = rest;
    }
    bytes.fill(0);
    Ok(())
}

fn descriptors(data: &[u8]) -> impl Iterator<Item = i32> {
    data.chunks_exact(4).map(|fd| field(fd, 0))
}

/// The descriptors that sending these messages would pass on.
pub fn descriptors_sent(bytes: &mut [u8]) -> Vec<i32> {
    let mut sent = Vec::new();
    // Linux, too, reads no further than a malformed message.
    let _ = walk(bytes, Errno::EINVAL.into(), |level, kind, data| {
        if (level, kind) == (SOL_SOCKET, SCM_RIGHTS) {
            sent.extend(descriptors(data));
        }
        Ok(())
    });
    sent
}

impl<G: Guest> Stage<'_, G> {
    pub(super) fn stage_control(&mut self, address: u64, len: u64) -> Result<Slot, Failure> {
        if len == 0 {
            return Ok(self.faulting(0));
        }
        if len > MAX_ANCILLARY.into() {
            return Err(Errno::ENOBUFS.into());
        }
        let mut bytes = self.read_array(address, len)?;
        walk(&mut bytes, Errno::EINVAL.into(), |level, kind, data| match (level, kind) {
            (SOL_SOCKET, SCM_RIGHTS) => {
                descriptors(data).try_for_each(|fd| self.guest.check_passable(fd))
            }
            (SOL_SOCKET | SOL_IP | SOL_IPV6 | SOL_UDP | SOL_SCTP | SOL_TLS | SOL_ALG, _) => Ok(()),
            _ => Err(unsupported(Errno::EINVAL, format_args!("control message {level}:{kind}"))),
        })?;
        Ok(Slot { address, offset: self.send(&bytes[..])?, len })
    }

    pub(super) fn collect_control(&mut self, slot: Slot, len: u64) -> Result<(), Failure> {
        require(len <= slot.len, "more control data than the buffer holds")?;
        if len == 0 {
            return Ok(());
        }
        let mut bytes = self.fetch_array(slot.offset, len);
        let malformed = "a control message of a wrong length";
        walk(&mut bytes, Lie::new(malformed).into(), |level, kind, data| {
            if level == SOL_SOCKET && matches!(kind, SCM_RIGHTS | SCM_PIDFD) {
                require(data.len().is_multiple_of(4), malformed)?;
                // An errno may stand in place of a pidfd.
                descriptors(data)
                    .filter(|&fd| kind == SCM_RIGHTS || fd >= 0)
                    .try_for_each(|fd| self.guest.opened(fd, None))?;
            }
            Ok(())
        })?;
        Ok(self.guest.write(slot.address, &bytes)?)
    }
}
