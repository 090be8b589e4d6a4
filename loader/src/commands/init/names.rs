//! What a file's name tells: whether it holds code, which file it belongs to, and which of its parts
//! will differ in another run.

use super::contents::Contents;
use crate::config::manifest::pattern::escape;
use regex::bytes::Regex;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

/// Each language's endings, for the modules that a program may load only later.
pub const LANGUAGES: [&[&str]; 7] =
    [&["py"], &["js", "cjs", "mjs"], &["class"], &["rb"], &["pm"], &["php"], &["lua"]];
const OTHER_CODE: [&str; 9] = ["pyc", "pth", "so", "node", "jar", "sh", "bash", "pl", "wasm"];
pub const SQLITE_ENDINGS: [&str; 3] = ["-journal", "-shm", "-wal"];
const LOCK_ENDINGS: [&str; 2] = [".lock", ".lck"];

const UUID: &str = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
static WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{UUID}|[0-9A-Za-z_]+")));
static NUMBERS: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!("{UUID}|[0-9a-f]{{12,}}|[0-9]+")));

// How many random characters `mkstemp`, Python's `tempfile` and `mktemp` put in a name.
const OF_MKSTEMP: usize = 6;
const OF_PYTHON: usize = 8;
const OF_MKTEMP: usize = 10;

pub fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?-u){text}")).expect("it is well formed")
}

pub fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

pub fn is_code(path: &Path) -> bool {
    let mut endings = LANGUAGES.into_iter().flatten().chain(&OTHER_CODE);
    endings.any(|it| path.extension() == Some(OsStr::new(it)))
        || path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so."))
}

pub fn is_for_scratch(name: &[u8]) -> bool {
    static SCRATCH: LazyLock<Regex> = LazyLock::new(|| pattern("(?i)tmp|temp($|[^l])|scratch"));
    SCRATCH.is_match(name)
}

/// The patterns of all the names from which the language of this file loads code.
pub fn of_the_language(path: &Path) -> impl Iterator<Item = String> {
    const LOADED: [&[&str]; 8] = [
        &["py", "pyc"],
        &["js", "cjs", "mjs"],
        &["class", "jar"],
        &["rb"],
        &["pm", "pl"],
        &["php"],
        &["lua"],
        &["sh", "bash"],
    ];
    let is_its =
        |endings: &&[&str]| endings.iter().any(|it| path.extension() == Some(OsStr::new(it)));
    LOADED.into_iter().find(is_its).into_iter().flatten().map(|ending| format!("*.{ending}"))
}

/// Whether `name` is that of a journal or a lock for the file called `owner`.
pub fn is_journal_or_lock(name: &[u8], owner: &[u8]) -> bool {
    let stem = Path::new(OsStr::from_bytes(owner)).file_stem().unwrap_or_default().as_bytes();
    let before = |ending: &&str| name.strip_suffix(ending.as_bytes());
    let is_locks = |rest: &[u8]| {
        [owner, stem].iter().any(|it| rest == *it || rest.strip_prefix(b".") == Some(it))
    };
    SQLITE_ENDINGS.iter().filter_map(before).any(|rest| rest == owner)
        || LOCK_ENDINGS.iter().filter_map(before).any(is_locks)
}

/// The same, or for a temporary file that is named after it, as `.notes.txt.swp` is.
pub fn belongs_to(name: &[u8], owner: &[u8]) -> bool {
    let rest = [name, name.strip_prefix(b".").unwrap_or(name)]
        .into_iter()
        .find_map(|it| it.strip_prefix(owner));
    rest.is_some_and(|rest| rest.first().is_some_and(|next| b".-~".contains(next)))
        || is_journal_or_lock(name, owner)
}

/// The pattern in which `vary` has replaced those matches that it has an answer for.
fn rewrite(name: &[u8], parts: &Regex, vary: impl Fn(&[u8], bool) -> Option<Vec<u8>>) -> Vec<u8> {
    let (mut pattern, mut done) = (Vec::new(), 0);
    for part in parts.find_iter(name) {
        if let Some(wildcards) = vary(part.as_bytes(), part.start() > 0) {
            pattern.extend([escape(&name[done..part.start()]), wildcards].concat());
            done = part.end();
        }
    }
    [pattern, escape(&name[done..])].concat()
}

fn any_like(part: &[u8]) -> Vec<u8> {
    match part.iter().all(u8::is_ascii_digit) {
        true => b"#".into(),
        false => part.iter().map(|byte| if *byte == b'-' { b'-' } else { b'?' }).collect(),
    }
}

/// With a wildcard for each number, hash and UUID.
pub fn with_any_numbers(name: &[u8]) -> Vec<u8> {
    rewrite(name, &NUMBERS, |part, _| Some(any_like(part)))
}

/// Whether a name that lasts holds a date, a process's id or a hash, and is not just the program's word.
pub fn is_numbered(name: &[u8], contents: &Contents) -> bool {
    NUMBERS.find_iter(name).any(|part| part.len() >= 4) && !contents.has(name)
}

/// The pattern for a file that lasts no longer than the run.
pub fn of_temporary(name: &[u8], contents: &Contents) -> Vec<u8> {
    if name.iter().any(u8::is_ascii_alphabetic) && contents.has(name) {
        return escape(name);
    }
    rewrite(name, &WORDS, |word, follows_separator| {
        let digits = word.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let stem = &word[..word.len() - digits];
        let is_known = |text: &[u8]| {
            text.len() < OF_MKSTEMP && !text.iter().any(u8::is_ascii_digit)
                || contents.has(text)
                || text.contains(&b'_')
                    && text
                        .split(|it| *it == b'_')
                        .all(|it| it.is_empty() || it.len() >= 3 && contents.has(it))
        };
        let looks_random = |text: &[u8]| text.len() >= OF_MKSTEMP && !contents.has(stem);
        if word.contains(&b'-') || stem.is_empty() {
            Some(any_like(word))
        } else if word.len() < OF_MKSTEMP
            || is_known(stem) && (digits == 0 || stem.len() >= 3 && !looks_random(word))
        {
            Some(with_any_numbers(word))
        } else {
            let kept = word.len() - random_length(word, follows_separator);
            Some([&word[..kept], &vec![b'?'; word.len() - kept]].concat())
        }
    })
}

/// How much of the end of a word is random.
fn random_length(word: &[u8], follows_separator: bool) -> usize {
    let hexadecimal = word.iter().rev().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let from_first_odd =
        word.iter().skip_while(|byte| byte.is_ascii_lowercase() || **byte == b'_').count();
    let length = match word.iter().rev().take(OF_PYTHON).any(u8::is_ascii_uppercase) {
        _ if follows_separator && word.len() <= OF_MKTEMP => word.len(),
        _ if hexadecimal > OF_MKTEMP => hexadecimal,
        true => from_first_odd.max(OF_MKSTEMP),
        false => OF_PYTHON,
    };
    length.min(word.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;
    use ratel_catalog::pattern::matches;

    fn of(name: &str) -> Vec<u8> {
        of_temporary(name.as_bytes(), &Contents::of_text("tmp sed job_ workspace status.json .tmp"))
    }

    #[test]
    fn only_what_the_program_made_up_is_a_wildcard() {
        for (name, pattern) in [
            ("workspace", "workspace"),
            ("status.tmp", "status.tmp"),
            ("status.json.4711.tmp", "status.json.#.tmp"),
            ("tmpx_1yz9ab.csv", "tmp????????.csv"),
            ("tmp.aBcD3fGh1j", "tmp.??????????"),
            ("sedq8Xz0P", "sed??????"),
            ("job_5577006791947779410", "job_#"),
            ("a*b", r"a\*b"),
        ] {
            assert_eq!(String::from_utf8(of(name)).unwrap(), pattern);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_name_matches_its_own_patterns_and_no_module_does(name in "[ -.0-~]{1,20}") {
            for pattern in [of(&name), with_any_numbers(name.as_bytes())] {
                prop_assert!(matches(&pattern, name.as_bytes()));
                prop_assert!(name.ends_with(".py") || !matches(&pattern, b"json.py"));
            }
        }

        #[test]
        fn one_temporary_name_stands_for_the_next(
            prefix in "tmp|job_|job-", names in prop::array::uniform2("[a-z0-9_]{8}"),
        ) {
            prop_assert!(matches(&of(&(prefix.clone() + &names[0])), (prefix + &names[1]).as_bytes()));
        }
    }
}
