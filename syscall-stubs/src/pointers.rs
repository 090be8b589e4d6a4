//! A check of a call's pointers, for code that is about to follow them without one.

use crate::layouts::SIGEVENT;
use crate::shape::{Arg, Content, Direction, Direction::*, Limit};
use crate::wire::{Attribute, Header, List, Piece};
use crate::{Call, Errno, ProgramMemory, row};
use linux_raw_sys::general::{EPOLL_CTL_DEL, PATH_MAX, epoll_event, pollfd};

/// EFAULT if a top-level pointer that is not null cannot be used as its shape says. Where Linux
/// may stop short of an array's end, only the first element has to be there.
pub fn check_pointers(memory: &impl ProgramMemory, call: &Call) -> Result<(), Errno> {
    let Some(row) = row(call.number) else { return Ok(()) };
    let shapes = row.signature(call).unwrap_or(row.base).args;
    let number = |at: usize| shapes[at].number(call.args[at]);

    for (at, (shape, address)) in shapes.into_iter().zip(call.args).enumerate() {
        let (direction, len): (Direction, u64) = match shape {
            _ if address == 0 => continue,
            Arg::Unused | Arg::Int | Arg::Uint | Arg::Long | Arg::Size | Arg::Hex => continue,
            Arg::Mode | Arg::Named(_) | Arg::Fd | Arg::DirFd | Arg::TargetFd => continue,
            // Linux ignores these in some calls.
            Arg::FdCount | Arg::Length | Arg::Measured(_) | Arg::OutIfInterrupted(_) => continue,
            Arg::Watch if number(1) == EPOLL_CTL_DEL.into() => continue,
            Arg::Path | Arg::Text(_) => {
                let most = if let Arg::Text(most) = shape { most.into() } else { PATH_MAX };
                match memory.read_c_string(address, most as usize - 1) {
                    Err(Errno::EFAULT) => return Err(Errno::EFAULT),
                    _ => continue,
                }
            }
            Arg::In(layout) | Arg::Updated(layout) => (ToHost, layout.size as u64),
            Arg::Out(layout) | Arg::InOut(layout) | Arg::OutIfAny(layout) => {
                (FromHost, layout.size as u64)
            }
            Arg::Buffer(direction, buffer) => match (number(buffer.count.into()), buffer.limit) {
                (count, _) if (count as i64) < 0 => continue,
                (count, Limit::Reject(most)) if count > most.into() => continue,
                (count, Limit::Clamp(most) | Limit::Reject(most)) => match buffer.content {
                    Content::Stream(_) | Content::Packet | Content::Entries(_) => {
                        (direction, count.min(1))
                    }
                    _ => (direction, buffer.size(count.min(most.into()))),
                },
            },
            Arg::Vector(_, count) => (ToHost, number(count.into()) * size_of::<Piece>() as u64),
            Arg::Message(direction) => (direction, Header::MSGHDR_SIZE),
            Arg::Messages(_) => (FromHost, number(at + 1).min(1) * Header::SIZE),
            Arg::PollFds => (FromHost, number(at + 1) * size_of::<pollfd>() as u64),
            Arg::FdSet => (FromHost, number(0).min(1) * 8),
            Arg::Watch => (ToHost, size_of::<epoll_event>() as u64),
            Arg::WaitMask => (ToHost, 8),
            Arg::WaitMaskPair => match memory.read_value::<[u64; 2]>(address)? {
                [mask, _] if mask != 0 && memory.readable(mask, 8) < 8 => {
                    return Err(Errno::EFAULT);
                }
                _ => continue,
            },
            Arg::SignalEvent => (ToHost, SIGEVENT.size as u64),
            Arg::Filter => (ToHost, size_of::<List>() as u64),
            Arg::Attribute(_) => (ToHost, size_of::<Attribute>() as u64),
            Arg::Tailed(kind) => (FromHost, kind.header_size() as u64),
            Arg::Interfaces => (FromHost, size_of::<List>() as u64),
        };
        let usable = match direction {
            ToHost => memory.readable(address, len),
            FromHost => memory.writable(address, len),
        };
        if usable < len {
            return Err(Errno::EFAULT);
        }
    }
    Ok(())
}
