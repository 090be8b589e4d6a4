//! Sets up a program as `execve` would, and starts the translator on it.

mod resolve;

pub use resolve::{Program, Target};

use crate::arch::lock::Mutex;
use crate::arch::{cpu, image};
use crate::calls::limits;
use crate::calls::link::{OWN, own_call};
use crate::files::{hidden, source::Source};
use crate::host::Area;
use crate::memory::{self, GuestMemory};
use crate::{clocks, enclave, host, instructions, signals, translator};
use alloc::{sync::Arc, vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::{__NR_getegid, __NR_geteuid, __NR_getgid, __NR_getuid, __NR_prctl};
use linux_raw_sys::prctl::PR_SET_NAME;
use ratel_abi::ocall::{Op, area};
use ratel_core::context::{Context, ExtendedState};
use ratel_core::executable::Elf;
use ratel_core::initial_stack::{self, Contents, Layout};
use ratel_core::memory::{Prot, page_floor};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, ProgramMemory};
use serde::{Deserialize, Serialize};
use zerocopy::{IntoBytes, transmute};

const MIB: u64 = 1 << 20;
/// The stack of a program whose RLIMIT_STACK is unlimited, or merely vast.
const LARGEST_STACK: u64 = 1024 * MIB;
const SMALLEST_STACK: u64 = 128 << 10;
const HWCAP2_FSGSBASE: u64 = 2;
/// A signal frame, besides its XSAVE image.
const FRAME_OVERHEAD: u64 = 944;
/// The used part of a `struct rseq`, and its alignment.
const RSEQ_FEATURE_SIZE: u64 = 28;
const RSEQ_ALIGN: u64 = 32;

/// The translator's MAXIMUM_PATH, less the NUL.
const MAX_PATH_LENGTH: usize = 511;

/// The program that the enclave holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Running {
    pub file: Arc<Source>,
    pub real_path: Vec<u8>,
    interpreter: Option<Vec<u8>>,
    /// Where the translator finds its name for the file.
    pub path_address: u64,
    pub vdso: Option<u64>,
    stack_top: u64,
    pub stack: Layout,
    /// Keys and values. Empty until the translator has loaded the program.
    pub auxiliary: Vec<[u64; 2]>,
    // At their link addresses.
    entry: u64,
    code: Range<u64>,
    data: Range<u64>,
}

impl Running {
    /// Where they were loaded.
    pub fn code_and_data(&self) -> (Range<u64>, Range<u64>) {
        let entry = self.auxiliary.iter().find(|[key, _]| *key == AT_ENTRY.into());
        let shift = entry.map_or(0, |[_, loaded]| loaded.wrapping_sub(self.entry));
        let loaded =
            |part: &Range<u64>| part.start.wrapping_add(shift)..part.end.wrapping_add(shift);
        (loaded(&self.code), loaded(&self.data))
    }
}

static RUNNING: Mutex<Option<Arc<Running>>> = Mutex::new(None);

pub fn running() -> Arc<Running> {
    RUNNING.lock().clone().expect("nothing asks before the launch")
}

pub fn set_running(running: Arc<Running>) {
    let _old = RUNNING.lock().replace(running);
}

pub fn descriptor() -> i32 {
    running().file.descriptor()
}

/// It leads to the file even if that has been deleted, as `/proc/self/exe` does.
pub fn host_path_of_executable() -> Option<Vec<u8>> {
    let running = RUNNING.lock().clone()?;
    Some(hidden::link_to(running.file.descriptor()))
}

/// Keeps the vector as the translator has completed it, before the program can change it.
pub fn keep_auxiliary_vector() {
    let running = running();
    if running.auxiliary.is_empty() {
        let Range { start, end } = running.stack.auxiliary;
        let mut auxiliary = vec![[0; 2]; (end - start) as usize / size_of::<[u64; 2]>()];
        GuestMemory::Program.read(start, auxiliary.as_mut_bytes()).expect("it is on the stack");
        set_running(Arc::new(Running { auxiliary, ..Running::clone(&running) }));
    }
}

fn name_for_translator(path: &[u8]) -> &[u8] {
    &path[..path.len().min(MAX_PATH_LENGTH)]
}

/// The only files of the host's that the translator may read.
pub fn open_for_translator(path: &[u8]) -> Option<Result<Arc<Source>, Errno>> {
    let Running { file, real_path, interpreter, .. } = &*running();
    if path == name_for_translator(real_path) {
        return Some(Ok(file.clone()));
    }
    (interpreter.as_deref() == Some(path)).then(|| resolve::open_interpreter(path).map(Arc::new))
}

pub fn grow_stack(limit: u64) {
    let top = running().stack_top;
    memory::lock().grow_stack(top, stack_size(limit));
}

fn stack_size(limit: u64) -> u64 {
    page_floor(
        limit.min(LARGEST_STACK).min(enclave::config().program.size() / 8).max(SMALLEST_STACK),
    )
}

/// Gives the context in which the translator starts.
pub fn launch(mut program: Program) -> Context {
    let stack_top = lay_out(&program.name, &program.elf, limits::stack_limit());
    signals::translator::map_detour();
    let vdso = clocks::map_vdso();

    let [uid, effective_uid, gid, effective_gid] =
        [__NR_getuid, __NR_geteuid, __NR_getgid, __NR_getegid]
            .map(|call| own_call(call, &[], &mut []).expect("these calls never fail"));
    // In Linux's order. The translator fills in what describes the program when it has loaded it.
    let auxiliary = [
        (AT_MINSIGSTKSZ, ExtendedState::size(enclave::xfrm()) as u64 + FRAME_OVERHEAD),
        (AT_HWCAP, instructions::cpuid(1, 0)[3].into()),
        (AT_PAGESZ, PAGE_SIZE),
        (AT_CLKTCK, 100),
        (AT_PHDR, 0),
        (AT_PHENT, 0),
        (AT_PHNUM, 0),
        (AT_BASE, 0),
        (AT_FLAGS, 0),
        (AT_ENTRY, 0),
        (AT_UID, uid),
        (AT_EUID, effective_uid),
        (AT_GID, gid),
        (AT_EGID, effective_gid),
        (AT_SECURE, (uid != effective_uid || gid != effective_gid).into()),
        (AT_RANDOM, 0),
        (AT_HWCAP2, HWCAP2_FSGSBASE),
        (AT_EXECFN, 0),
        (AT_PLATFORM, 0),
        (AT_RSEQ_FEATURE_SIZE, RSEQ_FEATURE_SIZE),
        (AT_RSEQ_ALIGN, RSEQ_ALIGN),
    ];
    let vdso_entry = vdso.map(|image| (AT_SYSINFO_EHDR, image));
    let auxiliary = Vec::from_iter(vdso_entry.into_iter().chain(auxiliary));
    let contents = Contents {
        arguments: &program.arguments,
        environment: &program.environment,
        executable: &program.name,
        random: transmute!([cpu::random(), cpu::random()]),
        auxiliary: &auxiliary,
    };
    let (bytes, stack) = initial_stack::build(stack_top, &contents);
    let stack_pointer = stack.pointer;
    if GuestMemory::Program.write(stack_pointer, &bytes).is_err() {
        host::abort(format_args!(
            "the arguments and environment do not fit on the program's stack\n\
             help: raise `ulimit -s`, or --size"
        ));
    }

    show_to_others(&mut program);
    let (code, data) = code_and_data(&program.elf);
    set_running(Arc::new(Running {
        path_address: translator::image::share(name_for_translator(&program.real_path), Prot::READ),
        file: Arc::new(program.file),
        real_path: program.real_path,
        interpreter: program.elf.interpreter,
        vdso,
        stack_top,
        stack,
        auxiliary: Vec::new(),
        entry: program.elf.entry,
        code,
        data,
    }));
    Context::starting_at(translator::image::load(), stack_pointer)
}

/// As Linux reckons them: the executable segments, and the last one, without their zeros.
fn code_and_data(elf: &Elf) -> (Range<u64>, Range<u64>) {
    let parts = |only_code: bool| {
        let segments = elf.segments.iter().filter(move |segment| segment.executable || !only_code);
        segments.map(|segment| segment.address..segment.address + segment.file_size)
    };
    let code = parts(true).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    (code.unwrap_or_default(), parts(false).max_by_key(|part| part.start).unwrap_or_default())
}

/// This only helps `ps` and the like; the program runs as well without it.
fn show_to_others(program: &mut Program) {
    program.title.resize(program.title.len().max(16), 0);
    let _ = own_call(__NR_prctl, &[PR_SET_NAME.into(), OWN], &mut program.title);

    let [arguments, environment] = [&program.arguments, &program.environment].map(|list| {
        Vec::from_iter(list.iter().flat_map(|string| string.iter().copied().chain([0])))
    });
    let lengths = [arguments.len() as u64, environment.len() as u64];
    let area = Area::current();
    // Where the host may not see the program's calls, it may not see these either.
    let is_shown =
        enclave::allows_diagnostics() && lengths[0] + lengths[1] <= area.call_buffer_size();
    if is_shown {
        area.put(area::CALL, &[arguments, environment].concat());
        host::request(Op::ShowProgram, &[program.file.descriptor() as u64, lengths[0], lengths[1]]);
    }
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
