//! The enclave's pages, and a CPU with one thread and no translator.

use crate::MockHost;
use ratel_mm::RawAccess;
use ratel_mm::map::{Pager, Prot};
use ratel_platform::{Hardware, HostAddress, Loader, Saver};
use ratel_syscalls::Errno;
use ratel_task::{Cpu, NewThread, Task, Thread, ThreadState, Translator};
use ratel_x86::{context::Context, tiles::Tiles};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

const PAGE: usize = 4096;

/// The pages that are present, by address.
#[derive(Default)]
pub struct MockMemory(Mutex<BTreeMap<u64, (Prot, Vec<u8>)>>);

impl MockMemory {
    fn each_byte(
        &self,
        address: u64,
        length: usize,
        needed: Prot,
        mut visit: impl FnMut(usize, &mut u8),
    ) -> Result<(), Errno> {
        let mut pages = self.0.lock().unwrap();
        for (index, at) in (address..).take(length).enumerate() {
            let page =
                pages.get_mut(&(at - at % PAGE as u64)).filter(|page| page.0.contains(needed));
            visit(index, &mut page.ok_or(Errno::EFAULT)?.1[at as usize % PAGE]);
        }
        Ok(())
    }
}

impl Pager for &'static MockMemory {
    fn add(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>) {
        for (index, page) in range.step_by(PAGE).enumerate() {
            let bytes =
                contents.map_or(vec![0; PAGE], |bytes| bytes[index * PAGE..][..PAGE].into());
            assert!(self.0.lock().unwrap().insert(page, (rights, bytes)).is_none());
        }
    }

    fn remove_unreachable(&mut self, range: Range<u64>) {
        self.remove(range);
    }

    fn remove(&mut self, range: Range<u64>) {
        self.0.lock().unwrap().retain(|page, _| !range.contains(page));
    }

    fn set_rights(&mut self, range: Range<u64>, _: Prot, to: Prot) {
        self.0.lock().unwrap().range_mut(range).for_each(|(_, page)| page.0 = to);
    }

    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>) {
        let store = |at, byte: &mut u8| *byte = contents.map_or(0, |bytes| bytes[at]);
        self.each_byte(range.start, (range.end - range.start) as usize, Prot::WRITE, store)
            .unwrap();
    }

    fn load(&mut self, address: u64, into: &mut [u8]) {
        self.each_byte(address, into.len(), Prot::READ, |at, byte| into[at] = *byte).unwrap();
    }

    fn retranslate(&mut self, _: Range<u64>) {}

    fn set_reachable(&mut self, range: Range<u64>, is_reachable: bool) {
        self.set_rights(
            range,
            Prot::NONE,
            if is_reachable { Prot::READ_WRITE } else { Prot::NONE },
        );
    }

    fn protect_public(&mut self, _: Range<u64>, _: Prot) -> Result<(), Errno> {
        unreachable!("the mock has no public memory")
    }

    fn unmap_public(&mut self, _: Range<u64>) {
        unreachable!("the mock has no public memory")
    }

    fn discard_public(&mut self, _: Range<u64>) {
        unreachable!("the mock has no public memory")
    }

    fn move_public(&mut self, _: Range<u64>, _: Range<u64>) -> Result<(), Errno> {
        unreachable!("the mock has no public memory")
    }

    fn sync_public(&mut self, _: Range<u64>, _: bool) -> Result<(), Errno> {
        unreachable!("the mock has no public memory")
    }
}

pub struct MockCpu {
    pub host: &'static MockHost,
    pub memory: &'static MockMemory,
}

impl RawAccess for MockCpu {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        self.memory.each_byte(address, into.len(), Prot::READ, |at, byte| into[at] = *byte)
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        self.memory.each_byte(address, from.len(), Prot::WRITE, |at, byte| *byte = from[at])
    }

    fn copy_to_host(&self, to: HostAddress, from: u64, length: u64) -> Result<(), Errno> {
        let mut bytes = vec![0; length as usize];
        self.read(from, &mut bytes).map(|()| self.host.copy_to_host(to, &bytes))
    }

    fn copy_from_host(&self, to: u64, from: HostAddress, length: u64) -> Result<(), Errno> {
        let mut bytes = vec![0; length as usize];
        self.host.copy_from_host(from, &mut bytes);
        self.write(to, &bytes)
    }

    fn update_word(&self, address: u64, change: &dyn Fn(u32) -> Option<u32>) -> Result<u32, Errno> {
        let mut word = [0; 4];
        let old = self.read(address, &mut word).map(|()| u32::from_ne_bytes(word))?;
        change(old).map_or(Ok(()), |new| self.write(address, &new.to_ne_bytes())).map(|()| old)
    }
}

impl Cpu for MockCpu {
    fn current(&self) -> &'static Thread {
        self.host.thread
    }

    fn threads(&self) -> Vec<&'static Thread> {
        vec![self.current()]
    }

    fn new_thread(&self, _: ThreadState) -> Option<Box<dyn NewThread>> {
        None
    }

    fn provide_tcs(&self, _: usize) {}

    fn save_whole_context(&self, _: &mut Context) {}

    fn tiles(&self) -> Option<Box<Tiles>> {
        None
    }

    fn set_tiles(&self, _: Option<&Tiles>) {}

    fn set_gs_base(&self, _: u64) {}

    fn cpuid(&self, _: u32, _: u32) -> [u32; 4] {
        [0; 4]
    }

    fn instructions_run(&self) -> u64 {
        0
    }

    fn vdso(&self) -> &'static [u8] {
        &[]
    }
}

impl Translator for MockCpu {
    fn load(&self, _: Task) -> u64 {
        0
    }

    fn holds_code_at(&self, _: u64) -> bool {
        false
    }

    fn has_clients(&self) -> bool {
        false
    }

    fn is_profiling(&self) -> bool {
        false
    }

    fn host_descriptors(&self) -> Vec<i32> {
        Vec::new()
    }

    fn save(&self, _: &mut Saver) {}

    fn restore(&self, _: &mut Loader) {}

    fn reset(&self) {}
}
