//! From what a run did to the fewest entries that allow it.

use super::Options;
use crate::root::{Root, is_kernels_own};
use crate::trail::Trail;
use ratel_catalog::tree::Tree;
use ratel_host::watch::{Event, Use};
use rustix::fs::Access;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// With this many of its files in use, a directory is taken whole.
const MANY: usize = 4;
/// But not if it is larger than this, since it is hashed at every signing.
const MOST_ENTRIES: usize = 20_000;
const MOST_BYTES: u64 = 300 << 20;

/// Directories whose children belong to many programs, as those of `/` do.
const COMMON_PARENTS: [&str; 5] = ["/", "/home", "/usr", "/usr/local", "/var"];

pub type Paths = BTreeSet<PathBuf>;

#[derive(Default)]
pub struct Survey {
    pub trusted: Paths,
    pub plain: Paths,
    pub directories: Paths,
    /// Of `/etc/resolv.conf`, `/etc/hosts` and `/etc/hostname`, by their keys in a manifest.
    pub from_host: BTreeSet<&'static str>,
    pub controls_jobs: bool,
    pub passes_pipes: bool,
    /// Why.
    pub shares_memory: Option<String>,
    pub shared_encrypted_file: Option<PathBuf>,
    pub plain_code: Option<PathBuf>,
    /// What the run made in `/tmp` itself, and left there. The private `/tmp` serves for that.
    pub left_in_tmp: Paths,

    root: Root,
    /// What the options have settled, and what the run changed.
    settled: Paths,
    changed: Paths,
    read: Paths,
    listed: Paths,
    trails: Vec<Trail>,
}

fn covers(paths: &Paths, path: &Path) -> bool {
    path.ancestors().any(|above| paths.contains(above))
}

/// A manifest is text, so a name that is not gives way to its directory.
fn outermost(paths: &Paths) -> Paths {
    let as_text = |path: &PathBuf| path.ancestors().find_map(Path::to_str).map(PathBuf::from);
    let paths = Paths::from_iter(paths.iter().filter_map(as_text));
    let is_covered = |path: &Path| {
        // An entry for `/` does not reach into the kernel's own directories.
        let mut above =
            path.ancestors().skip(1).filter(|it| is_kernels_own(it) == is_kernels_own(path));
        above.any(|it| paths.contains(it))
    };
    paths.iter().filter(|path| !is_covered(path)).cloned().collect()
}

fn path_of(event: &Event) -> &Path {
    Path::new(OsStr::from_bytes(&event.path))
}

/// What holds the path, of the things that lie in `/tmp` itself.
fn top_in_tmp(path: &Path) -> Option<&Path> {
    path.ancestors().find(|above| above.parent() == Some(Path::new("/tmp")))
}

fn is_common(directory: &Path) -> bool {
    let is_among = |parent: &Path| COMMON_PARENTS.iter().any(|it| parent == Path::new(it));
    directory.parent().is_none_or(is_among) && directory != Path::new("/usr/include")
        || directory.ends_with("lib/x86_64-linux-gnu")
}

/// Also whether all of it can be read.
fn fits(directory: &Path, most_entries: usize, most_bytes: u64) -> bool {
    let (mut pending, mut entries, mut bytes) = (vec![directory.to_owned()], 0, 0);
    while let Some(directory) = pending.pop() {
        let Ok(listing) = fs::read_dir(directory) else { return false };
        for entry in listing {
            let Ok((found, path)) = entry.and_then(|it| Ok((it.metadata()?, it.path()))) else {
                return false;
            };
            (entries, bytes) = (entries + 1, bytes + found.len());
            let is_closed = found.is_file() && rustix::fs::access(&path, Access::READ_OK).is_err();
            if is_closed || entries > most_entries || bytes > most_bytes {
                return false;
            }
            pending.extend(found.is_dir().then_some(path));
        }
    }
    true
}

impl Survey {
    pub fn of(events: &[Event], directory: &Path, options: &Options, root: &Root) -> Self {
        let real = |path: &str| root.trail(&directory.join(path), true).end;
        let encrypted = Paths::from_iter(options.encrypt.iter().map(|path| real(path)));
        let tls = options
            .ra_tls
            .iter()
            .flat_map(|it| ["key", "certificate"].map(|name| real(&format!("{it}/{name}.pem"))));
        let settled =
            options.plain.iter().map(|path| real(path)).chain(encrypted.clone()).chain(tls);
        let mut survey = Self { settled: settled.collect(), root: root.clone(), ..Self::default() };

        let made = events.iter().filter(|event| matches!(event.kind, Use::Write | Use::Rename));
        survey.left_in_tmp = made.map(|event| root.trail(path_of(event), false).end).collect();
        survey.left_in_tmp.retain(|path| {
            let is_apart = !directory.starts_with(path) && !covers(&survey.settled, path);
            top_in_tmp(path) == Some(path) && root.on_host(path).exists() && is_apart
        });
        events.iter().filter(|event| !event.path.is_empty()).for_each(|event| survey.note(event));
        survey.controls_jobs = events.iter().any(|event| event.kind == Use::ControlJobs);
        survey.passes_pipes = events.iter().any(|event| event.kind == Use::PassPipe);
        survey.gather_plain();
        survey.gather_trusted(directory);
        survey.add_the_ways(directory);
        survey.trust_whole_root();
        survey.find_shared_memory(events, &encrypted);

        let ran = events.iter().filter(|event| event.kind == Use::Run);
        survey.plain_code = ran.map(|event| root.trail(path_of(event), true).end).find(|path| {
            let is_hosts = covers(&survey.changed, path) || covers(&survey.settled, path);
            is_hosts && !covers(&encrypted, path) && !survey.is_temporary(path)
        });
        survey
    }

    fn is_temporary(&self, path: &Path) -> bool {
        top_in_tmp(path).is_some_and(|top| {
            self.left_in_tmp.contains(top) || self.root.on_host(top).symlink_metadata().is_err()
        })
    }

    fn note(&mut self, event: &Event) {
        let (named, kind) = (path_of(event), event.kind);
        let changes = matches!(kind, Use::Write | Use::Rename | Use::Share);
        for (path, key) in [
            ("/etc/resolv.conf", "resolv_conf"),
            ("/etc/hosts", "hosts"),
            ("/etc/hostname", "hostname"),
        ] {
            if named == Path::new(path) && !changes && self.root.folder().is_none() {
                self.from_host.insert(key);
                return;
            }
        }
        let trail = self.root.trail(named, kind != Use::Rename);
        let end = &trail.end;
        // Python does as well without the bytecode that it tries to keep.
        let is_cache = changes && end.iter().any(|name| name == "__pycache__");
        let is_standard = Tree::standard().get(end.as_os_str().as_bytes()).is_some();
        if is_cache || self.is_temporary(end) || covers(&self.settled, end) {
            return;
        } else if end.starts_with("/proc") {
            return self.note_in_proc(end, event);
        } else if is_standard {
            // Only the way there may need entries.
        } else if end.starts_with("/sys") {
            self.plain.insert(if trail.links.is_empty() { end.clone() } else { "/sys".into() });
            return;
        } else if let Some(top) =
            ["/dev/pts", "/dev/shm", "/dev/mqueue"].iter().find(|it| end.starts_with(it))
        {
            self.plain.insert(top.into());
        } else if changes {
            let parent = end.parent().filter(|_| kind == Use::Rename);
            self.plain.insert(parent.unwrap_or(end).into());
            self.changed.insert(end.clone());
        } else {
            let on_host = self.root.on_host(end);
            match on_host.metadata() {
                Ok(found) if found.is_dir() && kind == Use::Read => self.listed.insert(end.clone()),
                Ok(found) if found.is_dir() => self.directories.insert(end.clone()),
                Ok(found)
                    if found.is_file() && rustix::fs::access(&on_host, Access::READ_OK).is_ok() =>
                {
                    self.read.insert(end.clone())
                }
                Ok(_) => self.plain.insert(end.clone()),
                Err(_) => return,
            };
        }
        self.trails.push(trail);
    }

    /// Every program has its own part.
    fn note_in_proc(&mut self, path: &Path, event: &Event) {
        let entry = match path.iter().nth(2).map(OsStr::to_string_lossy).as_deref() {
            Some("self" | "thread-self") => return,
            Some(name) if name.parse() == Ok(event.process) => return,
            None if event.kind == Use::Look => return,
            Some(name) if name.parse::<u32>().is_err() => path,
            _ => Path::new("/proc"),
        };
        self.plain.insert(entry.into());
    }

    fn gather_plain(&mut self) {
        let mut counts = BTreeMap::<PathBuf, usize>::new();
        for parent in outermost(&self.plain).iter().filter_map(|path| path.parent()) {
            *counts.entry(parent.into()).or_default() += 1;
        }
        let crowded =
            counts.into_iter().filter(|(parent, count)| *count >= MANY && !is_common(parent));
        self.plain.extend(crowded.map(|(parent, _)| parent));
        self.plain = outermost(&self.plain);
    }

    /// The working directory is never taken whole, since it often holds more than the program's files.
    fn gather_trusted(&mut self, directory: &Path) {
        let changed = &self.changed;
        self.read.retain(|path| !covers(changed, path));
        self.listed.retain(|path| !covers(changed, path));
        let mut weights = BTreeMap::<&Path, usize>::new();
        for above in self.read.iter().flat_map(|path| path.ancestors().skip(1)) {
            *weights.entry(above).or_default() += 1;
        }
        weights.extend(self.listed.iter().map(|path| (path.as_path(), MANY)));
        let mut whole = Paths::new();
        for (candidate, _) in weights.into_iter().filter(|(_, weight)| *weight >= MANY) {
            let holds_plain =
                self.plain.iter().chain(changed).any(|path| path.starts_with(candidate));
            let is_apart =
                !is_common(candidate) && !directory.starts_with(candidate) && !holds_plain;
            if is_apart
                && !covers(&whole, candidate)
                && fits(&self.root.on_host(candidate), MOST_ENTRIES, MOST_BYTES)
            {
                whole.insert(candidate.into());
            }
        }
        self.trusted = outermost(&(&whole | &self.read));
        self.directories.append(&mut self.listed);
    }

    /// A path through links to a trusted file is listed as it is, since the signer follows it.
    fn add_the_ways(&mut self, directory: &Path) {
        let is_there = |path: &Path| covers(&self.trusted, path) || covers(&self.plain, path);
        let (mut through_links, mut implied) = (Paths::new(), Paths::new());
        for Trail { start, end, links, turns } in &self.trails {
            let is_new = links.iter().any(|link| !is_there(link) && !implied.contains(link));
            let is_tidy = start.to_str().is_some_and(|text| !text.contains("/../"));
            if is_new && is_tidy && self.root.on_host(end).is_file() && covers(&self.trusted, end) {
                through_links.insert(start.clone());
                implied.extend(links.iter().chain([end]).cloned());
            } else {
                self.directories.extend(links.iter().chain(turns).cloned());
            }
        }
        let is_needed = |path: &PathBuf| !is_there(path) && !implied.contains(path);
        self.directories.retain(|path| is_needed(path) && path.to_str().is_some());
        self.trusted.retain(|path| !implied.contains(path));
        self.trusted.append(&mut through_links);

        let entries = [&self.trusted, &self.plain, &self.directories, &self.settled];
        let parents = entries.into_iter().flatten().flat_map(|path| path.ancestors().skip(1));
        let passed = Paths::from_iter(parents.chain(directory.ancestors()).map(Path::to_owned));
        self.directories.retain(|path| !passed.contains(path));
    }

    /// A container image is made for its program, so what this run has not used is trusted too. What
    /// lies under a mount keeps its own entry.
    fn trust_whole_root(&mut self) {
        let top = Path::new("/");
        let is_readable = |folder| fits(folder, usize::MAX, u64::MAX);
        if self.root.folder().is_some_and(is_readable)
            && !covers(&self.plain, top)
            && !covers(&self.settled, top)
        {
            let mounts = &(&self.plain | &self.settled) | &Paths::from(["/tmp".into()]);
            let is_hidden = |path: &PathBuf| {
                covers(&mounts, &self.root.trail(path, true).end) || covers(&mounts, path)
            };
            self.trusted.retain(is_hidden);
            self.directories.retain(is_hidden);
            self.trusted.insert(top.into());
        }
    }

    fn find_shared_memory(&mut self, events: &[Event], encrypted: &Paths) {
        let (mut by_process, mut by_file) = (BTreeMap::<u32, Vec<&Path>>::new(), BTreeMap::new());
        let mut shared = Vec::new();
        for event in events {
            let path = path_of(event);
            match event.kind {
                Use::AttachSegment => {
                    self.shares_memory = Some("it attaches a System V segment".into())
                }
                Use::Fork => shared.extend(by_process.remove(&event.process).unwrap_or_default()),
                Use::Share => {
                    by_process.entry(event.process).or_default().push(path);
                    let first = *by_file.entry(path).or_insert(event.process);
                    let is_named = !event.path.is_empty();
                    shared.extend((is_named && first != event.process).then_some(path));
                }
                _ => {}
            }
        }
        for path in shared {
            if covers(encrypted, path) {
                self.shared_encrypted_file = Some(path.into());
            } else if path.as_os_str().is_empty() {
                self.shares_memory = Some("it forks with a shared mapping".into());
            } else {
                self.shares_memory =
                    Some(format!("its processes share a mapping of {}", path.display()));
            }
        }
    }
}
