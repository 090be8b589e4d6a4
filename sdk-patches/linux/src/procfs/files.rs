//! The files that lie on top of the host's: the texts under `/proc/self` that the runtime writes,
//! `map_files`, and the random devices of a plain run.

use super::path::{Entry, OwnFile};
use super::text::{self, ProcessStatus};
use crate::task_of;
use alloc::{format, sync::Arc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;
use ratel_catalog::Device;
use ratel_fs::DeviceFile;
use ratel_platform::{Loader, Mutex, Save, Saver, Stat, SysResult, saved_fields};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_task::{Task, limits, names, signals};
use ratel_vfs::{
    Caller, Class, Descriptor, File, FileTypes, HostCall, OpenFile, Request, Transfer,
};
use ratel_vfs::{descriptor_calls, directory, io};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

pub fn register(types: &mut FileTypes) {
    types.file::<OnTop<OwnText>>();
    types.file::<OnTop<MappedFiles>>();
    types.file::<OnTop<DeviceFile>>();
}

/// The descriptor keeps any path that it has.
pub fn put_on_top(cx: &Caller, fd: i32, file: Arc<dyn File>, flags: u32) {
    let path = cx.descriptor(fd).ok().and_then(|fd| fd.open.path.clone());
    let _old = cx.table().set_file(fd, OpenFile::new(file, path.as_deref(), flags));
}

/// The host must not choose the program's random numbers.
pub fn random() -> Arc<dyn File> {
    Arc::new(OnTop(DeviceFile { device: Device::Random, stat: Stat::default() }))
}

pub fn mapped_files() -> Arc<dyn File> {
    Arc::new(OnTop(MappedFiles))
}

/// [`File::control`], where the host's descriptor is for a file of the same kind.
pub fn control_on_host(host_call: &mut HostCall, call: &Call) -> SysResult {
    match call.number as u32 {
        __NR_ioctl | __NR_fcntl => host_call.forward_on_placeholders(call),
        _ => Err(descriptor_calls::refusal(call)),
    }
}

/// The contents are this file's, and the host's file answers all else.
struct OnTop<T>(T);

impl<T: Save> Save for OnTop<T> {
    fn save(&self, to: &mut Saver) {
        to.put(&self.0);
    }

    fn load(from: &mut Loader) -> Self {
        Self(from.get())
    }
}

impl<T: File> File for OnTop<T> {
    fn class(&self) -> Class {
        self.0.class()
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn size(&self, cx: &Caller, fd: &Descriptor) -> Result<u64, Errno> {
        self.0.size(cx, fd)
    }

    fn read_at(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        self.0.read_at(cx, fd, at, length)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        self.0.read(cx, fd, to)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        self.0.write(cx, fd, from)
    }

    fn entries(&self, cx: &Caller, fd: &Descriptor) -> Result<Vec<directory::Entry>, Errno> {
        self.0.entries(cx, fd)
    }

    fn sync(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        host_call.forward_on_placeholders(call)
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        control_on_host(host_call, call)
    }

    fn can_splice(&self) -> bool {
        self.0.can_splice()
    }

    fn is_passable(&self) -> bool {
        true
    }
}

#[derive(Serialize, Deserialize)]
struct MappedFiles;

impl File for MappedFiles {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(Stat::inside(1, S_IFDIR, 0))
    }

    fn entries(&self, cx: &Caller, _: &Descriptor) -> Result<Vec<directory::Entry>, Errno> {
        let ranges = Vec::from_iter(cx.memory.space.lock().mapped_files().map(|(range, _)| range));
        let names = ranges.iter().map(|range| format!("{:x}-{:x}", range.start, range.end).into());
        Ok(names
            .zip(3..)
            .map(|(name, inode)| directory::Entry { name, inode, kind: DT_LNK })
            .collect())
    }
}

pub struct OwnText {
    file: OwnFile,
    process: i32,
    thread: i32,
    /// Never held for long, since `fork` needs it while it holds the memory's lock.
    bytes: Mutex<Vec<u8>>,
}

saved_fields!(OwnText { file, process, thread, bytes });

impl OwnText {
    /// `fd` is the host's file of that name. `None` if it is not one of these.
    pub fn open(task: Task, Entry { thread, file, .. }: Entry, fd: i32) -> Option<Arc<dyn File>> {
        // A child that inherits the descriptor cannot ask later. An error comes again on reading.
        let bytes = Mutex::new(contents(task, file, thread, fd).transpose()?.unwrap_or_default());
        Some(Arc::new(OnTop(Self { file, process: task.pid(), thread, bytes })))
    }
}

impl File for OwnText {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(Stat::inside(1, S_IFREG, 0))
    }

    /// To Linux three of these have the size 0, and the others have no end.
    fn size(&self, _: &Caller, _: &Descriptor) -> Result<u64, Errno> {
        let has_end = matches!(self.file, OwnFile::Cmdline | OwnFile::Environ | OwnFile::Auxv);
        if has_end { Ok(0) } else { Err(Errno::EINVAL) }
    }

    fn read_at(
        &self,
        cx: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        Ok(io::part_of(&self.bytes.lock(cx.host), at, length))
    }

    fn can_splice(&self) -> bool {
        false
    }

    fn write(&self, cx: &Caller, _: &Descriptor, from: &mut Transfer) -> SysResult {
        let (task, length) = (task_of(cx), from.remaining());
        if self.file != OwnFile::Name {
            return Err(Errno::EROFS.into());
        } else if self.process != task.pid() {
            return Err(Errno::EINVAL.into());
        }
        let thread = signals::thread_with_id(task, self.thread).ok_or(Errno::ESRCH)?;
        names::set(task, thread, &from.take(names::LONGEST)?);
        Ok(length as u64)
    }

    /// A read from the start gets fresh contents, and later ones go on with those.
    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        let (task, offset) = (task_of(cx), to.offset.unwrap_or_else(|| fd.open.position(cx.host)));
        if offset == 0 && self.process == task.pid() {
            let bytes = contents(task, self.file, self.thread, fd.number)?.unwrap_or_default();
            *self.bytes.lock(cx.host) = bytes;
        }
        Ok(io::read_by_offset(cx, fd, to)?)
    }
}

fn contents(task: Task, file: OwnFile, thread: i32, fd: i32) -> Result<Option<Vec<u8>>, Errno> {
    let host_text = || task.host.read_text(fd);
    Ok(Some(match file {
        OwnFile::Cmdline => {
            text::cmdline(&task.program().stack, |range| program_bytes(task, range))
        }
        OwnFile::Environ => program_bytes(task, task.program().stack.environment.clone()),
        OwnFile::Auxv => task.program().auxiliary.as_bytes().into(),
        OwnFile::Maps => task.kernel.space.lock().program_listing()?,
        OwnFile::Smaps => task.kernel.space.lock().detailed_listing()?,
        OwnFile::SmapsRollup => task.kernel.space.lock().summary_listing(),
        OwnFile::NumaMaps => task.kernel.space.lock().node_listing()?,
        OwnFile::Stat => text::stat(&host_text()?, &status_of(task, thread)),
        OwnFile::Statm => text::statm(&status_of(task, thread)),
        OwnFile::Status => text::status(&host_text()?, &status_of(task, thread)),
        OwnFile::Name if names::are_private(task) => {
            [name_of(task, thread).ok_or(Errno::ESRCH)?, b"\n".into()].concat()
        }
        OwnFile::Limits => {
            let all: Result<Vec<_>, _> =
                (0..RLIM_NLIMITS).map(|it| limits::soft_and_hard(task, it)).collect();
            text::limits(&host_text()?, &all?)
        }
        OwnFile::DescriptorInfo(described) => {
            let fd = task.caller().descriptor(described).map_err(|_| Errno::ENOENT)?;
            let position = (fd.class() == Class::Seekable).then(|| fd.open.position(task.host));
            text::descriptor_info(&host_text()?, position, |it| io::merge_flags(&fd, it))
        }
        _ => return Ok(None),
    }))
}

fn name_of(task: Task, thread: i32) -> Option<Vec<u8>> {
    names::of(task, signals::thread_with_id(task, thread).unwrap_or(task.thread))
}

fn status_of(task: Task, thread: i32) -> ProcessStatus {
    let program = task.program();
    let (code, data) = program.code_and_data();
    let usage = task.kernel.space.lock().usage();
    let highest_descriptor = task.caller().table().numbers().last().unwrap_or(0);
    let (threads, signals) = (signals::thread_count(task), signals::sets_of(task, thread));
    let owner = signals::thread_with_id(task, thread).unwrap_or(task.thread);
    ProcessStatus {
        seccomp: ratel_task::seccomp::of(task, owner, |it| [it.mode(), it.filters.len() as u64]),
        name: names::of(task, owner),
        usage,
        stack: program.stack.clone(),
        code,
        data,
        threads,
        signals,
        highest_descriptor,
    }
}

/// As much as can be read from the start of the range.
fn program_bytes(task: Task, range: Range<u64>) -> Vec<u8> {
    let length = task.memory().readable(range.start, range.end - range.start);
    let mut bytes = alloc::vec![0; length as usize];
    task.memory().read(range.start, &mut bytes).map(|()| bytes).unwrap_or_default()
}
