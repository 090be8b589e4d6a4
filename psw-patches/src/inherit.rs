//! Collects what the first program inherits from this process.

use crate::Launch;
use crate::os::{call, relay};
use ratel_abi::messages::{FirstProcess, Settings};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;

pub fn first_process(
    launch: Launch,
    mut descriptors: Vec<RawFd>,
    descriptor_limit: RawFd,
) -> FirstProcess {
    descriptors.retain(|fd| *fd < descriptor_limit);
    let memory = rustix::system::sysinfo();
    let overcommits =
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode == b"1\n");
    let total_memory = (memory.totalram + memory.totalswap) * u64::from(memory.mem_unit);
    FirstProcess {
        program: launch.program.into_os_string().into_vec(),
        arguments: launch.arguments.into_iter().map(OsStringExt::into_vec).collect(),
        environment: call::environment(),
        descriptors,
        descriptor_limit,
        blocked_signals: relay::blocked_now(),
        ignored_signals: relay::ignored_now(),
        settings: Settings {
            commit_limit: if overcommits { u64::MAX } else { total_memory },
            trace_calls: launch.strace,
            log_directory: launch.log_directory.map(|path| path.into_os_string().into_vec()),
        },
    }
}
