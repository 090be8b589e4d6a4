//! Puts off the end of a program until the exit events of the translator's clients have run.

use crate::{Task, ThreadState, signals};
use alloc::{boxed::Box, vec::Vec};
use ratel_platform::Guard;

type Deferred = Box<dyn FnOnce(Task, &mut ThreadState) + Send>;

#[derive(Default)]
pub(crate) struct Ending {
    /// The threads that wait to end the program, and what the first of them came to do.
    threads: Vec<i32>,
    deferred: Option<Deferred>,
}

fn ending(task: Task) -> Guard<'static, Ending> {
    task.kernel.process.transient.ending.lock(task.host)
}

/// The caller is in one of the program's calls. When that returns, the translator sees
/// [`is_ending`] and exits.
pub fn defer(task: Task, action: impl FnOnce(Task, &mut ThreadState) + Send + 'static) {
    // No handler is to take a signal that the next program should get.
    let mask = task.thread.mask();
    signals::set_mask(task, u64::MAX);
    let mut ending = ending(task);
    ending.threads.push(task.thread.tid());
    ending.deferred.get_or_insert(Box::new(move |task, local| {
        signals::set_mask(task, mask);
        action(task, local)
    }));
}

pub fn is_ending(task: Task) -> bool {
    ending(task).threads.contains(&task.thread.tid())
}

pub fn take_deferred(task: Task) -> Option<Deferred> {
    ending(task).deferred.take()
}
