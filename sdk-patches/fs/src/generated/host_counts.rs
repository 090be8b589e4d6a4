//! The files in `/proc` and `/sys` that count CPUs and memory, written afresh from the host's. The
//! host may choose the numbers, within what a machine can have. `None` is for text that Linux could
//! never give.

use alloc::{format, string::String, vec::Vec};

/// The highest `NR_CPUS` on x86-64.
const MOST_CPUS: u32 = 8192;
/// All that 52 bits of physical address reach.
const MOST_KIB: u64 = 1 << 42;
const LONGEST_VALUE: usize = 4096;

fn cpu(number: &str) -> Option<u32> {
    number.parse().ok().filter(|number| *number < MOST_CPUS)
}

fn is_word(text: &str, others: &[u8]) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
}

/// The first and last number of each range in a list such as `0-3,8`.
pub fn cpu_ranges(text: &str) -> Option<Vec<[u32; 2]>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some([cpu(first)?, cpu(last)?]).filter(|[first, last]| first <= last)
    };
    let ranges: Vec<_> = text.trim_end().split(',').map(range).collect::<Option<_>>()?;
    ranges.is_sorted_by(|left, right| left[1] < right[0]).then_some(ranges)
}

pub fn cpu_list(text: &str) -> Option<String> {
    let shown = |[first, last]: [u32; 2]| {
        if first == last { format!("{first}") } else { format!("{first}-{last}") }
    };
    Some(Vec::from_iter(cpu_ranges(text)?.into_iter().map(shown)).join(",") + "\n")
}

pub fn cpu_info(text: &str) -> Option<String> {
    let (mut checked, mut latest) = (String::new(), None);
    for line in text.lines() {
        let (name, value) = line.split_once(':').unwrap_or_default();
        if name.trim_end_matches([' ', '\t']) == "processor" {
            latest =
                Some(cpu(value.trim_start_matches(' ')).filter(|number| Some(*number) > latest)?);
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b" ()[]@+,./_-".contains(&byte);
        let is_kept =
            is_word(name, b" \t_") && value.len() <= LONGEST_VALUE && value.bytes().all(is_plain);
        if latest.is_some() && (is_kept || line.is_empty()) {
            checked.extend([line, "\n"]);
        }
    }
    latest.map(|_| checked)
}

pub fn memory_info(text: &str) -> Option<String> {
    let (mut checked, mut total) = (String::new(), None);
    for line in text.lines() {
        let (name, value) = line.split_once(':').filter(|(name, _)| is_word(name, b"()_"))?;
        let (number, unit) =
            value.strip_suffix(" kB").map_or((value, ""), |number| (number, " kB"));
        let number: u64 = number.trim_start().parse().ok()?;
        let number = match (name, total) {
            ("MemTotal", None) if (1..=MOST_KIB).contains(&number) => *total.insert(number),
            ("MemTotal", _) | (_, None) => return None,
            ("MemFree" | "MemAvailable", Some(total)) => number.min(total),
            _ => number,
        };
        checked += &format!("{:<15} {number:8}{unit}\n", [name, ":"].concat());
    }
    total.map(|_| checked)
}

/// `/proc/stat`, `/proc/loadavg` and `/proc/uptime`.
pub fn counters(text: &str) -> Option<String> {
    let is_number = |word: &str| word.split(['.', '/']).all(|part| part.parse::<u64>().is_ok());
    let is_name = |word: &str| match word.strip_prefix("cpu") {
        Some(number) => number.is_empty() || cpu(number).is_some(),
        None => is_word(word, b"_"),
    };
    let is_sound = |line: &str| {
        let mut words = line.split(' ').filter(|word| !word.is_empty());
        words.next().is_some_and(|first| is_number(first) || is_name(first)) && words.all(is_number)
    };
    (!text.is_empty() && text.lines().all(is_sound)).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    type Check = fn(&str) -> Option<String>;

    #[test]
    fn what_linux_gives_keeps_its_words() {
        for (path, check) in [
            ("/proc/cpuinfo", cpu_info as Check),
            ("/proc/meminfo", memory_info),
            ("/proc/stat", counters),
            ("/proc/loadavg", counters),
            ("/proc/uptime", counters),
            ("/sys/devices/system/cpu/possible", cpu_list),
        ] {
            let text = std::fs::read_to_string(path).unwrap();
            assert!(check(&text).unwrap().split_whitespace().eq(text.split_whitespace()), "{path}");
        }
    }

    #[test]
    fn what_no_machine_has_is_refused() {
        for list in ["", "3-1", "0-8192", "0-3,3", "-1", "0,%n"] {
            assert_eq!(cpu_list(list), None, "{list}");
        }
        for text in ["", "MemTotal: 0 kB", "MemFree: 1 kB", "MemTotal: 9 kB\nMemTotal: 9 kB"] {
            assert_eq!(memory_info(text), None, "{text}");
        }
        assert!(memory_info("MemTotal: 8 kB\nMemFree: 9 kB").unwrap().ends_with(" 8 kB\n"));
        assert_eq!(cpu_info("processor: 1\nprocessor: 1"), None);
        assert_eq!(cpu_info("processor: 0\nmodel name: %n").unwrap(), "processor: 0\n");
        assert_eq!(counters("cpu99999 1 2"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn checked_text_is_ascii_and_is_kept_whole(
            words in prop::collection::vec("\n?processor:|\n?MemTotal:|\ncpu|[0-9]{1,3}| kB|[ ,-]|.", 0..6),
        ) {
            for check in [cpu_info as Check, memory_info, counters, cpu_list] {
                if let Some(checked) = check(&words.concat()) {
                    prop_assert!(checked.is_ascii());
                    prop_assert_eq!(check(&checked), Some(checked));
                }
            }
        }
    }
}
