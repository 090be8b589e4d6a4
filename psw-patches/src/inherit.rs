//! Collects what the program inherits from this process.

use crate::Launch;
use crate::os::{call, relay};
use ratel_abi::messages::Start;
use rustix::process::{self, Resource};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;

pub fn start_message(
    launch: Launch,
    mut descriptors: Vec<RawFd>,
    descriptor_limit: RawFd,
) -> Start {
    descriptors.retain(|fd| *fd < descriptor_limit);
    let memory = rustix::system::sysinfo();
    let overcommits =
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode == b"1\n");
    let total_memory = (memory.totalram + memory.totalswap) * u64::from(memory.mem_unit);
    Start {
        program: launch.program.into_os_string().into_vec(),
        arguments: launch.arguments.into_iter().map(OsStringExt::into_vec).collect(),
        environment: call::environment(),
        descriptors,
        descriptor_limit,
        pid: process::getpid().as_raw_pid(),
        ids: [
            process::getuid().as_raw(),
            process::geteuid().as_raw(),
            process::getgid().as_raw(),
            process::getegid().as_raw(),
        ],
        blocked_signals: relay::blocked_now(),
        ignored_signals: relay::ignored_now(),
        stack_limit: process::getrlimit(Resource::Stack).current.unwrap_or(u64::MAX),
        commit_limit: if overcommits { u64::MAX } else { total_memory },
        trace_calls: launch.strace,
        log_directory: launch.log_directory.map(|path| path.into_os_string().into_vec()),
    }
}
