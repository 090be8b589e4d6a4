//! A file system that is simple enough to be right, and random operations on it and on a volume.

use fastrand::Rng;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_volume::{Actor, BLOCK, Error, Inode, MOST_AT_ONCE, Place, Result, TOP, User, Volume};
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Default, PartialEq)]
pub struct Node {
    kind: u32,
    /// The contents, or a link's target.
    bytes: Vec<u8>,
    xattr: Option<Vec<u8>>,
}

/// Each path, with its node and its count of links.
pub type Snapshot = BTreeMap<String, (Rc<Node>, u64)>;

#[derive(Clone, Default)]
pub struct Model {
    names: BTreeMap<String, usize>,
    nodes: Vec<Rc<Node>>,
}

#[derive(Debug)]
pub enum Operation {
    Create(String, u32, Vec<u8>),
    Link(String, String),
    Remove(String),
    Rename(String, String, u32),
    Write(String, usize, usize, u8),
    Truncate(String, usize),
    Punch(String, std::ops::Range<usize>),
    Allocate(String, std::ops::Range<usize>),
    Xattr(String, Option<usize>),
    Sync,
    Close,
}

fn pattern(length: usize, first: u8) -> Vec<u8> {
    (0..length).map(|at| first.wrapping_add((at / 7) as u8) | 1).collect()
}

fn is_under(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.starts_with('/'))
}

pub fn find(volume: &mut Volume, path: &str) -> Result<Place> {
    volume.find(&User::default(), TOP, path.as_bytes())
}

pub fn read_all(volume: &mut Volume, inode: &Inode) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < inode.size as usize {
        let length = if bytes.len() < 3 * BLOCK { 3000 } else { MOST_AT_ONCE };
        bytes.extend(volume.read(inode, bytes.len() as u64, length)?);
    }
    Ok(bytes)
}

pub fn snapshot(volume: &mut Volume) -> Result<Snapshot> {
    let (mut all, mut pending) = (Snapshot::new(), vec![(String::new(), TOP)]);
    while let Some((directory, number)) = pending.pop() {
        assert_eq!(volume.path_of(number)?, directory.as_bytes());
        for (entry, _) in volume.list(number, 0, usize::MAX)? {
            let path = format!("{directory}/{}", str::from_utf8(&entry.name).unwrap());
            let inode = find(volume, &path)?.inode()?;
            assert_eq!((inode.number, inode.mode >> 12), (entry.inode, entry.kind));
            let bytes = match inode.kind() {
                S_IFREG => read_all(volume, &inode)?,
                _ => volume.target(&inode)?,
            };
            let xattr = match volume.xattr(&User::default(), &inode, b"trusted.a") {
                Err(Error::Errno(Errno::ENODATA)) => None,
                value => Some(value?),
            };
            pending.extend(inode.is_directory().then(|| (path.clone(), inode.number)));
            all.insert(path, (Rc::new(Node { kind: inode.kind(), bytes, xattr }), inode.links));
        }
    }
    Ok(all)
}

impl Operation {
    /// Each is one transaction, as far as a snapshot can tell.
    pub fn random(rng: &mut Rng, model: &Model) -> Self {
        let pick = |rng: &mut Rng, kind: Option<u32>| {
            let all = model.names.keys().filter(|it| kind.is_none() || model.kind(it) == kind);
            rng.choice(Vec::from_iter(all.cloned())).unwrap_or("/missing".into())
        };
        let mut any = |is_new: bool| match (is_new, rng.bool()) {
            (false, _) => pick(rng, None),
            (_, is_deep) => {
                let directory = if is_deep { pick(rng, Some(S_IFDIR)) } else { String::new() };
                format!(
                    "{directory}/{}",
                    rng.char('a'..='f').to_string().repeat([1, 255][rng.usize(..2)])
                )
            }
        };
        let (old, other, new) = (any(false), any(false), any(true));
        let (file, block) = (pick(rng, Some(S_IFREG)), rng.usize(..40) * BLOCK);
        let (offset, length) =
            (block + [0, rng.usize(..BLOCK)][rng.usize(..2)], 1 << rng.u32(..18));
        match rng.u8(..24) {
            0..3 => Self::Create(new, S_IFREG, vec![]),
            3 => Self::Create(new, S_IFDIR, vec![]),
            4 => Self::Create(new, S_IFLNK, pattern(rng.usize(1..4096), 1)),
            5 => Self::Link(old, new),
            6 | 7 => Self::Remove(old),
            8 => Self::Rename(old, new, 0),
            9 => Self::Rename(old, other, [0, RENAME_EXCHANGE, RENAME_NOREPLACE][rng.usize(..3)]),
            10 => Self::Truncate(file, offset),
            11 => Self::Punch(file, block..block + BLOCK * rng.usize(1..40)),
            12 => Self::Punch(file, offset..rng.usize(offset + 1..=block + BLOCK)),
            13 => Self::Allocate(file, offset..offset + length),
            14 => Self::Xattr(old, rng.bool().then(|| rng.usize(..3000))),
            15 | 16 => Self::Sync,
            17 if rng.u8(..3) == 0 => Self::Close,
            _ => Self::Write(file, offset, rng.usize(length / 2 + 1..=length), rng.u8(..)),
        }
    }

    pub fn apply(&self, volume: &mut Volume) -> Result<()> {
        let actor = &Actor::default();
        let inode = |volume: &mut Volume, path| find(volume, path)?.inode();
        let wide = |bytes: &std::ops::Range<usize>| bytes.start as u64..bytes.end as u64;
        match self {
            Self::Create(path, kind, target) => find(volume, path)
                .and_then(|place| volume.create(actor, &place, *kind, target))
                .map(drop),
            Self::Link(old, new) => {
                let (old, new) = (inode(volume, old)?, find(volume, new)?);
                volume.link(actor, &old, &new)
            }
            Self::Remove(path) => {
                let place = find(volume, path)?;
                volume.remove(actor, &place, place.inode()?.is_directory())?;
                volume.release(place.inode()?.number, actor.now).map(drop)
            }
            Self::Rename(old, new, flags) => {
                let (old, new) = (find(volume, old)?, find(volume, new)?);
                volume.rename(actor, [&old, &new], *flags)?;
                new.found.iter().try_for_each(|it| volume.release(it.number, actor.now).map(drop))
            }
            Self::Write(path, offset, length, first) => inode(volume, path).and_then(|mut it| {
                volume.write(actor, &mut it, *offset as u64, &pattern(*length, *first))
            }),
            Self::Truncate(path, size) => {
                inode(volume, path).and_then(|it| volume.truncate(actor, it, *size as u64))
            }
            Self::Punch(path, bytes) => {
                inode(volume, path).and_then(|it| volume.punch(actor, it, wide(bytes)))
            }
            Self::Allocate(path, bytes) => {
                inode(volume, path).and_then(|it| volume.allocate(actor, it, wide(bytes), true))
            }
            Self::Xattr(path, length) => inode(volume, path).and_then(|it| {
                volume.set_xattr(
                    actor,
                    it,
                    (b"trusted.a", length.map(|it| pattern(it, 2)).as_deref()),
                    0,
                )
            }),
            Self::Sync => volume.sync(),
            Self::Close => volume.close(),
        }
    }
}

impl Model {
    fn kind(&self, path: &str) -> Option<u32> {
        if path.is_empty() { Some(S_IFDIR) } else { Some(self.nodes[*self.names.get(path)?].kind) }
    }

    fn node(&mut self, path: &str) -> Option<&mut Node> {
        Some(Rc::make_mut(&mut self.nodes[*self.names.get(path)?]))
    }

    fn can_hold(&self, path: &str) -> bool {
        self.kind(path.rsplit_once('/').unwrap().0) == Some(S_IFDIR)
    }

    fn is_empty(&self, path: &str) -> bool {
        !self.names.keys().any(|it| is_under(it, path))
    }

    fn add(&mut self, path: &str, node: usize) -> Option<()> {
        (self.can_hold(path) && self.kind(path).is_none())
            .then(|| _ = self.names.insert(path.into(), node))
    }

    fn rename(&mut self, old: &str, new: &str, flags: u32) -> Option<()> {
        let (source, target) = (self.kind(old)?, self.kind(new));
        let fits = match (flags, target) {
            (RENAME_NOREPLACE, Some(_)) | (RENAME_EXCHANGE, None) => false,
            _ if self.names.get(old) == self.names.get(new) => return Some(()),
            (0, Some(target)) => (source == S_IFDIR) == (target == S_IFDIR) && self.is_empty(new),
            _ => self.can_hold(new),
        };
        (fits && !is_under(new, old) && !is_under(old, new)).then_some(())?;
        let mut take = |top: &str, to: &str| {
            let all = self.names.extract_if(.., |path, _| path == top || is_under(path, top));
            Vec::from_iter(all.map(|(path, node)| (path.replacen(top, to, 1), node)))
        };
        let (moved, returned) = (take(old, new), take(new, old));
        self.names.extend(
            moved.into_iter().chain(returned.into_iter().filter(|_| flags == RENAME_EXCHANGE)),
        );
        Some(())
    }

    /// `None` if it must fail.
    pub fn apply(&mut self, operation: &Operation) -> Option<()> {
        let grow = |bytes: &mut Vec<u8>, size: usize| bytes.resize(size.max(bytes.len()), 0);
        match operation {
            Operation::Create(path, kind, target) => {
                self.nodes.push(Rc::new(Node { kind: *kind, bytes: target.clone(), xattr: None }));
                self.add(path, self.nodes.len() - 1)?
            }
            Operation::Link(old, new) if self.kind(old)? != S_IFDIR => {
                self.add(new, self.names[old])?
            }
            Operation::Remove(path) if self.is_empty(path) => _ = self.names.remove(path)?,
            Operation::Link(..) | Operation::Remove(_) => return None,
            Operation::Rename(old, new, flags) => self.rename(old, new, *flags)?,
            Operation::Write(path, offset, length, first) => {
                let bytes = &mut self.node(path)?.bytes;
                grow(bytes, offset + length);
                bytes[*offset..][..*length].copy_from_slice(&pattern(*length, *first));
            }
            Operation::Truncate(path, size) => self.node(path)?.bytes.resize(*size, 0),
            Operation::Punch(path, hole) => self
                .node(path)?
                .bytes
                .iter_mut()
                .take(hole.end)
                .skip(hole.start)
                .for_each(|it| *it = 0),
            Operation::Allocate(path, bytes) => grow(&mut self.node(path)?.bytes, bytes.end),
            Operation::Xattr(path, None) => _ = self.node(path)?.xattr.take()?,
            Operation::Xattr(path, Some(length)) => {
                self.node(path)?.xattr = Some(pattern(*length, 2))
            }
            Operation::Sync | Operation::Close => {}
        }
        Some(())
    }

    pub fn snapshot(&self) -> Snapshot {
        let links = |path: &str, node: &usize| match self.kind(path) {
            Some(S_IFDIR) => {
                let children =
                    self.names.keys().filter(|it| it.rsplit_once('/').unwrap().0 == path);
                2 + children.filter(|it| self.kind(it) == Some(S_IFDIR)).count()
            }
            _ => self.names.values().filter(|it| *it == node).count(),
        };
        let entry = |(path, node): (&String, &usize)| {
            (path.clone(), (self.nodes[*node].clone(), links(path, node) as u64))
        };
        self.names.iter().map(entry).collect()
    }
}
