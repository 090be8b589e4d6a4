//! The keys of a policy, and the checks that each value can make by itself.

use crate::config::settings_file::{Parsed, suggestion};
use bytesize::ByteSize;
use ratel_policy::network::Endpoint;
use ratel_policy::{Action, paths};
use ratel_syscalls::Errno;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::str::FromStr;
use toml::Spanned;

const LONGEST_RULE: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schema {
    #[serde(rename = "version")]
    _version: u32,
    pub default: Option<Parsed<Verb>>,
    pub syscalls: BTreeMap<Spanned<String>, Parsed<Verb>>,
    pub files: Files,
    pub network: Network,
    pub limits: Limits,
    pub process: Process,
    pub audit: Option<Audit>,
    pub receipts: Option<Receipts>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub read: Option<Vec<Parsed<Pattern>>>,
    pub write: Option<Vec<Parsed<Pattern>>>,
    pub execute: Option<Vec<Parsed<Pattern>>>,
    pub deny: Vec<Parsed<Pattern>>,
    pub action: Option<Parsed<Verb>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub connect: Option<Vec<Parsed<Place>>>,
    pub bind: Option<Vec<Parsed<Place>>>,
    pub deny: Vec<Parsed<Place>>,
    pub action: Option<Parsed<Verb>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub memory: Option<Bytes>,
    pub threads: Option<NonZeroU64>,
    pub processes: Option<NonZeroU64>,
    pub written: Option<Bytes>,
    pub cpu_time: Option<Parsed<Milliseconds>>,
    pub wall_time: Option<Parsed<Milliseconds>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Process {
    pub jail: bool,
    pub alone: bool,
    pub environment: Option<Vec<Parsed<Pattern>>>,
    pub descriptors: Option<Vec<u16>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    pub key: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipts {
    pub interval: Option<Spanned<Parsed<Milliseconds>>>,
    #[serde(default)]
    pub instructions: bool,
}

/// `None` is `deny` with the usual errno.
#[derive(Clone, Copy)]
pub struct Verb(Option<Action>);

const VERBS: [(&str, Action); 5] = [
    ("allow", Action::Allow),
    ("log", Action::Log),
    ("notify", Action::Notify),
    ("trap", Action::Trap),
    ("kill", Action::Kill),
];

impl Verb {
    pub fn or_with(self, usual: Errno) -> Action {
        self.0.unwrap_or(Action::Deny(usual.0))
    }
}

/// As a policy writes it.
pub fn verb(action: Action) -> String {
    match action {
        Action::Deny(code) => format!("deny {}", Errno(code)),
        _ => VERBS.iter().find(|(_, known)| *known == action).map_or("", |(name, _)| name).into(),
    }
}

impl FromStr for Verb {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Vec::from_iter(text.to_lowercase().split_whitespace())[..] {
            ["deny"] => Ok(Self(None)),
            ["deny", name] => match Errno::named(&name.to_uppercase()) {
                Some(Errno(code)) => Ok(Self(Some(Action::Deny(code)))),
                None => {
                    let known = Vec::from_iter((1..4096).filter_map(|code| Errno(code).name()));
                    let hint =
                        suggestion(name, &known).unwrap_or("write one such as EACCES".into());
                    Err(format!("Linux has no errno {name:?}; {hint}"))
                }
            },
            [word] if let Some((_, action)) = VERBS.iter().find(|(name, _)| *name == word) => {
                Ok(Self(Some(*action)))
            }
            _ => Err(format!(
                "{text:?} is no action: write allow, log, notify, trap, deny, deny ERRNO or kill"
            )),
        }
    }
}

pub struct Pattern(pub String);

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            _ if text.len() > LONGEST_RULE => Err("a rule has at most 4096 bytes"),
            _ if text.len() > 1 && text.ends_with('/') => Err(
                "end it in `/**` for the directory with all in it, or drop the slash for the directory alone",
            ),
            _ => paths::check(text).map(|()| Self(text.into())),
        }
    }
}

pub struct Place(pub String);

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Endpoint::Path(path) | Endpoint::Abstract(path) = text.trim().parse()? {
            (path.len() <= LONGEST_RULE).then_some(()).ok_or("a rule has at most 4096 bytes")?;
        }
        Ok(Self(text.trim().into()))
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number of bytes, or a size such as \"512M\"")]
enum Amount {
    Number(u64),
    Text(String),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Amount")]
pub struct Bytes(pub u64);

impl TryFrom<Amount> for Bytes {
    type Error = &'static str;

    fn try_from(amount: Amount) -> Result<Self, Self::Error> {
        match amount {
            Amount::Number(bytes) => Ok(Self(bytes)),
            Amount::Text(text) => text.parse(),
        }
    }
}

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_uppercase();
        // A letter alone is a power of 1024, as in `--size`.
        let unit = if text.ends_with(['K', 'M', 'G', 'T']) { "iB" } else { "" };
        (text + unit)
            .parse()
            .map(|ByteSize(bytes)| Self(bytes))
            .or(Err("write a size such as \"512M\" or \"1.5G\""))
    }
}

pub struct Milliseconds(pub u64);

impl FromStr for Milliseconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = humantime::parse_duration(&text.to_lowercase()).ok();
        let count =
            time.and_then(|time| u64::try_from(time.as_millis()).ok()).filter(|count| *count > 0);
        count.map(Self).ok_or(
            "write a time of at least 1ms with its unit, such as \"500ms\", \"30s\" or \"1h 30m\"",
        )
    }
}
