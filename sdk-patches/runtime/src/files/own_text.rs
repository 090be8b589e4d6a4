//! The files under `/proc/self` whose contents the runtime writes.

use super::{hidden, table};
use crate::arch::lock::Mutex;
use crate::calls::limits;
use crate::memory::{self, GuestMemory};
use crate::{launch, process, signals};
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::{RLIM_NLIMITS, SEEK_END, SEEK_SET};
use ratel_core::proc_path::{Entry, OwnFile};
use ratel_core::proc_text::{self, Facts};
use ratel_core::snapshot::Snapshot;
use ratel_syscalls::{Errno, ProgramMemory};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::IntoBytes;

#[derive(Serialize, Deserialize)]
pub struct OwnText {
    file: OwnFile,
    process: i32,
    thread: i32,
    latest: Latest,
}

/// The lock is never held for long, since `fork` needs it while it holds the memory's.
struct Latest(Mutex<Arc<Snapshot>>);

impl Latest {
    fn get(&self) -> Arc<Snapshot> {
        self.0.lock().clone()
    }
}

impl Serialize for Latest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.get().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Latest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Arc::deserialize(deserializer).map(Mutex::new).map(Self)
    }
}

impl OwnText {
    /// `fd` is the host's file of that name. `None` if it is not one of these.
    pub fn open(Entry { thread, file, .. }: Entry, fd: i32) -> Option<Self> {
        // A child that inherits the descriptor cannot ask later. An error comes again on reading.
        let bytes = contents(file, thread, fd).transpose()?.unwrap_or_default();
        let latest = Latest(Mutex::new(Arc::new(Snapshot::new(bytes))));
        Some(Self { file, process: process::pid(), thread, latest })
    }

    pub fn position(&self) -> u64 {
        self.latest.get().position()
    }

    /// A read from the start gets fresh contents, and later ones go on with those.
    pub fn read(
        &self,
        fd: i32,
        address: u64,
        count: u64,
        offset: Option<u64>,
    ) -> Result<u64, Errno> {
        let mut latest = self.latest.get();
        if offset.unwrap_or(latest.position()) == 0 && self.process == process::pid() {
            let bytes = contents(self.file, self.thread, fd)?.unwrap_or_default();
            latest = Arc::new(latest.renewed(bytes));
            let _old = core::mem::replace(&mut *self.latest.0.lock(), latest.clone());
        }
        latest.read(&GuestMemory::Program, address, count, offset)
    }

    pub fn seek(&self, offset: u64, whence: u64) -> Result<u64, Errno> {
        match (whence as u32, self.file) {
            // To Linux these have the size 0, and the others have no end.
            (SEEK_END, OwnFile::Cmdline | OwnFile::Environ | OwnFile::Auxv) => {
                self.latest.get().seek(offset, SEEK_SET.into())
            }
            (SEEK_END, _) => Err(Errno::EINVAL),
            _ => self.latest.get().seek(offset, whence),
        }
    }
}

fn contents(file: OwnFile, thread: i32, fd: i32) -> Result<Option<Vec<u8>>, Errno> {
    let host_text = || hidden::read_text(fd);
    Ok(Some(match file {
        OwnFile::Cmdline => proc_text::cmdline(&launch::running().stack, program_bytes),
        OwnFile::Environ => program_bytes(launch::running().stack.environment.clone()),
        OwnFile::Auxv => launch::running().auxiliary.as_bytes().into(),
        OwnFile::Maps => memory::lock().program_listing()?,
        OwnFile::Smaps => memory::lock().detailed_listing()?,
        OwnFile::SmapsRollup => memory::lock().summary_listing(),
        OwnFile::NumaMaps => memory::lock().node_listing()?,
        OwnFile::Stat => proc_text::stat(&host_text()?, &facts(thread)),
        OwnFile::Statm => proc_text::statm(&facts(thread)),
        OwnFile::Status => proc_text::status(&host_text()?, &facts(thread)),
        OwnFile::Limits => {
            let all: Result<Vec<_>, _> = (0..RLIM_NLIMITS).map(limits::soft_and_hard).collect();
            proc_text::limits(&host_text()?, &all?)
        }
        OwnFile::DescriptorInfo(described) => {
            let opened = table().inner_file(described).unwrap_or_default();
            let position = opened.inner.as_ref().and_then(|inner| inner.position());
            proc_text::descriptor_info(&host_text()?, position, opened.refuses_links)
        }
        _ => return Ok(None),
    }))
}

fn facts(thread: i32) -> Facts {
    let running = launch::running();
    let (code, data) = running.code_and_data();
    let usage = memory::lock().usage();
    let highest_descriptor = table().numbers().last().unwrap_or(0);
    let (threads, signals) = (signals::thread_count(), signals::sets_of(thread));
    Facts { usage, stack: running.stack.clone(), code, data, threads, signals, highest_descriptor }
}

/// As much as can be read from the start of the range.
fn program_bytes(range: Range<u64>) -> Vec<u8> {
    let length = GuestMemory::Program.readable(range.start, range.end - range.start);
    let mut bytes = alloc::vec![0; length as usize];
    GuestMemory::Program.read(range.start, &mut bytes).map(|()| bytes).unwrap_or_default()
}
