//! Reads the status and the first block of a file that has just been opened.

use crate::launch::exitless::PLAIN_FILE_SYSTEMS;
use crate::launch::process::Process;
use crate::os::{call, ocall_buffer::OcallBuffer, queue::Queue};
use libc::*;
use ratel_abi::ocall::batch;
use ratel_syscalls::Call;
use rustix::fs::{OFlags, fcntl_getfl, fstatfs};
use rustix::time::{ClockId, clock_gettime};
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use zerocopy::IntoBytes;

const BLOCK_SIZE: usize = 16 << 10;

/// With `relatime`, a read sets a time of access that is a day old. This leaves a margin.
const FRESH_SECONDS: i64 = 23 * 60 * 60;

#[derive(Default)]
pub struct Blocks {
    /// The process could see that a file had been read early, or closed late.
    is_watchful: AtomicBool,
}

impl Blocks {
    #[allow(non_upper_case_globals)]
    pub fn note(&self, call: &Call, descriptor_limit: i32) {
        let is_watchful = match call.number as i64 {
            // The runtime locks its encrypted directories.
            _ if call.args[0] as i32 >= descriptor_limit => false,
            SYS_inotify_add_watch | SYS_fanotify_mark | SYS_flock => true,
            SYS_fcntl => matches!(call.args[1] as i32, F_SETLK | F_SETLKW | F_SETLEASE | F_NOTIFY),
            _ => false,
        };
        if is_watchful {
            self.is_watchful.store(true, SeqCst);
        }
    }
}

/// Whether a read would leave the status as it is.
fn keeps_access_time(status: &[u64; 18], mount_flags: u64) -> bool {
    let time = |offset: usize| [0, 1].map(|word| status[offset / 8 + word] as i64);
    let accessed = time(offset_of!(stat, st_atime));
    mount_flags & ST_NOATIME != 0
        || mount_flags & ST_RELATIME != 0
            && accessed > time(offset_of!(stat, st_mtime)).max(time(offset_of!(stat, st_ctime)))
            && accessed[0] > clock_gettime(ClockId::RealtimeCoarse).tv_sec - FRESH_SECONDS
}

/// Leaves the read-ahead, and gives its length.
pub fn read_ahead(
    process: &Process,
    queue: Queue,
    fd: i32,
    buffer: &mut OcallBuffer,
) -> Option<usize> {
    let checks = process.sandbox.checks;
    let may_read = checks.enforcer.as_ref().is_none_or(|enforcer| {
        [SYS_read, SYS_pread64].iter().any(|number| enforcer.has_no_rule_on(*number as u64))
    });
    if !may_read
        || process.batches.blocks.is_watchful.load(SeqCst)
        || process.host().shares_writable_pages.load(SeqCst)
    {
        return None;
    }
    let _held = checks.guard.as_ref().map(|guard| guard.hold(fd)).transpose().ok()?;
    let status = call::fstat(fd).ok()?;
    (status[offset_of!(stat, st_mode) / 8] as u32 & S_IFMT == S_IFREG).then_some(())?;
    call::examine(fd, |fd| {
        let (system, flags) = (fstatfs(fd).ok()?, fcntl_getfl(fd).ok()?);
        let is_usual = PLAIN_FILE_SYSTEMS.contains(&system.f_type)
            && !flags.intersects(OFlags::ACCMODE | OFlags::PATH | OFlags::DIRECT)
            && keeps_access_time(&status, system.f_flags as u64);
        is_usual.then_some(())?;
        let start = size_of::<(batch::Header, batch::File)>() + size_of_val(&status);
        let whole = buffer.service((start + BLOCK_SIZE) as u64).expect("it fits");
        let length = rustix::io::pread(fd, &mut whole[start..], 0).ok()?;
        let header = batch::Header { queue: queue.address(), ..batch::Header::default() };
        let file = batch::File { is_whole: (length < BLOCK_SIZE).into() };
        whole[..start]
            .copy_from_slice(&[header.as_bytes(), file.as_bytes(), status.as_bytes()].concat());
        Some(start + length)
    })
}
