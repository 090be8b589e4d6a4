//! The options of DynamoRIO that a user may set. They end up in one measured string, so each value
//! is checked here: none can carry a further option.

use crate::config::size::{GIB, KIB, MIB};
use crate::util::failure::Failure;
use ratel_sgx_arch::PAGE_SIZE;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;

const DEFAULT_LOG_DIRECTORY: &str = "ratel-logs";

enum Value {
    None,
    Number(RangeInclusive<u32>),
    Size,
    StackSize,
    Text(&'static str),
}

const MASK: Value = Value::Number(0..=u32::MAX);
const COUNT: Value = Value::Number(1..=i32::MAX as u32);

#[rustfmt::skip]
const FLAGS: [(&str, Value, &str); 26] = [
    ("-cache_bb_max", Value::Size, "Limit each thread's block cache; needs -thread_private"),
    ("-cache_trace_max", Value::Size, "Limit each thread's trace cache; needs -thread_private"),
    ("-debug", Value::None, "Use DynamoRIO's debug build, which checks its assertions"),
    ("-disable_traces", Value::None, "Build no traces, even with a client or a log"),
    ("-enable_full_api", Value::None, "Undo -opt_memory"),
    ("-ignore_assert_list", Value::Text("LIST"), "Go on after these assertions: FILE:LINE;... or *"),
    ("-logdir", Value::Text("DIR"), "Where logs, dumps and profiles go [default: ratel-logs]"),
    ("-loglevel", MASK, "Log in this much detail, 1 to 5; implies -debug"),
    ("-logmask", MASK, "Log these modules only; implies -debug and, if unset, -loglevel 1"),
    ("-max_bb_instrs", COUNT, "The most instructions in a block [default: 256]"),
    ("-max_trace_bbs", Value::Number(0..=i32::MAX as u32), "The most blocks in a trace [default: 128]"),
    ("-msgbox_mask", MASK, "Wait for Enter after these kinds of message"),
    ("-multi_thread_exit", Value::None, "Let other threads run during the exit"),
    ("-opt_memory", Value::None, "Save memory with coarse units of code"),
    ("-pause_on_error", Value::None, "Wait for a debugger if DynamoRIO fails"),
    ("-prof_pcs", Value::None, "Sample the program counter, and write a profile"),
    ("-reachable_heap", Value::None, "Keep all of DynamoRIO's heap in the code cache's area"),
    ("-signal_stack_size", Value::StackSize, "DynamoRIO's signal stack [default: 32K]"),
    ("-stack_size", Value::StackSize, "DynamoRIO's stack [default: 56K]"),
    ("-stderr_mask", MASK, "Print these kinds of message: 1 info, 2 warning, 4 error, 8 critical"),
    ("-synch_at_exit", Value::None, "Stop all threads before the exit"),
    ("-syntax_intel", Value::None, "Disassemble in Intel's syntax"),
    ("-thread_private", Value::None, "Give each thread its own code caches"),
    ("-tracedump_binary", Value::None, "Write the traces in binary"),
    ("-tracedump_origins", Value::None, "Write the blocks that each trace came from"),
    ("-tracedump_text", Value::None, "Write the traces as text"),
];

/// The flags that were given, in order, with their values as DynamoRIO reads them.
#[derive(Debug, Default)]
pub struct ProfilerFlags(Vec<(&'static str, Option<String>)>);

impl ProfilerFlags {
    pub fn of(words: &[String]) -> Result<Self, Failure> {
        let (mut flags, mut words) = (Self::default(), words.iter());
        while let Some(word) = words.next() {
            flags.add(word, || words.next().map(OsString::from))?;
        }
        flags.check_conflicts().map(|()| flags)
    }

    pub fn add(
        &mut self,
        word: &str,
        next_word: impl FnOnce() -> Option<OsString>,
    ) -> Result<(), Failure> {
        let Some((name, kind, _)) = FLAGS.iter().find(|(name, ..)| *name == word) else {
            return Err(Failure::new(
                format_args!("unknown profiler flag {word}"),
                "`ratel run --help` lists them; Ratel's own options have two dashes",
            ));
        };
        let value = match kind {
            Value::None => None,
            _ => Some(kind.read(name, next_word())?),
        };
        self.0.push((name, value));
        Ok(())
    }

    /// DynamoRIO would give up on these pairs, or drop one flag, without saying which.
    pub fn check_conflicts(&self) -> Result<(), Failure> {
        let last = |wanted| self.0.iter().rposition(|(name, _)| *name == wanted);
        let pair = if self.has("-tracedump_text") && self.has("-tracedump_binary") {
            "-tracedump_text and -tracedump_binary"
        } else if self.has("-thread_private") && last("-opt_memory") > last("-enable_full_api") {
            "-thread_private and -opt_memory"
        } else {
            return Ok(());
        };
        Err(Failure::new(format_args!("{pair} exclude each other"), "choose one"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn needs_debug_build(&self) -> bool {
        ["-debug", "-loglevel", "-logmask"].iter().any(|name| self.has(name))
    }

    /// One that makes DynamoRIO tell the host about the program, or wait for it.
    pub fn leaking_flag(&self) -> Option<&'static str> {
        let starts = ["-debug", "-log", "-msgbox", "-pause", "-prof", "-stderr", "-tracedump"];
        let mut names = self.0.iter().map(|(name, _)| *name);
        names.find(|name| starts.iter().any(|start| name.starts_with(start)))
    }

    /// Whether a flag shapes or shows DynamoRIO's own blocks, traces or caches.
    pub fn studies_blocks_or_traces(&self) -> bool {
        let shaping = [
            "-cache_bb_max",
            "-cache_trace_max",
            "-max_trace_bbs",
            "-opt_memory",
            "-thread_private",
        ];
        self.log_directory().is_some() || shaping.iter().any(|name| self.has(name))
    }

    pub fn chosen_directory(&self) -> Option<&Path> {
        self.value("-logdir").map(Path::new)
    }

    /// Where DynamoRIO writes its files, if a flag makes it write any.
    pub fn log_directory(&self) -> Option<&Path> {
        let logs = self.value("-loglevel").map_or(self.has("-logmask"), |level| level != "0");
        let dumps =
            self.has("-prof_pcs") || self.0.iter().any(|(name, _)| name.starts_with("-tracedump"));
        (logs || dumps).then(|| Path::new(self.value("-logdir").unwrap_or(DEFAULT_LOG_DIRECTORY)))
    }

    /// Whether DynamoRIO must run its own exit: to write files, check its heap, or stop threads.
    pub fn act_at_exit(&self) -> bool {
        self.log_directory().is_some()
            || self.needs_debug_build()
            || self.has("-synch_at_exit")
            || self.has("-multi_thread_exit")
    }

    /// All but `-debug`, which only picks a build, and `-logdir`, which must be made absolute.
    pub fn options(&self) -> Vec<String> {
        let implied_level = self.has("-logmask") && !self.has("-loglevel");
        let given = self.0.iter().filter_map(|(name, value)| match (*name, value) {
            ("-debug" | "-logdir", _) => None,
            ("-ignore_assert_list", Some(list)) => Some(format!("{name} \"{list}\"")),
            (_, Some(value)) => Some(format!("{name} {value}")),
            (_, None) => Some(name.to_string()),
        });
        given.chain(implied_level.then(|| "-loglevel 1".into())).collect()
    }

    fn has(&self, wanted: &str) -> bool {
        self.0.iter().any(|(name, _)| *name == wanted)
    }

    fn value(&self, wanted: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| *name == wanted)?.1.as_deref()
    }
}

impl Value {
    fn read(&self, flag: &str, word: Option<OsString>) -> Result<String, Failure> {
        let failure = |what| Failure::new(what, format_args!("give {}", self.expectation()));
        let word = word.ok_or_else(|| failure(format!("{flag} needs a value")))?;
        let value = word.to_str().and_then(|text| self.normalise(text));
        value.ok_or_else(|| failure(format!("invalid value {word:?} for {flag}")))
    }

    fn normalise(&self, text: &str) -> Option<String> {
        match self {
            Value::None => None,
            Value::Number(range) => {
                let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |hex| (hex, 16));
                let number =
                    u32::from_str_radix(digits, radix).ok().filter(|n| range.contains(n))?;
                // DynamoRIO reads a decimal number as signed.
                Some(if i32::try_from(number).is_ok() {
                    number.to_string()
                } else {
                    format!("{number:#x}")
                })
            }
            Value::Size => Some(format!("{}B", size_in_bytes(text)?)),
            Value::StackSize => size_in_bytes(text)
                .filter(|bytes| *bytes >= 12 * KIB && bytes.is_multiple_of(PAGE_SIZE))
                .map(|bytes| format!("{bytes}B")),
            Value::Text(_) => can_be_quoted(text).then(|| text.to_owned()),
        }
    }

    fn expectation(&self) -> String {
        match self {
            Value::None => "nothing".into(),
            Value::Number(range) => {
                format!(
                    "a number from {} to {:#x}, in decimal or after 0x",
                    range.start(),
                    range.end()
                )
            }
            Value::Size => "a size below 4G, such as 64K or 2M".into(),
            Value::StackSize => "a multiple of 4K, at least 12K and below 4G".into(),
            Value::Text(_) => "text without double quotes or control characters".into(),
        }
    }

    fn placeholder(&self) -> &'static str {
        match self {
            Value::None => "",
            Value::Number(_) => "N",
            Value::Size | Value::StackSize => "SIZE",
            Value::Text(placeholder) => placeholder,
        }
    }
}

/// DynamoRIO's parser has no escapes: a quoted word ends at the next double quote.
pub fn can_be_quoted(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c == '"' || c.is_control())
}

/// As in DynamoRIO, a bare number counts KiB.
fn size_in_bytes(text: &str) -> Option<u64> {
    let text = text.to_ascii_uppercase();
    let (digits, unit) = [('B', 1), ('K', KIB), ('M', MIB), ('G', GIB)]
        .into_iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)))
        .unwrap_or((&text, KIB));
    digits.parse::<u64>().ok()?.checked_mul(unit).filter(|bytes| *bytes < 4 * GIB)
}

pub fn help() -> String {
    let lines = FLAGS.iter().map(|(name, value, help)| {
        format!("\n  {:<26}{help}", format!("{name} {}", value.placeholder()))
    });
    format!("Profiler flags, as DynamoRIO spells them:{}", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::cli::tests::parse_run;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    fn flags(line: &str) -> ProfilerFlags {
        parse_run(&format!("{line} ls")).unwrap().profiler
    }

    #[test]
    fn values_keep_their_meaning() {
        assert_eq!(
            flags("-stack_size 64 -cache_bb_max 2m -stderr_mask 0xc -msgbox_mask 4294967295")
                .options(),
            [
                "-stack_size 65536B",
                "-cache_bb_max 2097152B",
                "-stderr_mask 12",
                "-msgbox_mask 0xffffffff"
            ]
        );
    }

    #[test]
    fn logging_picks_the_debug_build_and_a_directory() {
        for (line, debug, directory) in [
            ("-disable_traces", false, None),
            ("-opt_memory -enable_full_api -thread_private", false, None),
            ("-logdir here", false, None),
            ("-debug", true, None),
            ("-loglevel 0", true, None),
            ("-loglevel 2", true, Some("ratel-logs")),
            ("-logmask 0x10 -logdir a -logdir b", true, Some("b")),
            ("-tracedump_origins", false, Some("ratel-logs")),
        ] {
            let flags = flags(line);
            assert_eq!(flags.needs_debug_build(), debug, "{line}");
            assert_eq!(flags.log_directory(), directory.map(Path::new), "{line}");
        }
        assert_eq!(flags("-logmask 0x10").options(), ["-logmask 16", "-loglevel 1"]);
    }

    #[test]
    fn mistakes_are_named() {
        for (line, message) in [
            ("-loglevel", "-loglevel needs a value"),
            ("-loglevel ls", "invalid value \"ls\" for -loglevel"),
            ("-max_bb_instrs 0 ls", "from 1"),
            ("-stack_size 13K ls", "a multiple of 4K"),
            ("-cache_bb_max 4G ls", "below 4G"),
            ("-tracedump_text -tracedump_binary ls", "exclude each other"),
            ("-enable_full_api -opt_memory -thread_private ls", "exclude each other"),
            ("-client_lib x ls", "unknown profiler flag -client_lib"),
        ] {
            let failure = parse_run(line).err().expect(line);
            assert!(failure.message.contains(message), "{line}: {}", failure.message);
        }
    }

    /// Splits words by the rules of DynamoRIO's `getword`.
    fn words(mut text: &str) -> Vec<&str> {
        const BLANKS: [char; 4] = [' ', '\t', '\n', '\r'];
        let mut words = Vec::new();
        while let Some(first) = text.trim_start_matches(BLANKS).chars().next() {
            text = text.trim_start_matches(BLANKS);
            let word;
            (word, text) = match first {
                '"' | '\'' | '`' => text[1..].split_once(first).unwrap_or((&text[1..], "")),
                _ => text.split_once(BLANKS).unwrap_or((text, "")),
            };
            words.push(word);
        }
        words
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_stays_one_word(value in "(0x)?[0-9]{0,2}[kM]?([ \t\n\"'`;]{1,2}(-client_lib)?){0,2}") {
            for (name, kind, _) in &FLAGS {
                let mut flags = ProfilerFlags::default();
                if flags.add(name, || Some(value.clone().into())).is_ok() {
                    for option in flags.options() {
                        let expected = if matches!(kind, Value::None) { 1 } else { 2 };
                        prop_assert_eq!(words(&option).len(), expected, "{}", option);
                    }
                }
            }
        }
    }
}
