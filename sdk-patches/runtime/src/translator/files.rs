//! The translator's files: the measured ones, its memory map, the program, and the logs that it
//! and its clients write. Their descriptors exist only here, so the program can neither see nor
//! close them.

use super::{MEMORY, image, relay};
use crate::arch::lock::Mutex;
use crate::calls::link::{OWN, own_call};
use crate::files::InnerFile;
use crate::files::{hidden::HiddenFile, source::Source};
use crate::memory::calls::Mapped;
use crate::memory::view::Measured;
use crate::{host, launch, memory, process, signals};
use alloc::collections::BTreeMap;
use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use linux_raw_sys::general::*;
use ratel_core::proc_path::{self, OwnFile};
use ratel_core::{snapshot::Snapshot, status::Status};
use ratel_syscalls::{Call, Errno, ProgramMemory};

/// Above any descriptor of the host's.
pub const FIRST_DESCRIPTOR: i32 = 1 << 24;

/// The most that one of its reads or writes moves.
const MAX_TRANSFER: u64 = 1 << 18;

enum File {
    Inner(InnerFile),
    Measured(InnerFile, Arc<Measured>),
    /// With the position.
    Program(Arc<Source>, AtomicU64),
    Log(Arc<HiddenFile>),
}

static OPEN: Mutex<BTreeMap<i32, Arc<File>>> = Mutex::new(BTreeMap::new());

/// The open logs, by the translator's descriptor. No other file stays open while the program runs.
pub fn logs() -> Vec<(i32, Arc<HiddenFile>)> {
    let log = |(fd, file): (&i32, &Arc<File>)| match &**file {
        File::Log(log) => Some((*fd, log.clone())),
        _ => None,
    };
    OPEN.lock().iter().filter_map(log).collect()
}

/// Closes all files but these.
pub fn keep_only(logs: Vec<(i32, Arc<HiddenFile>)>) {
    *OPEN.lock() = logs.into_iter().map(|(fd, log)| (fd, Arc::new(File::Log(log)))).collect();
}

pub fn is_loading_program() -> bool {
    OPEN.lock().values().any(|file| matches!(**file, File::Program(..)))
}

fn find(fd: u64) -> Result<Arc<File>, Errno> {
    OPEN.lock().get(&(fd as i32)).cloned().ok_or(Errno::EBADF)
}

fn add(file: Arc<File>) -> u64 {
    let mut open = OPEN.lock();
    let fd = (FIRST_DESCRIPTOR..).find(|fd| !open.contains_key(fd)).expect("a number is free");
    open.insert(fd, file);
    fd as u64
}

pub fn mappable(fd: u64) -> Result<Mapped, Errno> {
    match &*find(fd)? {
        File::Measured(_, file) => Ok(Mapped::Measured(file.clone())),
        File::Program(file, _) => Ok(file.mappable()),
        _ => Err(Errno::ENODEV),
    }
}

pub fn call(call: &Call) -> Result<u64, Errno> {
    let [first, second, third, fourth, ..] = call.args;
    let path = |address| MEMORY.read_c_string(address, PATH_MAX as usize - 1);
    let log_path = |address| {
        let path = among_logs(&path(address)?).ok_or(Errno::EACCES)?;
        Ok::<_, Errno>([path, vec![0]].concat())
    };
    match call.number as u32 {
        __NR_open => open(&path(first)?, second as u32, third),
        __NR_openat => open(&path(second)?, third as u32, fourth),
        __NR_stat => {
            let file = open_file(&path(first)?, O_PATH, 0)?;
            on_file(&file, &Call { number: __NR_fstat.into(), ..*call })
        }
        number @ (__NR_mkdir | __NR_rmdir | __NR_unlink) => {
            own_call(number, &[OWN, second], &mut log_path(first)?)
        }
        __NR_rename => {
            let (old, new) = (log_path(first)?, log_path(second)?);
            own_call(__NR_rename, &[OWN, OWN + old.len() as u64], &mut [old, new].concat())
        }
        __NR_getcwd => {
            let mut directory = process::settings().log_directory.clone().ok_or(Errno::ENOENT)?;
            directory.push(0);
            let text = Some(directory).filter(|text| text.len() as u64 <= second);
            let text = text.ok_or(Errno::ERANGE)?;
            MEMORY.write(first, &text).map(|()| text.len() as u64)
        }
        __NR_close => {
            let closed = OPEN.lock().remove(&(first as i32));
            closed.map(|_| 0).ok_or(Errno::EBADF)
        }
        __NR_dup => find(first).map(add),
        __NR_fcntl => match second as u32 {
            F_DUPFD | F_DUPFD_CLOEXEC => find(first).map(add),
            F_GETFD | F_SETFD => find(first).map(|_| 0),
            _ => Err(Errno::EINVAL),
        },
        __NR_write if matches!(first, 1 | 2) => {
            let mut text = vec![0; third.min(MAX_TRANSFER) as usize];
            MEMORY.read(second, &mut text)?;
            host::log(&text);
            Ok(text.len() as u64)
        }
        // For `-msgbox_mask`, which waits for a key.
        __NR_read if first == 0 => transfer(call, 0),
        __NR_read | __NR_write | __NR_lseek | __NR_fstat => on_file(&*find(first)?, call),
        _ => Err(Errno::ENOSYS),
    }
}

/// The full path, if it lies in the log directory. That is the translator's working directory.
fn among_logs(path: &[u8]) -> Option<Vec<u8>> {
    let directory = process::settings().log_directory.as_deref()?;
    let directory = directory.strip_suffix(b"/").unwrap_or(directory);
    let rest = match path {
        [] => return None,
        [b'/', ..] => {
            path.strip_prefix(directory).filter(|rest| matches!(rest, [] | [b'/', ..]))?
        }
        _ => &[b"/", path].concat(),
    };
    let stays_inside = rest.split(|byte| *byte == b'/').all(|name| name != b"..");
    stays_inside.then(|| [directory, rest].concat())
}

fn open(path: &[u8], flags: u32, mode: u64) -> Result<u64, Errno> {
    open_file(path, flags, mode).map(|file| add(Arc::new(file)))
}

fn open_file(path: &[u8], flags: u32, mode: u64) -> Result<File, Errno> {
    if let Some(file) = image::measured_file(path) {
        Ok(File::Measured(InnerFile::Bytes(Snapshot::new(file.bytes)), file))
    } else if proc_path::own_file(path, signals::is_own_id) == Some(OwnFile::Maps) {
        Ok(File::Inner(InnerFile::Bytes(Snapshot::new(memory::lock().translator_listing()))))
    } else if let Some(file) = launch::open_for_translator(path) {
        file.map(|file| File::Program(file, AtomicU64::new(0)))
    } else if let Some(device) = InnerFile::device(path) {
        Ok(File::Inner(device))
    } else {
        let path = among_logs(path).ok_or(Errno::ENOENT)?;
        HiddenFile::open(&path, flags, mode).map(Arc::new).map(File::Log)
    }
}

fn on_file(file: &File, call: &Call) -> Result<u64, Errno> {
    let number = call.number as u32;
    let [_, second, third, ..] = call.args;
    let report = |size| MEMORY.write_value(second, &Status::inner(0, S_IFREG | 0o444, size));
    match file {
        File::Inner(inner) | File::Measured(inner, _) if number == __NR_fstat => {
            report(if let InnerFile::Bytes(bytes) = inner { bytes.size() } else { 0 }).map(|()| 0)
        }
        File::Program(file, position) => match (number, third as u32) {
            (__NR_fstat, _) => report(file.size()?).map(|()| 0),
            (__NR_lseek, whence @ (SEEK_SET | SEEK_CUR)) => {
                let start = if whence == SEEK_CUR { position.load(Relaxed) } else { 0 };
                position.store(start.wrapping_add(second), Relaxed);
                Ok(position.load(Relaxed))
            }
            (__NR_read, _) => {
                let mut bytes = vec![0; third.min(MAX_TRANSFER) as usize];
                let count = file.read_at(position.load(Relaxed), &mut bytes)?;
                position.fetch_add(count as u64, Relaxed);
                MEMORY.write(second, &bytes[..count]).map(|()| count as u64)
            }
            _ => Err(Errno::EINVAL),
        },
        File::Inner(inner) | File::Measured(inner, _) => {
            inner.call(MEMORY, call).unwrap_or(Err(Errno::EBADF))
        }
        File::Log(file) => {
            let mut on_host = *call;
            on_host.args[0] = file.descriptor() as u64;
            match number {
                __NR_fstat => relay(&on_host, 1, size_of::<stat>()),
                __NR_lseek => own_call(number, &on_host.args[..3], &mut []),
                _ => transfer(call, file.descriptor()),
            }
        }
    }
}

/// `read` or `write`, on a descriptor of the host's.
fn transfer(call: &Call, fd: i32) -> Result<u64, Errno> {
    let [_, address, count, ..] = call.args;
    let (number, mut buffer) = (call.number as u32, vec![0; count.min(MAX_TRANSFER) as usize]);
    if number == __NR_write {
        MEMORY.read(address, &mut buffer)?;
    }
    let done = own_call(number, &[fd as u64, OWN, buffer.len() as u64], &mut buffer)?;
    if number == __NR_read {
        MEMORY.write(address, &buffer[..done as usize])?;
    }
    Ok(done)
}
