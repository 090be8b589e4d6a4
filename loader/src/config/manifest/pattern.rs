//! A manifest's patterns as text: a directory, and a [pattern](ratel_catalog::pattern) of the names in
//! it. `\xNN` stands for that byte, since a name need not be UTF-8.

use ratel_catalog::pattern::{SPECIAL, matches};
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// Empty for the working directory.
    pub directory: PathBuf,
    pub names: Vec<u8>,
}

/// The pattern that matches only these bytes.
pub fn escape(bytes: &[u8]) -> Vec<u8> {
    let escaped = |byte: &u8| SPECIAL.contains(byte).then_some(b'\\').into_iter().chain([*byte]);
    bytes.iter().flat_map(escaped).collect()
}

/// `None` if the pattern has a wildcard.
fn unescape(pattern: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut bytes) = (pattern.iter(), Vec::new());
    while let Some(byte) = rest.next() {
        bytes.push(match byte {
            b'\\' => *rest.next()?,
            _ if SPECIAL.contains(byte) => return None,
            _ => *byte,
        });
    }
    Some(bytes)
}

impl Pattern {
    pub fn exactly(path: &Path) -> Self {
        let names = escape(path.file_name().unwrap_or_default().as_bytes());
        Self { directory: path.parent().unwrap_or(path).into(), names }
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        matches(&self.names, name.as_bytes())
    }

    /// Whether the path, or a directory that it lies in, matches.
    pub fn covers(&self, path: &Path) -> bool {
        let name = path.strip_prefix(&self.directory).ok().and_then(|rest| rest.iter().next());
        name.is_some_and(|name| self.matches(name))
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const ESCAPES: &str = r"in a pattern, a backslash comes before *, ?, #, \ or xNN";
        let (mut rest, mut pattern) = (text.as_bytes(), Vec::new());
        while let Some(byte) = rest.split_off_first() {
            let literal = match (byte, rest.first()) {
                (b'\\', Some(b'x')) => {
                    rest.split_off(..3).and_then(|it| hex::decode(&it[1..]).ok())
                }
                (b'\\', Some(next)) if SPECIAL.contains(next) => rest.split_off(..1).map(Vec::from),
                (b'\\', _) => None,
                _ => {
                    pattern.push(*byte);
                    continue;
                }
            };
            pattern.extend(escape(&literal.filter(|it| it[0] != 0).ok_or(ESCAPES)?));
        }
        let names =
            pattern.split_off(pattern.iter().rposition(|it| *it == b'/').map_or(0, |at| at + 1));
        let directory =
            unescape(&pattern).ok_or("only the last name of a pattern may have *, ? or #")?;
        if matches!(&names[..], b"" | b"." | b"..") {
            return Err("a pattern ends in the names that it matches");
        }
        Ok(Self {
            directory: Path::new(&OsString::from_vec(directory)).components().collect(),
            names,
        })
    }
}

/// One that holds in any directory.
pub struct NamePattern(pub Vec<u8>);

impl FromStr for NamePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('/') {
            return Err("this pattern is for a name in any directory, so it has no slash");
        }
        text.parse().map(|Pattern { names, .. }| Self(names))
    }
}

impl Display for Pattern {
    fn fmt(&self, text: &mut fmt::Formatter) -> fmt::Result {
        let directory = escape(self.directory.join("").as_os_str().as_bytes());
        for chunk in [&directory[..], &self.names].concat().utf8_chunks() {
            text.write_str(chunk.valid())?;
            for byte in chunk.invalid() {
                write!(text, "\\x{byte:02x}")?;
            }
        }
        Ok(())
    }
}
