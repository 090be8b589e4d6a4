//! Reads a TOML file of Ratel's, and points at the line of each mistake.

use crate::util::failure::Failure;
use crate::util::whole_files;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use toml::Spanned;
use toml_parser::lexer::TokenKind;

pub const LARGEST_MIB: u64 = 64;
// The parser takes some 100 bytes for a token and 1,000 for a table, before any key is judged.
// A million paths, one to a line, are within these limits.
const MOST_TOKENS: usize = 5_000_000;
const MOST_WORDS: usize = 1_000_000;
const MOST_TABLES: usize = 250_000;
const DEEPEST: usize = 32;
const LONGEST_VALUE_MIB: usize = 1;
/// A message may quote a value. This leaves room for any real path.
const LONGEST_MESSAGE: usize = 8192;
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
        Self::from_bytes(path, whole_files::read_up_to(path, what, LARGEST_MIB)?, what, manual)
    }

    pub fn from_bytes(
        path: &Path,
        bytes: Vec<u8>,
        what: &str,
        manual: &'static str,
    ) -> Result<Self, Failure> {
        let text = String::from_utf8(bytes).map_err(|_| {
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
        self.check_size()?;
        let head: Head = toml::from_str(&self.text).map_err(|error| self.explain(&error))?;
        if let Some(version) = head.version.filter(|version| *version.get_ref() != VERSION) {
            return Err(self.error_at(
                &version,
                format_args!(
                    "this Ratel reads version {VERSION} of the file's format, not {version}"
                ),
                "use a newer Ratel; an enclave's own version is `security_version`",
            ));
        }
        toml::from_str(&self.text).map_err(|error| self.explain(&error))
    }

    /// The lexer needs neither memory nor stack, so it can go first.
    fn check_size(&self) -> Result<(), Failure> {
        let (mut words, mut tables, mut brackets, mut dots) = (0, 0, 0usize, 0);
        for (count, token) in toml_parser::Source::new(&self.text).lex().enumerate() {
            match token.kind() {
                TokenKind::Atom => words += 1,
                TokenKind::Dot => (tables, dots) = (tables + 1, dots + 1),
                TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                    (tables, brackets) = (tables + 1, brackets + 1)
                }
                TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                    brackets = brackets.saturating_sub(1)
                }
                TokenKind::Comma | TokenKind::Newline => dots = 0,
                _ => {}
            }
            let excess = match token.span().len() {
                _ if brackets + dots > DEEPEST => format!("{DEEPEST} levels of nesting"),
                _ if words > MOST_WORDS => format!("{MOST_WORDS} numbers and keys"),
                _ if tables > MOST_TABLES => format!("{MOST_TABLES} tables and lists"),
                _ if count > MOST_TOKENS => format!("{MOST_TOKENS} values, separators and lines"),
                length
                    if length > LONGEST_VALUE_MIB << 20 && token.kind() != TokenKind::Comment =>
                {
                    format!("{LONGEST_VALUE_MIB} MiB in one value")
                }
                _ => continue,
            };
            return Err(self.error_at_offset(
                token.span().start(),
                format_args!("the file has more than {excess}"),
                format_args!(
                    "check that it is the right file, or shorten it; {} describes each key",
                    self.manual
                ),
            ));
        }
        Ok(())
    }

    pub fn error_at<T>(
        &self,
        value: &Spanned<T>,
        what: impl Display,
        help: impl Display,
    ) -> Failure {
        self.error_at_offset(value.span().start, what, help)
    }

    /// Puts the line before a failure that a value has led to.
    pub fn locate<T>(&self, value: &Spanned<T>, failure: Failure) -> Failure {
        let (what, help) =
            failure.message.split_once("\n  help: ").unwrap_or((&failure.message, ""));
        self.error_at(value, what, help)
    }

    pub fn lacks(&self, key: &str, example: &str) -> Failure {
        Failure::new(
            format_args!("{} has no `{key}`", self.path.display()),
            format_args!("add a line such as: {key} = {example}"),
        )
    }

    fn error_at_offset(&self, offset: usize, what: impl Display, help: impl Display) -> Failure {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(offset));
        let (number, start) = (before.matches('\n').count() + 1, before.rsplit('\n').next());
        let start = start.unwrap_or_default();
        let line = start.chars().chain(after.lines().next().unwrap_or_default().chars());
        let line = line.take(LONGEST_LINE).map(|c| if c.is_control() { ' ' } else { c });
        let (path, column, line) =
            (self.path.display(), start.chars().count() + 1, String::from_iter(line));
        let what = abridged(what.to_string());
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
            return self.error_at_offset(offset, message.replace("field", "key"), help);
        };
        let known = Vec::from_iter(known.split('`').skip(1).step_by(2));
        let help = suggestion(unknown, &known)
            .unwrap_or(format!("the keys here are: {}", known.join(", ")));
        self.error_at_offset(offset, format_args!("unknown key `{}`", unknown.escape_debug()), help)
    }
}

/// The cause stands before or after a value that is quoted, so the middle goes.
fn abridged(mut message: String) -> String {
    if message.len() > LONGEST_MESSAGE {
        let start = message.floor_char_boundary(LONGEST_LINE);
        let end = message.floor_char_boundary(message.len() - LONGEST_LINE);
        message.replace_range(start..end, "[...]");
    }
    message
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
pub struct StringOrTable<T>(pub T);

impl<'de, T: Deserialize<'de> + FromStr<Err: Display>> Deserialize<'de> for StringOrTable<T> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;
    use serde::de::IgnoredAny;

    fn parsed(text: &str) -> Result<IgnoredAny, Failure> {
        SettingsFile::new("f.toml".as_ref(), text, "the manual").parse()
    }

    #[test]
    fn brackets_in_strings_and_comments_do_not_nest() {
        let many = "[{.".repeat(100);
        assert!(parsed(&format!("# {many}\n'{many}' = \"\"\"\n{many}\"\"\"")).is_ok());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_repetition_exhausts_the_stack(start in "(a = )?", piece in "(\\[|\\]|\\{|\\}|a\\.|a=|,|\n|'é'){1,5}") {
            if let Err(Failure { message, .. }) = parsed(&(start + &piece.repeat(2000))) {
                prop_assert!(message.starts_with("f.toml:") && message.contains("help: "), "{message}");
            }
        }
    }
}
