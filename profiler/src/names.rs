//! The words in a profile's tables that both the collector and the analysis rely on.

use ratel_abi::profile::fault;
use ratel_syscalls::row;

pub const PAGE_FAULT: &str = "page fault";
pub const SHARED_PAGE: &str = "shared page";
pub const CODE_WRITE: &str = "code write";
pub const CODE_CHANGE: &str = "code change";
pub const PROFILING: &str = "profiling itself";

/// In place of a module.
pub const PERF_MAP: &str = "(perf map)";

pub fn of_call(number: u64) -> &'static str {
    row(number).map_or("unknown", |row| row.name)
}

/// See [`ratel_abi::profile::Cause::reason`].
pub fn of_reason(reason: u32) -> Option<&'static str> {
    Some(match reason {
        fault::PAGE => PAGE_FAULT,
        fault::SHARED_PAGE => SHARED_PAGE,
        fault::CODE_WRITE => CODE_WRITE,
        fault::CODE_CHANGE => CODE_CHANGE,
        fault::PROFILING => PROFILING,
        _ => of_call(reason.checked_sub(1)?.into()),
    })
}
