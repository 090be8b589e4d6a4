//! The entries for what the watched run did not change, and for what another run may need besides.

use super::changes::{Changes, SCRATCH, is_bytecode};
use super::entry::{Entries, Paths, covers, outermost, parent, under};
use super::history::History;
use super::names::{self, LANGUAGES, name_of};
use super::plan::Plan;
use super::secrets;
use crate::util::file_kinds::is_sqlite_database;
use crate::util::resolve_path::PathResolution;
use crate::util::root::{is_common, is_kernels_own};
use rustix::fs::Access;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// With this many of its files in use, a directory is taken whole.
const MANY: usize = 4;
/// But not one of data that is larger than this, since it is hashed at every signing.
const MOST_ENTRIES: usize = 20_000;
const MOST_BYTES: u64 = 300 << 20;
/// Where languages keep the packages that have been installed.
const PACKAGE_DIRECTORIES: [&str; 3] = ["dist-packages", "node_modules", "site-packages"];
/// What Python and a JVM have at the top of their own libraries.
const LANDMARKS: [&str; 2] = ["os.py", "lib/server/libjvm.so"];
/// What a language's library reads only once a program uses TLS, a time zone or a service's name.
const DATA_OF_LANGUAGES: [&str; 7] = [
    "/etc/nsswitch.conf",
    "/etc/protocols",
    "/etc/services",
    "/usr/lib/locale/C.utf8",
    "/usr/lib/ssl/cert.pem",
    "/usr/lib/ssl/openssl.cnf",
    "/usr/share/zoneinfo",
];
/// The C library loads this only when a thread is cancelled, or ends by `pthread_exit`.
const UNWINDER: &str = "libgcc_s.so.1";

#[derive(Default)]
pub struct Reads {
    pub trusted: Entries,
    pub directories: Paths,
    /// The files that were opened, and are to be trusted.
    pub opened: Paths,
    /// Those of them that were opened for writing.
    pub unchanged: Paths,
    /// Those of them whose program would not open them again for reading alone, as SQLite does.
    pub opened_for_writing: Paths,
    /// Directories that the run listed, and that are too large or too closed to be trusted whole.
    pub not_whole: Paths,
    /// Directories in the checkout, of whose files the run read only a few.
    pub partly_trusted: Paths,
    /// In directories that are taken whole, and are no language's.
    pub unread_keys: Paths,
}

struct Collector<'a> {
    plan: &'a Plan<'a>,
    changes: &'a Changes,
    /// Those that no earlier entry covers.
    files: Paths,
    listed: Paths,
}

fn is_module(path: &Path) -> bool {
    LANGUAGES.into_iter().flatten().any(|it| path.extension() == Some(OsStr::new(it)))
}

fn is_readable(path: &Path) -> bool {
    rustix::fs::access(path, Access::READ_OK).is_ok()
}

/// Also whether all of it can be read.
fn fits(directory: &Path, most_entries: usize, most_bytes: u64) -> bool {
    let mut bytes = 0;
    WalkDir::new(directory).into_iter().enumerate().all(|(index, entry)| {
        let Ok((found, entry)) = entry.and_then(|it| Ok((it.metadata()?, it))) else {
            return false;
        };
        bytes += found.len();
        (!found.is_file() || is_readable(entry.path()))
            && index <= most_entries
            && bytes <= most_bytes
    })
}

impl Reads {
    pub fn of(history: &History, plan: &Plan, changes: &Changes) -> Self {
        let (mut reads, mut examined) = (Self::default(), Paths::new());
        let mut collector = Collector { plan, changes, files: Paths::new(), listed: Paths::new() };
        for (path, usage) in history
            .paths
            .iter()
            .filter(|(path, _)| !collector.needs_no_hash(path))
            .collect::<Vec<_>>()
        {
            let on_host = plan.root.on_host(path);
            let is_known = plan.trusted.covers(path) || plan.directories.contains(path);
            match on_host.metadata() {
                Ok(found) if found.is_dir() && !is_known => {
                    let is_listed =
                        usage.is_read && !is_kernels_own(path) && !plan.trusted.has_any_under(path);
                    collector.listed.extend(is_listed.then(|| path.clone()));
                    reads.directories.insert(path.clone());
                }
                Ok(found) if !found.is_file() || is_kernels_own(path) || !is_readable(&on_host) => {
                }
                Ok(_) if usage.is_read || usage.is_written => {
                    reads.opened.insert(path.clone());
                    reads.unchanged.extend(usage.is_written.then(|| path.clone()));
                    collector.files.extend((!is_known).then(|| path.clone()));
                }
                Ok(_) if !is_known && !secrets::is_private_key(&on_host) => {
                    _ = examined.insert(path.clone())
                }
                _ => {}
            }
        }
        reads.opened_for_writing = reads
            .unchanged
            .iter()
            .filter(|it| !is_sqlite_database(&plan.root.on_host(it)))
            .cloned()
            .collect();
        let whole = collector.whole_directories(&mut reads.not_whole);
        reads.trusted.paths = collector.modules_beside(&whole);
        let unwinder = collector
            .files
            .iter()
            .find(|it| it.ends_with("libc.so.6"))
            .map(|it| it.with_file_name(UNWINDER));
        let files = collector
            .files
            .iter()
            .cloned()
            .chain(examined)
            .chain(unwinder.filter(|it| plan.root.on_host(it).exists()));
        reads.unread_keys = collector.keys_in(&whole);
        let data = collector.data_of_languages(&whole);
        reads.trusted.paths.extend(files.chain(whole));
        reads.trusted.paths = outermost(&reads.trusted.paths);
        let is_partial = |directory: &&Path| {
            let entries =
                fs::read_dir(plan.root.on_host(directory)).into_iter().flatten().flatten();
            let mut paths = entries.map(|it| directory.join(it.file_name()));
            *directory != plan.directory
                && paths.any(|it| {
                    !reads.trusted.covers(&it)
                        && !plan.trusted.covers(&it)
                        && !collector.needs_no_hash(&it)
                })
        };
        let beside =
            BTreeSet::from_iter(under(&collector.files, &plan.directory).map(|path| parent(path)));
        reads.partly_trusted = beside
            .into_iter()
            .filter(|_| plan.root.folder().is_none())
            .filter(is_partial)
            .map(Path::to_owned)
            .collect();
        reads.add_paths_through_links(&history.resolved_paths, &collector);
        let data = Vec::from_iter(
            data.filter(|it| !reads.trusted.covers(it) && !plan.trusted.covers(&plan.real(it))),
        );
        reads.trusted.paths.extend(data);
        reads.trust_whole_root(&collector);
        reads
    }

    /// A path through links to a trusted file is listed as it is, since the signer follows it.
    fn add_paths_through_links(
        &mut self,
        resolved_paths: &[PathResolution],
        collector: &Collector,
    ) {
        let Collector { plan, changes, .. } = collector;
        let is_there = |path: &Path| {
            self.trusted.covers(path) || plan.trusted.covers(path) || collector.needs_no_hash(path)
        };
        let (mut through_links, mut implied) = (Paths::new(), Paths::new());
        for PathResolution { start, end, links, left_by_dotdot } in
            resolved_paths.iter().filter(|it| !plan.is_protected_already(&it.end))
        {
            let is_new = links.iter().any(|link| !is_there(link) && !implied.contains(link));
            let is_tidy = !start.to_string_lossy().contains("/../");
            let is_trusted = self.trusted.covers(end) || plan.trusted.covers(end);
            if is_new
                && is_tidy
                && plan.root.on_host(end).is_file()
                && is_trusted
                && !links.iter().chain([end]).any(|path| collector.needs_no_hash(path))
            {
                through_links.insert(start.clone());
                implied.extend(links.iter().chain([end]).cloned());
            } else {
                self.directories.extend(links.iter().chain(left_by_dotdot).cloned());
            }
        }
        self.directories
            .retain(|path| !is_there(path) && !implied.contains(path) && path.to_str().is_some());
        self.trusted.paths.retain(|path| !implied.contains(path));
        self.trusted.paths.append(&mut through_links);

        let lists = [
            &self.trusted,
            &changes.plain,
            &changes.private,
            &plan.trusted,
            &plan.plain,
            &plan.encrypted,
            &plan.private,
        ];
        let places =
            lists.into_iter().flat_map(|list| list.places().flat_map(|path| path.ancestors()));
        let parents = self.directories.iter().flat_map(|path| path.ancestors().skip(1));
        let standard = ["/etc", "/proc", "/sys/devices/system", "/sys/fs", "/var/tmp"]
            .map(Path::new)
            .into_iter()
            .flat_map(Path::ancestors);
        let passed = Paths::from_iter(
            places
                .chain(parents)
                .chain(standard)
                .chain(plan.directory.ancestors())
                .map(Path::to_owned),
        );
        self.directories.retain(|path| !passed.contains(path));
    }

    /// A container image is made for its program, so what this run has not used is trusted too. What
    /// lies under a mount keeps its own entry.
    fn trust_whole_root(&mut self, Collector { plan, changes, .. }: &Collector) {
        let top = Path::new("/");
        let is_readable = |folder| fits(folder, usize::MAX, u64::MAX);
        if plan.root.folder().is_some_and(is_readable)
            && !plan.is_protected_already(top)
            && (plan.earlier.is_none() || plan.trusted.covers(top))
        {
            let is_mounted = |path: &Path| {
                SCRATCH.iter().any(|it| path.starts_with(it))
                    || changes.plain.covers(path)
                    || plan.is_protected_already(path)
            };
            let is_hidden = |path: &PathBuf| is_mounted(path) || is_mounted(&plan.real(path));
            self.trusted.paths.retain(is_hidden);
            self.directories.retain(is_hidden);
            self.trusted.paths.insert(top.into());
        }
    }
}

impl Collector<'_> {
    /// The signer sees to bytecode by itself.
    fn needs_no_hash(&self, path: &Path) -> bool {
        let Self { plan, changes, .. } = self;
        plan.is_protected_already(path)
            || is_bytecode(path)
            || [&changes.changed, &changes.scratch].iter().any(|paths| covers(paths, path))
            || covers(&changes.plain.paths, path)
            || covers(&changes.private.paths, path)
    }

    /// The working directory never is, since it often holds more than the program's files.
    fn can_be_whole(&self, directory: &Path) -> bool {
        !is_common(directory) && !self.plan.directory.starts_with(directory)
    }

    fn has_changes_under(&self, directory: &Path) -> bool {
        let lists = [&self.changes.plain, &self.changes.private, &self.plan.plain];
        lists.iter().any(|list| list.has_any_under(directory))
    }

    fn is_of_a_language(&self, directory: &Path) -> bool {
        PACKAGE_DIRECTORIES.iter().any(|name| directory.ends_with(name))
            || LANDMARKS.iter().any(|it| self.plan.root.on_host(&directory.join(it)).is_file())
    }

    fn whole_directories(&self, not_whole: &mut Paths) -> Paths {
        let mut weights = BTreeMap::<&Path, usize>::new();
        for above in self.files.iter().flat_map(|path| path.ancestors().skip(1)) {
            *weights.entry(above).or_default() += 1;
        }
        weights.extend(self.listed.iter().map(|path| (path.as_path(), MANY)));
        let mut whole = Paths::new();
        for (directory, weight) in weights {
            if !self.can_be_whole(directory) || covers(&whole, directory) {
                continue;
            }
            let (is_of_a_language, is_listed) =
                (self.is_of_a_language(directory), self.listed.contains(directory));
            if !is_of_a_language && (weight < MANY || self.has_changes_under(directory)) {
                continue;
            }
            let has_modules =
                is_listed && under(&self.files, directory).any(|path| names::is_code(path));
            let (entries, bytes) = if is_of_a_language || has_modules {
                (usize::MAX, u64::MAX)
            } else {
                (MOST_ENTRIES, MOST_BYTES)
            };
            if fits(&self.plan.root.on_host(directory), entries, bytes) {
                whole.insert(directory.into());
            } else if is_listed || is_of_a_language {
                not_whole.insert(directory.into());
            }
        }
        whole
    }

    fn data_of_languages(&self, whole: &Paths) -> impl Iterator<Item = PathBuf> + use<> {
        let is_used = whole.iter().any(|it| self.is_of_a_language(it))
            || self.files.iter().any(|it| is_module(it));
        let is_fit = |path: &PathBuf| {
            let real = self.plan.real(path);
            !self.needs_no_hash(&real)
                && fits(&self.plan.root.on_host(&real), MOST_ENTRIES, MOST_BYTES)
        };
        Vec::from_iter(
            DATA_OF_LANGUAGES.iter().filter(|_| is_used).map(PathBuf::from).filter(is_fit),
        )
        .into_iter()
    }

    /// Packages are full of keys for their tests.
    fn keys_in(&self, whole: &Paths) -> Paths {
        let own = whole
            .iter()
            .filter(|top| top.starts_with(&self.plan.directory) || top.starts_with("/etc"));
        let files = own.flat_map(|top| {
            let walk = WalkDir::new(self.plan.root.on_host(top)).into_iter();
            walk.filter_entry(|it| {
                !self.plan.root.inside(it.path()).is_some_and(|it| self.is_of_a_language(&it))
            })
            .flatten()
            .take(MOST_ENTRIES)
        });
        let keys =
            files.filter(|it| it.file_type().is_file() && secrets::is_private_key(it.path()));
        keys.filter_map(|it| self.plan.root.inside(it.path()))
            .filter(|it| !self.plan.trusted.paths.contains(it))
            .collect()
    }

    /// A program may load a module of its own only on another day. So a module brings the others of
    /// its language from its directory, and the packages there.
    fn modules_beside(&self, whole: &Paths) -> Paths {
        let mut found = Paths::new();
        let language = |path: &Path| {
            LANGUAGES
                .into_iter()
                .find(|all| all.iter().any(|it| path.extension() == Some(OsStr::new(it))))
        };
        let used = self
            .files
            .iter()
            .filter(|path| !covers(whole, path))
            .filter_map(|path| Some((parent(path), language(path)?)));
        for (directory, endings) in BTreeSet::from_iter(used) {
            if is_common(directory) && directory != self.plan.directory {
                continue;
            }
            for entry in
                fs::read_dir(self.plan.root.on_host(directory)).into_iter().flatten().flatten()
            {
                let (path, on_host) = (directory.join(entry.file_name()), entry.path());
                let is_package = match endings[0] {
                    "py" => on_host.join("__init__.py").is_file(),
                    "js" => path.ends_with("node_modules"),
                    _ => false,
                };
                let has_modules = || {
                    let mut inner = fs::read_dir(&on_host).into_iter().flatten().flatten();
                    !is_common(directory)
                        && !name_of(&path).starts_with(b".")
                        && inner.any(|it| language(&it.path()) == Some(endings))
                };
                let is_module = language(&path) == Some(endings)
                    || endings[0] == "js"
                        && path.extension() == Some("json".as_ref())
                        && !secrets::is_private_key(&on_host);
                let limits = match on_host.is_dir() {
                    _ if self.needs_no_hash(&path) || self.plan.trusted.covers(&path) => None,
                    true if !self.can_be_whole(&path) => None,
                    true if is_package => Some((usize::MAX, u64::MAX)),
                    true => (!self.has_changes_under(&path) && has_modules())
                        .then_some((MOST_ENTRIES, MOST_BYTES)),
                    false => (is_module && on_host.is_file()).then_some((MOST_ENTRIES, MOST_BYTES)),
                };
                if limits.is_some_and(|(entries, bytes)| fits(&on_host, entries, bytes)) {
                    found.insert(path);
                }
            }
        }
        found
    }
}
