//! What `open` has brought of a host file: its status and its first block.

use super::{State, entry_for, take};
use crate::{Caller, Transfer};
use alloc::{sync::Arc, vec::Vec};
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};
use linux_raw_sys::general::*;
use ratel_abi::ocall::batch::{self, Entry, action};
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::{Call, ProgramMemory};

/// After a read, so many opens bring a block. One that is never read is wasted work.
const HOPEFUL_OPENS: u32 = 2;

/// A program that keeps asking for the status or the same bytes must come to see a change.
const MOST_REPEATS: u8 = 6;

/// The file that the process has opened last, while nothing but this module has used it.
#[derive(Default)]
pub struct LatestOpen {
    /// Its descriptor plus 1, or 0.
    number: AtomicU64,
    hope: AtomicU32,
}

impl LatestOpen {
    #[inline]
    pub fn is_known(&self) -> bool {
        self.number.load(SeqCst) != 0
    }

    #[inline]
    pub fn is(&self, fd: i32) -> bool {
        self.number.load(SeqCst) == u64::from(fd as u32) + 1
    }

    pub fn forget(&self, fds: &RangeInclusive<i32>) {
        let is_among = |number: u64| number != 0 && fds.contains(&((number - 1) as i32));
        let _ = self.number.fetch_update(SeqCst, SeqCst, |it| is_among(it).then_some(0));
    }

    /// For a call that goes to the host. `fstat` often comes before the read.
    pub fn note_use(&self, fd: i32, call: &Call) {
        if !matches!(call.number as u32, __NR_fstat | __NR_newfstatat | __NR_statx) {
            self.forget(&(fd..=fd));
        }
    }

    pub fn expects_read(&self) -> bool {
        self.hope.load(Relaxed) != 0
    }
}

pub struct Block {
    fd: i32,
    /// The bytes and the status hold until any other call has ended.
    calls: u64,
    file: batch::File,
    stat: Stat,
    read_ahead: Arc<Vec<u8>>,
    /// Where the file's bytes start in that.
    start: usize,
    position: u64,
    /// How many calls it has answered that left the position as it was.
    repeats: u8,
}

impl Block {
    fn note_repeat(&mut self) -> Option<&mut Self> {
        self.repeats = Some(self.repeats + 1).filter(|it| *it <= MOST_REPEATS)?;
        Some(self)
    }
}

/// `calls` had ended before the `open`.
pub fn accept(cx: &Caller, fd: i32, calls: u64, read_ahead: Vec<u8>) {
    let (host, batches) = (cx.host, &cx.files.batches);
    // The host would not see the process's stores to its copies of a file.
    let is_usable = !read_ahead.is_empty() && {
        let memory = cx.memory.space.lock();
        !memory.may_have_shared_copies() && !memory.has_public_mappings()
    };
    let mut state = batches.lock(host);
    state.block = is_usable.then(|| {
        let mut rest = &read_ahead[..];
        state.read_header(host, &mut rest);
        let (file, stat) = (take(host, &mut rest), host.checked_stat(take(host, &mut rest)));
        let (start, read_ahead) = (read_ahead.len() - rest.len(), Arc::new(read_ahead));
        Block { fd, calls: calls + 1, file, stat, read_ahead, start, position: 0, repeats: 0 }
    });
    let LatestOpen { number, hope } = &batches.latest_open;
    hope.store(hope.load(Relaxed).saturating_sub(1), Relaxed);
    number.store(fd as u64 + 1, SeqCst);
}

/// The call's first argument is the latest descriptor.
pub fn answer(cx: &Caller, call: &Call) -> Option<SysResult> {
    let [_, second, third, fourth, ..] = call.args;
    match call.number as u32 {
        __NR_fstat => status(cx, call, second),
        __NR_newfstatat
            if fourth as u32 == AT_EMPTY_PATH && cx.memory.read_value(second) == Ok(0u8) =>
        {
            status(cx, call, third)
        }
        __NR_read | __NR_pread64 => {
            cx.files.batches.latest_open.hope.store(HOPEFUL_OPENS, Relaxed);
            read(cx, call, Transfer::of(cx.memory, call)?.1.ok()?)
        }
        __NR_close => close(cx, call),
        _ => None,
    }
}

fn current<'a>(cx: &Caller, block: &'a mut Option<Block>, fd: i32) -> Option<&'a mut Block> {
    block.as_mut().filter(|it| it.fd == fd && it.calls == cx.files.batches.calls.load(SeqCst))
}

fn status(cx: &Caller, call: &Call, address: u64) -> Option<SysResult> {
    let mut state = cx.files.batches.lock(cx.host);
    let stat = current(cx, &mut state.block, call.args[0] as i32)?.note_repeat()?.stat;
    state.record(cx, call, 0);
    drop(state);
    cx.memory.write_value(address, &stat).ok().map(|()| Ok(0))
}

fn read(cx: &Caller, call: &Call, mut to: Transfer) -> Option<SysResult> {
    let (fd, wanted) = (call.args[0] as i32, to.remaining());
    let size = current(cx, &mut cx.files.batches.lock(cx.host).block, fd)?.read_ahead.len();
    let room = to.room(size).ok()?;
    let mut guard = cx.files.batches.lock(cx.host);
    let state = &mut *guard;
    let block = current(cx, &mut state.block, fd)?;
    let start = block.start.saturating_add(to.offset.unwrap_or(block.position) as usize);
    let length = wanted.min(block.read_ahead.len().saturating_sub(start));
    (length <= room && (length == wanted || block.file.is_whole != 0)).then_some(())?;
    let read_ahead = block.read_ahead.clone();
    if to.offset.is_none() && length != 0 {
        let entry = Entry { length: length as u32, ..entry_for(call, action::SKIP) };
        State::queue_with_room(&mut state.queue)?.add(cx.host, entry, &[]);
        block.position += length as u64;
    } else {
        block.note_repeat()?;
        state.record(cx, call, length as i64);
    }
    drop(guard);
    let bytes = read_ahead.get(start..).map_or(&[][..], |rest| &rest[..length]);
    Some(to.fill(bytes).map(|()| length as u64).map_err(Into::into))
}

/// Closing a file that was only read cannot fail.
fn close(cx: &Caller, call: &Call) -> Option<SysResult> {
    let (fd, mut table, batches) = (call.args[0] as i32, cx.table(), &cx.files.batches);
    let mut state = batches.lock(cx.host);
    state.block.as_ref().filter(|it| it.fd == fd && batches.latest_open.is(fd))?;
    State::queue_with_room(&mut state.queue)?.add(cx.host, entry_for(call, action::CLOSE), &[]);
    state.block = None;
    batches.latest_open.forget(&(fd..=fd));
    let closed = table.remove(fd..=fd).next();
    drop((state, table));
    drop(closed);
    Some(Ok(0))
}
