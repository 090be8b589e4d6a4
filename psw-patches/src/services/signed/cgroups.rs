//! The limits of this process's cgroups, in either version of Linux's interface.

use std::fs;
use std::path::{Path, PathBuf};

const TOP: &str = "/sys/fs/cgroup";
const PERIOD: u64 = 100_000;
/// Version 1 gives nearly 2^63 if there is no limit.
const NO_LIMIT: u64 = 1 << 62;

/// The innermost comes first. In a container the inner ones may be missing, with its own at the top.
fn directories(membership: &str, controller: &str) -> Vec<PathBuf> {
    let own = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let own =
        own.filter(|(names, _)| names.is_empty() || names.split(',').any(|it| it == controller));
    let with_parents = |(names, path): (&str, &str)| {
        let path = Path::new(path.trim_start_matches('/'));
        Vec::from_iter(path.ancestors().map(|above| Path::new(TOP).join(names).join(above)))
    };
    own.flat_map(with_parents).collect()
}

/// Of the first of these files that is there, up to its first word that is no number.
fn numbers(directory: &Path, names: &[&str]) -> Vec<u64> {
    let text = names.iter().find_map(|name| fs::read_to_string(directory.join(name)).ok());
    text.unwrap_or_default().split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// As [`ratel_abi::ocall::CgroupLimits`] gives them.
pub fn limits() -> [u64; 3] {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let quota = |directory: &PathBuf| {
        let quota = numbers(directory, &["cpu.max", "cpu.cfs_quota_us"]);
        let period = quota.get(1).copied().or(numbers(directory, &["cpu.cfs_period_us"]).pop());
        quota.first()?.saturating_mul(PERIOD).checked_div(period?)
    };
    let memory = |directory: &PathBuf| {
        let used = numbers(directory, &["memory.current", "memory.usage_in_bytes"]).pop()?;
        let limit = numbers(directory, &["memory.max", "memory.limit_in_bytes"]).pop();
        Some((limit.unwrap_or(NO_LIMIT).min(NO_LIMIT), used))
    };
    let cpu = directories(&membership, "cpu").iter().filter_map(quota).min();
    let (limit, used) =
        directories(&membership, "memory").iter().filter_map(memory).min().unwrap_or_default();
    [cpu.unwrap_or(0), limit % NO_LIMIT, used]
}
