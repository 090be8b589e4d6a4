//! The file in the host's memory that takes the pages for which the heap has no room. They are
//! encrypted there, and each has a version that the host cannot take back.

use crate::{Host, HostFd, Loader, Mutex, Save, Saver};
use alloc::{boxed::Box, sync::Arc, vec};
use ratel_coordinator::{Coordinator, Limits, PAGE, Spill};
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_volume::FileIo;
use zeroize::Zeroizing;

/// About what the coordinator's records of one page take, with room for all else.
const HEAP_FOR_A_PAGE: usize = 384;
const SLOT_SIZE: u64 = (PAGE + TAG_SIZE) as u64;

/// How many pages of shared memory a run can have.
pub fn most_pages(host: &Host, commit_limit: u64) -> usize {
    (host.config.runtime_heap.size() as usize / HEAP_FOR_A_PAGE).min(commit_limit as usize / PAGE)
}

pub struct SpillFile {
    host: &'static Host,
    key: Zeroizing<[u8; 16]>,
    commit_limit: u64,
    /// It is made when it is first needed.
    file: Mutex<Option<HostFd>>,
}

impl Save for SpillFile {
    fn save(&self, to: &mut Saver) {
        let Self { host, key, commit_limit, file } = self;
        to.put(&(key.clone(), *commit_limit));
        to.each(&*file.lock(host), Saver::put);
    }

    fn load(from: &mut Loader) -> Self {
        let (key, commit_limit) = from.get();
        Self { host: from.host, key, commit_limit, file: Mutex::new(from.each(Loader::get).pop()) }
    }
}

impl SpillFile {
    pub fn new(host: &'static Host, commit_limit: u64) -> Arc<Self> {
        let mut key = Zeroizing::new([0; 16]);
        host.fill_with_random(&mut *key);
        Arc::new(Self { host, key, commit_limit, file: Mutex::default() })
    }

    pub fn descriptor(&self) -> Option<i32> {
        self.file.lock(self.host).as_ref().map(HostFd::number)
    }

    /// A process that runs a program needs its heap for that, and for handing the state over.
    pub fn attach(self: &Arc<Self>, state: &mut Coordinator, is_coordinator: bool) {
        let heap = self.host.config.runtime_heap.size() as usize;
        let bytes_inside = if is_coordinator { heap / 4 } else { (heap / 32).min(8 << 20) };
        let pages = most_pages(self.host, self.commit_limit);
        state.configure(Limits { bytes_inside, pages }, Box::new(Attached(self.clone())));
    }

    fn run(&self, io: FileIo) {
        let mut file = self.file.lock(self.host);
        let opened = file.take().map_or_else(|| HostFd::in_memory(self.host), Ok);
        let done = opened.and_then(|fd| self.host.io_batch(file.insert(fd).number(), &mut [io]));
        if let Err(errno) = done {
            self.host.end_run(format_args!(
                "the host cannot keep the encrypted pages of shared memory: {errno}\n\
                 help: free some memory; with EFBIG, raise `ulimit -f`"
            ))
        }
    }
}

struct Attached(Arc<SpillFile>);

impl Spill for Attached {
    fn write(&self, slot: u32, [blob, index]: [u64; 2], bytes: &[u8]) {
        let mut record = [bytes, &[0; TAG_SIZE]].concat();
        Records::salted(*self.0.key, index, blob).seal(&mut record);
        self.0.run(FileIo::Write(u64::from(slot) * SLOT_SIZE, &record));
    }

    fn read(&self, slot: u32, [blob, index]: [u64; 2], into: &mut [u8]) {
        let mut record = vec![0; into.len() + TAG_SIZE];
        self.0.run(FileIo::Read(u64::from(slot) * SLOT_SIZE, &mut record));
        if Records::salted(*self.0.key, index, blob).open(&mut record).is_err() {
            self.0.host.lied("a page of shared memory is altered or out of date");
        }
        into.copy_from_slice(&record[..into.len()]);
    }
}
