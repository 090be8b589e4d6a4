//! Collects what the first program inherits from this process.

use super::Launch;
use crate::os::{call, descriptors, process, relay};
use crate::services::signed::PrivateFiles;
use ratel_abi::messages::{FirstProcess, Settings};
use ratel_policy::{Bundle, paths};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// Takes away what the policies do not let the program inherit. Gives the descriptors that are left.
pub fn clean(launch: &mut Launch) -> io::Result<Vec<RawFd>> {
    let own =
        [launch.debugger.as_ref(), launch.cores.helper()].map(|it| it.map(AsRawFd::as_raw_fd));
    let mut open = descriptors::open_now()?;
    open.retain(|fd| !own.contains(&Some(*fd)));
    for policy in launch.policy_options.policies().map(|policy| &policy.process) {
        launch.jail |= policy.jail;
        if let Some(kept) = &policy.descriptors {
            open.extract_if(.., |fd| !kept.contains(fd)).try_for_each(process::close)?;
        }
        if let Some(patterns) = &policy.environment {
            let own = || call::environment().into_iter().map(OsString::from_vec).collect();
            launch.environment.get_or_insert_with(own).retain(|entry| {
                let name =
                    entry.as_encoded_bytes().split(|byte| *byte == b'=').next().unwrap_or_default();
                patterns.iter().any(|pattern| paths::matches_name(pattern.as_bytes(), name))
            });
        }
    }
    Ok(open)
}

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
            base_directory: bytes(launch.image_settings.base_directory),
            private_directory: bytes(private_files.map(|it| it.path.clone()).unwrap_or_default()),
            policies: launch.policy_options.given.iter().map(Bundle::to_bytes).collect(),
            nonce: launch.policy_options.nonce,
            learns: launch.policy_options.learns,
            is_profiled: launch.profile.is_some(),
            shows_backtrace: launch.backtrace,
            only_checks_keys: launch.image_settings.only_checks_keys,
            ..Settings::default()
        },
    }
}
