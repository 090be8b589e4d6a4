//! DynamoRIO's core library, patched to run inside an enclave. See `docs/internals/translator.md`.
#![no_std]
#![forbid(unsafe_code)]

/// The stripped `libdynamorio.so`, with assertions and logging. The loader embeds the release build.
pub static DEBUG: &[u8] = include_bytes!(env!("DYNAMORIO_DEBUG"));

pub const VERSION: &str = env!("DYNAMORIO_VERSION");

/// The options of every run. They go after `-code_api`, which overwrites other options, and
/// before the user's. The loader adds `-client_lib`, `-vm_base`, `-vm_size` and `-vmheap_size`.
pub const BASE_OPTIONS: &str = concat!(
    // Every call leaves the code cache, so no SYSCALL is copied into it.
    "-no_ignore_syscalls",
    // No module runs untranslated.
    " -no_native_exec",
    // The runtime owns the break, the descriptors and execve, and refuses rseq.
    " -no_emulate_brk -steal_fds 0 -no_follow_children -disable_rseq",
    " -no_dup_stdin_on_close -no_dup_stdout_on_close -no_dup_stderr_on_close",
    // The code cache lies where the loader says.
    " -no_vm_base_near_app -vm_max_offset 0x0",
    // The translator's own pages are never narrowed, so a guard would only waste one.
    " -no_guard_pages -heap_commit_increment 64K -cache_commit_increment 64K",
    // Going back from checked writes to write protection races with a JIT's other threads.
    " -sandbox2ro_threshold 0",
    // Checking is for good, so a page must be written often before it takes over from protection.
    " -ro2sandbox_threshold 100",
    // Critical messages and errors only, in the debug build too.
    " -stderr_mask 0xc -no_privload_register_gdb",
);

/// With runs, DynamoRIO's own fragments are few, and never hot.
pub const RUN_OPTIONS: &str = "-disable_traces -cache_commit_increment 16K";
