//! The words that a program has before it runs: its command, its variables and the files that it reads.

use super::history::History;
use super::plan::Plan;
use memchr::memmem::Finder;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

const LARGEST_FILE: u64 = 16 << 20;
const MOST_BYTES: u64 = 128 << 20;
/// A run may make any number of names, and each search reads all of the files.
const MOST_SEARCHES: usize = 500;

#[derive(Default)]
pub struct Contents {
    /// The command and the variables have an empty path.
    files: Vec<(PathBuf, Vec<u8>)>,
    searched: RefCell<HashMap<Vec<u8>, bool>>,
}

impl Contents {
    pub fn of(history: &History, plan: &Plan) -> Self {
        let mut paths = Vec::from_iter(history.those(|it| it.is_read && !it.is_changed));
        paths.sort_by_key(|path| !path.starts_with(&plan.directory));
        let words =
            Vec::from_iter(plan.words.iter().cloned().chain(plan.variables().into_values()));
        let (mut contents, mut room) = (Self::of_text(&words.join("\n")), MOST_BYTES);
        for path in paths.into_iter().filter(|it| !crate::util::root::is_kernels_own(it)) {
            let on_host = plan.root.on_host(&path);
            if let Some(found) = on_host
                .metadata()
                .ok()
                .filter(|it| it.is_file() && it.len() <= LARGEST_FILE.min(room))
            {
                room -= found.len();
                contents.files.extend(fs::read(on_host).map(|bytes| (path, bytes)));
            }
        }
        contents
    }

    pub fn of_text(text: &str) -> Self {
        Self { files: vec![(PathBuf::new(), text.into())], ..Self::default() }
    }

    pub fn files(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.files.iter().skip(1).map(|(path, bytes)| (path.as_path(), &bytes[..]))
    }

    /// A part of a name that is written nowhere must have been made up during the run.
    pub fn has(&self, word: &[u8]) -> bool {
        let (mut searched, finder) = (self.searched.borrow_mut(), Finder::new(word));
        let reach = if searched.len() < MOST_SEARCHES { usize::MAX } else { 1 };
        let search =
            || self.files.iter().take(reach).any(|(_, bytes)| finder.find(bytes).is_some());
        *searched.entry(word.into()).or_insert_with(search)
    }
}
