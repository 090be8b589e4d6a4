//! Which entries of a manifest a run needs. The enclave serves much from its catalog without a call
//! to the host, so a debug enclave tells of each inode of the catalog that it comes to.

use ratel_host::policy::real_on_host;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// A line of the manifest's `trusted`, `plain` or `encrypted`.
pub struct Entry {
    pub key: String,
    /// As it is written.
    pub path: String,
    pub on_host: PathBuf,
    /// In the catalog, where the path ends.
    pub inode: Option<u64>,
    /// The inodes of the directories and links that it brings into the catalog.
    pub way: Vec<u64>,
}

#[derive(Default)]
pub struct Entries {
    all: Vec<Entry>,
    /// The inodes that the catalog has whatever its entries are.
    given: Vec<u64>,
    /// Places in `all`, of those that the host has not seen in use.
    by_host_path: HashMap<PathBuf, Vec<usize>>,
    seen_by_host: HashSet<usize>,
    reached: HashSet<u64>,
}

impl Entries {
    pub fn new(all: Vec<Entry>, given: Vec<u64>) -> Self {
        let mut by_host_path = HashMap::<_, Vec<_>>::new();
        for (index, entry) in all.iter().enumerate() {
            by_host_path.entry(real_on_host(&entry.on_host)).or_default().push(index);
        }
        Self { all, given, by_host_path, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn use_on_host(&mut self, real: &Path) {
        let above = real.ancestors().filter_map(|it| self.by_host_path.remove(it));
        self.seen_by_host.extend(above.flatten());
    }

    pub(super) fn use_inode(&mut self, inode: u64) {
        self.reached.insert(inode);
    }

    /// Each with whether it is needed. Trusted ones are left out unless the enclave has told of all
    /// that it used.
    pub(super) fn judge(&self, has_lost_events: bool) -> impl Iterator<Item = (&Entry, bool)> {
        let is_used = |(index, entry): (usize, &Entry)| {
            self.seen_by_host.contains(&index)
                || entry.inode.is_some_and(|inode| self.reached.contains(&inode))
        };
        let mut needed = Vec::from_iter(self.all.iter().enumerate().map(is_used));
        let ways = self.all.iter().zip(&needed).filter(|it| *it.1).flat_map(|it| &it.0.way);
        let mut kept = HashSet::<_>::from_iter(ways.chain(&self.given));
        // A link or a directory that the run went through goes with the last entry that brings it.
        for (entry, is_needed) in self.all.iter().zip(&mut needed) {
            if entry.way.iter().any(|it| self.reached.contains(it) && !kept.contains(it)) {
                *is_needed = true;
                kept.extend(&entry.way);
            }
        }
        let knows_all = !self.reached.is_empty() && !has_lost_events;
        let is_judged = move |it: &Entry| it.key != "trusted" || knows_all && it.inode.is_some();
        self.all.iter().zip(needed).filter(move |(entry, _)| is_judged(entry))
    }
}
