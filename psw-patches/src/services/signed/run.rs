//! What the processes of a signed image's run share on the host: their stderr, and their end.

use crate::os::abort_pipe::{self, AbortPipe};
use crate::os::descriptors::HiddenFds;
use crate::os::messages::QueuedStderr;
use crate::os::shared::{self, Words};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, process, thread};

// The shared words.
const HAS_DENIED: usize = 0;
const IS_ENDING: usize = 1;
const HAS_ENDED: usize = 2;

/// For another process to write its line, if it was first.
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Run {
    first_process: u32,
    words: Words,
    abort_pipe: AbortPipe,
    pub stderr: QueuedStderr,
}

impl Run {
    pub fn begin(hidden: &HiddenFds) -> io::Result<Self> {
        let (words, [pipe]) = (shared::zeros(3)?, hidden.open(|| Ok([abort_pipe::new_pipe()?]))?);
        let (abort_pipe, stderr) =
            (AbortPipe::new(pipe, &words[HAS_ENDED])?, hidden.queue_stderr()?);
        Ok(Self { first_process: process::id(), words, abort_pipe, stderr })
    }

    pub fn join(&self, hidden: &HiddenFds) {
        // Without that, this process still ends at its next OCALL.
        let _ = hidden.with_limit_raised(|| self.abort_pipe.listen_in_child());
        abort_pipe::end_if_raised();
    }

    pub fn keep_from_jail(&self) -> io::Result<()> {
        shared::leave(self.words)
    }

    pub fn is_first_process(&self) -> bool {
        process::id() == self.first_process
    }

    pub fn note_denial(&self) {
        self.words[HAS_DENIED].store(1, SeqCst);
    }

    pub fn has_denied(&self) -> bool {
        self.words[HAS_DENIED].load(SeqCst) != 0
    }

    /// Ends the other processes. If several do this at once, only one `explain`s.
    pub fn end(&self, explain: impl FnOnce()) {
        if self.words[IS_ENDING].swap(1, SeqCst) == 0 {
            explain();
        } else {
            thread::sleep(TIMEOUT);
        }
        self.abort_pipe.raise();
    }

    /// For a process that is about to give its status, which must not outrun an [`Self::end`].
    pub fn follow_if_ending(&self) {
        if self.words[IS_ENDING].load(SeqCst) != 0 {
            self.end(|| {});
            abort_pipe::end_if_raised();
        }
    }
}
