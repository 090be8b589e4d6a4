//! The host's part in a profile or a backtrace: it records OCALLs, and reads the program's symbols
//! and unwinding tables.

pub mod recorder;
pub mod symbols;
pub mod targets;
pub mod unwinding;

use super::Context;
use crate::enclave::profile::{Event, State, Use};
use crate::os::errno;
use ratel_abi::ocall::{DescribeFrame, Note};
use ratel_abi::profile::{DEEPEST_STACK, LARGEST_PERF_MAP_PIECE, MOST_TALLIES, Tally, note};
use std::io;

pub fn describe_frame(cx: &mut Context, request: DescribeFrame) -> io::Result<()> {
    let (host, DescribeFrame { path_length, offset }) = (cx.host, request);
    let path = cx.buffer.read_service(path_length)?;
    let (mut frame, function_start) = unwinding::frame_at(host, &path, offset);
    frame.place = host.recording.rings.map_or(0, |rings| rings.next_place());
    cx.thread.track.add(host.recording, |_| Event::Place {
        place: frame.place,
        pid: std::process::id(),
        time: host.recording.now(),
        path,
        offset,
        function_start,
    });
    cx.leave(request, frame)
}

pub fn note(cx: &mut Context, Note { note, argument }: Note) -> io::Result<()> {
    let (host, track, time) = (cx.host, &cx.thread.track, cx.host.recording.now());
    let sample = |state, places, cause| {
        track.add(host.recording, |thread| Event::Sample { thread, time, state, places, cause })
    };
    match note {
        note::PROGRAM_SAMPLE => {
            let words = cx.buffer.service(4 * argument.min(DEEPEST_STACK as u64))?.as_chunks().0;
            sample(State::Program, words.iter().map(|word| u32::from_ne_bytes(*word)).collect(), 0);
        }
        note::TRANSLATOR_SAMPLE => sample(State::Translator, Vec::new(), argument),
        note::TALLIES => {
            let count = MOST_TALLIES.min(argument as usize);
            let bytes = cx.buffer.read_service(count * size_of::<Tally>())?;
            track.add(host.recording, |thread| Event::Tallies { thread, bytes });
        }
        note::PERF_MAP => {
            let (pid, length) = ((argument >> 32) as u32, u64::from(argument as u32));
            let bytes = cx.buffer.read_service(length.min(LARGEST_PERF_MAP_PIECE) as usize)?;
            track.add(host.recording, |thread| Event::PerfMap { thread, pid, time, bytes });
        }
        note::PHASE => track.add(host.recording, |thread| Event::Phase {
            thread,
            time,
            is_working: argument != 0,
        }),
        note::FIRST_USE => track.add(host.recording, |_| Event::UsedCall(argument)),
        note::CATALOG_ENTRY => track.add(host.recording, |_| Event::UsedCatalogEntry(argument)),
        note::SERVICE_THREAD => track.add(host.recording, Event::ServiceThread),
        note::ADDRESS_SPACE => {
            let watchers = host.watcher.iter().filter(|it| it.is_for_init);
            watchers.for_each(|it| it.send(Use::Reserve, argument.to_string().into()));
        }
        _ => return errno(libc::EINVAL),
    }
    Ok(())
}
