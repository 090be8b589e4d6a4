//! What the kernel says of the enclaves' memory: the pages that they touch, and the EPC.

use ratel_host::profile::count_calls;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};

/// The driver's functions that load a page and that evict one. A kernel may have inlined some.
const PAGING: [&[&CStr]; 2] =
    [&[c"__sgx_encl_eldu", c"sgx_encl_eldu"], &[c"sgx_encl_ewb", c"sgx_reclaimer_write"]];

pub fn epc_bytes() -> Option<u64> {
    let nodes = fs::read_dir("/sys/devices/system/node").ok()?.flatten();
    let sizes = nodes.filter_map(|node| {
        fs::read_to_string(node.path().join("x86/sgx_total_bytes")).ok()?.trim().parse::<u64>().ok()
    });
    Some(sizes.sum()).filter(|bytes| *bytes > 0)
}

/// The bytes below `end` that the process has touched since the last call.
pub fn take_touched(pid: u32, end: u64) -> Option<u64> {
    let mut kibibytes = 0;
    for line in BufReader::new(File::open(format!("/proc/{pid}/smaps")).ok()?).split(b'\n') {
        let line = String::from_utf8_lossy(&line.ok()?).into_owned();
        if let Some(size) = line.strip_prefix("Referenced:") {
            kibibytes += size.trim().trim_end_matches(" kB").parse::<u64>().ok()?;
        } else if line
            .split_once('-')
            .is_some_and(|(start, _)| u64::from_str_radix(start, 16).is_ok_and(|it| it >= end))
        {
            break;
        }
    }
    fs::write(format!("/proc/{pid}/clear_refs"), "1").ok().map(|()| kibibytes << 10)
}

/// It needs kprobes, and the capability CAP_PERFMON.
pub struct PagingCounters {
    files: [Vec<File>; 2],
    last: [u64; 2],
}

impl PagingCounters {
    pub fn open() -> Option<Self> {
        let kind = fs::read_to_string("/sys/bus/event_source/devices/kprobe/type")
            .ok()?
            .trim()
            .parse()
            .ok()?;
        let cpus = fs::read_dir("/sys/devices/system/cpu").ok()?.flatten();
        let cpus = Vec::from_iter(
            cpus.filter_map(|it| it.file_name().to_str()?.strip_prefix("cpu")?.parse().ok()),
        );
        let on_each_cpu = |name: &&CStr| {
            Vec::from_iter(cpus.iter().filter_map(|cpu| count_calls(kind, name, *cpu).ok()))
        };
        let [loads, evictions] =
            PAGING.map(|names| names.iter().map(on_each_cpu).find(|files| !files.is_empty()));
        Some(Self { files: [loads?, evictions?], last: [0; 2] })
    }

    /// The pages that have come in and gone out since the last call.
    pub fn take(&mut self) -> [u64; 2] {
        let count = |mut file: &File| {
            let mut word = [0; 8];
            file.read_exact(&mut word).map_or(0, |()| u64::from_ne_bytes(word))
        };
        let now: [u64; 2] = self.files.each_ref().map(|files| files.iter().map(count).sum());
        let before = std::mem::replace(&mut self.last, now);
        [0, 1].map(|at| now[at].saturating_sub(before[at]))
    }
}
