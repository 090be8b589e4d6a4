//! The translator's files: the measured ones, its memory map, the program, and the logs that it
//! and its clients write. Their descriptors exist only here, so the program can neither see nor
//! close them.

use super::image::Measured;
use alloc::{boxed::Box, collections::BTreeMap, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::Device;
use ratel_fs::DeviceFile;
use ratel_linux::exec;
use ratel_linux::procfs::path::{OwnFile, own_file};
use ratel_mm::{MapSource, map::Prot};
use ratel_platform::{Host, HostFd, Mutex, Stat, SysResult, saved_fields, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_task::{Task, signals};
use ratel_vfs::{Caller, Class, Descriptor, File, HostFile, KernelFile, OpenFile, Transfer, io};
use serde::{Deserialize, Serialize};

/// Above any descriptor of the host's.
pub const FIRST_DESCRIPTOR: i32 = 1 << 24;

/// The most that one of its writes to stderr moves.
const LONGEST_TEXT: usize = 1 << 18;

pub struct Table(Mutex<BTreeMap<i32, KernelFile>>);

fn caller(task: Task) -> Caller {
    Caller { memory: task.translator_memory(), ..task.caller() }
}

impl Table {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The open logs, by the translator's descriptor. No other file stays open while the program
    /// runs.
    pub fn logs(&self, host: &Host) -> Vec<(i32, KernelFile)> {
        let open = self.0.lock(host);
        let logs = open.iter().filter(|(_, file)| file.descriptor().class() == Class::Host);
        logs.map(|(fd, log)| (*fd, log.clone())).collect()
    }

    /// Closes all files but these.
    pub fn keep_only(&self, host: &Host, logs: Vec<(i32, KernelFile)>) {
        let _closed = core::mem::replace(&mut *self.0.lock(host), logs.into_iter().collect());
    }

    pub fn is_loading_program(&self, host: &Host) -> bool {
        self.0.lock(host).values().any(|file| file.descriptor().downcast::<ProgramFile>().is_some())
    }

    fn find(&self, host: &Host, fd: u64) -> Result<KernelFile, Errno> {
        self.0.lock(host).get(&(fd as i32)).cloned().ok_or(Errno::EBADF)
    }

    fn add(&self, host: &Host, file: KernelFile) -> u64 {
        let mut open = self.0.lock(host);
        let fd = (FIRST_DESCRIPTOR..).find(|fd| !open.contains_key(fd)).expect("a number is free");
        open.insert(fd, file);
        fd as u64
    }

    pub fn map(&self, task: Task, fd: u64) -> Result<MapSource<'static>, Errno> {
        let fd = self.find(task.host, fd)?.descriptor();
        if fd.class() == Class::Host {
            Err(Errno::ENODEV)
        } else {
            fd.map(&caller(task), Prot::READ)
        }
    }

    pub fn call(&self, task: Task, call: &Call) -> SysResult {
        let (host, cx, [first, second, third, fourth, ..]) = (task.host, &caller(task), call.args);
        let path = |address| cx.memory.read_c_string(address, PATH_MAX as usize - 1);
        let log_path = |address| among_logs(task, &path(address)?).ok_or(Errno::EACCES);
        let (find, add) = (|| self.find(host, first), |file| self.add(host, file));
        let buffer = || Transfer::single(cx.memory, second, third);
        let give_stat =
            |file: KernelFile| cx.memory.write_value(second, &file.descriptor().stat(cx)?);
        Ok(match call.number as u32 {
            __NR_open => add(open(task, &path(first)?, second as u32, third as u32)?),
            __NR_openat => add(open(task, &path(second)?, third as u32, fourth as u32)?),
            __NR_stat => give_stat(open(task, &path(first)?, O_PATH, 0)?).map(|()| 0)?,
            __NR_fstat => give_stat(find()?).map(|()| 0)?,
            number @ (__NR_mkdir | __NR_rmdir | __NR_unlink) => {
                syscall!(host, number, &log_path(first)?[..], second)?
            }
            __NR_rename => {
                syscall!(host, __NR_rename, &log_path(first)?[..], &log_path(second)?[..])?
            }
            __NR_getcwd => {
                let directory = task.kernel.run.settings.log_directory.as_deref();
                let text = [directory.ok_or(Errno::ENOENT)?, b"\0"].concat();
                let text =
                    Some(text).filter(|text| text.len() as u64 <= second).ok_or(Errno::ERANGE)?;
                cx.memory.write(first, &text).map(|()| text.len() as u64)?
            }
            __NR_close => {
                let closed = self.0.lock(host).remove(&(first as i32));
                closed.map(|_| 0).ok_or(Errno::EBADF)?
            }
            __NR_dup => add(find()?),
            __NR_fcntl => match second as u32 {
                F_DUPFD | F_DUPFD_CLOEXEC => add(find()?),
                F_GETFD | F_SETFD => find().map(|_| 0)?,
                _ => Err(Errno::EINVAL)?,
            },
            __NR_write if matches!(first, 1 | 2) => {
                let text = buffer()?.take(LONGEST_TEXT)?;
                host.log(&text);
                text.len() as u64
            }
            // For `-msgbox_mask`, which waits for a key.
            __NR_read if first == 0 => {
                let open = OpenFile::new(Arc::new(HostFile), None, O_RDONLY);
                io::read(cx, &Descriptor { number: 0, open }, &mut buffer()?)?
            }
            __NR_read => io::read(cx, &find()?.descriptor(), &mut buffer()?)?,
            __NR_write => io::write(cx, &find()?.descriptor(), &mut buffer()?)?,
            __NR_lseek => io::seek(cx, &find()?.descriptor(), second as i64, third as u32)?,
            _ => Err(Errno::ENOSYS)?,
        })
    }
}

/// The full path, if it lies in the log directory. That is the translator's working directory.
fn among_logs(task: Task, path: &[u8]) -> Option<Vec<u8>> {
    let directory = task.kernel.run.settings.log_directory.as_deref()?;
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

fn open(task: Task, path: &[u8], flags: u32, mode: u32) -> Result<KernelFile, Errno> {
    let file: Arc<dyn File> = if let Some(file) = Measured::at(path) {
        Arc::new(file)
    } else if own_file(path, |id| signals::is_own_id(task, id)) == Some(OwnFile::Maps) {
        Arc::new(Listing(task.kernel.space.lock().translator_listing()))
    } else if let Some(file) = exec::open_for_translator(task, path) {
        Arc::new(ProgramFile { file: file? })
    } else if matches!(path, b"/dev/urandom" | b"/dev/random") {
        Arc::new(DeviceFile { device: Device::Random, stat: read_only_stat(0) })
    } else {
        let path = among_logs(task, path).ok_or(Errno::ENOENT)?;
        return HostFd::open(task.host, &path, flags, mode).map(KernelFile::of_host);
    };
    Ok(KernelFile::new(file, None))
}

fn read_only_stat(size: u64) -> Stat {
    Stat::inside(0, S_IFREG | 0o444, size)
}

impl File for Measured {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(read_only_stat(self.size()))
    }

    fn read_at(
        &self,
        _: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let mut bytes = alloc::vec![0; length.min(self.size() as usize)];
        let count = self.copy(at, &mut bytes);
        bytes.truncate(count);
        Ok(bytes)
    }

    fn map(&self, _: &Caller, _: &Descriptor, _: Prot) -> MapSource<'static> {
        let mapped = Arc::new(self.clone());
        MapSource::Inside(Box::new(|_| Ok(mapped)))
    }
}

/// The translator's `/proc/self/maps`, as it was when it was opened.
#[derive(Serialize, Deserialize)]
struct Listing(Vec<u8>);

impl File for Listing {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(read_only_stat(self.0.len() as u64))
    }

    fn read_at(
        &self,
        _: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        Ok(io::part_of(&self.0, at, length))
    }
}

/// The program or its interpreter, with a position of the translator's own.
struct ProgramFile {
    file: KernelFile,
}

saved_fields!(ProgramFile { file });

impl File for ProgramFile {
    fn stat(&self, cx: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        self.file.size(cx).map(read_only_stat)
    }

    fn read_at(
        &self,
        cx: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let fd = self.file.descriptor();
        fd.file().read_at(cx, &fd, at, length)
    }

    fn map(&self, cx: &Caller, _: &Descriptor, prot: Prot) -> MapSource<'static> {
        let fd = self.file.descriptor();
        fd.file().map(cx, &fd, prot)
    }
}
