//! Loads the translator from its measured, read-only copy.

use super::{MEMORY, clients};
use crate::arch::image;
use crate::memory::view::Measured;
use crate::{enclave, memory};
use alloc::{sync::Arc, vec};
use ratel_abi::config::TRANSLATOR_PATH;
use ratel_core::executable::{self, Executable};
use ratel_core::memory::{
    Area, Backing, FileIdentity, FileRef, Placement, Prot, Region, Request, page_floor,
};
use ratel_core::snapshot::read_at;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::ProgramMemory;

pub fn measured_file(path: &[u8]) -> Option<Arc<Measured>> {
    let files =
        [(TRANSLATOR_PATH.into(), image::translator_file())].into_iter().chain(clients::files());
    let (inode, (_, bytes)) = (1..).zip(files).find(|(_, (name, _))| name.as_bytes() == path)?;
    let identity =
        FileIdentity { device: 0, inode, path: path.into(), writable: false, ..Default::default() };
    Some(Arc::new(Measured { bytes, identity }))
}

/// Puts up to a page of bytes in the translator's area, and gives their address.
pub fn share(bytes: &[u8], prot: Prot) -> u64 {
    let request =
        Request { area: Area::Translator, placement: Placement::Near(0), size: PAGE_SIZE };
    let page = memory::lock().place(request).expect("the area is nearly empty at the start");
    let zeros = Region::new(Prot::READ_WRITE, Backing::Zeros(None));
    memory::lock().map(page.clone(), zeros);
    let shared = MEMORY.write(page.start, bytes);
    shared.and_then(|()| memory::lock().protect(page.clone(), prot)).expect("the page is mapped");
    page.start
}

/// Gives the entry point.
pub fn load() -> u64 {
    let file = measured_file(TRANSLATOR_PATH.as_bytes()).expect("the translator is built in");
    let identified =
        executable::identify(file.bytes.len() as u64, |at, into| read_at(file.bytes, at, into));
    let Ok(Executable::Elf(elf)) = identified else { panic!("the translator is no ELF file") };
    let area = enclave::config().translator_image;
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
        memory::lock().map(start..file_end, Region::new(prot, Backing::PrivateCopy(source)));
        if segment.memory_size > segment.file_size {
            let zeros = vec![0; (file_end - data_end) as usize];
            MEMORY.write(data_end, &zeros).expect("a segment with zeros is writable");
        }
        if end > file_end {
            memory::lock().map(file_end..end, Region::new(prot, Backing::Zeros(None)));
        }
    }
    place(elf.entry)
}
