//! An entry of a manifest, with absolute paths as the watched run has them.

use crate::config::manifest::pattern::Pattern;
use std::collections::BTreeSet;
use std::ops::Bound;
use std::path::{Path, PathBuf};

pub type Paths = BTreeSet<PathBuf>;

/// Whether the path is among them, or lies in one.
pub fn covers(paths: &Paths, path: &Path) -> bool {
    path.ancestors().any(|above| paths.contains(above))
}

/// Those that are the directory, or lie in it.
pub fn under<'a>(paths: &'a Paths, directory: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
    let from_there = paths.range::<Path, _>((Bound::Included(directory), Bound::Unbounded));
    from_there.take_while(move |path| path.starts_with(directory))
}

pub fn outermost(paths: &Paths) -> Paths {
    paths
        .iter()
        .filter(|path| !path.parent().is_some_and(|it| covers(paths, it)))
        .cloned()
        .collect()
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// One of a manifest's lists.
#[derive(Clone, Default)]
pub struct Entries {
    pub paths: Paths,
    pub patterns: BTreeSet<Pattern>,
}

impl Entries {
    pub fn covers(&self, path: &Path) -> bool {
        covers(&self.paths, path) || self.patterns.iter().any(|pattern| pattern.covers(path))
    }

    /// The paths, and the directories of the patterns.
    pub fn places(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths.iter().chain(self.patterns.iter().map(|pattern| &pattern.directory))
    }

    pub fn has_any_under(&self, directory: &Path) -> bool {
        under(&self.paths, directory).next().is_some()
            || self.patterns.iter().any(|pattern| pattern.directory.starts_with(directory))
    }
}
