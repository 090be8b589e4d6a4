//! Where a path leads on this machine, and what it passes on the way.

use crate::manifest::names_of;
use std::fs;
use std::path::{Path, PathBuf};

const MOST_LINKS: usize = 40;

#[derive(Default)]
pub struct Trail {
    pub start: PathBuf,
    /// It need not exist. Neither it nor the rest lead through a link.
    pub end: PathBuf,
    pub links: Vec<PathBuf>,
    /// The directories that a `..` leaves.
    pub turns: Vec<PathBuf>,
}

impl Trail {
    /// The links of `/proc` would be this process's, so they are not followed.
    pub fn of(path: &Path, follows_last: bool) -> Self {
        let (mut trail, mut names) =
            (Self { start: path.into(), ..Self::default() }, names_of(path));
        while let Some(name) = names.pop() {
            if name == Path::new("..") {
                trail.turns.push(trail.end.clone());
                trail.end.pop();
                continue;
            }
            let next = trail.end.join(name);
            let follows = (follows_last || !names.is_empty()) && !next.starts_with("/proc");
            match fs::read_link(&next) {
                Ok(target) if follows && trail.links.len() < MOST_LINKS => {
                    names.extend(names_of(&target));
                    trail.links.push(next);
                }
                _ => trail.end = next,
            }
        }
        trail
    }
}
