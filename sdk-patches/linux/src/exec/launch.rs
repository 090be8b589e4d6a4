//! Sets up a program as `execve` would, and starts the translator on it.

use super::resolve::{self, PreparedProgram};
use alloc::{vec, vec::Vec};
use core::ops::Range;
use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::{__NR_getegid, __NR_geteuid, __NR_getgid, __NR_getuid, __NR_prctl};
use linux_raw_sys::prctl::PR_SET_NAME;
use ratel_abi::debugger::Reason;
use ratel_abi::ocall::{self, area};
use ratel_mm::ProgramAddress;
use ratel_mm::executable::Elf;
use ratel_mm::initial_stack::{self, Contents};
use ratel_mm::map::{Prot, page_floor};
use ratel_platform::syscall;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_task::{Program, Task, ThreadState, clocks, debugger, limits, names, signals};
use ratel_vfs::KernelFile;
use ratel_x86::context::Context;
use zerocopy::{IntoBytes, transmute};

const MIB: u64 = 1 << 20;
const HWCAP2_FSGSBASE: u64 = 2;
/// The used part of a `struct rseq`, and its alignment.
const RSEQ_FEATURE_SIZE: u64 = 28;
const RSEQ_ALIGN: u64 = 32;

/// The translator's MAXIMUM_PATH, less the NUL.
const MAX_PATH_LENGTH: usize = 511;

/// For each new thread. The first keeps the auxiliary vector as the translator has completed it,
/// before the program can change it.
pub fn finish_launch(task: Task, local: &mut ThreadState) {
    let program = task.program();
    if program.auxiliary.is_empty() {
        let Range { start, end } = program.stack.auxiliary;
        let mut auxiliary = vec![[0; 2]; (end - start) as usize / size_of::<[u64; 2]>()];
        task.memory().read(start, auxiliary.as_mut_bytes()).expect("it is on the stack");
        task.set_program(Program { auxiliary, ..Program::clone(&program) });
        debugger::note(task, local, Reason::Executed);
    }
}

fn name_for_translator(path: &[u8]) -> &[u8] {
    &path[..path.len().min(MAX_PATH_LENGTH)]
}

/// The only files of the host's that the translator may read.
pub fn open_for_translator(task: Task, path: &[u8]) -> Option<Result<KernelFile, Errno>> {
    let Program { file, real_path, interpreter, .. } = &*task.program();
    if path == name_for_translator(real_path) {
        return Some(Ok(file.clone()));
    }
    (interpreter.as_deref() == Some(path)).then(|| resolve::open_interpreter(task, path))
}

/// Gives the context in which the translator starts.
pub fn launch(task: Task, mut program: PreparedProgram) -> Context {
    let stack_top = lay_out(task, &program.name, &program.elf, limits::stack_limit(task));
    signals::translator::begin(task);
    let vdso = clocks::map_vdso(task);

    let [uid, effective_uid, gid, effective_gid] =
        [__NR_getuid, __NR_geteuid, __NR_getgid, __NR_getegid]
            .map(|call| syscall!(task.host, call).expect("these calls never fail"));
    // In Linux's order. The translator fills in what describes the program when it has loaded it.
    let auxiliary = [
        (AT_MINSIGSTKSZ, ratel_task::signals::frame::largest_size(task.host.xfrm())),
        (AT_HWCAP, task.kernel.cpu.cpuid(1, 0)[3].into()),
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
    let vdso_entry = vdso.map(|image| (AT_SYSINFO_EHDR, image.0));
    let auxiliary = Vec::from_iter(vdso_entry.into_iter().chain(auxiliary));
    let contents = Contents {
        arguments: &program.arguments,
        environment: &program.environment,
        executable: &program.name,
        random: transmute!([task.host.random_word(), task.host.random_word()]),
        auxiliary: &auxiliary,
    };
    let (bytes, stack) = initial_stack::build(stack_top, &contents);
    let stack_pointer = stack.pointer;
    if task.memory().write(stack_pointer, &bytes).is_err() {
        task.host.abort(format_args!(
            "the arguments and environment do not fit on the program's stack\n\
             help: raise `ulimit -s`, or --size"
        ));
    }

    show_to_others(task, &mut program);
    let (code, data) = code_and_data(&program.elf);
    task.set_program(Program {
        path_address: task
            .translator_memory()
            .share(name_for_translator(&program.real_path), Prot::READ),
        file: program.file,
        real_path: program.real_path,
        interpreter: program.elf.interpreter,
        vdso,
        stack_top: ProgramAddress(stack_top),
        stack,
        auxiliary: Vec::new(),
        entry: program.elf.entry,
        code,
        data,
    });
    Context::starting_at(task.kernel.translator.load(task), stack_pointer)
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
fn show_to_others(task: Task, program: &mut PreparedProgram) {
    if names::are_private(task) {
        names::set(task, task.thread, &program.title);
    }
    if program.has_public_title {
        program.title.resize(program.title.len().max(16), 0);
        let _ = syscall!(task.host, __NR_prctl, PR_SET_NAME, &program.title[..]);
    }

    let [arguments, environment] = [&program.arguments, &program.environment].map(|list| {
        Vec::from_iter(list.iter().flat_map(|string| string.iter().copied().chain([0])))
    });
    let lengths = [arguments.len(), environment.len()];
    let area = task.host.area();
    // Where the host may not see the program's calls, it may not see these either.
    let is_shown = task.host.allows_diagnostics()
        && lengths[0] + lengths[1] <= area.call_buffer_size() as usize;
    if is_shown {
        area.put(area::CALL, &[arguments, environment].concat());
        task.host.call_unchecked(ocall::ShowProgram {
            fd: program.file.number(),
            arguments_length: lengths[0],
            environment_length: lengths[1],
        });
    }
}

/// Places the stack, the mappings and the heap at random, and gives the top of the stack.
fn lay_out(task: Task, name: &[u8], elf: &Elf, stack_limit: u64) -> u64 {
    let area = task.host.config.program;
    // Small enough to keep libraries within reach of the code cache.
    let spread = page_floor(area.size() / 64).min(256 * MIB);
    let random_offset = || page_floor(task.host.random_word() % spread);
    let (top, stack) = (area.end - random_offset(), Program::stack_size(task, stack_limit));
    let room = stack.max((4 * spread).min(256 * MIB)) + random_offset();

    let image_end = if elf.position_independent {
        area.start + (elf.extent.end - elf.extent.start)
    } else {
        elf.extent.end
    };
    let is_too_low = !elf.position_independent && elf.extent.start < area.start;
    if is_too_low || image_end + 4 * MIB > top - room {
        resolve::does_not_fit(task, name, elf, is_too_low);
    }

    let mut memory = task.kernel.space.lock();
    let mut prot = Prot::READ_WRITE;
    prot.set(Prot::EXEC, elf.executable_stack);
    memory.map_stack(top, stack, room, prot);
    // A PIE goes among the mappings, so its heap can start low and grow towards them.
    let heap = if elf.position_independent { area.start + spread } else { image_end };
    memory.start_heap(page_floor(heap) + random_offset());
    top
}
