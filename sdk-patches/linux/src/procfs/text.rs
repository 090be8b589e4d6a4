//! The texts under `/proc/self`, as the program should find them. Where the host's text is the
//! start, it may be anything: a part that is not understood is passed on, and decides nothing.

use alloc::{format, string::String, string::ToString, vec::Vec};
use core::ops::Range;
use ratel_mm::initial_stack::Layout;
use ratel_mm::map::{Usage, page_ceil, page_floor, size};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_task::signals::SignalSets;

/// What the runtime knows better than the host.
#[derive(Clone, Default)]
pub struct ProcessStatus {
    /// `None` if the host has it.
    pub name: Option<Vec<u8>>,
    pub usage: Usage,
    pub stack: Layout,
    pub code: Range<u64>,
    pub data: Range<u64>,
    pub threads: usize,
    pub signals: SignalSets,
    pub highest_descriptor: i32,
    /// The mode, and the number of filters.
    pub seccomp: [u64; 2],
}

impl ProcessStatus {
    fn code_bytes(&self) -> u64 {
        page_ceil(self.code.end).unwrap_or(0).saturating_sub(page_floor(self.code.start))
    }

    /// The host's kernel keeps a signal from outside for as long as it is blocked.
    fn with_held(&self, pending: u64, held_by_host: Option<u64>) -> u64 {
        pending | held_by_host.unwrap_or(0) & self.signals.blocked
    }
}

pub fn status(host: &[u8], process: &ProcessStatus) -> Vec<u8> {
    let ProcessStatus { usage, signals, .. } = process;
    let kib = |bytes: u64| format!("{:8} kB", bytes / 1024);
    let set = |signals: u64| format!("{signals:016x}");
    let code = process.code_bytes().min(usage.executable);
    replace_values(host, |key, old| {
        Some(match key {
            "Name" => {
                let name = String::from_utf8_lossy(process.name.as_ref()?);
                name.replace('\\', "\\\\").replace('\n', "\\n")
            }
            "FDSize" => {
                (process.highest_descriptor.max(63) as u64 + 1).next_power_of_two().to_string()
            }
            "VmPeak" => kib(usage.peak_mapped),
            "VmSize" => kib(usage.mapped),
            "VmHWM" => kib(usage.peak_resident),
            "VmRSS" => kib(usage.resident.total()),
            "RssAnon" => kib(usage.resident.anonymous),
            "RssFile" => kib(usage.resident.file),
            "RssShmem" => kib(usage.resident.shared),
            "VmData" => kib(usage.data),
            "VmStk" => kib(usage.stack),
            "VmExe" => kib(code),
            "VmLib" => kib(usage.executable - code),
            "Threads" => process.threads.to_string(),
            "SigPnd" => set(process.with_held(signals.pending, number(old, 16))),
            "ShdPnd" => set(process.with_held(signals.shared_pending, number(old, 16))),
            "SigBlk" => set(signals.blocked),
            "SigIgn" => set(signals.ignored),
            "VmLck" => kib(usage.locked),
            "Seccomp" if process.seccomp[0] != 0 => process.seccomp[0].to_string(),
            "Seccomp_filters" if process.seccomp[0] != 0 => process.seccomp[1].to_string(),
            "SigCgt" => set(signals.caught),
            _ => return None,
        })
    })
}

/// `position` is that of a file which is read inside. `flags` turns the host's into the program's.
pub fn descriptor_info(host: &[u8], position: Option<u64>, flags: impl Fn(u32) -> u32) -> Vec<u8> {
    replace_values(host, |key, old| match key {
        "pos" => position.map(|position| position.to_string()),
        "flags" => number(old, 8).map(|on_host| format!("0{:o}", flags(on_host as u32))),
        _ => None,
    })
}

pub fn stat(host: &[u8], process: &ProcessStatus) -> Vec<u8> {
    /// These fields have no room for real-time signals.
    const STANDARD: u64 = 0x7fff_ffff;
    // The second field is the name, in brackets, and may hold any byte.
    let Some(bracket) = host.iter().rposition(|byte| *byte == b')') else { return host.into() };
    let (head, rest) = host.split_at(bracket + 1);
    let ProcessStatus { usage, stack, signals, .. } = process;
    let own = |field, old| {
        Some(match field {
            20 => process.threads as u64,
            23 => usage.mapped,
            24 => usage.resident.total() / PAGE_SIZE,
            26 => process.code.start,
            27 => process.code.end,
            28 => stack.pointer,
            31 => process.with_held(signals.pending, number(old, 10)) & STANDARD,
            32 => signals.blocked & STANDARD,
            33 => signals.ignored & STANDARD,
            34 => signals.caught & STANDARD,
            45 => process.data.start,
            46 => process.data.end,
            47 => usage.heap_start,
            48 => stack.arguments.start,
            49 => stack.arguments.end,
            50 => stack.environment.start,
            51 => stack.environment.end,
            _ => return None,
        })
    };
    let id = head.split(|byte| *byte == b' ').next().unwrap_or_default();
    let mut text = process.name.as_ref().map_or(head.into(), |it| [id, b" (", it, b")"].concat());
    for (field, old) in (3..).zip(rest.trim_ascii().split(|byte| *byte == b' ')) {
        text.push(b' ');
        text.extend(own(field, old).map_or(Vec::from(old), |value| value.to_string().into()));
    }
    text.push(b'\n');
    text
}

pub fn statm(process: &ProcessStatus) -> Vec<u8> {
    let Usage { mapped, resident, data, stack, .. } = process.usage;
    let shared = resident.file + resident.shared;
    let [mapped, resident, shared, code, data] =
        [mapped, resident.total(), shared, process.code_bytes(), data + stack]
            .map(|b| b / PAGE_SIZE);
    format!("{mapped} {resident} {shared} {code} 0 {data} 0\n").into()
}

/// `limits` has the soft and the hard one for each resource, in the order of the rows.
pub fn limits(host: &[u8], limits: &[[u64; 2]]) -> Vec<u8> {
    const VALUES: Range<usize> = 26..68;
    let shown = |limit| if limit == u64::MAX { "unlimited".into() } else { format!("{limit}") };
    let mut text = Vec::from(host);
    for (row, limits) in text.split_mut(|byte| *byte == b'\n').skip(1).zip(limits) {
        let [soft, hard] = limits.map(shown);
        if let Some(values) = row.get_mut(VALUES) {
            values.copy_from_slice(format!("{soft:<20} {hard:<20} ").as_bytes());
        }
    }
    text
}

/// `read` gives as much of a range of the program's memory as it can.
pub fn cmdline(stack: &Layout, read: impl Fn(Range<u64>) -> Vec<u8>) -> Vec<u8> {
    let arguments = read(stack.arguments.clone());
    if arguments.len() as u64 != size(&stack.arguments) || arguments.last() == Some(&0) {
        return arguments;
    }
    // The program has set a title, which may run on over its environment.
    let start = stack.arguments.start;
    let mut title = read(start..stack.environment.end.min(start + PAGE_SIZE));
    title.truncate(title.iter().position(|byte| *byte == 0).map_or(title.len(), |end| end + 1));
    title
}

/// For a text of `key:\tvalue` lines.
fn replace_values(host: &[u8], own: impl Fn(&str, &[u8]) -> Option<String>) -> Vec<u8> {
    let replaced = |line: &[u8]| {
        let colon = line.iter().position(|byte| *byte == b':')?;
        let key = str::from_utf8(&line[..colon]).ok()?;
        Some(format!("{key}:\t{}\n", own(key, &line[colon + 1..])?))
    };
    let lines = host.split_inclusive(|byte| *byte == b'\n');
    lines.flat_map(|line| replaced(line).map_or(Vec::from(line), Vec::from)).collect()
}

fn number(text: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(text.trim_ascii()).ok()?, radix).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn process() -> ProcessStatus {
        ProcessStatus {
            usage: Usage { mapped: 3 << 20, executable: 5 * PAGE_SIZE, ..Usage::default() },
            code: 0x1ff0..0x2010,
            threads: 3,
            signals: SignalSets { pending: 1, blocked: 3 | 1 << 40, ..SignalSets::default() },
            highest_descriptor: 128,
            ..ProcessStatus::default()
        }
    }

    fn text(bytes: Vec<u8>) -> String {
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn status_keeps_what_only_the_host_knows() {
        let host = b"Name:\tVmSize: 1\nFDSize:\t65536\nVmSize:\t2149664784 kB\nVmLib:\t9 kB\n\
                     SigPnd:\t0000000000000006\nCapInh:\t00\n";
        assert_eq!(
            text(status(host, &process())),
            "Name:\tVmSize: 1\nFDSize:\t256\nVmSize:\t    3072 kB\nVmLib:\t      12 kB\n\
             SigPnd:\t0000000000000003\nCapInh:\t00\n"
        );
    }

    #[test]
    fn descriptor_info_shows_only_the_programs_flags() {
        let host = b"pos:\t0\nflags:\t02500000\nino:\t4\n";
        assert_eq!(
            descriptor_info(host, Some(9), |flags| flags & !0o400000),
            b"pos:\t9\nflags:\t02100000\nino:\t4\n"
        );
        assert_eq!(descriptor_info(host, None, |flags| flags), host);
    }

    #[test]
    fn limits_keep_their_columns() {
        let host = std::fs::read("/proc/self/limits").unwrap();
        let own = text(limits(&host, &[[7, u64::MAX], [u64::MAX - 1; 2]]));
        let rows: Vec<_> = own.lines().map(str::trim_end).collect();
        assert_eq!(
            rows[1..3],
            [
                "Max cpu time              7                    unlimited            seconds",
                "Max file size             18446744073709551614 18446744073709551614 bytes"
            ]
        );
        assert!(own.lines().skip(3).eq(text(host).lines().skip(3)));
    }

    #[test]
    fn a_title_ends_at_its_first_nul_or_with_the_environment() {
        let stack = Layout { arguments: 0..4, environment: 4..8, ..Layout::default() };
        let shown = |memory: &[u8; 9]| {
            cmdline(&stack, |range| memory[range.start as usize..range.end as usize].into())
        };
        assert_eq!(shown(b"a\0b\0c=d\0x"), b"a\0b\0");
        assert_eq!(shown(b"title\0d\0x"), b"title\0");
        assert_eq!(shown(b"one title"), b"one titl");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_name_moves_a_field_of_stat(name in "[() \n0-9a-z]{0,15}") {
            let fields: String = (4..=52).map(|field| format!(" {field}")).collect();
            let own = text(stat(format!("1 ({name}) R{fields}\n").as_bytes(), &process()));
            let rest = own.strip_prefix(&format!("1 ({name}) ")).unwrap();
            let fields: Vec<_> = rest.split(' ').collect();
            let picked = [3, 19, 20, 23, 26, 31, 32, 52].map(|field| fields[field - 3]);
            prop_assert_eq!(picked, ["R", "19", "3", "3145728", "8176", "3", "3", "52\n"]);
        }

        #[test]
        fn a_hostile_text_cannot_change_what_the_runtime_knows(
            before: Vec<u8>,
            value in "[^\n]{0,30}",
            after: Vec<u8>,
        ) {
            let lines = format!("\nThreads:{value}\nSigPnd:{value}\n");
            let host = [&before, lines.as_bytes(), &after].concat();
            let own = String::from_utf8_lossy(&status(&host, &process())).into_owned();
            let (_, rest) = own.split_once("\nThreads:\t3\nSigPnd:\t").unwrap();
            let pending = u64::from_str_radix(&rest[..16], 16).unwrap();
            prop_assert_eq!(pending & !process().signals.blocked | pending & 1, 1);
            prop_assert_eq!(limits(&host, &[[0, u64::MAX]; 16]).len(), host.len());
            let name_end = host.iter().rposition(|byte| *byte == b')').unwrap_or(host.len());
            prop_assert!(stat(&host, &process()).starts_with(&host[..name_end]));
        }
    }
}
