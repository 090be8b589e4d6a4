//! Sets up a program as `execve` would, and starts the translator on it.

mod resolve;

use crate::arch::{cpu, image};
use crate::calls::link::{OWN, own_call};
use crate::memory::{self, GuestMemory};
use crate::{enclave, host, instructions, translator};
use alloc::vec::Vec;
use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::__NR_prctl;
use linux_raw_sys::prctl::PR_SET_NAME;
use ratel_abi::messages::Start;
use ratel_core::context::{Context, ExtendedState};
use ratel_core::executable::Elf;
use ratel_core::initial_stack::{self, Contents};
use ratel_core::memory::{Prot, page_floor};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::ProgramMemory;
use spin::Once;
use zerocopy::transmute;

const MIB: u64 = 1 << 20;
/// The stack of a program whose RLIMIT_STACK is unlimited, or merely vast.
const LARGEST_STACK: u64 = 1024 * MIB;
const SMALLEST_STACK: u64 = 128 << 10;
const HWCAP2_FSGSBASE: u64 = 2;
/// A signal frame, besides its XSAVE image.
const FRAME_OVERHEAD: u64 = 944;

struct Running {
    /// The path by which the translator opens the ELF file, and where it finds that path.
    path: Vec<u8>,
    path_address: u64,
    real_path: Vec<u8>,
    interpreter: Option<Vec<u8>>,
    stack_top: u64,
}

static RUNNING: Once<Running> = Once::new();

fn running() -> &'static Running {
    RUNNING.get().expect("nothing asks before the launch")
}

pub fn executable_path() -> &'static [u8] {
    &running().real_path
}

pub fn executable_path_for_translator() -> u64 {
    running().path_address
}

pub fn is_program_file(path: &[u8]) -> bool {
    let Running { path: own, real_path, interpreter, .. } = running();
    path == own || path == real_path || interpreter.as_deref() == Some(path)
}

pub fn grow_stack(limit: u64) {
    memory::lock().grow_stack(running().stack_top, stack_size(limit));
}

fn stack_size(limit: u64) -> u64 {
    page_floor(
        limit.min(LARGEST_STACK).min(enclave::config().program.size() / 8).max(SMALLEST_STACK),
    )
}

/// Gives the context in which the translator starts.
pub fn launch(start: Start) -> Context {
    let program = resolve::resolve(&start.program, start.arguments);
    let stack_top = lay_out(&start.program, &program.elf, start.stack_limit);

    let [uid, effective_uid, gid, effective_gid] = start.ids.map(u64::from);
    let auxiliary = [
        (AT_MINSIGSTKSZ, ExtendedState::size(enclave::xfrm()) as u64 + FRAME_OVERHEAD),
        (AT_HWCAP, instructions::cpuid(1, 0)[3].into()),
        (AT_HWCAP2, HWCAP2_FSGSBASE),
        (AT_PAGESZ, PAGE_SIZE),
        (AT_CLKTCK, 100),
        (AT_FLAGS, 0),
        (AT_UID, uid),
        (AT_EUID, effective_uid),
        (AT_GID, gid),
        (AT_EGID, effective_gid),
        (AT_SECURE, 0),
        // The translator fills these in when it has loaded the program.
        (AT_PHDR, 0),
        (AT_PHENT, 0),
        (AT_PHNUM, 0),
        (AT_BASE, 0),
        (AT_ENTRY, 0),
    ];
    let contents = Contents {
        arguments: &program.arguments,
        environment: &start.environment,
        executable: &start.program,
        random: transmute!([cpu::random(), cpu::random()]),
        auxiliary: &auxiliary,
    };
    let stack = initial_stack::build(stack_top, &contents);
    let stack_pointer = stack_top - stack.len() as u64;
    if GuestMemory::Program.write(stack_pointer, &stack).is_err() {
        host::abort(format_args!(
            "the arguments and environment do not fit on the program's stack\n\
             help: raise `ulimit -s`, or --size"
        ));
    }

    let mut name: Vec<u8> =
        start.program.rsplit(|byte| *byte == b'/').next().unwrap_or_default().into();
    name.resize(name.len().max(16), 0);
    // The name only helps `ps`; the program runs as well without it.
    let _ = own_call(__NR_prctl, &[PR_SET_NAME.into(), OWN], &mut name);

    RUNNING.call_once(|| Running {
        path_address: translator::image::share(&program.path, Prot::READ),
        path: program.path,
        real_path: program.real_path,
        interpreter: program.elf.interpreter,
        stack_top,
    });
    Context::starting_at(translator::image::load(), stack_pointer)
}

/// Places the stack, the mappings and the heap at random, and gives the top of the stack.
fn lay_out(name: &[u8], elf: &Elf, stack_limit: u64) -> u64 {
    let area = image::config().program;
    // Small enough to keep libraries within reach of the code cache.
    let spread = page_floor(area.size() / 64).min(256 * MIB);
    let random_offset = || page_floor(cpu::random() % spread);
    let (top, stack) = (area.end - random_offset(), stack_size(stack_limit));
    let room = stack.max((4 * spread).min(256 * MIB)) + random_offset();

    let image_end = if elf.position_independent {
        area.start + (elf.extent.end - elf.extent.start)
    } else {
        elf.extent.end
    };
    let is_too_low = !elf.position_independent && elf.extent.start < area.start;
    if is_too_low || image_end + 4 * MIB > top - room {
        resolve::does_not_fit(name, elf, is_too_low);
    }

    let mut memory = memory::lock();
    let mut prot = Prot::READ_WRITE;
    prot.set(Prot::EXEC, elf.executable_stack);
    memory.map_stack(top, stack, room, prot);
    // A PIE goes among the mappings, so its heap can start low and grow towards them.
    let heap = if elf.position_independent { area.start + spread } else { image_end };
    memory.start_heap(page_floor(heap) + random_offset());
    top
}
