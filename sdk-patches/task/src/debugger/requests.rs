//! What a stopped thread does for the debugger.

use super::points;
use crate::signals::{self, Signal, translator};
use crate::{Task, forced_access, stop_the_world};
use alloc::{boxed::Box, vec, vec::Vec};
use ratel_abi::debugger::{CHUNK, Registers, Reply, Request, Resumption, Source};
use ratel_abi::messages::{decode, encode};
use ratel_abi::ocall::AskDebugger;
use ratel_mm::map::page_floor;
use ratel_syscalls::Errno;
use zerocopy::IntoBytes;

/// Until the thread is resumed, or else until the translator needs it. If the debugger has gone, the
/// thread gets its `own` signal.
pub(super) fn serve(
    task: Task,
    stop: u64,
    mut reply: Option<Reply>,
    own: Option<Signal>,
) -> Option<(Option<Box<Registers>>, Option<Signal>, Resumption)> {
    loop {
        let length = reply.take().map_or(0, |reply| task.host.put(&encode(&reply)));
        reply = match task.host.fetch_bytes(AskDebugger { stop, length }).map(|it| decode(&it)) {
            Err(Errno::EAGAIN) => {
                signals::lets_call_go_on(task);
                if translator::is_due(task) {
                    task.thread.host.note_work();
                    return None;
                }
                None
            }
            Err(_) | Ok(None) => return Some((None, own, Resumption::Detach)),
            Ok(Some(Request::Resume { registers, signal, how })) => {
                return Some((registers, Signal::new(signal.into()), how));
            }
            Ok(Some(Request::Threads { stops })) => {
                stops.then(|| stop_the_world::ask_to_stop(task));
                let threads = stop_the_world::others(task).chain([task.thread]);
                Some(Reply::Threads(threads.map(|thread| thread.tid()).collect()))
            }
            Ok(Some(Request::Read { source, offset, length })) => Some(Reply::Bytes(
                read(task, source, offset, length.min(CHUNK)).unwrap_or_default(),
            )),
            Ok(Some(Request::Write { address, bytes })) => {
                Some(Reply::Done(forced_access::write(task, address, &bytes).is_some()))
            }
            Ok(Some(Request::SetPoints(new))) => {
                points::set(task, new);
                Some(Reply::Done(true))
            }
        };
    }
}

fn read(task: Task, source: Source, offset: u64, length: usize) -> Option<Vec<u8>> {
    let (whole, skipped) = match source {
        Source::Memory => return forced_access::read(task, offset, length as u64),
        Source::MappedFile(address) => {
            let file = task.kernel.space.lock().region(address)?.1.backing.file()?.clone();
            let (start, mut pages) = (page_floor(offset), vec![0; CHUNK]);
            start.checked_add(CHUNK as u64)?;
            let filled = file.in_memory().map(|_| file.file.read(start, &mut pages))?;
            pages.truncate(filled);
            (pages, offset - start)
        }
        Source::Maps => (task.kernel.space.lock().program_listing().ok()?, offset),
        Source::AuxiliaryVector => (task.program().auxiliary.as_bytes().into(), offset),
        Source::ProgramPath => (task.program().real_path.clone(), offset),
    };
    Some(whole.into_iter().skip(skipped as usize).take(length).collect())
}
