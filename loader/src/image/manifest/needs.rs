//! What the trusted files cannot work without: the libraries and interpreters that they name, and
//! what their links lead to. All paths here are the enclave's.

use super::files::{Files, bytes};
use super::library_cache;
use crate::image::linking::{self, Linking};
use crate::util::lookup::USUAL_SEARCH_PATH;
use crate::util::resolve_path::PathResolution;
use crate::util::root::{is_common, is_kernels_own};
use ratel_catalog::Mount;
use ratel_catalog::tree::{Item, Tree};
use rustix::fs::Access;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};
use walkdir::WalkDir;

/// Where the C library looks last, on Debian and on the others.
const USUAL_LIBRARY_PATH: &str =
    "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib64:/usr/lib64:/lib:/usr/lib";
/// A link is not followed to what changes by itself, or to what no program reads.
const NEVER_NEEDED: [&str; 7] = [
    "/run",
    "/var/cache",
    "/var/lib",
    "/var/log",
    "/var/spool",
    "/usr/share/doc",
    "/usr/share/man",
];

pub struct Need {
    /// Both as a manifest would write them.
    pub path: PathBuf,
    pub needed_by: PathBuf,
}

struct Search<'a> {
    files: &'a Files<'a>,
    base: PathBuf,
    cached: HashMap<OsString, Vec<PathBuf>>,
    /// Each is real, and is trusted or among the needs.
    pending: Vec<PathBuf>,
    added: HashSet<PathBuf>,
    needs: Vec<Need>,
}

pub fn missing(files: &Files) -> Vec<Need> {
    let (cached, pending, added, needs) = Default::default();
    let mut search = Search { files, base: files.source.base(), cached, pending, added, needs };
    let cache = fs::read(search.on_disk(library_cache::PATH.as_ref())).unwrap_or_default();
    for library in library_cache::parse(&cache).unwrap_or_default() {
        search
            .cached
            .entry(OsStr::from_bytes(library.name).into())
            .or_default()
            .push(library.path.into());
    }
    search.start_at(&files.tree, "/".as_ref(), false);
    while let Some(top) = search.pending.pop() {
        let on_disk = search.on_disk(&top);
        let inside = |path: &Path| {
            top.iter().chain(path.strip_prefix(&on_disk).unwrap_or(path)).collect::<PathBuf>()
        };
        let walk = WalkDir::new(&on_disk).sort_by_file_name().into_iter();
        let is_walked = |it: &walkdir::DirEntry| {
            let is_mounted = |node: &Tree| matches!(node.item, Item::Mount(_));
            let path = inside(it.path());
            !it.file_type().is_dir()
                || !is_kernels_own(&path) && !files.tree.get(bytes(&path)).is_some_and(is_mounted)
        };
        for entry in walk.filter_entry(is_walked).flatten() {
            match entry.file_type() {
                kind if kind.is_symlink() => search.follow_link(&inside(entry.path())),
                kind if kind.is_file() => search.examine(&inside(entry.path()), entry.path()),
                _ => {}
            }
        }
    }
    let mut seen = HashSet::new();
    search.needs.retain(|need| seen.insert(need.path.clone()));
    search.needs
}

impl Search<'_> {
    fn start_at(&mut self, node: &Tree, path: &Path, is_covered: bool) {
        let is_trusted = matches!(node.item, Item::File { .. } | Item::Directory);
        if is_trusted && !is_covered {
            self.pending.push(path.into());
        }
        let is_covered = is_trusted || is_covered && node.item == Item::Passage;
        for (name, child) in &node.children {
            self.start_at(child, &path.join(OsStr::from_bytes(name)), is_covered);
        }
    }

    fn on_disk(&self, path: &Path) -> PathBuf {
        self.base.join(self.files.host_path(path))
    }

    fn resolve_path(&self, path: &Path) -> PathResolution {
        PathResolution::of(&self.files.directory().join(path), true, |next| {
            match self.files.tree.get(bytes(next)).map(|node| &node.item) {
                Some(Item::Link(target)) => Ok(OsStr::from_bytes(target).into()),
                Some(_) => Err(std::io::ErrorKind::InvalidInput.into()),
                None => fs::read_link(self.on_disk(next)),
            }
        })
    }

    fn is_there(&self, path: &Path) -> bool {
        let is_listed = self.files.innermost(path).is_some_and(|(node, rest)| {
            node.item != Item::Mount(Mount::Private) || rest.as_os_str().is_empty()
        });
        is_listed || path.ancestors().any(|above| self.added.contains(above))
    }

    fn need(&mut self, path: &Path, needed_by: &Path) {
        let PathResolution { start, end, links, .. } = self.resolve_path(path);
        let lacking = Vec::from_iter(links.iter().chain([&end]).filter(|it| !self.is_there(it)));
        let Some(first) = lacking.first() else { return };
        // The signer follows links, so the first thing that lacks stands for the rest, if it leads
        // there.
        let tidy = if self.resolve_path(first).end == end {
            (*first).clone()
        } else {
            start.components().collect()
        };
        self.pending.extend((!self.is_there(&end)).then(|| end.clone()));
        // A link to a directory does not bring what is in that.
        let added = lacking.into_iter().filter(|it| **it == end || !self.on_disk(it).is_dir());
        self.added.extend(Vec::from_iter(added.cloned()));
        self.needs.push(Need {
            path: self.files.as_entry(&tidy),
            needed_by: self.files.as_entry(needed_by),
        });
    }

    fn follow_link(&mut self, link: &Path) {
        let end = self.resolve_path(link).end;
        let on_disk = self.on_disk(&end);
        let Ok(found) = on_disk.metadata() else { return };
        let is_readable = |path: &Path| rustix::fs::access(path, Access::READ_OK).is_ok();
        // What the system keeps from other users is a secret.
        let is_public = found.mode() & 0o004 != 0 || self.files.as_entry(&end).is_relative();
        let is_fit = found.is_file() && is_readable(&on_disk)
            || found.is_dir()
                && !is_common(&end)
                && !self.files.directory().starts_with(&end)
                && (self.is_there(&end)
                    || WalkDir::new(&on_disk).into_iter().all(|it| {
                        it.is_ok_and(|it| it.path_is_symlink() || is_readable(it.path()))
                    }));
        if is_fit
            && is_public
            && !is_kernels_own(&end)
            && !NEVER_NEEDED.iter().any(|it| end.starts_with(it))
        {
            self.need(link, link);
        }
    }

    fn examine(&mut self, path: &Path, on_disk: &Path) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_executable = on_disk.metadata().is_ok_and(|found| found.mode() & 0o111 != 0);
        if !is_executable && !name.contains(".so") && !name.ends_with(".node") {
            return;
        }
        let Some(linking) = linking::of(on_disk) else { return };
        let search = self.files.source.variable("PATH").unwrap_or(USUAL_SEARCH_PATH);
        let found_by_env = linking
            .found_by_env
            .iter()
            .flat_map(|name| env::split_paths(search).map(move |it| it.join(name)));
        let interpreters = [
            linking.interpreter.iter().find(|it| self.is_file(it)).cloned(),
            found_by_env.into_iter().find(|it| self.is_file(it)),
        ];
        let libraries =
            linking.libraries.iter().map(|name| self.find_library(name, &linking, path));
        for needed in Vec::from_iter(interpreters.into_iter().chain(libraries).flatten()) {
            self.need(&needed, path);
        }
    }

    fn is_file(&self, path: &Path) -> bool {
        self.on_disk(&self.resolve_path(path).end).is_file()
    }

    /// As `ld.so` would on this machine. One that it would not find must have been loaded before.
    fn find_library(&self, name: &OsStr, linking: &Linking, user: &Path) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(PathBuf::from(name)).filter(|path| self.is_file(path));
        }
        let origin = user.parent()?.to_string_lossy();
        let own = |list: &str| list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
        let lists = [
            linking.rpath.as_deref().filter(|_| linking.runpath.is_none()).map(own),
            self.files.source.variable("LD_LIBRARY_PATH").map(String::from),
            linking.runpath.as_deref().map(own),
        ];
        let first = lists.iter().flatten().flat_map(env::split_paths).map(|it| it.join(name));
        let cached = self.cached.get(name).into_iter().flatten().cloned();
        let last = env::split_paths(USUAL_LIBRARY_PATH).map(|it| it.join(name));
        first
            .chain(cached)
            .chain(last)
            .find(|it| linking::is_for_x86_64(&self.on_disk(&self.resolve_path(it).end)))
    }
}
