//! Ratel's own descriptors, which sit above every number that the program can get.

use super::messages::{self, Messages, QueuedStderr};
use super::{call, lock, process};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

const RESERVED: u64 = 128;

/// The kernel's table grows to the highest number in use, so ours stay this low unless the
/// program's own limit is higher.
const USUAL_LIMIT: u64 = 1 << 16;
const HIGHEST_LIMIT: u64 = 1 << 20;

pub struct HiddenFds {
    limit: RawFd,
    has_program_slot: bool,
    end: AtomicI32,
    /// Held while the soft limit is raised, or a number of the program's may be in use.
    raising: Mutex<()>,
    messages: Mutex<Messages>,
}

/// Keeps other threads out of [`HiddenFds`] across a `fork`.
pub struct Frozen<'a> {
    _raising: MutexGuard<'a, ()>,
    messages: MutexGuard<'a, Messages>,
}

impl Frozen<'_> {
    pub fn release_stderr(&mut self, queued: Option<&'static QueuedStderr>) {
        *self.messages = queued.map_or(Messages::CurrentStderr, Messages::Queued);
    }
}

pub fn open_now() -> io::Result<Vec<RawFd>> {
    let mut listed = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        listed.extend(entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
    }
    // The listing's own descriptor is among them, and closed by now.
    listed.retain(|fd| call::is_open(*fd));
    Ok(listed)
}

impl HiddenFds {
    /// With `has_manifest`, the runtime may need one for each of the program's files.
    pub fn reserve(has_manifest: bool) -> io::Result<Self> {
        let limits = getrlimit(Resource::Nofile);
        let [soft, hard] = [limits.current, limits.maximum].map(|limit| limit.unwrap_or(u64::MAX));
        let reserved = if has_manifest { hard / 4 } else { RESERVED.min(hard / 4) };
        let limit = (hard - reserved).min(soft.clamp(USUAL_LIMIT, HIGHEST_LIMIT));
        setrlimit(Resource::Nofile, Rlimit { current: Some(soft.min(limit)), ..limits })?;
        let messages = Mutex::new(Messages::Nowhere);
        let (limit, raising) = (limit as RawFd, Mutex::new(()));
        let mut hidden =
            Self { limit, has_program_slot: false, end: limit.into(), raising, messages };
        // The first number is for the program's file, where other processes can find it.
        let [placeholder] = hidden.open(|| Ok([File::open("/")?]))?;
        if placeholder.as_raw_fd() == hidden.limit {
            hidden.has_program_slot = true;
            std::mem::forget(placeholder);
        }
        match hidden.open(|| Ok([io::stderr()])) {
            Err(error) if error.raw_os_error() == Some(Errno::BADF.raw_os_error()) => {}
            outcome => {
                let [stderr] = outcome?;
                *lock(&hidden.messages) = Messages::FirstStderr(stderr.into());
            }
        }
        Ok(hidden)
    }

    pub fn limit(&self) -> RawFd {
        self.limit
    }

    /// Whether some can be spared for what only saves time.
    pub fn has_plenty(&self) -> bool {
        getrlimit(Resource::Nofile).maximum.is_none_or(|hard| hard >= self.limit as u64 + RESERVED)
    }

    /// All that have been opened so far lie below this.
    pub fn end(&self) -> RawFd {
        self.end.load(Relaxed)
    }

    /// Moves what `open` opens out of the program's sight. It may use numbers past its limit.
    pub fn open<F: AsFd, const N: usize>(
        &self,
        open: impl FnOnce() -> io::Result<[F; N]>,
    ) -> io::Result<[OwnedFd; N]> {
        self.with_limit_raised(|| {
            let copies = open()?.map(|fd| fcntl_dupfd_cloexec(fd, self.limit));
            let copies: Vec<OwnedFd> = copies.into_iter().collect::<Result<_, _>>()?;
            copies.iter().for_each(|fd| _ = self.end.fetch_max(fd.as_raw_fd() + 1, Relaxed));
            Ok(copies.try_into().expect("each has a copy"))
        })
    }

    /// For what needs descriptors only for a moment, even if the program has none left.
    pub fn with_limit_raised<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _raising = lock(&self.raising);
        let limits = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits })?;
        let outcome = action();
        setrlimit(Resource::Nofile, limits)?;
        outcome
    }

    /// The same, but it raises the limit only if it must. `action` may be called twice.
    pub fn with_spare_descriptor<T>(&self, action: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let paused = self.pause_opening();
        let outcome = action();
        drop(paused);
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                self.with_limit_raised(action)
            }
            outcome => outcome,
        }
    }

    /// Meanwhile no descriptor of Ratel's has one of the program's numbers.
    pub fn pause_opening(&self) -> MutexGuard<'_, ()> {
        lock(&self.raising)
    }

    /// In the first process: where [`Self::say`] writes.
    pub fn message_descriptor(&self) -> RawFd {
        if let Messages::FirstStderr(stderr) = &*lock(&self.messages) {
            stderr.as_raw_fd()
        } else {
            -1
        }
    }

    /// In the first process.
    pub fn queue_stderr(&self) -> io::Result<QueuedStderr> {
        let queue = || match &*lock(&self.messages) {
            Messages::FirstStderr(stderr) => messages::queue(Some(stderr.as_fd())),
            _ => messages::queue(None),
        };
        self.open(|| Ok([queue()?])).map(|[socket]| QueuedStderr::new(socket))
    }

    /// For a jail, whose descriptor 2 leads to its broker.
    pub fn use_current_stderr(&self) {
        *lock(&self.messages) = Messages::CurrentStderr;
    }

    /// For a signal handler.
    pub fn write_from_handler(&self, bytes: &[u8]) {
        self.messages.try_lock().iter().for_each(|messages| messages.write(bytes));
    }

    pub fn show_program_file(&self, fd: RawFd) -> io::Result<()> {
        let copy = || process::copy_descriptor(fd, self.limit);
        if self.has_program_slot { self.with_limit_raised(copy) } else { Ok(()) }
    }

    pub fn freeze(&self) -> Frozen<'_> {
        Frozen { _raising: lock(&self.raising), messages: lock(&self.messages) }
    }

    /// Writes lines to stderr, each marked as Ratel's.
    pub fn say(&self, text: &str) {
        let indent = |line: &str| if line.starts_with("help: ") { "  " } else { "" };
        let lines: String =
            text.lines().map(|line| format!("ratel: {}{line}\n", indent(line))).collect();
        let write = || lock(&self.messages).write(lines.as_bytes());
        if matches!(*lock(&self.messages), Messages::Queued(_)) {
            // The copy needs a descriptor for a moment.
            let _ = self.with_limit_raised(|| {
                write();
                Ok(())
            });
        } else {
            write();
        }
    }
}
