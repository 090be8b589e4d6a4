//! A whole runtime in an ordinary test process, on a mock host and a mock CPU.
//!
//! The host records each OCALL, gives a plausible answer, and can be told to lie. When the runtime
//! would stop the enclave, the test's thread panics with its message; [`stops`] catches that.
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

mod cpu;
mod host;

pub use host::{DESCRIPTOR_LIMIT, MockHost};

use cpu::{MockCpu, MockMemory};
use linux_raw_sys::general::*;
use ratel_abi::config::{Config, Span, flags};
use ratel_abi::manifest::Manifest;
use ratel_abi::messages::Settings;
use ratel_catalog::Mount;
use ratel_catalog::tree::{Item, Tree};
use ratel_linux::calls::{self, SyscallContext};
use ratel_linux::{Linux, Parts, leak};
use ratel_mm::AddressSpace;
use ratel_platform::{Host, Run, call_of};
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_task::{ProcessSnapshot, Task, ThreadState};
use ratel_vfs::{FileTypes, FilesSnapshot};
use ratel_x86::context::Context;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub const PID: i32 = 100;
const MIB: u64 = 1 << 20;

pub struct Mock {
    pub host: &'static MockHost,
    pub linux: &'static Linux,
    pub task: Task,
}

fn config(is_signed: bool) -> Config {
    let span = |start, end| Span { start: start * MIB, end: end * MIB };
    Config {
        sgx_version: 2,
        flags: if is_signed { 0 } else { flags::PUBLIC_SHARED_MEMORY },
        enclave_size: 128 * MIB,
        program: span(1, 64),
        code_cache: span(64, 72),
        translator_image: span(72, 80),
        translator_heap: span(80, 96),
        runtime_heap: span(96, 112),
        ..Config::default()
    }
}

impl Mock {
    /// A plain run.
    pub fn plain() -> Self {
        Self::new(None, Vec::new())
    }

    /// A signed image that has these mounts, and no other file.
    pub fn signed(mounts: &[(&str, Mount)]) -> Self {
        let mut tree = Tree::default();
        for (path, mount) in mounts {
            tree.at(path.as_bytes()).item = Item::Mount(mount.clone());
        }
        let (bytes, catalog) = tree.build();
        Self::new(Some(Manifest { catalog, encrypts_pipes: true, ..Manifest::default() }), bytes)
    }

    fn new(manifest: Option<Manifest>, catalog: Vec<u8>) -> Self {
        let (mock, memory) = (leak(MockHost::new(catalog)), leak(MockMemory::default()));
        let host = leak(Host::new(mock, leak(config(manifest.is_some()))));
        mock.thread.bind(PID, host.checked_area(MockHost::EXTENT).expect("it is valid"), 0);
        let run = leak(Run::begin(
            host,
            manifest,
            Settings { commit_limit: u64::MAX, ..Settings::default() },
            DESCRIPTOR_LIMIT,
            PID,
        ));
        let cpu = leak(MockCpu { host: mock, memory });
        let parts = Parts {
            space: leak(AddressSpace::new(run.link, cpu, Box::new(memory), u64::MAX)),
            cpu,
            translator: cpu,
            observers: Vec::new(),
            types: FileTypes::default(),
            measured_policy: &[],
        };
        let linux = leak(Linux::new(run, parts));
        let task = linux.kernel.current();
        let files = FilesSnapshot::first(task.kernel.vfs, &[0, 1, 2]).expect("they are valid");
        task.process().begin(task, PID, ProcessSnapshot::first(files, 0));
        mock.take_requests();
        Self { host: mock, linux, task }
    }

    /// Makes a call as the program would.
    pub fn call(&self, number: u32, args: &[u64]) -> Result<u64, Errno> {
        let local = &mut ThreadState::new(Context::starting_at(0, 0));
        let cx = &mut SyscallContext { linux: self.linux, task: self.task, local };
        calls::make(cx, &call_of(number, args));
        Errno::from_result(local.context.registers.rax as i64)
    }

    /// Puts bytes at the start of new pages of the program's, and gives their address. Zeros
    /// follow.
    pub fn put(&self, bytes: impl AsRef<[u8]>) -> u64 {
        let (prot, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
        let args = [0, bytes.as_ref().len() as u64 + 1, prot.into(), flags.into()];
        let address = self.call(__NR_mmap, &args).expect("there is room");
        self.task.memory().write(address, bytes.as_ref()).expect("it is mapped");
        address
    }

    pub fn get(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.task.memory().read(address, &mut bytes).expect("it is mapped");
        bytes
    }

    pub fn open(&self, path: &str, flags: u32) -> Result<u64, Errno> {
        self.call(__NR_open, &[self.put(path), flags.into(), 0o600])
    }
}

/// The message with which `action` stops the enclave, if it does.
pub fn stops<T>(action: impl FnOnce() -> T) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(action)).err()?;
    Some(panic.downcast::<host::Stopped>().expect("it is no other panic").0)
}
