//! Ends this process so that its wait status has Linux's core flag.
//!
//! Only the kernel can set that, and only if it dumps a core itself. So it is led to dump an empty
//! one into a temporary directory, which another process then removes.

use super::{call, process, relay};
use rustix::fs::{AtFlags, RawDir};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;

pub const PATTERN: &str = "/proc/sys/kernel/core_pattern";

/// For a status that says that a signal has killed a process. If the kernel cannot be made to set
/// the flag, the process dies without it.
pub fn die_as(wait_status: i32) {
    if !libc::WCOREDUMP(wait_status) || prepare().is_err() {
        // A core of the host would hold nothing of the program's.
        let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    }
    relay::take_default_action(libc::WTERMSIG(wait_status));
}

fn prepare() -> io::Result<()> {
    process::raise_descriptor_limit()?;
    // The empty core would stay there, and the first process of a namespace takes its children along.
    if fs::read(PATTERN)?.starts_with(b"/") || std::process::id() == 1 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    // A pattern may name a program that takes all cores, and no limit holds for that.
    fs::write("/proc/self/coredump_filter", "0")?;
    let most = getrlimit(Resource::Core).maximum;
    setrlimit(Resource::Core, Rlimit { current: most, maximum: most })?;
    setrlimit(Resource::Fsize, Rlimit { current: Some(0), ..getrlimit(Resource::Fsize) })?;

    let directory = tempfile::Builder::new().prefix("ratel-").tempdir()?;
    let (path, opened) =
        (CString::new(directory.path().as_os_str().as_bytes())?, File::open(&directory)?);
    // SAFETY: this only gives the thread a working directory of its own.
    super::check(unsafe { libc::unshare(libc::CLONE_FS) })?;
    rustix::process::fchdir(&opened)?;
    let (reader, writer) = io::pipe()?;
    if process::fork_hidden()?.is_none() {
        relay::pass_all_signals_on();
        let kept = [opened.as_raw_fd(), reader.as_raw_fd()];
        process::close_all_but(&[kept[0].min(kept[1]), kept[0].max(kept[1])], 0..RawFd::MAX);
        let _ = (rustix::process::setsid(), rustix::io::read(&reader, &mut [0]));
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(&opened, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            let _ = rustix::fs::unlinkat(&opened, entry.file_name(), AtFlags::empty());
        }
        let _ = rustix::fs::rmdir(&path);
        call::exit(0);
    }
    std::mem::forget((directory, writer));
    Ok(())
}
