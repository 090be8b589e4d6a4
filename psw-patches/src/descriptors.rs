//! Ratel's own descriptors, which sit above every number that the program can get.

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Mutex;

const RESERVED: u64 = 128;

/// The kernel's table grows to the highest number in use, so ours stay this low unless the
/// program's own limit is higher.
const USUAL_LIMIT: u64 = 1 << 16;
const HIGHEST_LIMIT: u64 = 1 << 20;

pub struct Hidden {
    limit: RawFd,
    /// Stays what it was, whatever the program does with descriptor 2.
    stderr: Option<File>,
    /// Held while the soft limit is lifted.
    lifting: Mutex<()>,
}

pub fn open_now() -> io::Result<Vec<RawFd>> {
    let mut listed = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        listed.extend(entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
    }
    // The listing's own descriptor is among them, and closed by now.
    listed.retain(|fd| crate::os::call::is_open(*fd));
    Ok(listed)
}

impl Hidden {
    pub fn reserve() -> io::Result<Self> {
        let limits = getrlimit(Resource::Nofile);
        let [soft, hard] = [limits.current, limits.maximum].map(|limit| limit.unwrap_or(u64::MAX));
        let limit = (hard - RESERVED.min(hard / 4)).min(soft.clamp(USUAL_LIMIT, HIGHEST_LIMIT));
        setrlimit(Resource::Nofile, Rlimit { current: Some(soft.min(limit)), ..limits })?;
        let mut hidden = Self { limit: limit as RawFd, stderr: None, lifting: Mutex::new(()) };
        hidden.stderr = match hidden.hide(io::stderr()) {
            Err(error) if error.raw_os_error() == Some(Errno::BADF.raw_os_error()) => None,
            outcome => Some(outcome?),
        };
        Ok(hidden)
    }

    pub fn limit(&self) -> RawFd {
        self.limit
    }

    pub fn hide(&self, fd: impl AsFd) -> io::Result<File> {
        self.lifted(|| Ok(fcntl_dupfd_cloexec(fd, self.limit)?.into()))
    }

    pub fn with_free_number(&self, take: impl FnOnce(RawFd) -> io::Result<()>) -> io::Result<()> {
        let number = self.hide(File::open("/")?)?.as_raw_fd();
        self.lifted(|| take(number))
    }

    fn lifted<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _lifting = self.lifting.lock().expect("a panic ends the process");
        let limits = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits })?;
        let outcome = action();
        setrlimit(Resource::Nofile, limits)?;
        outcome
    }

    /// Writes lines to stderr, each marked as Ratel's.
    pub fn say(&self, text: &str) {
        let indent = |line: &str| if line.starts_with("help: ") { "  " } else { "" };
        let lines: String =
            text.lines().map(|line| format!("ratel: {}{line}\n", indent(line))).collect();
        // There is nowhere else to complain.
        let _ = self.stderr.as_ref().map(|mut stderr| stderr.write_all(lines.as_bytes()));
    }
}
