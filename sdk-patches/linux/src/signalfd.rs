//! `signalfd`. Under a manifest, the host must not use one to give a signal that the manifest
//! denies.

use crate::task_of;
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::{Call, Errno};
use ratel_task::Task;
use ratel_task::signals::{self, SigInfo, Signal, admission};
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, OpenFile, Request, Transfer};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

/// The size of a `struct signalfd_siginfo`.
const RECORD_SIZE: usize = 128;
type Record = [u32; RECORD_SIZE / 4];
const MOST_AT_ONCE: usize = 512 * RECORD_SIZE;

#[derive(Serialize, Deserialize)]
pub struct SignalFd;

/// `signalfd` and `signalfd4`
pub fn open(task: Task, call: &Call) -> SysResult {
    let [fd, mask, size, flags, ..] = call.args;
    signals::calls::watch_by_descriptor(task, mask, size)?;
    let has_flags = call.number == __NR_signalfd4.into();
    if size != size_of::<u64>() as u64 || has_flags && flags as u32 & !(O_CLOEXEC | O_NONBLOCK) != 0
    {
        return Err(Errno::EINVAL.into());
    }
    let (cx, mut host_call) = (task.caller(), HostCall::new(task.caller()));
    if cx.run().manifest.is_none() {
        return host_call.forward(call);
    }
    let file = OpenFile::new(Arc::new(SignalFd), None, O_RDWR);
    match cx.descriptor(fd as i32) {
        Err(_) => host_call.installing([file], |it| it.forward(call)),
        Ok(old) if old.downcast::<SignalFd>().is_some() => host_call.forward_on_placeholders(call),
        Ok(old) if old.class() != Class::Host => Err(Errno::EINVAL.into()),
        // The program has inherited it.
        Ok(old) => host_call.forward(call).inspect(|_| {
            let _old = cx.table().set_file(old.number, file);
        }),
    }
}

/// Gives the record with what the signal's sender has said.
fn admit(task: Task, signal: Signal, mut record: Record) -> Option<Record> {
    let [_, _, code, pid, uid, _, _, _, _, _, status, _, low, high, ..] = record;
    let mut alleged = SigInfo::sent(signal, code as i32, pid as i32, uid);
    let is_of_child = |info: &SigInfo| signal == Signal::CHLD && info.code > 0;
    alleged.fields[1] =
        if is_of_child(&alleged) { status.into() } else { u64::from(high) << 32 | u64::from(low) };
    let info = admission::admit(task, alleged)?;
    if info != alleged {
        let [pid, uid, low, high]: [u32; 4] =
            zerocopy::transmute!([info.fields[0], info.fields[1]]);
        record[2..5].copy_from_slice(&[info.code as u32, pid, uid]);
        record[10..14].copy_from_slice(&if is_of_child(&info) {
            [low, 0, 0, 0]
        } else {
            [0, low, low, high]
        });
    }
    Some(record)
}

impl File for SignalFd {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    /// Leaves out the records of denied signals.
    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        let mut records = vec![Record::default(); to.room(MOST_AT_ONCE)? / RECORD_SIZE];
        let lie = || -> ! { cx.host.lied("a malformed record of a signal") };
        let admit = |record: &Record| {
            admit(task_of(cx), Signal::new(record[0].into()).unwrap_or_else(|| lie()), *record)
        };
        loop {
            let (length, buffer) = (records.as_bytes().len(), records.as_mut_bytes());
            let arguments = &mut [fd.number.into(), buffer.into(), length.into()];
            let count = cx.host.blocking_syscall(__NR_read, arguments)? as usize;
            if count == 0 || !count.is_multiple_of(RECORD_SIZE) {
                lie();
            }
            let admitted = Vec::from_iter(records[..count / RECORD_SIZE].iter().filter_map(admit));
            if !admitted.is_empty() {
                return Ok(to
                    .fill(admitted.as_bytes())
                    .map(|()| admitted.as_bytes().len() as u64)?);
            }
        }
    }

    fn write(&self, _: &Caller, _: &Descriptor, _: &mut Transfer) -> SysResult {
        Err(Errno::EINVAL.into())
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, _: &Descriptor, call: &Call) -> SysResult {
        crate::procfs::control_on_host(host_call, call)
    }
}
