//! Loads the translator. Its code is in place, and its data comes from a read-only copy.

use super::clients;
use crate::arch::image;
use alloc::{sync::Arc, vec, vec::Vec};
use ratel_abi::config::TRANSLATOR_PATH;
use ratel_mm::executable::{self, Executable};
use ratel_mm::map::{Backing, FileIdentity, FileRef, MappedFile, Prot, Region, page_floor};
use ratel_mm::read_at;
use ratel_platform::{Loader, Save, Saver};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::ProgramMemory;
use ratel_task::Task;

/// The translator's file or a client's, among the enclave's measured pages.
#[derive(Clone)]
pub struct Measured {
    /// The first is a whole number of pages.
    parts: [&'static [u8]; 2],
    identity: FileIdentity,
}

impl Measured {
    pub fn at(path: &[u8]) -> Option<Self> {
        let files = [(TRANSLATOR_PATH.into(), image::translator_file())]
            .into_iter()
            .chain(clients::files().map(|(name, bytes)| (name, [&[], bytes])));
        let (inode, (_, parts)) =
            (1..).zip(files).find(|(_, (name, _))| name.as_bytes() == path)?;
        Some(Self {
            parts,
            identity: FileIdentity { inode, path: path.into(), ..Default::default() },
        })
    }

    pub fn size(&self) -> u64 {
        (self.parts[0].len() + self.parts[1].len()) as u64
    }

    /// Says how many bytes there were.
    pub fn copy(&self, offset: u64, into: &mut [u8]) -> usize {
        let [first, second] = self.parts;
        let done = read_at(first, offset, into);
        done + read_at(second, offset.saturating_sub(first.len() as u64), &mut into[done..])
    }
}

impl Save for Measured {
    fn save(&self, to: &mut Saver) {
        to.put(&self.identity.path);
    }

    fn load(from: &mut Loader) -> Self {
        Self::at(&from.get::<Vec<u8>>()).expect("a child has the same files")
    }
}

impl MappedFile for Measured {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let length = self.copy(offset, into);
        let filled = length.next_multiple_of(PAGE_SIZE as usize);
        into[length..filled].fill(0);
        filled
    }
}

/// Gives the entry point.
pub fn load(task: Task) -> u64 {
    let file =
        Arc::new(Measured::at(TRANSLATOR_PATH.as_bytes()).expect("the translator is built in"));
    let identified = executable::identify(file.size(), |at, into| file.copy(at, into));
    let Ok(Executable::Elf(elf)) = identified else { panic!("the translator is no ELF file") };
    let area = task.host.config.translator_image;
    assert!(elf.extent.end - elf.extent.start <= area.size());
    let place = |address: u64| address - elf.extent.start + area.start;

    for segment in &elf.segments {
        let start = page_floor(place(segment.address));
        let data_end = place(segment.address + segment.file_size);
        let file_end = data_end.next_multiple_of(PAGE_SIZE);
        let end = place(segment.address + segment.memory_size).next_multiple_of(PAGE_SIZE);
        let mut prot = Prot::READ;
        prot.set(Prot::WRITE, segment.writable);
        prot.set(Prot::EXEC, segment.executable);

        let source = FileRef::new(file.clone(), page_floor(segment.offset), start);
        task.kernel
            .space
            .lock()
            .map(start..file_end, Region::new(prot, Backing::PrivateCopy(source)));
        if segment.memory_size > segment.file_size {
            let zeros = vec![0; (file_end - data_end) as usize];
            task.translator_memory()
                .write(data_end, &zeros)
                .expect("a segment with zeros is writable");
        }
        if end > file_end {
            task.kernel.space.lock().map(file_end..end, Region::new(prot, Backing::Zeros(None)));
        }
    }
    place(elf.entry)
}
