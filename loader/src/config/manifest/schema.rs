//! The keys of a manifest, and the checks that each value can make by itself.

use super::pattern::{NamePattern, Pattern};
use crate::config::enclave_options::SharedMemory;
use crate::config::hashes;
use crate::config::settings_file::{Parsed, StringOrTable, suggestion};
use crate::config::size::Size;
use crate::config::tls_name::TlsName;
use clap::ValueEnum;
use ratel_abi::manifest::{SIGNAL_NAMES, host_ipc};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;
use toml::Spanned;

const LONGEST_KEY_NAME: usize = 64;
/// As on Linux.
const LONGEST_PATH: usize = 4095;

pub type Entries = Vec<Spanned<StringOrTable<Entry>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schema {
    #[serde(rename = "version")]
    _version: u32,
    pub program: Option<Spanned<Text>>,
    pub arguments: Vec<Word>,
    pub host_arguments: bool,
    pub directory: Option<Spanned<Text>>,
    pub environment: BTreeMap<Variable, Word>,
    pub host_environment: Vec<Variable>,
    pub signals: Vec<Parsed<Signal>>,

    pub base: Option<Spanned<Text>>,
    pub root: Option<Spanned<Text>>,
    pub container: Option<Spanned<Container>>,
    pub user: Option<Parsed<User>>,
    pub trusted: Entries,
    pub plain: Entries,
    pub encrypted: Entries,
    pub private: Entries,
    pub opened_for_writing: Vec<Spanned<Text>>,
    pub directories: Vec<Spanned<Text>>,
    pub run_plain_code: bool,
    pub code_names: Vec<Parsed<NamePattern>>,
    pub resolv_conf: Option<Spanned<Switch>>,
    pub hosts: Option<Spanned<Switch>>,
    pub hostname: bool,

    pub policy: Option<Spanned<Text>>,
    pub channels: Vec<Spanned<Channel>>,
    pub encrypt_pipes: Option<bool>,
    pub private_ports: Vec<NonZeroU16>,
    pub host_ipc: Vec<Parsed<HostIpc>>,

    pub ra_tls: Option<Spanned<Switch>>,
    pub ra_tls_names: Option<Spanned<Vec<Parsed<TlsName>>>>,
    pub key_server: Option<KeyServer>,
    pub product_id: u16,
    pub security_version: u16,
    pub debug: bool,
    pub explain_denials: Option<bool>,
    pub core_key: Option<Spanned<Text>>,

    pub sgx: Option<Spanned<u8>>,
    pub size: Option<Spanned<Parsed<Size>>>,
    pub tcs: Option<NonZeroU16>,
    pub shared_memory: Option<Parsed<SharedMemory>>,
    pub isolate: bool,
    pub aex_notify: bool,
    pub monitors: BTreeMap<String, Spanned<String>>,
    pub clients: Vec<Spanned<StringOrTable<Client>>>,
    pub translator_flags: Option<Spanned<Vec<String>>>,
}

impl Schema {
    /// An isolated program that has no use for the public window is kept out of it.
    pub fn may_map_plain_files(&self) -> bool {
        !self.isolate || !self.plain.is_empty()
    }
}

/// An argument, or a variable's value.
pub type Word = Text<{ usize::MAX }>;

/// A path.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Text<const LONGEST: usize = LONGEST_PATH>(String);

impl<const LONGEST: usize> TryFrom<String> for Text<LONGEST> {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text {
            _ if text.contains('\0') => Err("Linux allows no NUL here"),
            _ if text.len() > LONGEST => Err("Linux allows no path of more than 4095 bytes"),
            _ => Ok(Self(text)),
        }
    }
}

impl<const LONGEST: usize> Deref for Text<LONGEST> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Variable(pub String);

impl TryFrom<String> for Variable {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        match name.is_empty() || name.contains(['=', '\0']) {
            true => Err("a variable's name cannot be empty, or hold `=`"),
            false => Ok(Self(name)),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Table")]
pub struct Entry {
    /// For a pattern, its text.
    pub path: Text,
    pub pattern: Option<Pattern>,
    pub host: Option<Text>,
    pub key: Option<KeyName>,
    pub previous_key: Option<KeyName>,
    pub read_only: Option<bool>,
    pub volume: Option<KeyName>,
    pub rollback_window: Option<Parsed<Window>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    path: Option<Text>,
    pattern: Option<Text>,
    host: Option<Text>,
    key: Option<KeyName>,
    previous_key: Option<KeyName>,
    read_only: Option<bool>,
    volume: Option<KeyName>,
    rollback_window: Option<Parsed<Window>>,
}

impl TryFrom<Table> for Entry {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, Self::Error> {
        let Table { path, pattern, host, key, previous_key, read_only, volume, rollback_window } =
            table;
        let (pattern, path) = match (path, pattern) {
            (Some(path), None) => (None, path),
            (None, Some(_)) if host.is_some() => return Err("a pattern cannot have a `host`"),
            (None, Some(text)) => (Some(text.parse()?), text),
            _ => return Err("an entry has either a `path` or a `pattern`"),
        };
        Ok(Self { path, pattern, host, key, previous_key, read_only, volume, rollback_window })
    }
}

impl FromStr for Entry {
    type Err = &'static str;

    fn from_str(path: &str) -> Result<Self, Self::Err> {
        Table { path: Some(path.to_owned().try_into()?), ..Table::default() }.try_into()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    pub source: Text,
    pub digest: Parsed<crate::util::digest::Digest>,
}

/// `USER:GROUP`, with any further groups after commas.
#[derive(Clone)]
pub struct User(pub ratel_host::User);

impl FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |it: &str| it.trim().parse().ok().filter(|it| *it != u32::MAX);
        let parse = || {
            let (id, groups) = text.split_once(':')?;
            let mut groups = groups.split(',').map(number).collect::<Option<Vec<_>>>()?;
            Some(ratel_host::User { id: number(id)?, group: groups.remove(0), groups })
        };
        parse().map(Self).ok_or("write a user and a group in numbers, such as \"1000:1000\"")
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.0.id, self.0.group)?;
        self.0.groups.iter().try_for_each(|group| write!(f, ",{group}"))
    }
}

pub struct Window(pub Duration);

impl FromStr for Window {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
        let time =
            humantime::parse_duration(&text.to_lowercase()).ok().filter(|it| allowed.contains(it));
        time.map(Self).ok_or(
            "a window is a time from \"1ms\" to \"24h\", such as \"5s\"; for none, leave it out",
        )
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    pub file: Text,
    #[serde(default)]
    pub arguments: Vec<Word>,
}

impl FromStr for Client {
    type Err = &'static str;

    fn from_str(file: &str) -> Result<Self, Self::Err> {
        Ok(Self { file: file.to_owned().try_into()?, arguments: Vec::new() })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Channel {
    pub path: Text,
    pub host: Option<Text>,
    pub mrenclave: Option<Parsed<Hash>>,
    pub mrsigner: Option<Parsed<Hash>>,
    pub product_id: Option<u16>,
    #[serde(default)]
    pub min_version: u16,
}

pub struct Hash(pub [u8; 32]);

impl FromStr for Hash {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        hashes::hash(text).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a path")]
pub enum Switch {
    Usual(bool),
    Path(Text),
}

impl Switch {
    pub fn path<'a>(&'a self, usual: &'a str) -> Option<&'a str> {
        match self {
            Self::Usual(is_on) => is_on.then_some(usual),
            Self::Path(path) => Some(path),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyServer {
    pub address: Spanned<Addresses>,
    pub certificate: Spanned<Text>,
    #[serde(default)]
    pub keys: Vec<KeyName>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected \"HOST:PORT\", or a list of such addresses")]
pub enum Addresses {
    One(String),
    Several(Vec<String>),
}

impl Addresses {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(address) => std::slice::from_ref(address),
            Self::Several(all) => all,
        }
    }

    pub fn check(text: &str) -> Result<String, &'static str> {
        let is_host = |host: &str| !host.is_empty() && !host.contains([',', '/', ' ']);
        let parts = text
            .rsplit_once(':')
            .filter(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
        parts.map(|_| text.into()).ok_or("this is no address with a port")
    }
}

/// That of a key, a volume or a replica.
#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct KeyName(pub String);

impl KeyName {
    pub fn check(text: &str) -> Result<String, String> {
        Self::try_from(text.to_owned()).map(|Self(name)| name)
    }

    pub fn is_sealing(name: &str) -> bool {
        ["mrsigner", "mrenclave"].iter().any(|it| it.eq_ignore_ascii_case(name))
    }
}

impl TryFrom<String> for KeyName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match starts_well && is_plain && name.len() <= LONGEST_KEY_NAME {
            true => Ok(Self(name)),
            false => Err(format!(
                "such a name starts with a letter or a digit, goes on with those, `-`, `_` or \
                 `.`, and has at most {LONGEST_KEY_NAME} characters"
            )),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signal(pub u8);

impl Signal {
    pub fn name(self) -> String {
        SIGNAL_NAMES
            .get(usize::from(self.0) - 1)
            .map_or(self.0.to_string(), |name| name.to_string())
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
        let by_name = (1..).zip(SIGNAL_NAMES).find(|(_, known)| *known == name);
        let number = by_name.map(|(number, _)| number).or(text.parse().ok());
        number.filter(|number| (1..=64).contains(number)).map(Self).ok_or_else(|| {
            let hint = suggestion(&name, &SIGNAL_NAMES).unwrap_or_default();
            format!("{text:?} is neither a signal's name nor a number from 1 to 64; {hint}")
        })
    }
}

pub struct HostIpc {
    pub name: &'static str,
    pub bit: u8,
}

impl FromStr for HostIpc {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = host_ipc::NAMES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found
            .map(|(name, bit)| Self { name, bit })
            .ok_or("`host_ipc` lists \"message_queues\", \"semaphores\" or \"keyrings\"")
    }
}

impl FromStr for SharedMemory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        ValueEnum::from_str(text, true).or(Err("shared memory is \"private\" or \"public\""))
    }
}
