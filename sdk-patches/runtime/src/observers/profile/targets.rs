//! Finds the file or the socket behind a call, and has the host give it a number. What the program
//! writes to a perf map goes to the host too, since the file may be one that only the enclave can read.

use super::{stack, tallies, tell};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::DescribeTarget;
use ratel_abi::profile::{LARGEST_PERF_MAP_PIECE, Target, note, target};
use ratel_fs::volume::VolumeFile;
use ratel_mm::map::FileRef;
use ratel_platform::{Guard, Mutex, SysResult};
use ratel_syscalls::files::FileCall;
use ratel_syscalls::{Call, ProgramMemory, row};
use ratel_task::Task;
use ratel_vfs::Class;

const MOST_NAMES: usize = 1024;
const LONGEST_ADDRESS: u64 = 128;

struct Known {
    descriptors: BTreeMap<i32, Target>,
    names: BTreeMap<(u64, u32, Vec<u8>), Target>,
    /// The working directory. To ask for it may take a request to the coordinator.
    directory: Option<Vec<u8>>,
}

const NOTHING: Known =
    Known { descriptors: BTreeMap::new(), names: BTreeMap::new(), directory: None };

fn known(task: Task) -> Guard<'static, Known> {
    static KNOWN: Mutex<Known> = Mutex::new(NOTHING);
    KNOWN.lock(task.host)
}

/// For `execve`.
pub fn forget(task: Task) {
    *known(task) = NOTHING;
}

fn describe(task: Task, fd: i32, kind: u64, flags: u32, bytes: &[u8]) -> Target {
    let request = DescribeTarget { fd, kind, flags, length: task.host.put(bytes) };
    task.host.fetch(request).map(|(_, target)| target).unwrap_or_default()
}

/// For bytes that say all. A path is shown from the manifest's working directory.
fn named(task: Task, kind: u64, flags: u32, bytes: &[u8]) -> Target {
    let home = task.kernel.run.manifest.as_ref().map(|it| &it.directory).filter(|it| it.len() > 1);
    let within = home.and_then(|home| bytes.strip_prefix(&home[..])?.strip_prefix(b"/"));
    let key = (kind, flags, Vec::from(within.unwrap_or(bytes)));
    if let Some(target) = known(task).names.get(&key) {
        return *target;
    }
    let (target, mut known) = (describe(task, -1, kind, flags, &key.2), known(task));
    if known.names.len() >= MOST_NAMES {
        known.names.clear();
    }
    *known.names.entry(key).or_insert(target)
}

pub fn of_mapping(task: Task, file: &FileRef) -> Target {
    named(task, target::FILE, 0, &file.file.identity().path)
}

fn of_descriptor(task: Task, number: i32) -> Option<Target> {
    // These numbers are the parent's, and so is the host that would be asked.
    if task.is_vfork_child() {
        return None;
    } else if let Some(target) = known(task).descriptors.get(&number) {
        return Some(*target);
    }
    let fd = task.caller().descriptor(number).ok()?;
    let target = match &fd.open.path {
        Some(path) if fd.downcast::<VolumeFile>().is_some() => {
            named(task, target::ENCRYPTED_FILE, fd.open.flags(), path)
        }
        Some(path) if matches!(fd.class(), Class::Seekable | Class::Device) => {
            named(task, target::FILE, fd.open.flags(), path)
        }
        path => describe(task, number, target::FILE, 0, path.as_deref().unwrap_or_default()),
    };
    known(task).descriptors.insert(number, target);
    Some(target)
}

fn of_path(task: Task, start: i32, address: u64) -> Option<Target> {
    let path = task.memory().read_c_string(address, PATH_MAX as usize).ok();
    let (path, cx) = (path.filter(|path| !path.is_empty())?, task.caller());
    let directory = match start {
        _ if path.starts_with(b"/") || task.is_vfork_child() => {
            return Some(named(task, target::PATH, 0, &path));
        }
        _ if cx.vfs.has_host_root() => return Some(describe(task, start, target::PATH, 0, &path)),
        AT_FDCWD => {
            let kept = known(task).directory.clone();
            let directory = kept.unwrap_or_else(|| cx.working_directory().path);
            known(task).directory.insert(directory).clone()
        }
        _ => cx.descriptor(start).ok()?.open.path.clone()?,
    };
    Some(named(task, target::PATH, 0, &[directory, path].join(&b'/')))
}

fn of_address(task: Task, [fd, address, length, ..]: [u64; 6]) -> Option<Target> {
    let mut bytes = vec![0; length.min(LONGEST_ADDRESS) as usize];
    task.memory().read(address, &mut bytes).ok()?;
    let target = named(task, target::ADDRESS, 0, &bytes);
    match target.number {
        _ if task.is_vfork_child() || !task.caller().is_open(fd as i32) => None,
        // The kernel is to choose the port.
        0 => known(task).descriptors.remove(&(fd as i32)),
        _ => known(task).descriptors.insert(fd as i32, target),
    };
    Some(target)
}

/// Without MS_SYNC nothing is encrypted or stored, so the file is named as for a fault.
fn of_synced_mapping(task: Task, [address, _, flags, ..]: [u64; 6]) -> Option<Target> {
    let memory = task.kernel.space.lock();
    let file = memory.region(address)?.1.backing.file()?.clone();
    let stores =
        flags as u32 & MS_SYNC != 0 && !memory.durable_mappings(&(address..address + 1)).is_empty();
    drop(memory);
    let kind = if stores { target::ENCRYPTED_FILE } else { target::FILE };
    Some(named(task, kind, 0, &file.file.identity().path))
}

pub fn of_call(task: Task, call: &Call) -> Target {
    let by_name = match FileCall::of(call).map(|it| it.subject) {
        Some(it) => it.path.and_then(|at| of_path(task, it.descriptor, call.args[at])),
        None if matches!(call.number as u32, __NR_connect | __NR_bind) => {
            of_address(task, call.args)
        }
        None if call.number == __NR_msync.into() => of_synced_mapping(task, call.args),
        None if call.number == __NR_copy_file_range.into() => {
            of_descriptor(task, call.args[2] as i32)
        }
        None => None,
    };
    let by_descriptor = || of_descriptor(task, row(call.number)?.descriptors(call).next()?);
    let target = by_name.or_else(by_descriptor).unwrap_or_default();
    // Afterwards, another thread may already have the number again.
    if call.number == __NR_close.into() {
        known(task).descriptors.remove(&(call.args[0] as i32));
    }
    target
}

/// After a call.
pub fn follow(task: Task, call: &Call, outcome: &SysResult) {
    let [first, second, third, ..] = call.args;
    let of_first = || known(task).descriptors.get(&(first as i32)).copied();
    match (call.number as u32, outcome) {
        _ if task.is_vfork_child() => {}
        (__NR_dup2 | __NR_dup3, _) => _ = known(task).descriptors.remove(&(second as i32)),
        (__NR_close_range, _) => known(task).descriptors.clear(),
        (__NR_chdir | __NR_fchdir | __NR_chroot, _) => known(task).directory = None,
        // A server's connections count as one.
        (__NR_accept | __NR_accept4, &Ok(fd)) if let Some(listener) = of_first() => {
            known(task).descriptors.insert(fd as i32, listener);
        }
        (number @ (__NR_write | __NR_pwrite64 | __NR_writev), &Ok(mut left))
            if let Some(Target { perf_map_of: pid @ 1.., .. }) = of_first() =>
        {
            let start = tallies::ticks(task);
            let listed = |at| task.memory().read_value(second.wrapping_add(16 * at)).ok();
            let buffers = match number {
                __NR_writev => Vec::from_iter((0..third).map_while(listed)),
                _ => vec![[second, third]],
            };
            for [address, length] in buffers {
                let length = length.min(left);
                send_perf_map(task, pid, address, length);
                left -= length;
            }
            stack::forget_generated();
            tallies::add_overhead(start, tallies::ticks(task));
        }
        _ => {}
    }
}

fn send_perf_map(task: Task, pid: u32, address: u64, length: u64) {
    for done in (0..length).step_by(LARGEST_PERF_MAP_PIECE as usize) {
        let mut piece = vec![0; (length - done).min(LARGEST_PERF_MAP_PIECE) as usize];
        if task.memory().read(address.wrapping_add(done), &mut piece).is_ok() {
            tell(task, note::PERF_MAP, u64::from(pid) << 32 | task.host.put(&piece) as u64);
        }
    }
}
