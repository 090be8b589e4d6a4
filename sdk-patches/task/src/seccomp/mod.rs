//! The seccomp filters that the program has installed. The host's kernel never sees them.

pub mod bpf;

use crate::{Task, Thread, signals, stop_the_world};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use serde::{Deserialize, Serialize};

/// A thread's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Seccomp {
    pub is_strict: bool,
    /// The oldest first.
    pub filters: Vec<bpf::Filter>,
}

impl Seccomp {
    /// SECCOMP_MODE_FILTER or the like.
    pub fn mode(&self) -> u64 {
        if self.is_strict { 1 } else { 2 * u64::from(!self.filters.is_empty()) }
    }
}

/// By any thread of the process.
#[inline]
pub fn is_in_use(task: Task) -> bool {
    task.process().uses_seccomp.load(SeqCst)
}

pub fn of<T>(task: Task, thread: &Thread, look: impl FnOnce(&Seccomp) -> T) -> T {
    look(
        task.process()
            .kept
            .lock(task.host)
            .seccomp
            .0
            .get(&thread.index)
            .unwrap_or(&Seccomp::default()),
    )
}

/// With `is_for_all`, gives the id of a thread whose filters stand in the way.
pub fn change(task: Task, is_for_all: bool, change: impl FnOnce(&mut Seccomp)) -> Result<(), i32> {
    let is_alive = |thread: &&Thread| signals::thread_with_id(task, thread.tid()).is_some();
    let all = &mut task.process().kept.lock(task.host).seccomp.0;
    let others = stop_the_world::others(task).filter(|_| is_for_all && !task.is_vfork_child());
    let (others, mut own) =
        (Vec::from_iter(others), all.get(&task.thread.index).cloned().unwrap_or_default());
    let differs = |it: &Seccomp| it.is_strict || !own.filters.starts_with(&it.filters);
    if let Some(other) =
        others.iter().copied().filter(is_alive).find(|it| all.get(&it.index).is_some_and(differs))
    {
        return Err(other.tid());
    }
    change(&mut own);
    all.extend(others.into_iter().chain([task.thread]).map(|thread| (thread.index, own.clone())));
    task.process().uses_seccomp.store(true, SeqCst);
    Ok(())
}

/// For a thread that the caller is starting.
pub(crate) fn inherit(task: Task, thread: &Thread) {
    if is_in_use(task) {
        let all = &mut task.process().kept.lock(task.host).seccomp.0;
        all.insert(thread.index, all.get(&task.thread.index).cloned().unwrap_or_default());
    }
}
