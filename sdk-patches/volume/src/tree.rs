//! The B+ tree that holds all but the files' contents. It is copied on write: a node that has
//! changed is *dirty*, and stays in memory until [`Tree::write`] gives it a new block.

use crate::blocks::{Blocks, Pointer};
use crate::{BLOCK, Error, Result, decode, encode};
use alloc::{boxed::Box, vec, vec::Vec};
use core::mem::take;
use core::ops::Range;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A node that has too much can always be split into two that fit.
pub const LARGEST_VALUE: usize = 1024;
/// At most this much of a block goes to the start of a node, to a key and a length, and to a pointer.
const CAPACITY: usize = BLOCK - 4;
const KEY_SIZE: usize = 23;
const POINTER_SIZE: usize = 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Inode,
    /// Of a symbolic link.
    Target,
    Xattr,
    /// In a directory, by the hash of its name.
    Entry,
    /// The pointers to some of a file's blocks.
    Run,
    /// These two belong to no inode. One says which blocks of a segment are in use, and the other
    /// that an inode may have blocks to be freed.
    Bitmap,
    Orphan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub inode: u64,
    pub kind: Kind,
    pub offset: u64,
}

impl Kind {
    pub fn of(self, inode: u64, offset: u64) -> Key {
        Key { inode, kind: self, offset }
    }

    /// All such keys of an inode, from this offset on.
    pub fn from(self, inode: u64, offset: u64) -> Range<Key> {
        self.of(inode, offset)..self.of(inode, u64::MAX)
    }
}

/// Each of a branch's keys but the first is the lowest that its child may hold.
#[derive(Serialize, Deserialize)]
enum Shape<L, C> {
    Leaf(L),
    Branch(Vec<(Key, C)>),
}

type Item = (Key, ByteBuf);
type Items = Vec<Item>;
type Node = Shape<Items, Child>;

#[derive(Serialize, Deserialize)]
struct Child {
    /// `None` if it is dirty, and then so is its parent.
    stored: Option<Pointer>,
    node: Option<Box<Node>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub dirty: usize,
    loaded: usize,
    /// The blocks of the nodes that have become dirty.
    pub replaced: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Tree {
    pub blocks: Blocks,
    pub counts: Counts,
    top: Child,
    /// How many clean nodes may stay in memory.
    most_clean: usize,
    /// Unless it is `None`, a damaged node reads as empty, and is counted here.
    pub damage_count: Option<u64>,
}

fn item_size((_, value): &Item) -> usize {
    KEY_SIZE + value.len()
}

fn index_of(children: &[(Key, Child)], key: Key) -> usize {
    children[1..].partition_point(|(lowest, _)| *lowest <= key)
}

impl Node {
    fn size(&self) -> usize {
        match self {
            Self::Leaf(items) => items.iter().map(item_size).sum(),
            Self::Branch(children) => children.len() * (KEY_SIZE + POINTER_SIZE),
        }
    }

    /// Files grow at their ends, so the left part keeps what comes before the entry that is `new`.
    fn split(&mut self, new: usize) -> (Key, Self) {
        match self {
            Self::Leaf(items) => {
                let sums = items.iter().scan(0, |sum, item| {
                    *sum += item_size(item);
                    Some(*sum)
                });
                let fitting = |room| sums.clone().take_while(|sum| *sum <= room).count();
                let right =
                    items.split_off(new.clamp(fitting(CAPACITY / 2) + 1, fitting(CAPACITY)));
                (right[0].0, Self::Leaf(right))
            }
            Self::Branch(children) => {
                let right = children.split_off(new.max(children.len() / 2));
                (right[0].0, Self::Branch(right))
            }
        }
    }
}

impl Child {
    fn stored_at(pointer: Pointer) -> Self {
        Self { stored: Some(pointer), node: None }
    }

    fn dirty(node: Node, counts: &mut Counts) -> Self {
        (counts.dirty, counts.loaded) = (counts.dirty + 1, counts.loaded + 1);
        Self { stored: None, node: Some(node.into()) }
    }

    fn load(&mut self, blocks: &mut Blocks, counts: &mut Counts) -> Result<&mut Node> {
        if let (Some(pointer), None) = (self.stored, &self.node) {
            // A hole's zeros are an empty leaf.
            let mut block = vec![0; BLOCK];
            blocks.read(&[pointer], &mut block)?;
            self.node = Some(Box::new(match decode(&block)? {
                Shape::Leaf(items) => Node::Leaf(items),
                Shape::Branch(all) => Node::Branch(
                    all.into_iter().map(|(key, it)| (key, Self::stored_at(it))).collect(),
                ),
            }));
            counts.loaded += 1;
        }
        Ok(self.node.as_mut().expect("it is loaded"))
    }

    fn change(&mut self, blocks: &mut Blocks, counts: &mut Counts) -> Result<&mut Node> {
        self.load(blocks, counts)?;
        if let Some(Pointer { address, .. }) = self.stored.take() {
            counts.replaced.extend((address != 0).then_some(address));
            counts.dirty += 1;
        }
        self.load(blocks, counts)
    }

    /// For one that leaves the tree.
    fn dissolve(mut self, blocks: &mut Blocks, counts: &mut Counts) -> Result<Node> {
        self.change(blocks, counts)?;
        (counts.dirty, counts.loaded) = (counts.dirty - 1, counts.loaded - 1);
        Ok(*self.node.expect("it is loaded"))
    }

    /// Gives the new node on its right, if it has had to split.
    fn set(
        &mut self,
        (blocks, counts): (&mut Blocks, &mut Counts),
        key: Key,
        value: Option<ByteBuf>,
    ) -> Result<Option<(Key, Self)>> {
        let (node, removes) = (self.change(blocks, counts)?, value.is_none());
        let changed = match node {
            Node::Leaf(items) => {
                let found = items.binary_search_by_key(&key, |(key, _)| *key);
                let (Ok(at) | Err(at)) = found;
                items.splice(at..at + usize::from(found.is_ok()), value.map(|it| (key, it)));
                at
            }
            Node::Branch(children) => {
                let at = index_of(children, key);
                match children[at].1.set((blocks, counts), key, value)? {
                    Some(right) => children.insert(at + 1, right),
                    None if removes => Self::merge(children, at, blocks, counts)?,
                    None => {}
                }
                at + 1
            }
        };
        let right = (node.size() > CAPACITY).then(|| node.split(changed));
        Ok(right.map(|(lowest, node)| (lowest, Self::dirty(node, counts))))
    }

    /// Joins a child that has become small with a neighbour, if the two fit in one block.
    fn merge(
        children: &mut Vec<(Key, Self)>,
        at: usize,
        blocks: &mut Blocks,
        counts: &mut Counts,
    ) -> Result<()> {
        let size = children[at].1.load(blocks, counts)?.size();
        if size == 0 {
            return children.remove(at).1.dissolve(blocks, counts).map(drop);
        } else if size > CAPACITY / 4 || children.len() == 1 {
            return Ok(());
        }
        let other = if at == 0 { 1 } else { at - 1 };
        if size + children[other].1.load(blocks, counts)?.size() <= CAPACITY {
            let (lowest, right) = children.remove(at.max(other));
            let right = right.dissolve(blocks, counts)?;
            match (children[at.min(other)].1.change(blocks, counts)?, right) {
                (Node::Leaf(left), Node::Leaf(right)) => left.extend(right),
                (Node::Branch(left), Node::Branch(mut right)) => {
                    right[0].0 = lowest;
                    left.extend(right);
                }
                _ => unreachable!("all leaves are at one depth"),
            }
        }
        Ok(())
    }

    /// Writes the dirty nodes, children first, and lists their pointers in that order.
    fn write(
        &self,
        blocks: &mut Blocks,
        addresses: &[u64],
        written: &mut Vec<Pointer>,
    ) -> Result<Pointer> {
        let shape = match (self.stored, self.node.as_deref()) {
            (Some(pointer), _) => return Ok(pointer),
            (_, Some(Node::Leaf(items))) => Shape::Leaf(items),
            (_, Some(Node::Branch(all))) => {
                let all =
                    all.iter().map(|(key, it)| Ok((*key, it.write(blocks, addresses, written)?)));
                Shape::Branch(all.collect::<Result<_>>()?)
            }
            (None, None) => unreachable!("a dirty node stays in memory"),
        };
        let (mut pointer, bytes) = ([Pointer::HOLE], encode(&shape));
        assert!(bytes.len() <= BLOCK);
        pointer[0].address = addresses[written.len()];
        blocks.write(&mut pointer, &bytes)?;
        written.extend(pointer);
        Ok(pointer[0])
    }

    fn children(&mut self) -> impl Iterator<Item = &mut Self> {
        let all = match self.node.as_deref_mut() {
            Some(Node::Branch(all)) => &mut all[..],
            _ => &mut [],
        };
        all.iter_mut().map(|(_, child)| child)
    }

    fn make_clean(&mut self, written: &mut dyn Iterator<Item = Pointer>) {
        if self.stored.is_none() {
            self.children().for_each(|child| child.make_clean(written));
            self.stored = written.next();
        }
    }

    fn drop_clean(&mut self) {
        self.node.take_if(|_| self.stored.is_some());
        self.children().for_each(Self::drop_clean);
    }
}

impl Tree {
    pub fn new(blocks: Blocks, top: Pointer, most_clean: usize) -> Self {
        let top = Child::stored_at(top);
        Self { blocks, counts: Counts::default(), top, most_clean, damage_count: None }
    }

    /// Forgets every change since this was the top.
    pub fn reset(&mut self, top: Pointer) {
        (self.top, self.counts) = (Child::stored_at(top), Counts::default());
    }

    pub fn drop_clean_nodes(&mut self) {
        self.top.drop_clean();
        self.counts.loaded = self.counts.dirty;
    }

    fn stay_small(&mut self) {
        if self.counts.loaded > self.counts.dirty + self.most_clean {
            self.drop_clean_nodes();
        }
    }

    /// The items from this key on in its leaf, and the lowest key of the next leaf.
    fn leaf_from(&mut self, key: Key) -> Result<(&[Item], Option<Key>)> {
        self.stay_small();
        let (mut child, mut next) = (&mut self.top, None);
        loop {
            match (child.load(&mut self.blocks, &mut self.counts), &mut self.damage_count) {
                (Ok(Node::Leaf(items)), _) => {
                    return Ok((&items[items.partition_point(|it| it.0 < key)..], next));
                }
                (Ok(Node::Branch(children)), _) => {
                    let at = index_of(children, key);
                    next = children.get(at + 1).map(|it| it.0).or(next);
                    child = &mut children[at].1;
                }
                (Err(Error::Damaged | Error::Unreadable(_)), Some(count)) => {
                    *count += 1;
                    return Ok((&[], next));
                }
                (Err(error), _) => return Err(error),
            }
        }
    }

    pub fn get(&mut self, key: Key) -> Result<Option<&[u8]>> {
        Ok(self.leaf_from(key)?.0.first().filter(|it| it.0 == key).map(|it| &it.1[..]))
    }

    /// The first items in a range.
    pub fn first(&mut self, keys: Range<Key>, most: usize) -> Result<Items> {
        let (mut found, mut next) = (Vec::new(), Some(keys.start));
        while let Some(from) = next.filter(|from| *from < keys.end && found.len() < most) {
            let items;
            (items, next) = self.leaf_from(from)?;
            found.extend(
                items.iter().take_while(|it| it.0 < keys.end).take(most - found.len()).cloned(),
            );
        }
        Ok(found)
    }

    /// With `None`, it removes the item. Otherwise no node leaves the tree.
    pub fn set(&mut self, key: Key, value: Option<ByteBuf>) -> Result<()> {
        assert!(value.as_ref().is_none_or(|it| it.len() <= LARGEST_VALUE));
        self.stay_small();
        let Self { blocks, counts, top, .. } = self;
        if let Some(right) = top.set((blocks, counts), key, value)? {
            let left = core::mem::replace(top, Child::stored_at(Pointer::HOLE));
            *top = Child::dirty(Node::Branch(vec![(key, left), right]), counts);
        }
        while let Some(Node::Branch(children)) = top.node.as_deref_mut()
            && children.len() == 1
        {
            let only = take(children).remove(0).1;
            core::mem::replace(top, only).dissolve(blocks, counts)?;
        }
        Ok(())
    }

    /// There must be an address for each dirty node. If it fails, they all stay dirty.
    pub fn write(&mut self, addresses: &[u64]) -> Result<Pointer> {
        let mut written = Vec::new();
        let top = self.top.write(&mut self.blocks, addresses, &mut written)?;
        assert!(written.len() == addresses.len());
        self.top.make_clean(&mut written.into_iter());
        self.counts.dirty = 0;
        Ok(top)
    }
}
