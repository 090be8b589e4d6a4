//! Linux's asynchronous I/O. The kernel cannot reach the program's buffers after a call, so each
//! request is carried out as it is submitted, as Linux itself does without O_DIRECT.

use super::{SyscallContext, dispatch, forwarded};
use alloc::{collections::VecDeque, vec::Vec};
use core::mem::offset_of;
use linux_raw_sys::general::*;
use ratel_abi::ocall::timeout;
use ratel_mm::{MapSource, calls::munmap, map::Zone, mmap};
use ratel_platform::{SysResult, call_of, link_to, syscall};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, Failure, ProgramMemory, row};
use ratel_task::wait::{Timeout, Wakeup};
use ratel_task::{AioContext, Task, futex, signals};
use ratel_vfs::HostCall;
use zerocopy::{FromBytes, IntoBytes};

/// Linux's default for fs.aio-max-nr, and about the least room that it gives a context.
const MOST_EVENTS: u32 = 1 << 16;
const LEAST_ROOM: usize = 128;

const READ: u16 = 0;
const WRITE: u16 = 1;
const SYNC: u16 = 2;
const SYNC_DATA: u16 = 3;
const POLL: u16 = 5;
const READ_VECTOR: u16 = 7;
const WRITE_VECTOR: u16 = 8;

/// IOCB_FLAG_RESFD
const NOTIFIES: u32 = 1;

/// `struct iocb`
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    data: u64,
    key: u32,
    transfer_flags: u32,
    operation: u16,
    priority: i16,
    fd: u32,
    buffer: u64,
    count: u64,
    offset: i64,
    reserved: u64,
    flags: u32,
    eventfd: u32,
}

/// `struct io_event`: the request's data, its address, and two results.
type Event = [u64; 4];

/// A context's id is the address of a page of zeros: libaio looks there for a ring to read itself.
fn with_context<T>(
    task: Task,
    id: u64,
    action: impl FnOnce(&mut AioContext) -> T,
) -> Result<T, Errno> {
    task.kernel
        .process
        .transient
        .aio_contexts
        .lock(task.host)
        .get_mut(&id)
        .map(action)
        .ok_or(Errno::EINVAL)
}

/// Where threads wait for a context's events. No futex has an odd address.
fn queue_of(id: u64) -> u64 {
    id | 1
}

pub fn set_up(task: Task, asked: u32, out: u64) -> SysResult {
    if task.memory().read_value::<u64>(out)? != 0 || asked == 0 {
        return Err(Errno::EINVAL.into());
    }
    let mut contexts = task.kernel.process.transient.aio_contexts.lock(task.host);
    if asked > MOST_EVENTS - contexts.values().map(|context| context.asked).sum::<u32>() {
        return Err(Errno::EAGAIN.into());
    }
    let page = [0, PAGE_SIZE, PROT_READ.into(), (MAP_PRIVATE | MAP_ANONYMOUS).into(), 0, 0];
    let id = mmap(task.memory(), Zone::Program, MapSource::Anonymous, page)?;
    contexts.insert(id, AioContext { asked, running: 0, events: VecDeque::new() });
    drop(contexts);
    task.memory().write_value(out, &id).inspect_err(|_| _ = destroy(task, id))?;
    Ok(0)
}

pub fn destroy(task: Task, id: u64) -> SysResult {
    task.kernel.process.transient.aio_contexts.lock(task.host).remove(&id).ok_or(Errno::EINVAL)?;
    futex::wake_all(task, queue_of(id));
    munmap(task.memory(), id, PAGE_SIZE)
}

/// Every request is over by the time that it could be cancelled.
pub fn cancel(task: Task, request: u64) -> Errno {
    let key =
        task.memory().read_value::<u32>(request.wrapping_add(offset_of!(Request, key) as u64));
    key.err().unwrap_or(Errno::EINVAL)
}

pub fn submit(cx: &mut SyscallContext, id: u64, count: i64, list: u64) -> SysResult {
    let task = cx.task;
    let count = with_context(task, id, |_| u64::try_from(count))?.map_err(|_| Errno::EINVAL)?;
    for done in 0..count {
        match submit_one(cx, id, list.wrapping_add(8 * done)) {
            Ok(()) => {}
            Err(failure) if done == 0 || matches!(failure, Failure::HostLied(_)) => {
                return Err(failure);
            }
            Err(_) => return Ok(done),
        }
    }
    Ok(count)
}

fn submit_one(cx: &mut SyscallContext, id: u64, entry: u64) -> Result<(), Failure> {
    let task = cx.task;
    let address: u64 = task.memory().read_value(entry)?;
    let request: Request = task.memory().read_value(address)?;
    let notifies = request.flags & NOTIFIES != 0;
    if request.reserved != 0 || (request.count as i64) < 0 {
        return Err(Errno::EINVAL.into());
    }
    let is_open = |fd: u32| task.caller().is_open(fd as i32);
    if !is_open(request.fd) || notifies && !is_open(request.eventfd) {
        return Err(Errno::EBADF.into());
    }
    if notifies && !is_eventfd(task, request.eventfd) {
        return Err(Errno::EINVAL.into());
    }
    task.memory().write_value(address + offset_of!(Request, key) as u64, &0u32)?;
    with_context(task, id, |context| {
        let room = LEAST_ROOM.max(2 * context.asked as usize);
        (context.events.len() + context.running < room).then(|| context.running += 1)
    })?
    .ok_or(Errno::EAGAIN)?;

    let outcome = carry_out(cx, &request, address);
    // Another thread may have destroyed the context, or even made another in its place.
    let _ = with_context(task, id, |context| {
        context.running = context.running.saturating_sub(1);
        context.events.extend(outcome.iter().map(|it| [request.data, address, *it as u64, 0]));
    });
    outcome?;
    futex::wake_all(task, queue_of(id));
    if notifies {
        let _ = syscall!(task.host, __NR_write, request.eventfd, 1u64.as_bytes(), 8);
    }
    Ok(())
}

fn is_eventfd(task: Task, fd: u32) -> bool {
    task.host
        .read_link(AT_FDCWD, &link_to(fd as i32))
        .is_ok_and(|name| name == b"anon_inode:[eventfd]")
}

/// Gives the result for the event, or fails if Linux would not have accepted the request.
fn carry_out(cx: &mut SyscallContext, request: &Request, address: u64) -> Result<i64, Failure> {
    let task = cx.task;
    // The buffer and the count lie in the request just as they would in a vector.
    let alone = [address + offset_of!(Request, buffer) as u64, 1];
    let (number, [pieces, count]) = match request.operation {
        READ => (__NR_preadv2, alone),
        WRITE => (__NR_pwritev2, alone),
        READ_VECTOR => (__NR_preadv2, [request.buffer, request.count]),
        WRITE_VECTOR => (__NR_pwritev2, [request.buffer, request.count]),
        SYNC => (__NR_fsync, [0; 2]),
        SYNC_DATA => (__NR_fdatasync, [0; 2]),
        POLL => {
            let what = "io_submit of IOCB_CMD_POLL";
            return Err(Failure::unsupported(Errno::EINVAL, what));
        }
        _ => return Err(Errno::EINVAL.into()),
    };
    let syncs = matches!(request.operation, SYNC | SYNC_DATA);
    let (offset, flags) = (request.offset as u64, request.transfer_flags.into());
    if request.offset < 0 || syncs && request.buffer | request.count | offset | flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    let at = |offset| call_of(number, &[request.fd.into(), pieces, count, offset, 0, flags]);
    let row = row(number.into()).expect("these calls have rows");
    let outcome =
        match forwarded::call(cx, HostCall::new(task.caller()).go_to_the_end(), row, &at(offset)) {
            // A pipe or a socket ignores the offset, and may keep the caller waiting.
            Err(Failure::Errno(Errno::ESPIPE)) => dispatch(cx, &at(u64::MAX)),
            outcome => outcome,
        };
    match outcome {
        Ok(count) => Ok(count as i64),
        Err(Failure::Errno(Errno::EISDIR)) => Err(Errno::EINVAL.into()),
        Err(Failure::Errno(Errno::EINVAL)) if syncs => Err(Errno::EINVAL.into()),
        Err(Failure::Errno(errno @ (Errno::EBADF | Errno::EOPNOTSUPP))) => Err(errno.into()),
        Err(Failure::Errno(errno)) => Ok(errno.to_result()),
        Err(failure) => Err(failure),
    }
}

/// `io_pgetevents`
pub fn get_events_under_mask(task: Task, args: [u64; 6]) -> Result<u64, Errno> {
    let [mask, size]: [u64; 2] =
        if args[5] == 0 { [0; 2] } else { task.memory().read_value(args[5])? };
    match (mask, size) {
        (0, _) => {}
        (_, 8) => signals::calls::wait_under(task, task.memory().read_value(mask)?),
        _ => return Err(Errno::EINVAL),
    }
    get_events(task, args)
}

pub fn get_events(task: Task, [id, least, most, out, limit, _]: [u64; 6]) -> Result<u64, Errno> {
    let mut deadline = Timeout::read(&task.memory(), limit, timeout::MONOTONIC)?;
    if (least as i64) < 0 || (most as i64) < least as i64 {
        return Err(Errno::EINVAL);
    }
    let mut wakeup = if deadline.nanoseconds == 0 { Wakeup::TimedOut } else { Wakeup::Woken };
    if deadline.nanoseconds > 0 {
        deadline.nanoseconds = deadline.nanoseconds.saturating_add(monotonic_now(task)?);
    }
    let mut taken = 0;
    loop {
        match take_events(
            task,
            id,
            out.wrapping_add(taken * size_of::<Event>() as u64),
            most - taken,
        ) {
            Ok(count) => taken += count,
            Err(errno) => return if taken == 0 { Err(errno) } else { Ok(taken) },
        }
        match wakeup {
            Wakeup::Interrupted if taken == 0 => return Err(Errno::EINTR),
            Wakeup::Woken if taken < least => {}
            _ => return Ok(taken),
        }
        let is_idle = || with_context(task, id, |context| context.events.is_empty()) == Ok(true);
        wakeup = futex::wait_if(task, queue_of(id), deadline, is_idle);
    }
}

fn take_events(task: Task, id: u64, out: u64, most: u64) -> Result<u64, Errno> {
    with_context(task, id, |context| {
        let events = Vec::from_iter(context.events.iter().copied().take(most as usize));
        task.memory().write(out, events.as_bytes())?;
        context.events.drain(..events.len());
        Ok(events.len() as u64)
    })?
}

fn monotonic_now(task: Task) -> Result<i64, Errno> {
    let mut now = [0i64; 2];
    syscall!(task.host, __NR_clock_gettime, CLOCK_MONOTONIC, now.as_mut_bytes())?;
    Ok(now[0].saturating_mul(1_000_000_000).saturating_add(now[1]))
}
