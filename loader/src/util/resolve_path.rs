//! Where a path leads, and what it passes on the way.

use std::io;
use std::path::{Component, Path, PathBuf};

pub const MOST_LINKS: usize = 40;

#[derive(Default)]
pub struct PathResolution {
    pub start: PathBuf,
    /// It need not exist. Neither it nor the rest lead through a link.
    pub end: PathBuf,
    pub links: Vec<PathBuf>,
    /// The directories that a `..` leaves.
    pub left_by_dotdot: Vec<PathBuf>,
}

/// Last first, with `..` as a name and `/` for the root.
pub fn names_of(path: &Path) -> Vec<PathBuf> {
    let names = path.components().rev().filter(|name| *name != Component::CurDir);
    names.map(|name| name.as_os_str().into()).collect()
}

/// As a relative path, which is empty if they are the same. Neither may lead through a link.
pub fn relative_path(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(left, right)| left == right).count();
    from.iter().skip(shared).map(|_| "..".as_ref()).chain(to.iter().skip(shared)).collect()
}

impl PathResolution {
    /// The links of `/proc` would be this process's, so they are not followed.
    pub fn of(
        path: &Path,
        follows_last: bool,
        read_link: impl Fn(&Path) -> io::Result<PathBuf>,
    ) -> Self {
        let (mut resolved, mut names) =
            (Self { start: path.into(), ..Self::default() }, names_of(path));
        while let Some(name) = names.pop() {
            if name == Path::new("..") {
                resolved.left_by_dotdot.push(resolved.end.clone());
                resolved.end.pop();
                continue;
            }
            let next = resolved.end.join(name);
            let follows = (follows_last || !names.is_empty()) && !next.starts_with("/proc");
            match read_link(&next) {
                Ok(target) if follows && resolved.links.len() < MOST_LINKS => {
                    names.extend(names_of(&target));
                    resolved.links.push(next);
                }
                _ => resolved.end = next,
            }
        }
        resolved
    }
}
