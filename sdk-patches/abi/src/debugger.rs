//! What a debug enclave and the host's debugger say to each other. As under `ptrace`, each thread
//! stops by itself, and then serves requests until it is resumed.

pub use crate::watchpoint::Watchpoint;
use alloc::{boxed::Box, collections::BTreeSet, vec::Vec};
use serde::{Deserialize, Serialize};

/// The most bytes that one request moves.
pub const CHUNK: usize = 64 << 10;

/// `siginfo_t`
pub type SigInfo = [u64; 16];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registers {
    /// In the order of their encoding, and then RFLAGS and RIP.
    pub general: [u64; 18],
    /// Those of FS and GS.
    pub bases: [u64; 2],
    /// The number of the system call that the stop has cut short, or -1.
    pub orig_rax: i64,
    /// An XSAVE image in the standard format.
    pub extended: Vec<u8>,
    pub xfrm: u64,
    /// Where that image has the components 2, 5, 6 and 7. AMD and Intel differ.
    pub offsets: [u32; 4],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Points {
    pub breakpoints: BTreeSet<u64>,
    pub watchpoints: Vec<Watchpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    /// The debugger has asked for it, or the process is a new child.
    Interrupted,
    /// A new program is about to run its first instruction.
    Executed,
    Stepped,
    /// The instruction has not run yet.
    Breakpoint,
    /// The instruction has run.
    Watchpoint(Watchpoint),
    Signal(SigInfo),
    Forked(i32),
    /// The child stops with this, on the thread of its parent, whose registers these are.
    Vforked(Box<Registers>),
    VforkDone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub pid: i32,
    pub tid: i32,
    /// In a `vfork` child, the parent's thread. Otherwise `tid`.
    pub runs_on: i32,
    pub reason: Reason,
    pub registers: Registers,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Memory,
    /// The file in memory, or in an encrypted directory, that is mapped at this address.
    MappedFile(u64),
    /// As in `/proc/self/maps`.
    Maps,
    AuxiliaryVector,
    ProgramPath,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Lists the enclave's threads, and may have them all stop.
    Threads {
        stops: bool,
    },
    /// The reply is shorter where the bytes end.
    Read {
        source: Source,
        offset: u64,
        length: usize,
    },
    /// It succeeds in a private mapping even if that is read-only.
    Write {
        address: u64,
        bytes: Vec<u8>,
    },
    SetPoints(Points),
    /// It has no reply. The signal is 0 for none.
    Resume {
        registers: Option<Box<Registers>>,
        signal: u32,
        how: Resumption,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Resumption {
    Continue,
    Step,
    /// The process and its later children never stop again.
    Detach,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Stop(Box<Stop>),
    Threads(Vec<i32>),
    Bytes(Vec<u8>),
    Done(bool),
}
