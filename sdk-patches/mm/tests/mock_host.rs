//! Whose pointers may name which memory.

use linux_raw_sys::general::PROT_READ;
use ratel_mm::calls::{mprotect, munmap};
use ratel_mm::map::Prot;
use ratel_mock::Mock;
use ratel_syscalls::{Errno, ProgramMemory};

#[test]
fn the_programs_pointers_cannot_name_the_translators_memory_or_the_runtimes() {
    let mock = Mock::plain();
    let (program, translator) = (mock.task.memory(), mock.task.translator_memory());
    let shared = translator.share(b"*", Prot::READ_WRITE);
    assert_eq!(translator.load(shared), Ok(b'*'));
    assert_eq!(program.read_value::<u8>(shared.0), Err(Errno::EFAULT));
    assert_eq!(translator.read_value(mock.put("p")), Ok(b'p'));
    let config = mock.task.host.config;
    for address in [0, config.runtime_heap.start, 2 * config.enclave_size, u64::MAX] {
        assert_eq!(translator.read_value::<u8>(address), Err(Errno::EFAULT), "{address:#x}");
    }
}

#[test]
fn an_access_sees_a_change_of_the_map_at_once() {
    let mock = Mock::plain();
    let (memory, page) = (mock.task.memory(), mock.put([1; 8191]));
    mprotect(memory, page + 4096, 4096, PROT_READ.into()).unwrap();
    assert_eq!((memory.writable(page, 8192), memory.readable(page, 8192)), (4096, 8192));
    assert_eq!(memory.write(page + 4096, b"x"), Err(Errno::EFAULT));
    munmap(memory, page, 4096).unwrap();
    assert_eq!(memory.read_value::<u8>(page), Err(Errno::EFAULT));
}
