//! Reads a TOML file of Ratel's, and points at the line of each mistake.

use crate::failure::Failure;
use crate::whole_files;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use toml::Spanned;

const LARGEST_MIB: u64 = 64;
const VERSION: u32 = 1;
const LONGEST_LINE: usize = 100;
/// How alike two names must be, from 0 to 1, for one to be suggested.
const LIKENESS: f64 = 0.75;

pub struct SettingsFile {
    path: PathBuf,
    text: String,
    /// Where its keys are described.
    manual: &'static str,
}

impl SettingsFile {
    pub fn read(path: &Path, what: &str, manual: &'static str) -> Result<Self, Failure> {
        let text =
            String::from_utf8(whole_files::read_up_to(path, what, LARGEST_MIB)?).map_err(|_| {
                Failure::new(
                    format_args!("{} is not text in UTF-8", path.display()),
                    format_args!("save it in that encoding, or name {what}"),
                )
            })?;
        Ok(Self::new(path, &text, manual))
    }

    pub fn new(path: &Path, text: &str, manual: &'static str) -> Self {
        Self { path: path.into(), text: text.trim_start_matches('\u{feff}').into(), manual }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    /// Where its relative paths start.
    pub fn folder(&self) -> &Path {
        whole_files::folder_of(&self.path)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        #[derive(Deserialize)]
        struct Head {
            version: Option<Spanned<u32>>,
        }
        let head: Head = toml::from_str(&self.text).map_err(|error| self.explain(&error))?;
        if let Some(version) = head.version.filter(|version| *version.get_ref() != VERSION) {
            return Err(self.blame(
                &version,
                format_args!(
                    "this Ratel reads version {VERSION} of the file's format, not {version}"
                ),
                "use a newer Ratel; an enclave's own version is `security_version`",
            ));
        }
        toml::from_str(&self.text).map_err(|error| self.explain(&error))
    }

    pub fn blame<T>(&self, value: &Spanned<T>, what: impl Display, help: impl Display) -> Failure {
        self.blame_at(value.span().start, what, help)
    }

    /// Puts the line before a failure that a value has led to.
    pub fn locate<T>(&self, value: &Spanned<T>, failure: Failure) -> Failure {
        let (what, help) =
            failure.message.split_once("\n  help: ").unwrap_or((&failure.message, ""));
        self.blame(value, what, help)
    }

    pub fn lacks(&self, key: &str, example: &str) -> Failure {
        Failure::new(
            format_args!("{} has no `{key}`", self.path.display()),
            format_args!("add a line such as: {key} = {example}"),
        )
    }

    fn blame_at(&self, offset: usize, what: impl Display, help: impl Display) -> Failure {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(offset));
        let (number, start) = (before.matches('\n').count() + 1, before.rsplit('\n').next());
        let start = start.unwrap_or_default();
        let line = start.chars().chain(after.lines().next().unwrap_or_default().chars());
        let line = line.take(LONGEST_LINE).map(|c| if c.is_control() { ' ' } else { c });
        let (path, column, line) =
            (self.path.display(), start.chars().count() + 1, String::from_iter(line));
        Failure::new(format_args!("{path}:{number}:{column}: {what}\n  {number} | {line}"), help)
    }

    fn explain(&self, error: &toml::de::Error) -> Failure {
        let (offset, message) = (error.span().map_or(0, |span| span.start), error.message());
        let Some((unknown, known)) = message
            .strip_prefix("unknown field `")
            .and_then(|rest| rest.rsplit_once("`, expected "))
        else {
            let help = match self.text.contains('\r') && !self.text.contains('\n') {
                true => "its lines end in CR alone: convert it with mac2unix".into(),
                false => format!("{} describes each key", self.manual),
            };
            return self.blame_at(offset, message.replace("field", "key"), help);
        };
        let known = Vec::from_iter(known.split('`').skip(1).step_by(2));
        let help = suggestion(unknown, &known)
            .unwrap_or(format!("the keys here are: {}", known.join(", ")));
        self.blame_at(offset, format_args!("unknown key `{}`", unknown.escape_debug()), help)
    }
}

pub fn suggestion(unknown: &str, known: &[&str]) -> Option<String> {
    let likeness = |name: &str| strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase());
    let best = known.iter().max_by(|left, right| likeness(left).total_cmp(&likeness(right)))?;
    (likeness(best) > LIKENESS).then(|| format!("did you mean `{best}`?"))
}

/// As a string of TOML.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// A key with strings, on one line if they fit.
pub fn list(key: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let values = Vec::from_iter(values.into_iter().map(|value| quoted(value.as_ref())));
    match format!("{key} = [{}]", values.join(", ")) {
        short if short.len() <= LONGEST_LINE => short,
        _ => format!("{key} = [\n    {},\n]", values.join(",\n    ")),
    }
}

/// A value that is written as a string.
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

/// A table, or a string that stands for its main key.
pub struct Short<T>(pub T);

impl<'de, T: Deserialize<'de> + FromStr<Err: Display>> Deserialize<'de> for Short<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de> + FromStr<Err: Display>> Visitor<'de> for Either<T> {
            type Value = T;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either(PhantomData)).map(Self)
    }
}
