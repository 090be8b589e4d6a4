//! Recognises the files under `/proc` that describe this process, where the host would show Ratel.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnFile {
    Maps,
    Executable,
}

/// `is_own` says whether a number is the id of this process or of one of its threads.
pub fn own_file(path: &[u8], is_own: impl Fn(i32) -> bool) -> Option<OwnFile> {
    let rest = path.strip_prefix(b"/")?;
    let mut names = rest.split(|byte| *byte == b'/').filter(|name| !matches!(name, [] | [b'.']));
    let own_number =
        |name: &[u8]| str::from_utf8(name).ok().and_then(|n| n.parse().ok()).is_some_and(&is_own);
    names.next().filter(|name| *name == b"proc")?;
    names.next().filter(|name| matches!(*name, b"self" | b"thread-self") || own_number(name))?;
    let mut name = names.next()?;
    if name == b"task" {
        names.next().filter(|name| own_number(name))?;
        name = names.next()?;
    }
    let file = match name {
        b"maps" => OwnFile::Maps,
        b"exe" => OwnFile::Executable,
        _ => return None,
    };
    names.next().is_none().then_some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_process_is_recognised() {
        let file = |path: &str| own_file(path.as_bytes(), |id| id == 42);
        for path in ["/proc/self/maps", "//proc/./42/maps", "/proc/self/task/42/maps"] {
            assert_eq!(file(path), Some(OwnFile::Maps), "{path}");
        }
        assert_eq!(file("/proc/thread-self/exe"), Some(OwnFile::Executable));
        for path in ["/proc/43/maps", "proc/self/maps", "/proc/self/maps/x", "/proc/self", ""] {
            assert_eq!(file(path), None, "{path}");
        }
    }
}
