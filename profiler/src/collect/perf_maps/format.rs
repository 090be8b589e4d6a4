//! Reads a perf map as the program writes it: a line `START SIZE NAME` for each function that it
//! has generated, with both numbers in hexadecimal.

use std::ops::Range;

/// In bytes. The rest of a longer line is left out.
const LONGEST_LINE: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub code: Range<u64>,
    pub name: String,
}

/// Keeps the start of a line whose end has yet to be written.
#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// Gives the entries that these bytes complete. It passes over any other line.
    pub fn read(&mut self, bytes: &[u8]) -> Vec<Entry> {
        let mut entries = Vec::new();
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            self.0.extend(piece.iter().take(LONGEST_LINE - self.0.len()));
            if let [.., b'\r' | b'\n'] = piece {
                entries.extend(self.finish());
            }
        }
        entries
    }

    /// The last line needs no newline.
    pub fn finish(&mut self) -> Option<Entry> {
        parse(&String::from_utf8_lossy(&std::mem::take(&mut self.0)))
    }
}

fn parse(line: &str) -> Option<Entry> {
    let mut rest = line.trim_start_matches('\u{feff}').trim();
    let mut number = || {
        let (word, after) = rest.split_once([' ', '\t'])?;
        rest = after.trim_start();
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
        u64::from_str_radix(digits, 16).ok()
    };
    let (start, size) = (number()?, number().filter(|size| *size > 0)?);
    Some(Entry { code: start..start.checked_add(size)?, name: rest.into() })
}

/// The function, and its file if the name has one. The marks of a runtime and of its tiers are left
/// out, so that a function has one name however often it is compiled.
pub fn function_and_source(name: &str) -> (&str, Option<&str>) {
    const V8_TAGS: [&str; 6] =
        ["JS:", "LazyCompile:", "Function:", "InterpretedFunction:", "Script:", "Eval:"];
    if let Some((function, file)) = name.strip_prefix("py::").and_then(|it| it.split_once(':')) {
        return (function, Some(file));
    }
    let Some(rest) = V8_TAGS.iter().find_map(|tag| name.strip_prefix(tag)) else {
        return (name, None);
    };
    let rest = rest.trim_start_matches(['~', '^', '+', '*', '\'']);
    let accessor = if rest.starts_with("get ") || rest.starts_with("set ") { 4 } else { 0 };
    let space = rest[accessor..].find(' ').map(|at| at + accessor).or(rest.find(' '));
    match space.map(|at| (&rest[..at], &rest[at + 1..])) {
        Some(("", source)) => ("(anonymous)", Some(source)),
        Some((function, source)) => (function, Some(source)),
        None if rest.is_empty() => ("(anonymous)", None),
        None => (rest, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn read_in_pieces(bytes: &[u8], size: usize) -> Vec<Entry> {
        let mut reader = Reader::default();
        let entries = Vec::from_iter(bytes.chunks(size).flat_map(|piece| reader.read(piece)));
        entries.into_iter().chain(reader.finish()).collect()
    }

    #[test]
    fn each_runtimes_names_are_taken_apart() {
        for (name, function, source) in [
            ("py::Log.add:/app/a b.py", "Log.add", Some("/app/a b.py")),
            ("JS:*spin /app/a b.js:3:14", "spin", Some("/app/a b.js:3:14")),
            ("LazyCompile:~get size node:fs:1:2", "get size", Some("node:fs:1:2")),
            ("JS:^get node:fs:1:2", "get", Some("node:fs:1:2")),
            ("JS:~ /app/a.js:1:1", "(anonymous)", Some("/app/a.js:1:1")),
            ("long Spin.spin(int, long)", "long Spin.spin(int, long)", None),
        ] {
            assert_eq!(function_and_source(name), (function, source));
        }
    }

    #[test]
    fn an_endless_line_takes_little_memory_and_spoils_no_other() {
        let mut reader = Reader::default();
        assert_eq!(reader.read(b"10 8 "), []);
        (0..1000).for_each(|_| assert_eq!(reader.read(&[b'x'; 4096]), []));
        assert_eq!(reader.0.len(), LONGEST_LINE);
        let found = reader.read(b"\n20 8 next\n");
        assert_eq!(Vec::from_iter(found.into_iter().map(|it| it.code)), [0x10..0x18, 0x20..0x28]);
    }

    prop_compose! {
        fn written_entry()(
            start in 0..1u64 << 47,
            size in 1..1u64 << 20,
            name in "[!-~é]([ -~é]{0,30}[!-~é])?",
            prefix in "(0x|0x000)?",
            gap in "[ \t]{1,2}",
            before in "(\u{feff}|\n|zz 1 a\n|1 0 empty\n|1 2\r\n|ffffffffffffffff 2 a\n)?",
            end in "\n|\r\n|\r| \n",
        ) -> (Entry, String) {
            let line = format!("{before}{prefix}{start:x}{gap}{prefix}{size:X}{gap}{name}{end}");
            (Entry { code: start..start + size, name }, line)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_entry_is_found_however_the_writes_are_cut(all in prop::collection::vec(written_entry(), 0..8), size in 1..90usize, ends: bool) {
            let (entries, text): (Vec<_>, String) = all.into_iter().unzip();
            let text = if ends { &text } else { text.trim_end() };
            prop_assert_eq!(read_in_pieces(text.as_bytes(), size), entries);
        }

        #[test]
        fn rubbish_spoils_no_later_line(rubbish: Vec<u8>, (entry, line) in written_entry(), size in 1..90usize) {
            let found = read_in_pieces(&[&rubbish[..], b"\n", line.as_bytes()].concat(), size);
            prop_assert_eq!(found.last(), Some(&entry));
        }

        #[test]
        fn the_parts_of_a_name_come_from_it(name in "(py::|JS:)?[~*]?(get )?[a:é ]{0,6}") {
            let (function, source) = function_and_source(&name);
            prop_assert!(function == "(anonymous)" || name.contains(function));
            prop_assert!(name.ends_with(source.unwrap_or("")));
        }
    }
}
