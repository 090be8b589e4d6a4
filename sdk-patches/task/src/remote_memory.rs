//! Reads and writes the memory of another process of the run, by asking that process.
//!
//! The host carries the records, which are sealed. An answer names its request, and a write needs a
//! token that the target has just given out and takes only once. So the host can make the call fail,
//! but it can neither read nor replay anything.

use crate::{Task, signals, stop_the_world};
use alloc::{collections::VecDeque, vec, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use ratel_abi::config::defence;
use ratel_abi::ocall::{AnswerProcess, AskProcess};
use ratel_coordinator::signals::Group;
use ratel_coordinator::{Bytes, wire};
use ratel_platform::{Host, Mutex};
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};

/// The most bytes in one request.
pub const CHUNK: u64 = 64 << 10;
const MOST_TOKENS: usize = 256;

#[derive(Default)]
pub(crate) struct State {
    is_asked: AtomicBool,
    tokens: Mutex<VecDeque<u64>>,
}

impl State {
    pub fn reset(&self, host: &Host) {
        self.tokens.lock(host).clear();
    }
}

#[derive(Serialize, Deserialize)]
enum Content {
    Read {
        address: u64,
        length: u64,
    },
    AskForToken,
    Write {
        address: u64,
        bytes: Bytes,
        token: u64,
    },
    /// The bytes that have been read, and the token or how many have been written.
    Answer(Bytes, u64),
}

/// The id of the process or of a thread of it, a random number for the request, and the rest.
type Record = (i32, u64, Content);

fn state(task: Task) -> &'static State {
    &task.kernel.process.transient.remote_memory
}

/// Gives the bytes up to the first that cannot be read.
pub fn read(task: Task, pid: i32, address: u64, length: u64) -> Result<Vec<u8>, Failure> {
    if !signals::is_own_id(task, pid) {
        return Ok(ask(task, pid, Content::Read { address, length })?.0.into_vec());
    }
    let mut bytes = vec![0; task.memory().readable(address, length) as usize];
    Ok(task.memory().read(address, &mut bytes).map(|()| bytes)?)
}

/// Gives how many it has written.
pub fn write(task: Task, pid: i32, address: u64, bytes: Vec<u8>) -> Result<u64, Failure> {
    if !signals::is_own_id(task, pid) {
        let (_, token) = ask(task, pid, Content::AskForToken)?;
        return Ok(ask(task, pid, Content::Write { address, bytes: bytes.into(), token })?.1);
    }
    let length = task.memory().writable(address, bytes.len() as u64);
    Ok(task.memory().write(address, &bytes[..length as usize]).map(|()| length)?)
}

fn ask(task: Task, pid: i32, content: Content) -> Result<(Bytes, u64), Failure> {
    let (host, run, number) = (task.host, task.kernel.run, task.host.random_word());
    // A write that has been called off must not happen later.
    let insists = matches!(content, Content::Write { .. }) && run.is_signed();
    let is_alive = || task.link().get(Group { selector: -1, sender: 0 }).contains(&pid);
    let request = run.seal_for_member(wire::encode(&(pid, number, content)));
    loop {
        let answer = host.fetch_bytes(AskProcess { pid, length: host.put(&request) });
        match answer.map(|bytes| run.open_from_member(bytes).map(|it| wire::decode::<Record>(&it)))
        {
            Ok(Some((_, of, Content::Answer(bytes, value)))) if of == number => {
                return Ok((bytes, value));
            }
            // An answer that has come too late for another request can spoil this one's.
            Ok(_) | Err(Errno::EAGAIN) => {}
            Err(_) if insists && is_alive() => {}
            Err(errno @ (Errno::ESRCH | Errno::EPERM)) => return Err(errno.into()),
            Err(Errno::EXDEV) => {
                let what = "access to the memory of a process outside the run";
                return Err(Failure::unsupported(Errno::EPERM, what));
            }
            Err(_) => {
                let what = "access to the memory of a process that is stopped";
                return Err(Failure::unsupported(Errno::EAGAIN, what));
            }
        }
        // The process that is in the way may be waiting for this one.
        signals::ends_wait(task, task.memory());
        answer_if_asked(task);
    }
}

/// The service thread must never wait for a page, so it leaves this to another.
pub(crate) fn note_tick(task: Task) {
    state(task).is_asked.store(true, SeqCst);
    match task.thread.is_service() {
        true => stop_the_world::others(task).take(1).for_each(|other| other.interrupt(task)),
        false => task.thread.host.note_work(),
    }
}

#[inline]
pub(crate) fn is_asked(task: Task) -> bool {
    state(task).is_asked.load(SeqCst) && !task.is_vfork_child()
}

/// For a thread that holds no lock, and has no call staged.
pub(crate) fn answer_if_asked(task: Task) {
    if !is_asked(task) || !state(task).is_asked.swap(false, SeqCst) {
        return;
    }
    let (host, run) = (task.host, task.kernel.run);
    let request = host.fetch_bytes(AnswerProcess { length: 0 }).ok();
    let request = request.and_then(|it| run.open_from_member(it)).map(|it| wire::decode(&it));
    let is_ours = |(pid, ..): &Record| signals::is_own_id(task, *pid);
    let Some((pid, number, content)) = request.filter(is_ours) else { return };
    let tokens = || state(task).tokens.lock(host);
    let (bytes, value) = match content {
        Content::Read { address, length } => (read(task, task.pid(), address, length).ok(), 0),
        Content::AskForToken => {
            let (mut tokens, new) = (tokens(), host.random_word());
            tokens.truncate(MOST_TOKENS);
            tokens.push_front(new);
            (None, new)
        }
        Content::Write { address, bytes, token } => {
            let mut tokens = tokens();
            let taken = tokens.iter().position(|it| *it == token).and_then(|at| tokens.remove(at));
            drop(tokens);
            let taken = taken.or((!host.defends(defence::REQUEST_CIPHER)).then_some(token));
            let written =
                taken.and_then(|_| write(task, task.pid(), address, bytes.into_vec()).ok());
            (None, written.unwrap_or(0))
        }
        Content::Answer(..) => return,
    };
    let answer = (pid, number, Content::Answer(bytes.unwrap_or_default().into(), value));
    let length = host.put(&run.seal_for_member(wire::encode(&answer)));
    host.call_unchecked(AnswerProcess { length });
}
