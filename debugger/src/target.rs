//! One stopped thread as a target of `gdbstub`, which answers gdb's packets about its memory,
//! registers, breakpoints and files.

use crate::files::{self, Locate, Opened};
use crate::inferiors::{Inferiors, ThreadId, WantedPoints};
use crate::packets::{PACKET_SIZE, frame};
use crate::registers;
use gdbstub::arch::{self, Arch};
use gdbstub::conn::Connection;
use gdbstub::stub::{GdbStub, state_machine::GdbStubStateMachine};
use gdbstub::target::ext::base::{BaseOps, singlethread::SingleThreadBase};
use gdbstub::target::ext::{breakpoints::*, host_io::*};
use gdbstub::target::{Target, TargetError::NonFatal, TargetResult};
use ratel_abi::debugger::{CHUNK, Reply, Request, Source, Watchpoint};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// All of a process's must fit in one request.
const MOST_BREAKPOINTS: usize = 8192;

pub struct Selected<'a> {
    pub inferiors: &'a mut Inferiors,
    pub thread: ThreadId,
    pub locate: &'a Locate,
    pub files: &'a mut BTreeMap<u32, Opened>,
}

struct Output<'a>(&'a mut Vec<u8>);

impl Connection for Output<'_> {
    type Error = Infallible;

    fn write(&mut self, byte: u8) -> Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl Selected<'_> {
    /// Gives the body of the reply. `None` if the packet is malformed.
    pub fn answer(mut self, packet: &[u8]) -> Option<Vec<u8>> {
        let mut reply = Vec::new();
        let stub = GdbStub::builder(Output(&mut reply)).packet_buffer_size(2 * PACKET_SIZE);
        let mut state = stub.build().ok()?.run_state_machine(&mut self).ok()?;
        for byte in frame(packet) {
            let GdbStubStateMachine::Idle(idle) = state else { return None };
            state = idle.incoming_data(&mut self, byte).ok()?;
        }
        drop(state);
        Some(reply.strip_prefix(b"+$")?.split_last_chunk::<3>()?.0.into())
    }

    fn edit_points(
        &mut self,
        edit: impl FnOnce(&mut WantedPoints) -> bool,
    ) -> TargetResult<bool, Self> {
        Ok(self.inferiors.owner(self.thread.0).is_some_and(|it| edit(&mut it.points)))
    }

    fn add_breakpoint(&mut self, address: u64, is_hardware: bool) -> TargetResult<bool, Self> {
        // gdb expects a software one to fail where nothing is mapped yet, and then tries again later.
        let is_mapped = is_hardware || self.read_addrs(address, &mut [0]).is_ok();
        self.edit_points(|it| {
            let is_possible = is_mapped && it.breakpoints.len() < MOST_BREAKPOINTS;
            is_possible.then(|| it.breakpoints.insert((address, is_hardware))).is_some()
        })
    }

    fn remove_breakpoint(&mut self, address: u64, is_hardware: bool) -> TargetResult<bool, Self> {
        self.edit_points(|it| it.breakpoints.remove(&(address, is_hardware))).map(|_| true)
    }

    fn file(&self, fd: u32) -> HostIoResult<&Opened, Self> {
        self.files.get(&fd).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

/// The bytes of a `g` packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllRegisters(Vec<u8>);

impl arch::Registers for AllRegisters {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0.as_chunks().0.get(16).map_or(0, |it| u64::from_le_bytes(*it))
    }

    fn gdb_serialize(&self, write: impl FnMut(Option<u8>)) {
        self.0.iter().copied().map(Some).for_each(write);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.into();
        Ok(())
    }
}

pub enum Amd64 {}

impl Arch for Amd64 {
    type Usize = u64;
    type Registers = AllRegisters;
    type BreakpointKind = usize;
    type RegId = ();
}

/// Each says that the target has one of `gdbstub`'s extensions.
macro_rules! supports {
    ($($method:ident: $operations:ident),*) => {$(
        fn $method(&mut self) -> Option<$operations<'_, Self>> {
            Some(self)
        }
    )*};
}

impl Target for Selected<'_> {
    type Arch = Amd64;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, Amd64, Infallible> {
        BaseOps::SingleThread(self)
    }

    supports!(support_breakpoints: BreakpointsOps, support_host_io: HostIoOps);
}

impl SingleThreadBase for Selected<'_> {
    fn read_registers(&mut self, into: &mut AllRegisters) -> TargetResult<(), Self> {
        into.0 = registers::to_gdb(&self.inferiors.stopped(self.thread).ok_or(NonFatal)?.registers);
        Ok(())
    }

    fn write_registers(&mut self, new: &AllRegisters) -> TargetResult<(), Self> {
        let stopped = self.inferiors.stopped(self.thread).ok_or(NonFatal)?;
        stopped.registers = registers::from_gdb(&stopped.registers, &new.0).ok_or(NonFatal)?;
        stopped.has_new_registers = true;
        Ok(())
    }

    fn read_addrs(&mut self, address: u64, into: &mut [u8]) -> TargetResult<usize, Self> {
        let bytes = self.inferiors.read_from(self.thread.0, Source::Memory, address, into.len());
        bytes.as_slice().read(into).ok().filter(|length| *length != 0).ok_or(NonFatal)
    }

    fn write_addrs(&mut self, start: u64, bytes: &[u8]) -> TargetResult<(), Self> {
        for (index, part) in bytes.chunks(CHUNK).enumerate() {
            let request = Request::Write {
                address: start.wrapping_add((index * CHUNK) as u64),
                bytes: part.into(),
            };
            self.inferiors
                .ask(self.thread.0, &request)
                .filter(|it| *it == Reply::Done(true))
                .ok_or(NonFatal)?;
        }
        Ok(())
    }
}

impl Breakpoints for Selected<'_> {
    supports!(support_sw_breakpoint: SwBreakpointOps, support_hw_breakpoint: HwBreakpointOps);
    supports!(support_hw_watchpoint: HwWatchpointOps);
}

impl SwBreakpoint for Selected<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(address, false)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.remove_breakpoint(address, false)
    }
}

impl HwBreakpoint for Selected<'_> {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(address, true)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.remove_breakpoint(address, true)
    }
}

fn watchpoint(address: u64, length: u64, kind: WatchKind) -> Option<Watchpoint> {
    let accesses = match kind {
        WatchKind::Read => Watchpoint::READS,
        WatchKind::Write => Watchpoint::WRITES,
        WatchKind::ReadWrite => Watchpoint::READS | Watchpoint::WRITES,
    };
    Some(Watchpoint { address, length: length.try_into().ok()?, accesses })
}

impl HwWatchpoint for Selected<'_> {
    fn add_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        self.edit_points(|it| {
            let new = watchpoint(address, length, kind)
                .filter(|_| it.watchpoints.len() < Watchpoint::MOST);
            new.inspect(|new| it.watchpoints.push(*new)).is_some()
        })
    }

    fn remove_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        self.edit_points(|it| {
            let found =
                it.watchpoints.iter().position(|it| Some(*it) == watchpoint(address, length, kind));
            found.map(|at| it.watchpoints.remove(at));
            true
        })
    }
}

impl HostIo for Selected<'_> {
    supports!(support_open: HostIoOpenOps, support_close: HostIoCloseOps, support_pread: HostIoPreadOps);
    supports!(support_fstat: HostIoFstatOps, support_readlink: HostIoReadlinkOps);
}

fn as_path(name: &[u8]) -> &Path {
    OsStr::from_bytes(name).as_ref()
}

impl HostIoOpen for Selected<'_> {
    fn open(
        &mut self,
        name: &[u8],
        flags: HostIoOpenFlags,
        _: HostIoOpenMode,
    ) -> HostIoResult<u32, Self> {
        if flags.intersects(HostIoOpenFlags::O_WRONLY | HostIoOpenFlags::O_RDWR) {
            return Err(HostIoError::Errno(HostIoErrno::EROFS));
        }
        let opened = files::open(self.inferiors, self.thread.0, self.locate, as_path(name));
        let fd = self.files.last_key_value().map_or(1, |(last, _)| last + 1);
        self.files.insert(fd, opened.ok_or(HostIoError::Errno(HostIoErrno::ENOENT))?);
        Ok(fd)
    }
}

impl HostIoClose for Selected<'_> {
    fn close(&mut self, fd: u32) -> HostIoResult<(), Self> {
        self.files.remove(&fd).map(drop).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl HostIoPread for Selected<'_> {
    fn pread(
        &mut self,
        fd: u32,
        count: usize,
        offset: u64,
        into: &mut [u8],
    ) -> HostIoResult<usize, Self> {
        let length = count.min(into.len());
        Ok(self.file(fd)?.read_at(&mut into[..length], offset)?)
    }
}

impl HostIoFstat for Selected<'_> {
    fn fstat(&mut self, fd: u32) -> HostIoResult<HostIoStat, Self> {
        let (st_mode, st_size) =
            (HostIoOpenMode::S_IFREG | HostIoOpenMode::S_IRUSR, self.file(fd)?.size()?);
        let [st_dev, st_ino, st_uid, st_gid, st_rdev, st_atime, st_mtime, st_ctime] = [0; 8];
        let (st_nlink, st_blksize, st_blocks) = (1, 4096, st_size.div_ceil(512));
        Ok(HostIoStat {
            st_dev,
            st_ino,
            st_mode,
            st_nlink,
            st_uid,
            st_gid,
            st_rdev,
            st_size,
            st_blksize,
            st_blocks,
            st_atime,
            st_mtime,
            st_ctime,
        })
    }
}

impl HostIoReadlink for Selected<'_> {
    fn readlink(&mut self, name: &[u8], into: &mut [u8]) -> HostIoResult<usize, Self> {
        match files::in_proc(as_path(name)) {
            Some((pid, "exe")) => {
                Ok(self.inferiors.read_all(pid, Source::ProgramPath).as_slice().read(into)?)
            }
            _ => Err(HostIoError::Errno(HostIoErrno::ENOENT)),
        }
    }
}
