//! Collects what the first program inherits from this process.

use crate::Launch;
use crate::os::{call, relay};
use crate::signed::PrivateFiles;
use ratel_abi::messages::{FirstProcess, Settings};
use ratel_policy::Bundle;
use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

pub fn first_process(
    launch: Launch,
    mut descriptors: Vec<RawFd>,
    descriptor_limit: RawFd,
    private_files: Option<&PrivateFiles>,
) -> FirstProcess {
    descriptors.retain(|fd| *fd < descriptor_limit);
    let memory = rustix::system::sysinfo();
    let overcommits =
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode == b"1\n");
    let total_memory = (memory.totalram + memory.totalswap) * u64::from(memory.mem_unit);
    let bytes = |path: PathBuf| path.into_os_string().into_vec();
    let strings = |all: Vec<OsString>| all.into_iter().map(OsStringExt::into_vec).collect();
    FirstProcess {
        program: bytes(launch.program),
        arguments: strings(launch.arguments),
        environment: launch.environment.map_or_else(call::environment, strings),
        descriptors,
        descriptor_limit,
        blocked_signals: relay::blocked_now(),
        ignored_signals: relay::ignored_now(),
        settings: Settings {
            commit_limit: if overcommits { u64::MAX } else { total_memory },
            trace_calls: launch.strace,
            log_directory: launch.log_directory.map(bytes),
            base_directory: bytes(launch.surroundings.base_directory),
            private_directory: bytes(private_files.map(|it| it.path.clone()).unwrap_or_default()),
            policies: launch.orders.given.iter().map(Bundle::to_bytes).collect(),
            nonce: launch.orders.nonce,
            learns: launch.orders.learns,
            is_profiled: launch.profile.is_some(),
            shows_backtrace: launch.backtrace,
            only_checks_keys: launch.surroundings.only_checks_keys,
        },
    }
}
