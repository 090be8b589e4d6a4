//! `--monitor NAME=MODE`.

use ratel_abi::config::flags;
use std::str::FromStr;

/// Each monitor's name, and its bits for `log` and for `off`.
const MONITORS: [(&str, u32, u32); 2] = [
    ("wrpkru", flags::WRPKRU_LOG, flags::WRPKRU_OFF),
    ("exit-target", flags::EXIT_TARGET_LOG, flags::EXIT_TARGET_OFF),
];

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    cleared: u32,
    set: u32,
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, mode) = text.split_once('=').unwrap_or((text, ""));
        let monitor = MONITORS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name));
        let (_, log, off) = monitor.ok_or("the monitors are `wrpkru` and `exit-target`")?;
        let set = match mode.to_ascii_lowercase().as_str() {
            "stop" => 0,
            "log" => *log,
            "off" => *off,
            _ => return Err(format!("write `{name}=stop`, `{name}=log` or `{name}=off`")),
        };
        Ok(Self { cleared: log | off, set })
    }
}

/// The configuration's bits. The last choice for a monitor counts.
pub fn flags(choices: &[Choice]) -> u32 {
    choices.iter().fold(0, |flags, choice| flags & !choice.cleared | choice.set)
}

/// Each monitor's name and mode.
pub fn modes(choices: &[Choice]) -> [(&'static str, &'static str); 2] {
    let bits = flags(choices);
    MONITORS.map(|(name, log, off)| match (bits & log, bits & off) {
        (0, 0) => (name, "stop"),
        (_, 0) => (name, "log"),
        _ => (name, "off"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::cli::tests::parse_run;

    #[test]
    fn the_last_choice_for_each_monitor_counts() {
        let line = "--monitor wrpkru=off --monitor Exit-Target=LOG --monitor wrpkru=stop ls";
        assert_eq!(flags(&parse_run(line).unwrap().choices.monitor), flags::EXIT_TARGET_LOG);
    }

    #[test]
    fn a_mistake_gets_the_choices() {
        for (choice, help) in [("pkru=off", "`exit-target`"), ("wrpkru", "`wrpkru=log`")] {
            let failure = parse_run(&format!("--monitor {choice} ls")).err().expect(choice);
            assert!(failure.message.contains(help), "{}", failure.message);
        }
    }
}
