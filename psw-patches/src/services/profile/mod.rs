//! The host's part in a profile or a backtrace: it records OCALLs, and reads the program's symbols
//! and unwinding tables.

pub mod recorder;
pub mod symbols;
pub mod unwinding;

use super::Ocall;
use crate::enclave::profile::{Event, State};
use crate::os::errno;
use ratel_abi::ocall::Op;
use ratel_abi::profile::{DEEPEST_STACK, note};
use std::io;
use zerocopy::IntoBytes;

pub fn serve(ocall: &mut Ocall) -> io::Result<u64> {
    let Ocall { host, thread, ref mut buffer, op, args: [first, second, ..], .. } = *ocall;
    let track = &thread.track;
    if op == Op::DescribeFrame {
        let path = buffer.service(first)?.to_vec();
        let (mut frame, function_start) = unwinding::frame_at(host, &path, second);
        frame.place = host.recording.rings.map_or(0, |rings| rings.next_place());
        track.add(host.recording, |_| Event::Place {
            place: frame.place,
            path,
            offset: second,
            function_start,
        });
        buffer.leave(frame.as_bytes());
        return Ok(0);
    }
    let time = host.recording.now();
    let sample = |state, places| {
        track.add(host.recording, |thread| Event::Sample { thread, time, state, places })
    };
    match first {
        note::PROGRAM_SAMPLE => {
            let words = buffer.service(4 * second.min(DEEPEST_STACK as u64))?.as_chunks().0;
            sample(State::Program, words.iter().map(|word| u32::from_ne_bytes(*word)).collect());
        }
        note::TRANSLATOR_SAMPLE => sample(State::Translator, Vec::new()),
        note::PHASE => track.add(host.recording, |thread| Event::Phase {
            thread,
            time,
            is_working: second != 0,
        }),
        note::FIRST_USE => track.add(host.recording, |_| Event::UsedCall(second)),
        _ => return errno(libc::EINVAL),
    }
    Ok(0)
}
