//! What each thread has a value of, which it passes on to the threads and processes that it makes.

use crate::Thread;
use alloc::collections::BTreeMap;
use ratel_platform::Host;
use serde::{Deserialize, Serialize};

/// By the index of the thread.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ByThread<T>(pub BTreeMap<usize, T>);

impl<T> ByThread<T> {
    pub fn keep_callers(&mut self, host: &Host) {
        self.0.retain(|index, _| *index == host.thread().index);
    }

    /// In a child, after [`Self::keep_callers`]. Says whether there is any.
    pub fn give_to(&mut self, thread: &Thread) -> bool {
        self.0 = self.0.pop_first().map(|(_, own)| (thread.index, own)).into_iter().collect();
        !self.0.is_empty()
    }
}
