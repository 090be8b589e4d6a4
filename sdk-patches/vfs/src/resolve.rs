//! From a path of the program's to a place in a file system.

use crate::{Caller, Descriptor, FileSystem, Whereabouts, path};
use alloc::{collections::BTreeMap, vec::Vec};
use core::cell::Cell;
use core::ops::Deref;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_catalog::walk::{self, Mounts, Node, ResolvedPath, Rules};
use ratel_catalog::{Catalog, Mount};
use ratel_syscalls::Errno;
use ratel_syscalls::files::FileOp;

/// Where a path leads.
pub struct Path {
    pub file_system: &'static dyn FileSystem,
    /// Where it starts, if the file system resolves whole paths. Otherwise it is absolute.
    pub directory: i32,
    /// Whether a link at its end is to be followed. The resolver has done so, where it could.
    pub follows: bool,
    /// The host has not been asked whether there are links in it, so the call must fail with ELOOP
    /// if there are.
    pub is_unchecked: bool,
    pub resolved: ResolvedPath,
}

impl Deref for Path {
    type Target = ResolvedPath;

    fn deref(&self) -> &ResolvedPath {
        &self.resolved
    }
}

/// What a call names.
pub enum Target {
    Descriptor(Descriptor),
    Path(Path),
}

/// What the walk through the catalog asks of the file systems.
struct Walker<'a> {
    cx: &'a Caller,
    /// Whether to take it that the host's directories hold no links.
    is_optimistic: bool,
    has_assumed: bool,
    /// Whether the outcome may be another the next time.
    has_asked: Cell<bool>,
}

/// Where paths lead that only the catalog decides. A key is the directory, a NUL, whether a
/// last link is followed, and the path.
#[derive(Default)]
pub(crate) struct KnownPaths(BTreeMap<Vec<u8>, ResolvedPath>);

const MOST_KNOWN_PATHS: usize = 1024;
const LONGEST_KNOWN_PATH: usize = 512;

impl Catalog for Walker<'_> {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        (&self.cx.vfs.catalog).read(offset, into);
    }

    fn note_use(&mut self, inode: u64) {
        (&self.cx.vfs.catalog).note_use(inode);
    }
}

impl<'a> Walker<'a> {
    fn new(cx: &'a Caller, is_optimistic: bool) -> Self {
        Self { cx, is_optimistic, has_assumed: false, has_asked: false.into() }
    }

    fn at(&self, path: &ResolvedPath) -> &'static dyn FileSystem {
        self.has_asked.set(true);
        self.cx.vfs.file_system(&path.node)
    }
}

impl Mounts for Walker<'_> {
    fn link_target(
        &mut self,
        path: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        match path.mount() {
            Some(Mount::Plain) if self.is_optimistic => {
                self.has_assumed = true;
                return Ok(None);
            }
            Some(Mount::Processes { .. }) => self.cx.open_all_on_host(),
            _ => {}
        }
        self.at(path).follow_link(self.cx, path, is_last)
    }

    fn is_no_directory(&self, path: &ResolvedPath) -> bool {
        self.at(path).check_directory(self.cx, path, false) == Err(Errno::ENOTDIR)
    }

    fn is_hosts_link(&self, path: &ResolvedPath) -> bool {
        path.mount().is_some()
            && self.cx.run().is_signed()
            && self.at(path).is_hosts_link(self.cx, path)
            && self.cx.host.defends(defence::HOST_LINKS)
    }

    fn is_public(&self, path: &ResolvedPath) -> bool {
        self.at(path).is_public(self.cx, path)
    }

    fn is_magic_link(&self, path: &ResolvedPath) -> bool {
        self.at(path).is_magic_link(path)
    }
}

impl Caller {
    pub fn resolve(&self, directory: i32, path: Vec<u8>, follows: bool) -> Result<Path, Errno> {
        let rules = Rules { follows, ..Rules::default() };
        self.leave_to_host(directory, path, rules)
            .or_else(|path| self.walk(directory, &path, rules, false))
    }

    /// The directory at an absolute path that was resolved before.
    pub fn resolve_directory(&self, path: &[u8]) -> Result<Path, Errno> {
        self.resolve(AT_FDCWD, [path, b"/."].concat(), true)
    }

    /// Gives the path back unless the host is to resolve it.
    pub(crate) fn leave_to_host(
        &self,
        directory: i32,
        path: Vec<u8>,
        rules: Rules,
    ) -> Result<Path, Vec<u8>> {
        match &self.vfs.host_root {
            Some((root, mounts)) if !self.enters_mount(mounts, directory, &path, rules) => {
                let resolved = ResolvedPath::left_to(Mount::Plain, path);
                let follows = rules.follows;
                Ok(Path { file_system: *root, directory, follows, is_unchecked: false, resolved })
            }
            _ => Err(path),
        }
    }

    /// Only with `is_optimistic` can it give a path that [`Path::is_unchecked`].
    pub(crate) fn walk(
        &self,
        directory: i32,
        path: &[u8],
        rules: Rules,
        is_optimistic: bool,
    ) -> Result<Path, Errno> {
        let is_scoped = rules.flags & (RESOLVE_BENEATH | RESOLVE_IN_ROOT) != 0;
        let start = match directory {
            _ if path.first().is_none_or(|byte| *byte == b'/' && !is_scoped) => {
                Whereabouts::default()
            }
            AT_FDCWD => self.working_directory(),
            fd => self.whereabouts_of_directory(&self.descriptor(fd)?)?,
        };
        let rules = Rules { anchor: start.anchor, ..rules };
        let mut resolved = self.walk_from(&start, path, rules, is_optimistic)?;
        if matches!(resolved.mount(), Some(Mount::Processes { .. })) {
            self.open_all_on_host();
        }
        let is_unchecked =
            is_optimistic && resolved.mount() == Some(&Mount::Plain) && resolved.inode == 0;
        if (rules.follows || path.ends_with(b"/"))
            && let Some(file) = self.vfs.file_system(&resolved.node).follow_to_file(self, &resolved)
        {
            resolved = self.place_of(&file);
        }
        let file_system = self.vfs.file_system(&resolved.node);
        if file_system.resolves_whole_paths() {
            let slash: &[u8] = if path.ends_with(b"/") { b"/" } else { b"" };
            resolved = ResolvedPath::left_to(Mount::Plain, [resolved.name(), slash].concat());
        }
        Ok(Path {
            file_system,
            directory: AT_FDCWD,
            follows: rules.follows,
            is_unchecked,
            resolved,
        })
    }

    fn walk_from(
        &self,
        start: &Whereabouts,
        path: &[u8],
        rules: Rules,
        is_optimistic: bool,
    ) -> Result<ResolvedPath, Errno> {
        let is_usual = rules.flags == 0 && start.anchor.is_none();
        let key = is_usual.then(|| [&start.path, &[0, rules.follows.into()][..], path].concat());
        let known = || self.vfs.known_paths.lock(self.host);
        if let Some(resolved) = key.as_ref().and_then(|key| known().0.get(key).cloned()) {
            return Ok(resolved);
        }
        let mut walker = Walker::new(self, is_optimistic);
        let outcome =
            walk::resolve_by(&mut walker, self.vfs.catalog.top(), &start.path, path, rules);
        let has_asked = walker.has_asked.get();
        // After a name that might be a link, `..` could lead anywhere.
        if walker.has_assumed && (has_asked || outcome.is_err()) {
            return self.walk_from(start, path, rules, false);
        }
        let resolved = outcome?;
        if let Some(key) = key.filter(|_| !has_asked)
            && key.len().max(resolved.path.len()) <= LONGEST_KNOWN_PATH
        {
            let known = &mut known().0;
            if known.len() == MOST_KNOWN_PATHS {
                known.clear();
            }
            known.extend((!walker.has_assumed).then(|| (key, resolved.clone())));
        }
        Ok(resolved)
    }

    /// Under a root that is the host's. The host is not asked, so no link leads into a mount.
    fn enters_mount(&self, mounts: &[&str], directory: i32, path: &[u8], rules: Rules) -> bool {
        if !path.starts_with(b"/") || rules.flags & RESOLVE_IN_ROOT != 0 {
            let has_path = |fd| self.table().inside(fd).is_some_and(|it| it.open.path.is_some());
            return directory != AT_FDCWD && has_path(directory);
        }
        mounts.iter().any(|mount| {
            let mut names = path::names(path);
            path::names(mount.as_bytes()).all(|name| names.next() == Some(name))
        })
    }

    /// It asks no file system, since such a path has no link in it.
    pub fn place_of(&self, Whereabouts { path, anchor, .. }: &Whereabouts) -> ResolvedPath {
        let catalog = &self.vfs.catalog;
        let mut place =
            path::names(path).fold(catalog.top(), |place, name| catalog.step(&place, name));
        place.anchor = anchor.map(|id| (id, place.path.len()));
        place
    }

    fn whereabouts_of_directory(&self, fd: &Descriptor) -> Result<Whereabouts, Errno> {
        // One that the host has given could be anywhere.
        let unknown = || fd.stat(self).and_then(|it| it.check_directory()).and(Err(Errno::EACCES));
        fd.open.whereabouts(self).map_or_else(unknown, Ok)
    }

    /// For a target that the program is to be given: `realpath` and its like follow it by
    /// themselves.
    pub fn check_link(&self, link: &ResolvedPath, target: &[u8]) -> Result<(), Errno> {
        let ((directory, name), mut walker) = (path::split(&link.path), Walker::new(self, false));
        if !walker.is_hosts_link(link) {
            return Ok(());
        } else if self.vfs.is_name_of_code(name) {
            self.vfs.check_plain_code(&link.path)?;
        }
        let is_trap = walk::leads_to_secret(&mut walker, self.vfs.catalog.top(), directory, target);
        if is_trap { Err(Errno::EACCES) } else { Ok(()) }
    }

    pub(crate) fn check_directory(&self, path: &Path, enters: bool) -> Result<(), Errno> {
        match path.node {
            Node::Unlisted => Err(self.vfs.deny(path, FileOp::Enter)),
            _ => path.file_system.check_directory(self, path, enters),
        }
    }

    /// The walk leaves this to the host. But Linux finds it out before it looks at a call's other
    /// path.
    pub fn is_under_a_file(&self, path: &Path) -> bool {
        let parent = || self.resolve(AT_FDCWD, path::split(&path.path).0.into(), true);
        path.mount().is_some()
            && !path.is_root()
            && !path.file_system.resolves_whole_paths()
            && parent().and_then(|it| self.check_directory(&it, false)) == Err(Errno::ENOTDIR)
    }
}
