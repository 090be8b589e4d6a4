//! What a signed image shows of the machine: the host's counts of CPUs and memory, checked, and one
//! cgroup at the root, with the limits of those that the host has put the run in.

use super::host_counts;
use alloc::{format, string::String, vec, vec::Vec};
use linux_raw_sys::general::{__NR_read, DT_DIR, O_RDONLY};
use ratel_abi::ocall::CgroupLimits;
use ratel_catalog::MachineFile;
use ratel_platform::{Host, HostFd, shown, syscall};
use ratel_syscalls::Errno;
use ratel_vfs::directory::Entry;

pub const CPU_DIRECTORY: &[u8] = b"/sys/devices/system/cpu";
/// `/proc/cpuinfo` has up to 4 KiB for each CPU.
const LARGEST_FILE: usize = 8 << 20;

const MOUNTS: &str = "ratel / ratel rw 0 0\nproc /proc proc rw 0 0\n\
    cgroup2 /sys/fs/cgroup cgroup2 ro 0 0\n";
const MOUNT_INFO: &str = "1 1 4095:0 / / rw - ratel ratel rw\n2 1 0:2 / /proc rw - proc proc rw\n\
    3 1 0:3 / /sys/fs/cgroup ro - cgroup2 cgroup2 ro\n";
/// A JVM ignores its limits unless all of these are there.
const CGROUPS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled\ncpuset\t0\t1\t1\n\
    cpu\t0\t1\t1\ncpuacct\t0\t1\t1\nblkio\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n";

/// Up to `most` bytes.
pub fn read_from_host(host: &'static Host, path: &[u8], most: usize) -> Result<Vec<u8>, Errno> {
    let file = HostFd::open(host, path, O_RDONLY, 0)?;
    let (mut text, mut buffer) = (Vec::new(), vec![0; 16 << 10]);
    loop {
        let wanted = buffer.len().min(most - text.len()) as u64;
        match syscall!(host, __NR_read, file.number(), &mut buffer[..], wanted)? {
            0 => return Ok(text),
            length => text.extend(&buffer[..length as usize]),
        }
    }
}

fn checked<T>(host: &'static Host, path: &[u8], check: fn(&str) -> Option<T>) -> Result<T, Errno> {
    let text = read_from_host(host, path, LARGEST_FILE)?;
    let checked = check(&String::from_utf8_lossy(&text));
    Ok(checked.unwrap_or_else(|| host.lied(format_args!("the contents of {}", shown(path)))))
}

/// `None` if there is no limit. `least` is the lowest that Linux allows.
fn cgroup_limit(host: &'static Host, index: usize, least: u64) -> Option<u64> {
    let limit = host.fetch(CgroupLimits {}).ok()?.1[index];
    (limit != 0).then(|| limit.clamp(least, i64::MAX as u64))
}

pub fn contents(host: &'static Host, file: MachineFile, path: &[u8]) -> Result<Vec<u8>, Errno> {
    let shown = |limit: Option<u64>| limit.map_or("max".into(), |limit| format!("{limit}"));
    let text: String = match file {
        MachineFile::CpuInfo => checked(host, path, host_counts::cpu_info)?,
        MachineFile::MemoryInfo => checked(host, path, host_counts::memory_info)?,
        MachineFile::CpuList => checked(host, path, host_counts::cpu_list)?,
        MachineFile::Counters => checked(host, path, host_counts::counters)?,
        MachineFile::FileSystems => "nodev\tproc\nnodev\tcgroup2\n\tratel\n".into(),
        MachineFile::Mounts => MOUNTS.into(),
        MachineFile::MountInfo => MOUNT_INFO.into(),
        MachineFile::OwnCgroup => "0::/\n".into(),
        MachineFile::Cgroups => CGROUPS.into(),
        MachineFile::Controllers => "cpuset cpu io memory pids\n".into(),
        MachineFile::CpuMax => shown(cgroup_limit(host, 0, 1000)) + " 100000\n",
        MachineFile::MemoryMax => shown(cgroup_limit(host, 1, 4096)) + "\n",
        MachineFile::MemoryHigh => "max\n".into(),
        MachineFile::MemoryCurrent => format!("{}\n", cgroup_limit(host, 2, 0).unwrap_or(0)),
    };
    Ok(text.into())
}

/// Before version 2.34, the C library counts these.
pub fn cpu_entries(host: &'static Host) -> Vec<Entry> {
    let ranges = checked(host, &[CPU_DIRECTORY, b"/present"].concat(), host_counts::cpu_ranges);
    let numbers = ranges.into_iter().flatten().flat_map(|[first, last]| first..=last);
    numbers.map(|it| Entry { name: format!("cpu{it}").into(), inode: 1, kind: DT_DIR }).collect()
}
