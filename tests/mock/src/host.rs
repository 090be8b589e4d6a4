//! The host's side of each OCALL.

use linux_raw_sys::general::*;
use ratel_abi::ocall::{Abort, Extent, Ocall, Op, REPORT_SIZE, ReadCatalog, Words, area};
use ratel_platform::{Hardware, HostAddress, HostThread};
use ratel_task::Thread;
use std::collections::{BTreeSet, VecDeque};
use std::panic::resume_unwind;
use std::sync::{Mutex, MutexGuard, PoisonError};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

pub const DESCRIPTOR_LIMIT: i32 = 64;

pub(crate) struct Stopped(pub String);

pub struct MockHost {
    pub(crate) thread: &'static Thread,
    catalog: Vec<u8>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    area: Vec<u8>,
    requests: Vec<(Op, Words)>,
    lies: VecDeque<i64>,
    open: BTreeSet<u64>,
    /// All that the enclave has copied out, but for single words.
    seen: Vec<u8>,
    random: u64,
}

impl State {
    fn at(&mut self, offset: u64, length: usize) -> &mut [u8] {
        &mut self.area[offset as usize..][..length]
    }

    fn request(&mut self) -> (Op, Words) {
        let op = Op::try_read_from_bytes(self.at(area::OP, 8)).expect("it is an OCALL");
        (
            op,
            Words::read_from_bytes(self.at(area::ARGS, size_of::<Words>()))
                .expect("that is its size"),
        )
    }

    fn open_from(&mut self, lowest: u64) -> i64 {
        let fd = (lowest..).find(|fd| !self.open.contains(fd)).expect("one is free");
        self.open.insert(fd);
        fd as i64
    }

    fn syscall(&mut self, [number, first, second, third, ..]: Words) -> i64 {
        match number as u32 {
            __NR_open | __NR_openat | __NR_dup | __NR_memfd_create | __NR_socket => {
                self.open_from(3)
            }
            __NR_close if self.open.remove(&first) => 0,
            __NR_close => -9,
            __NR_write => third as i64,
            __NR_fcntl if second == F_GETFL.into() => O_RDWR.into(),
            _ => 0,
        }
    }
}

impl MockHost {
    pub(crate) const EXTENT: Extent = [1 << 40, area::CALL + area::MIN_CALL_SIZE];

    pub(crate) fn new(catalog: Vec<u8>) -> Self {
        let state = State { area: vec![0; Self::EXTENT[1] as usize], ..State::default() };
        Self { thread: ratel_linux::leak(Thread::new(0)), catalog, state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The next OCALL gets this result, and is not served.
    pub fn lie(&self, result: i64) {
        self.state().lies.push_back(result);
    }

    /// The OCALLs since this was last asked.
    pub fn take_requests(&self) -> Vec<(Op, Words)> {
        std::mem::take(&mut self.state().requests)
    }

    /// The system calls among them: each one's number, and then its arguments.
    pub fn take_syscalls(&self) -> Vec<Words> {
        let is_syscall = |(op, _): &(Op, Words)| matches!(op, Op::Syscall | Op::WholeSyscall);
        self.take_requests().into_iter().filter(is_syscall).map(|(_, words)| words).collect()
    }

    pub fn has_open(&self, fd: i32) -> bool {
        self.state().open.contains(&(fd as u64))
    }

    pub fn has_seen(&self, bytes: impl AsRef<[u8]>) -> bool {
        self.state().seen.windows(bytes.as_ref().len()).any(|window| window == bytes.as_ref())
    }
}

fn offset_of(address: HostAddress) -> u64 {
    address.get() - MockHost::EXTENT[0]
}

impl Hardware for MockHost {
    fn thread(&self) -> Option<&'static HostThread> {
        Some(&self.thread.host)
    }

    fn exit_for_ocall(&self) {
        let mut state = self.state();
        let (op, words) = state.request();
        state.requests.push((op, words));
        let result = state.lies.pop_front().unwrap_or_else(|| match op {
            Op::Syscall | Op::WholeSyscall => state.syscall(words),
            Op::OpenHidden => state.open_from(DESCRIPTOR_LIMIT as u64),
            Op::ReadCatalog => {
                let ReadCatalog { offset, size } = ReadCatalog::from_words(words);
                state
                    .at(area::SERVICE, size)
                    .copy_from_slice(&self.catalog[offset as usize..][..size]);
                0
            }
            _ => 0,
        });
        state.at(area::RESULT, 8).copy_from_slice(result.as_bytes());
    }

    fn exit_for_good(&self) -> ! {
        let mut state = self.state();
        let message = match state.request() {
            (Op::Abort, words) => {
                String::from_utf8_lossy(state.at(area::SERVICE, Abort::from_words(words).length))
                    .into()
            }
            other => format!("{other:?}"),
        };
        resume_unwind(Box::new(Stopped(message)))
    }

    fn refuse_entries(&self) {}

    fn stop(&self) -> ! {
        resume_unwind(Box::new(Stopped(String::new())))
    }

    fn load_word(&self, address: HostAddress) -> u64 {
        u64::read_from_bytes(self.state().at(offset_of(address), 8)).expect("that is its size")
    }

    fn store_words(&self, address: HostAddress, words: &[u64]) {
        self.state().at(offset_of(address), size_of_val(words)).copy_from_slice(words.as_bytes());
    }

    fn copy_from_host(&self, address: HostAddress, into: &mut [u8]) {
        into.copy_from_slice(self.state().at(offset_of(address), into.len()));
    }

    fn copy_to_host(&self, address: HostAddress, bytes: &[u8]) {
        let mut state = self.state();
        state.at(offset_of(address), bytes.len()).copy_from_slice(bytes);
        state.seen.extend(bytes);
    }

    fn speculation_barrier(&self) {}

    /// The same sequence in every test.
    fn random(&self) -> u64 {
        let mut state = self.state();
        state.random = state
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        state.random
    }

    fn timestamp(&self) -> (u64, u32) {
        (0, 0)
    }

    /// It has only the REPORTDATA.
    fn report(&self, _: &[u8], data: &[u8]) -> [u8; REPORT_SIZE] {
        const REPORTDATA: usize = 320;
        let mut report = [0; REPORT_SIZE];
        report[REPORTDATA..][..data.len()].copy_from_slice(data);
        report
    }

    fn key(&self, _: &[u8]) -> Option<[u8; 16]> {
        Some([7; 16])
    }

    fn pages_accepted(&self) -> u64 {
        0
    }
}
