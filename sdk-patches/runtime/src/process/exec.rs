//! `execve`. The enclave stays, and is emptied; the translator starts afresh from its measured copy.

use super::handover::{self, Handover, Work};
use super::{current, list_for_host, vfork, world};
use crate::calls::link::{Link, own_call};
use crate::calls::{aio, limits};
use crate::host::{self, Area};
use crate::launch::{self, Program, Target};
use crate::memory::{self, GuestMemory};
use crate::threads::{self, Local, futex, lifecycle};
use crate::{enclave, files, policy, report, signals, translator};
use alloc::{boxed::Box, format, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::{Op, area};
use ratel_core::signal::PendingSignals;
use ratel_syscalls::{Errno, Failure, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

const MEMORY: GuestMemory = GuestMemory::Program;

/// Linux's limits on one string with its NUL, and on all of them with their pointers.
const LONGEST_STRING: usize = 128 << 10;
const LEAST_ROOM: u64 = 128 << 10;
const MOST_ROOM: u64 = 6 << 20;

/// `execveat`
pub fn execute(
    local: &mut Local,
    [directory, path, arguments, environment, flags, _]: [u64; 6],
) -> Result<u64, Failure> {
    let (address, path) = (path, MEMORY.read_c_string(path, PATH_MAX as usize - 1)?);
    if let Some(call) = local.announced.filter(|call| !policy::ignores(call)) {
        let mut link = Link::to_the_end(local);
        link.pin(address, path.clone());
        policy::check_call(&link, &call)?;
    }
    let target = target(directory as i32, path, flags as u32)?;
    let mut program = Program::find(&target).map_err(|refusal| refusal.failure())?;

    // In a small enclave, the runtime's heap is the limit.
    let room = (limits::stack_limit() / 4).min(MOST_ROOM);
    let mut room = room.min(enclave::config().runtime_heap.size() / 8).max(LEAST_ROOM);
    room -= target.name.len() as u64 + 1;
    program.add_arguments(read_strings(arguments, &mut room)?);
    program.environment = read_strings(environment, &mut room)?;

    if vfork::is_child() {
        spawn(local, program)
    } else if translator::clients::are_present() {
        // By then the translator has ended the other threads, so none can get in the way.
        translator::clients::after_exit_events(|local| assert!(replace(local, program).is_ok()));
        Ok(0)
    } else {
        replace(local, program)
    }
}

fn target(directory: i32, path: Vec<u8>, flags: u32) -> Result<Target, Errno> {
    if path.is_empty() && flags & AT_EMPTY_PATH == 0 {
        return Err(Errno::ENOENT);
    }
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::EINVAL);
    }
    let follow = flags & AT_SYMLINK_NOFOLLOW == 0 || path.is_empty();
    if directory == AT_FDCWD || path.starts_with(b"/") {
        return Ok(Target { follow, ..Target::named(path) });
    }
    if !files::table().is_open(directory) {
        return Err(Errno::EBADF);
    }
    let separator: &[u8] = if path.is_empty() { b"" } else { b"/" };
    let under = |root| [format!("{root}/fd/{directory}").as_bytes(), separator, &path].concat();
    let closes = own_call(__NR_fcntl, &[directory as u64, F_GETFD.into()], &mut [])? != 0;
    Ok(Target {
        name: under("/dev"),
        path: under("/proc/thread-self"),
        follow,
        name_lasts: !closes,
        is_nameless: path.is_empty(),
    })
}

fn read_strings(list: u64, room: &mut u64) -> Result<Vec<Vec<u8>>, Errno> {
    let mut strings = Vec::new();
    if list == 0 {
        return Ok(strings);
    }
    loop {
        let address: u64 = MEMORY.read_value(list.wrapping_add(8 * strings.len() as u64))?;
        if address == 0 {
            break;
        }
        let string = match MEMORY.read_c_string(address, LONGEST_STRING - 1) {
            Err(Errno::ENAMETOOLONG) => return Err(Errno::E2BIG),
            outcome => outcome?,
        };
        *room = room.checked_sub(8 + string.len() as u64 + 1).ok_or(Errno::E2BIG)?;
        strings.push(string);
    }
    Ok(strings)
}

/// What `execve` does to the process, apart from its memory. There is no way back from this.
fn forget_program(local: &mut Local) {
    report::trace_call(local, Some(0));
    let mut descriptors = Vec::from_iter(files::table().numbers());
    let open = descriptors.clone();
    host::request(Op::CloseOnExec, &[list_for_host(&open)]);
    Area::current().get(area::CALL, descriptors.as_mut_bytes());
    for (fd, _) in open.iter().zip(descriptors).filter(|(fd, closed)| *fd == closed) {
        files::table().remove(*fd..=*fd);
    }
    signals::forget_handlers();
    if let Err(errno) = host::try_request(Op::ForgetProgram, &[])
        && !vfork::is_child()
    {
        host::abort(format_args!("cannot give the new program its credentials: {errno}"));
    }
}

fn replace(local: &mut Local, program: Program) -> Result<u64, Failure> {
    let _alone = world::end_others()?;
    lifecycle::begin_anew();
    forget_program(local);
    futex::forget_waiters();
    aio::forget_contexts();
    translator::forget();
    crate::monitors::forget();
    memory::lock().clear();
    *local = Local::new(launch::launch(program));
    Ok(0)
}

/// What a `vfork` child takes to its own enclave.
#[derive(Serialize, Deserialize)]
pub(super) struct Spawn {
    program: Program,
    pending: PendingSignals,
}

impl Spawn {
    pub fn launch(self, local: &mut Local) {
        signals::make_pending(self.pending);
        local.context = launch::launch(self.program);
    }
}

fn spawn(local: &mut Local, program: Program) -> Result<u64, Failure> {
    forget_program(local);
    // Only the child's copies of these close.
    let parents_files = translator::log_descriptors().into_iter().chain([launch::descriptor()]);
    parents_files.for_each(|fd| _ = own_call(__NR_close, &[fd as u64], &mut []));
    let blocked_signals = threads::current().mask();
    let pending = signals::withdraw_pending();
    let (heritage, ()) = current().bequeath(|_| ());
    vfork::reclaim();

    let work = Work::Execute(Box::new(Spawn { program, pending }));
    let handover = Handover { heritage, blocked_signals, work };
    let given = handover::give(&handover, |_| Ok(()));
    let child = vfork::resume_parent(local);
    Ok(given.map(|()| child)?)
}
