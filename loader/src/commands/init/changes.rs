//! The entries for what the watched run changed. What lasts is plain, by name. What does not is
//! private, unless it belongs to a plain file.

use super::contents::Contents;
use super::entry::{Entries, Paths, covers, outermost, parent, under};
use super::history::History;
use super::names::{self, SQLITE_ENDINGS, name_of};
use super::plan::Plan;
use crate::config::manifest::pattern::{Pattern, escape};
use crate::image::manifest::bytecode;
use crate::util::file_kinds::is_sqlite_database;
use crate::util::root::{is_common, is_kernels_own};
use ratel_catalog::pattern::narrowness;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};
use walkdir::WalkDir;

/// Both are private under a manifest that `init` has written.
pub const SCRATCH: [&str; 2] = ["/tmp", "/var/tmp"];
/// A plain pattern with no byte of its own needs this many wildcards, or it could match a package.
const UNMISTAKABLE_LENGTH: usize = 20;

#[derive(Default)]
pub struct Changes {
    pub plain: Entries,
    pub private: Entries,
    /// All that was changed, and that no option or earlier entry had covered.
    pub changed: Paths,
    /// What lies in [`SCRATCH`] itself, and so needs no entry.
    pub scratch: Paths,
    /// What the earlier manifest trusts, though the run changed it.
    pub kept_trusted: Paths,
    /// Directories that the run listed, and of which it will see only some names.
    pub partly_plain: Paths,
    /// Directories that the run made and never used, so that nothing tells what they are for.
    pub unused: Paths,
}

struct Classifier<'a> {
    history: &'a History,
    plan: &'a Plan<'a>,
    contents: &'a Contents,
    /// The directories that the variables name as places to look in.
    search_path: Paths,
}

pub fn is_bytecode(path: &Path) -> bool {
    let is_cache = |it: &Path| it.ends_with(bytecode::DIRECTORY);
    is_cache(path) || is_cache(parent(path)) && path.to_string_lossy().contains(".pyc")
}

fn by_directory(paths: &Paths) -> BTreeMap<&Path, Vec<&PathBuf>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    paths.iter().for_each(|path| groups.entry(parent(path)).or_default().push(path));
    groups
}

impl Changes {
    pub fn of(history: &History, plan: &Plan, contents: &Contents) -> Self {
        let variables = plan.variables().into_iter();
        let lists = variables.filter(|(name, _)| name.ends_with("PATH") || name.ends_with("LIB"));
        let search_path = lists
            .flat_map(|(_, list)| Vec::from_iter(env::split_paths(&list)))
            .map(|it| plan.real(it));
        let classifier = Classifier { history, plan, contents, search_path: search_path.collect() };

        let mut changes =
            Self { changed: history.those(|usage| usage.is_changed), ..Self::default() };
        changes.changed.extend(classifier.left_by_earlier_run(&changes.changed));
        changes.changed.retain(|path| !plan.is_protected_already(path) && !is_bytecode(path));
        changes.scratch = classifier.scratch(&changes.changed);
        let mut rest = classifier.tops(&changes.changed);
        rest.retain(|path| !covers(&changes.scratch, path));
        let is_trusted = |path: &PathBuf| plan.trusted.covers(path) && !history.usage(path).is_new;
        changes.kept_trusted = rest.extract_if(.., is_trusted).collect();
        changes.changed.retain(|path| !covers(&changes.kept_trusted, path));

        rest.retain(|path| !changes.add_if_empty(&classifier, path));
        let private = classifier.private(&rest);
        for (directory, paths) in by_directory(&rest) {
            let (private, plain): (Vec<_>, Vec<_>) =
                paths.into_iter().partition(|it| private.contains(*it));
            changes.add_directory(&classifier, directory, &plain, &private);
        }
        changes.plain.patterns.retain(|pattern| !changes.private.patterns.contains(pattern));
        changes.add_the_hosts_own(&classifier);
        changes.add_scratch_inside(&classifier);
        changes
    }

    fn add_directory(
        &mut self,
        classifier: &Classifier,
        directory: &Path,
        plain: &[&PathBuf],
        private: &[&PathBuf],
    ) {
        let is_listed = classifier.history.usage(directory).is_read;
        if plain.is_empty() && classifier.is_dedicated(directory, &[]) {
            self.private.paths.insert(directory.into());
            return;
        } else if private.is_empty()
            && !is_listed
            && classifier.is_dedicated(directory, plain)
            && !classifier.is_probed(directory, plain)
        {
            self.plain.paths.insert(directory.into());
            return;
        }
        let pattern = |names| Pattern { directory: directory.into(), names };
        let temporary =
            |path: &&PathBuf| pattern(names::of_temporary(name_of(path), classifier.contents));
        self.private.patterns.extend(private.iter().map(temporary));
        let mut alike = BTreeMap::<_, usize>::new();
        plain
            .iter()
            .for_each(|it| *alike.entry(names::with_any_numbers(name_of(it))).or_default() += 1);
        for path in plain {
            let (name, on_host) = (name_of(path), classifier.plan.root.on_host(path));
            let numbered = names::with_any_numbers(name);
            let wider = match classifier.is_temporary(path) {
                _ if names::is_code(path) => None,
                true => Some(temporary(path).names),
                false => (alike[&numbered] > 1 || names::is_numbered(name, classifier.contents))
                    .then_some(numbered),
            };
            let is_safe = |it: &Vec<u8>| {
                narrowness(it) > 0 || !it.contains(&b'?') || it.len() >= UNMISTAKABLE_LENGTH
            };
            let names = wider.filter(is_safe).unwrap_or_else(|| escape(name));
            if is_sqlite_database(&on_host) {
                self.plain
                    .patterns
                    .extend(SQLITE_ENDINGS.map(|it| pattern([&names, it.as_bytes()].concat())));
            }
            // A path that a manifest lists cannot be removed or renamed.
            if names == escape(name) && !classifier.history.usage(path).is_renamed {
                self.plain.paths.insert((*path).clone());
            } else {
                self.plain.patterns.insert(pattern(names));
            }
        }
        if is_listed && !plain.is_empty() && !classifier.plan.directory.starts_with(directory) {
            self.partly_plain.insert(directory.into());
        }
    }

    /// Devices, sockets and the kernel's files have no contents to hash. Each must have been opened.
    fn add_the_hosts_own(&mut self, classifier: &Classifier) {
        let Classifier { history, plan, .. } = classifier;
        let mut own = history.those(|usage| usage.is_read || usage.is_written);
        own.retain(|path| {
            let Ok(found) = plan.root.on_host(path).metadata() else { return false };
            let is_special = !found.is_dir() && (!found.is_file() || is_kernels_own(path));
            let is_listing = found.is_dir() && path.starts_with("/sys");
            (is_special || is_listing)
                && !covers(&self.changed, path)
                && !covers(&self.scratch, path)
        });
        own.extend(history.kernels.iter().cloned());
        own.retain(|path| !plan.is_protected_already(path) && !self.plain.covers(path));
        self.plain.paths.extend(outermost(&own));
    }

    /// A directory that the run made and left without files. Says whether it is one.
    fn add_if_empty(&mut self, classifier: &Classifier, path: &Path) -> bool {
        let usage = classifier.history.usage(path);
        let inside = Vec::from_iter(under(&self.changed, path).skip(1));
        let passes_files_on = classifier
            .history
            .moves
            .iter()
            .any(|(old, new)| old.starts_with(path) != new.starts_with(path));
        if !classifier.has_no_files(path)
            || passes_files_on
            || !usage.is_new && !usage.is_ensured
            || inside.iter().any(|it| classifier.history.usage(it).is_node)
        {
            return false;
        }
        if classifier.seems_for_scratch(path) || inside.iter().any(|it| classifier.is_temporary(it))
        {
            self.private.patterns.insert(Pattern::exactly(path));
            return true;
        }
        self.unused.insert(path.into());
        true
    }

    /// Those of the temporary files in a plain directory that are for no file there.
    fn add_scratch_inside(&mut self, classifier: &Classifier) {
        let moved = Paths::from_iter(
            classifier.history.moves.iter().flat_map(|(old, new)| [old.clone(), new.clone()]),
        );
        let is_scratch = |path: &&PathBuf| {
            let plain = |it: &Path| self.plain.covers(it) && classifier.is_there(it);
            classifier.is_temporary(path)
                && plain(parent(path))
                && under(&moved, path).next().is_none()
                && !classifier.history.usage(path).is_node
        };
        let pattern = |path: &Path| Pattern {
            directory: parent(path).into(),
            names: names::of_temporary(name_of(path), classifier.contents),
        };
        // A database's own files come and go too, so only a name that was made up at random counts.
        let is_unmistakable = |it: &Pattern| {
            let is_anothers = |path: &PathBuf| {
                parent(path) == it.directory
                    && it.covers(path)
                    && (moved.contains(path) || classifier.is_there(path))
            };
            it.names.contains(&b'?')
                && (names::is_for_scratch(&it.names) || it.names.ends_with(b"??????"))
                && !under(&self.changed, &it.directory).any(is_anothers)
        };
        let patterns =
            BTreeSet::from_iter(self.changed.iter().filter(is_scratch).map(|path| pattern(path)));
        let patterns = Vec::from_iter(patterns.into_iter().filter(is_unmistakable));
        self.private.patterns.extend(patterns);
    }
}

impl Classifier<'_> {
    fn is_there(&self, path: &Path) -> bool {
        self.plan.root.on_host(path).symlink_metadata().is_ok()
    }

    fn is_temporary(&self, path: &Path) -> bool {
        let usage = self.history.usage(path);
        usage.is_new && !self.is_there(path) || usage.is_own_node
    }

    fn has_no_files(&self, directory: &Path) -> bool {
        let mut all = WalkDir::new(self.plan.root.on_host(directory)).into_iter();
        all.all(|it| it.is_ok_and(|it| it.file_type().is_dir()))
    }

    fn seems_for_scratch(&self, directory: &Path) -> bool {
        let found = self.plan.root.on_host(directory).metadata();
        found.is_ok_and(|it| it.mode() & 0o077 == 0) || names::is_for_scratch(name_of(directory))
    }

    /// Unused scratch directories that the program would have made. It may also set their owner.
    fn left_by_earlier_run(&self, changed: &Paths) -> Paths {
        let plan = self.plan;
        let mut ensured = self.history.those(|usage| usage.is_ensured && !usage.is_changed);
        ensured.retain(|path| {
            under(changed, path).next().is_none()
                && !is_common(path)
                && !plan.directory.starts_with(path)
                && !plan.trusted.covers(path)
                && ![&plan.trusted, &plan.plain, &plan.encrypted, &plan.private]
                    .iter()
                    .any(|it| it.has_any_under(path))
                && self.seems_for_scratch(path)
                && self.has_no_files(path)
        });
        ensured
    }

    /// Those of the things directly in [`SCRATCH`] that the program makes for itself.
    fn scratch(&self, changed: &Paths) -> Paths {
        let ensured = self.history.those(|usage| usage.is_ensured);
        let inputs = self.history.those(|it| it.is_read && !it.is_changed && !it.is_written);
        let has_inputs =
            |top: &Path| under(&inputs, top).any(|it| self.plan.root.on_host(it).is_file());
        let is_own = |top: &&PathBuf| {
            let settled = [&self.plan.trusted, &self.plan.plain, &self.plan.encrypted];
            SCRATCH.iter().any(|it| parent(top) == Path::new(it))
                && !self.plan.directory.starts_with(top)
                && (changed.contains(*top)
                    || !has_inputs(top) && !settled.iter().any(|it| it.has_any_under(top)))
        };
        changed.union(&ensured).filter(is_own).cloned().collect()
    }

    /// A directory that the run has made stands for all that is in it, unless code is looked for there.
    fn tops(&self, changed: &Paths) -> Paths {
        let is_searched = |path: &PathBuf| {
            self.is_there(path) && self.plan.root.on_host(path).is_dir() && self.is_searched(path)
        };
        outermost(&changed.iter().filter(|path| !is_searched(path)).cloned().collect())
    }

    fn is_searched(&self, directory: &Path) -> bool {
        under(&self.search_path, directory).next().is_some()
            || under(&self.history.misses, directory)
                .any(|it| names::is_code(it) && !is_bytecode(it))
    }

    /// Whether the program looked there for another file, which the host could then supply.
    fn is_probed(&self, directory: &Path, own: &[&PathBuf]) -> bool {
        let is_own = |miss: &Path| {
            own.iter()
                .any(|it| miss.starts_with(it) || names::belongs_to(name_of(miss), name_of(it)))
        };
        self.is_searched(directory)
            || under(&self.history.misses, directory).any(|miss| !is_own(miss))
    }

    /// Whether it is the program's own directory, and holds nothing but these.
    fn is_dedicated(&self, directory: &Path, own: &[&PathBuf]) -> bool {
        let plan = self.plan;
        let is_own =
            |entry: fs::DirEntry| own.binary_search(&&directory.join(entry.file_name())).is_ok();
        !plan.directory.starts_with(directory)
            && !is_common(directory)
            && !plan.trusted.covers(directory)
            && !plan.directories.contains(directory)
            && ![&plan.trusted, &plan.plain, &plan.encrypted, &plan.private]
                .iter()
                .any(|it| it.has_any_under(directory))
            && fs::read_dir(plan.root.on_host(directory))
                .is_ok_and(|mut all| all.all(|it| it.is_ok_and(is_own)))
    }

    /// Those of the changed paths that the host has no need to see.
    fn private(&self, tops: &Paths) -> Paths {
        let mut private = Paths::from_iter(tops.iter().filter(|it| self.is_temporary(it)).cloned());
        // Other programs find a server by these.
        private.retain(|it| !self.history.usage(it).is_node && !name_of(it).ends_with(b".pid"));

        let inputs = self.history.those(|it| !it.is_changed && (it.is_read || it.is_written));
        let inputs = by_directory(&inputs);
        let is_an_inputs = |path: &&PathBuf| {
            let mut beside = inputs
                .get(parent(path))
                .into_iter()
                .flatten()
                .filter(|it| !self.plan.plain.covers(it));
            beside.any(|it| {
                names::is_journal_or_lock(name_of(path), name_of(it))
                    && self.plan.root.on_host(it).is_file()
            })
        };
        private.extend(tops.iter().filter(is_an_inputs).cloned());

        let lasting = &(tops - &private) | &self.plan.plain.paths;
        let beside = by_directory(&lasting);
        let has_plain_owner = |path: &Path| {
            let mut others = beside.get(parent(path)).into_iter().flatten();
            others.any(|it| {
                names::belongs_to(name_of(path), name_of(it))
                    && !self.plan.root.on_host(it).is_dir()
            })
        };
        // As the numbered logs of a database are.
        let series = BTreeSet::from_iter(
            lasting.iter().map(|it| (parent(it), names::with_any_numbers(name_of(it)))),
        );
        let is_in_series =
            |path: &Path| series.contains(&(parent(path), names::with_any_numbers(name_of(path))));
        private.retain(|path| !has_plain_owner(path) && !is_in_series(path));
        // A file moves only between places of one kind. The latest move comes first, for chains of them.
        for (old, new) in self.history.moves.iter().rev() {
            let is_plain = |path: &Path| {
                covers(tops, path) && !covers(&private, path) || self.plan.plain.covers(path)
            };
            if is_plain(old) || is_plain(new) {
                private.retain(|path| path != old && path != new);
            }
        }
        private
    }
}
