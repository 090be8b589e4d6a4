//! Follows a path, name by name, inside the enclave. The host never resolves a `..` or a link.

use crate::{Catalog, Children, Entry, File, Kind, Mount, PATTERNS, pattern};
use alloc::vec::Vec;
use linux_raw_sys::general::{
    RESOLVE_BENEATH, RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV,
};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

// As on Linux.
const MAX_LINKS: usize = 40;
const MAX_NAME: usize = 255;
/// Linux limits the path that a call is given, but not how deep a file lies. The work of a walk
/// grows with the square of that, so here it has a limit too.
const MAX_PATH: usize = 32 << 10;

/// Where a path leads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResolvedPath {
    /// Absolute, through no link, and with no `.` or `..`. Empty for the root.
    pub path: Vec<u8>,
    pub node: Node,
    /// 0 unless the catalog has an entry for it.
    pub inode: u64,
    /// Those that the catalog has.
    pub children: Children,
    /// Whether it is a file whose bytes are in the catalog.
    pub is_carried: bool,
    /// Whether the way here went through a link whose target the host chose.
    pub is_led_by_host: bool,
    /// What the start of `path` stands for, even if it has been renamed since, and its length.
    pub anchor: Option<(u64, usize)>,
    /// The host's path for the start of `path`, and the length of that start.
    host_root: Vec<u8>,
    root_length: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    File(File),
    Link(Vec<u8>),
    Directory {
        /// Otherwise a name that it lacks is denied, rather than absent.
        is_whole: bool,
    },
    /// At or under a mount. It need not exist.
    Mounted(Mount),
    /// In a trusted directory that has no such name.
    Absent,
    Unlisted,
}

/// What the catalog cannot tell.
pub trait Mounts: Catalog {
    /// The target, if this place under a mount is a link.
    fn link_target(
        &mut self,
        place: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno>;
    /// Whether this place under a mount is known to be some other kind of file.
    fn is_no_directory(&self, _place: &ResolvedPath) -> bool {
        false
    }
    /// Whether the host chose that target.
    fn is_hosts_link(&self, place: &ResolvedPath) -> bool;
    /// Whether this place in `/proc` holds only what the host knows.
    fn is_public(&self, place: &ResolvedPath) -> bool;
    /// Whether it is one of the links in `/proc` that lead to an open file rather than to a path.
    fn is_magic_link(&self, _place: &ResolvedPath) -> bool {
        false
    }
}

impl ResolvedPath {
    /// For a file system that takes a path as the program has given it.
    pub fn left_to(mount: Mount, path: Vec<u8>) -> Self {
        Self { path, node: Node::Mounted(mount), ..Self::outside() }
    }

    fn outside() -> Self {
        Self {
            path: Vec::new(),
            node: Node::Unlisted,
            inode: 0,
            children: Children::default(),
            is_carried: false,
            is_led_by_host: false,
            anchor: None,
            host_root: Vec::new(),
            root_length: 0,
        }
    }

    /// Whether both lie in one mount, or both in what the catalog itself lists.
    pub fn shares_mount_with(&self, other: &Self) -> bool {
        self.mount() == other.mount() && (self.mount().is_none() || self.root() == other.root())
    }

    pub fn top(catalog: &mut impl Catalog, offset: u64) -> Self {
        catalog.note_use(offset);
        Self::outside().with_entry(offset, catalog.entry(offset))
    }

    /// The path as a program writes it.
    pub fn name(&self) -> &[u8] {
        if self.path.is_empty() { b"/" } else { &self.path }
    }

    /// The host's path of the mount, or of the mapped directory.
    pub fn host_root(&self) -> &[u8] {
        &self.host_root
    }

    /// The enclave's path of the same.
    pub fn root(&self) -> &[u8] {
        &self.path[..self.root_length]
    }

    /// The rest of the path: empty, or from a slash on.
    pub fn beneath(&self) -> &[u8] {
        &self.path[self.root_length..]
    }

    pub fn mount(&self) -> Option<&Mount> {
        if let Node::Mounted(mount) = &self.node { Some(mount) } else { None }
    }

    /// Each pattern of this directory, with the directory as the mount that it is for those names.
    pub fn patterns(&self, catalog: &mut impl Catalog) -> Vec<(Vec<u8>, Self)> {
        let all = catalog.find(self.children, PATTERNS).map(|it| it.1.children).unwrap_or_default();
        let entries = (0..all.count).map(|index| catalog.child(all, index).1);
        entries.map(|entry| (entry.name.clone(), self.clone().with_entry(0, entry))).collect()
    }

    pub fn step(&self, catalog: &mut impl Catalog, name: &[u8]) -> Self {
        if let Some((inode, entry)) = catalog.find(self.children, name) {
            catalog.note_use(inode);
            return self.join(name).with_entry(inode, entry);
        }
        let patterns = self.patterns(catalog);
        let matching = patterns.iter().filter(|(pattern, _)| pattern::matches(pattern, name));
        let found = matching.max_by_key(|(pattern, _)| pattern::narrowness(pattern));
        found.map_or(self, |(_, mount)| mount).join(name)
    }

    /// For a name that the catalog lacks.
    fn join(&self, name: &[u8]) -> Self {
        let node = match &self.node {
            Node::Mounted(mount) => Node::Mounted(mount.clone()),
            Node::Directory { is_whole: true } => Node::Absent,
            _ => Node::Unlisted,
        };
        let (path, host_root) = ([&self.path, &b"/"[..], name].concat(), self.host_root.clone());
        Self { path, node, inode: 0, children: Children::default(), host_root, ..*self }
    }

    fn with_entry(mut self, inode: u64, entry: Entry) -> Self {
        // A mount's files are named from its root, wherever the host has that.
        let whole_path = || [self.host_root(), self.beneath()].concat();
        let host = entry.host.or_else(|| matches!(entry.kind, Kind::Mount(_)).then(whole_path));
        if let Some(host) = host {
            (self.host_root, self.root_length) = (host, self.path.len());
        }
        let is_carried = matches!(entry.kind, Kind::Carried(_));
        let node = match (entry.kind, self.node) {
            (Kind::File(file) | Kind::Carried(file), _) => Node::File(file),
            (Kind::Link(target), _) => Node::Link(target),
            (Kind::Directory, _) | (Kind::Passage, Node::Absent) => {
                Node::Directory { is_whole: true }
            }
            // What lies on the way to a listed file is not there for others to write to.
            (Kind::Passage, Node::Mounted(mount))
                if !matches!(mount, Mount::Private | Mount::Memory) =>
            {
                Node::Mounted(mount)
            }
            (Kind::Passage, _) => Node::Directory { is_whole: false },
            (Kind::Mount(mount), _) => Node::Mounted(mount),
        };
        Self { node, inode, children: entry.children, is_carried, anchor: None, ..self }
    }

    /// Whether the mount is the one at the start of this path.
    pub fn is_root(&self) -> bool {
        self.root_length == self.path.len()
    }

    /// Whether the host would learn something by leading the program here.
    fn is_secret(&self, world: &impl Mounts) -> bool {
        match self.mount() {
            None | Some(Mount::Plain | Mount::Device(_) | Mount::TlsCertificate) => false,
            Some(Mount::Resolvers | Mount::Hosts | Mount::HostName | Mount::Machine(_)) => false,
            Some(Mount::Processes { .. }) => !world.is_public(self),
            Some(_) => true,
        }
    }
}

/// The last name comes first.
fn names_of(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from)
}

/// `directory` is the [`ResolvedPath::path`] at which a relative path starts. A link at the end is
/// followed if `follows`, or if a slash comes after it.
pub fn resolve(
    world: &mut impl Mounts,
    top: ResolvedPath,
    directory: &[u8],
    path: &[u8],
    follows: bool,
) -> Result<ResolvedPath, Errno> {
    resolve_by(world, top, directory, path, Rules { follows, ..Rules::default() })
}

#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub follows: bool,
    /// The `RESOLVE_*` flags of `openat2`.
    pub flags: u32,
    /// The path is the target of a link of the host's.
    pub is_led_by_host: bool,
    /// See [`ResolvedPath::anchor`]. It is for the directory at which a relative path starts.
    pub anchor: Option<u64>,
}

/// Whether a link of the host's in `directory`, with this target, leads to a secret.
pub fn leads_to_secret(
    world: &mut impl Mounts,
    top: ResolvedPath,
    directory: &[u8],
    target: &[u8],
) -> bool {
    let rules = Rules { follows: true, is_led_by_host: true, ..Rules::default() };
    resolve_by(world, top, directory, target, rules) == Err(Errno::EACCES)
}

/// A volume looks a whole path up at once, and fails if there is a link on the way. So one question
/// can do for `first` and the directories that follow it. `names` are in reverse order.
fn count_without_links(world: &mut impl Mounts, first: &ResolvedPath, names: &[Vec<u8>]) -> usize {
    let is_ordinary =
        |name: &&Vec<u8>| !matches!(&name[..], b"." | b"..") && name.len() <= MAX_NAME;
    let following = names[1..].iter().rev().take_while(is_ordinary);
    let last = following.clone().fold(first.clone(), |path, name| path.step(world, name));
    if world.link_target(&last, false) == Ok(None) { 1 + following.count() } else { 0 }
}

/// As [`resolve`].
pub fn resolve_by(
    world: &mut impl Mounts,
    top: ResolvedPath,
    directory: &[u8],
    path: &[u8],
    Rules { follows, flags, mut is_led_by_host, anchor }: Rules,
) -> Result<ResolvedPath, Errno> {
    let has = |flag| flags & flag != 0;
    let is_absolute = path.first().ok_or(Errno::ENOENT)? == &b'/';
    let (is_scoped, mut ancestors) = (has(RESOLVE_BENEATH | RESOLVE_IN_ROOT), Vec::from([top]));
    if is_absolute && has(RESOLVE_BENEATH) {
        return Err(Errno::EXDEV);
    } else if !is_absolute || is_scoped {
        for name in directory.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            ancestors.push(ancestors[ancestors.len() - 1].step(world, name));
        }
        ancestors
            .last_mut()
            .into_iter()
            .for_each(|it| it.anchor = anchor.map(|id| (id, it.path.len())));
    }
    let root_depth = if is_scoped { ancestors.len() } else { 1 };
    let first = has(RESOLVE_NO_XDEV).then(|| ancestors[ancestors.len() - 1].clone());
    let leaves_mount =
        |to: &ResolvedPath| first.as_ref().is_some_and(|it| !it.shares_mount_with(to));
    let follows = follows || path.ends_with(b"/");
    let (mut names, mut links) = (Vec::from_iter(names_of(path)), 0);
    // How many of the next names are known to be no links, once that has been asked.
    let mut cleared = None;
    while let Some(name) = names.pop() {
        let here = &ancestors[ancestors.len() - 1];
        match (&here.node, &name[..]) {
            _ if leaves_mount(here) => return Err(Errno::EXDEV),
            (Node::Mounted(mount), _) if !mount.may_be_directory() => return Err(Errno::ENOTDIR),
            (Node::File(_), _) => return Err(Errno::ENOTDIR),
            (Node::Absent, _) => return Err(Errno::ENOENT),
            (Node::Unlisted, b"..") => break,
            (Node::Mounted(_), b"..") if here.inode == 0 && world.is_no_directory(here) => {
                return Err(Errno::ENOTDIR);
            }
            (_, b"..") if ancestors.len() == root_depth && has(RESOLVE_BENEATH) => {
                return Err(Errno::EXDEV);
            }
            (_, b"..") => ancestors.truncate((ancestors.len() - 1).max(root_depth)),
            (_, b".") => {}
            _ if name.len() > MAX_NAME || here.path.len() + name.len() >= MAX_PATH => {
                return Err(Errno::ENAMETOOLONG);
            }
            _ => {
                let (next, is_last) = (here.step(world, &name), names.is_empty());
                let target = match &next.node {
                    // Even on the way elsewhere, it would learn whether there is such a name.
                    Node::Mounted(it) if is_led_by_host && it.is_encrypted() && next.inode == 0 => {
                        return Err(Errno::EACCES);
                    }
                    _ if is_last && !follows => None,
                    _ if flags != 0 && world.is_magic_link(&next) => {
                        let refuses = has(RESOLVE_NO_SYMLINKS | RESOLVE_NO_MAGICLINKS);
                        return Err(if refuses { Errno::ELOOP } else { Errno::EXDEV });
                    }
                    Node::Link(target) => Some(target.clone()),
                    Node::Mounted(it)
                        if next.inode == 0
                            && it.is_encrypted()
                            && !is_last
                            && let count @ 1.. = cleared.get_or_insert_with(|| {
                                count_without_links(world, &next, &names)
                            }) =>
                    {
                        *count -= 1;
                        None
                    }
                    Node::Mounted(_) if next.inode == 0 => {
                        match world.link_target(&next, is_last) {
                            Err(Errno::ENOENT) if is_last => None,
                            outcome => outcome?,
                        }
                    }
                    _ => None,
                };
                let Some(target) = target else {
                    ancestors.push(next);
                    continue;
                };
                links += 1;
                if links > MAX_LINKS || has(RESOLVE_NO_SYMLINKS) {
                    return Err(Errno::ELOOP);
                }
                is_led_by_host |= world.is_hosts_link(&next);
                if target.first().ok_or(Errno::ENOENT)? == &b'/' {
                    if has(RESOLVE_BENEATH) {
                        return Err(Errno::EXDEV);
                    }
                    ancestors.truncate(root_depth);
                }
                names.extend(names_of(&target));
                cleared = None;
            }
        }
    }
    let place = ResolvedPath { is_led_by_host, ..ancestors.pop().expect("the top stays") };
    if leaves_mount(&place) {
        return Err(Errno::EXDEV);
    }
    if is_led_by_host && place.is_secret(world) { Err(Errno::EACCES) } else { Ok(place) }
}
