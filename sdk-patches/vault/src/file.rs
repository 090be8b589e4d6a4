//! Reads and changes one file. Nothing is held back, so other processes see each change at once.

use crate::header::{self, Body, Metadata, Stored};
use crate::journal::{self, Pages};
use crate::tree::{self, FANOUT, HEIGHTS, LARGEST_SIZE, Node, PageKey, TreePosition, offset_of};
use crate::{Error, FileIo, PAGE, Store};
use alloc::collections::BTreeMap;
use alloc::{boxed::Box, vec, vec::Vec};
use core::ops::Range;
use ratel_syscalls::Errno;
use zerocopy::{FromZeros, IntoBytes};

/// The most bytes of one read or write.
pub const MOST_AT_ONCE: usize = 128 << 10;

/// They cover 32 MiB.
const MOST_CACHED_NODES: usize = 64;
const BLOCK: u64 = PAGE as u64;

/// What is remembered of an open file.
#[derive(Default)]
pub struct File {
    /// Once these are known, the host can neither swap the file nor roll it back.
    pub id_and_generation: Option<([u8; 16], u64)>,
    header: Option<Box<(Stored, Body)>>,
    /// By their pages. One is good for as long as its parent has the same key for it.
    nodes: BTreeMap<u64, (PageKey, Box<Node>)>,
}

pub struct Session<'a, S> {
    file: &'a mut File,
    pub store: &'a mut S,
    body: Body,
    journal: Pages,
}

/// The part of a transaction that concerns the trees.
struct Change {
    /// These blocks get `bytes`.
    blocks: Range<u64>,
    bytes: Vec<u8>,
    /// These become holes.
    dropped: Range<u64>,
    keys: Vec<[u8; 16]>,
    fresh: Pages,
    replaced: Pages,
}

impl File {
    /// Writes the header of an empty file.
    pub fn create(store: &mut impl Store, metadata: Metadata) -> Result<Self, Error> {
        let mut body = Body { metadata, ..Body::new_zeroed() };
        store.random(&mut body.id);
        let stored = header::seal(store, body)?;
        store.run(&mut [FileIo::Write(0, &stored)])?;
        Ok(Self { id_and_generation: Some((body.id, 0)), ..Self::default() })
    }

    /// Runs `look` on the file as it is at one moment. It may run twice: first without a lock,
    /// since a page that another process is changing only fails its check.
    pub fn look<S: Store, T>(
        &mut self,
        store: &mut S,
        mut look: impl FnMut(&mut Session<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.begin(store, None).and_then(|mut session| look(&mut session)).or_else(|_| {
            let outcome = self.begin(store, Some(false)).and_then(|mut session| look(&mut session));
            store.run(&mut [FileIo::Unlock])?;
            outcome
        })
    }

    /// `change` has the file to itself, until it calls one of the session's methods that commit.
    pub fn change<S: Store, T>(
        &mut self,
        store: &mut S,
        change: impl FnOnce(Session<S>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome = self.begin(store, Some(true)).and_then(Session::recover).and_then(change);
        if outcome.is_err() {
            store.run(&mut [FileIo::Unlock])?;
        }
        outcome
    }

    fn begin<'a, S: Store>(
        &'a mut self,
        store: &'a mut S,
        is_exclusive: Option<bool>,
    ) -> Result<Session<'a, S>, Error> {
        let mut stored = [0; header::SIZE];
        let lock = is_exclusive.map(|is_exclusive| FileIo::Lock { is_exclusive });
        store.run(&mut Vec::from_iter(lock.into_iter().chain([FileIo::Read(0, &mut stored)])))?;
        let body = match self.header.as_deref() {
            Some((known, body)) if *known == stored => *body,
            _ => header::open(store, stored)?,
        };
        self.remember(stored, body)?;
        Ok(Session { journal: journal::load(store, &body)?, file: self, store, body })
    }

    fn remember(&mut self, stored: Stored, body: Body) -> Result<(), Error> {
        if self.id_and_generation.is_some_and(|(id, seen)| id != body.id || body.generation < seen)
        {
            return Err(Error::Altered);
        }
        self.id_and_generation = Some((body.id, body.generation));
        self.header = Some(Box::new((stored, body)));
        Ok(())
    }
}

impl<S: Store> Session<'_, S> {
    pub fn metadata(&self) -> Metadata {
        self.body.metadata
    }

    /// Gives the bytes from `offset`, up to `length`, [`MOST_AT_ONCE`] or the end.
    pub fn read(&mut self, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let end =
            offset.saturating_add(length.min(MOST_AT_ONCE) as u64).min(self.body.metadata.size);
        if end <= offset {
            return Ok(Vec::new());
        }
        let blocks = offset / BLOCK..end.div_ceil(BLOCK);
        let mut bytes = vec![0; (blocks.end - blocks.start) as usize * PAGE];
        self.read_blocks(&blocks, &mut bytes)?;
        bytes.drain(..(offset % BLOCK) as usize);
        bytes.truncate((end - offset) as usize);
        Ok(bytes)
    }

    /// Commits. At most [`MOST_AT_ONCE`] bytes.
    pub fn write(mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        assert!(bytes.len() <= MOST_AT_ONCE);
        if bytes.is_empty() {
            return Ok(self.store.run(&mut [FileIo::Unlock])?);
        }
        let end = offset.checked_add(bytes.len() as u64).filter(|end| *end <= LARGEST_SIZE);
        let end = end.ok_or(Errno::EFBIG)?;
        let blocks = offset / BLOCK..end.div_ceil(BLOCK);
        let mut whole = vec![0; (blocks.end - blocks.start) as usize * PAGE];
        for (edge, at) in [(offset, 0), (end, whole.len() - PAGE)] {
            if !edge.is_multiple_of(BLOCK) {
                self.read_blocks(&(edge / BLOCK..edge / BLOCK + 1), &mut whole[at..][..PAGE])?;
            }
        }
        whole[(offset % BLOCK) as usize..][..bytes.len()].copy_from_slice(bytes);
        let metadata = Metadata { size: self.body.metadata.size.max(end), ..self.body.metadata };
        self.commit(metadata, blocks, whole)
    }

    /// Fails now if such a [`Self::write`] would find no room, and otherwise unlocks.
    pub fn reserve(self, offset: u64, length: usize) -> Result<(), Error> {
        let end = offset.checked_add(length as u64).filter(|end| *end <= LARGEST_SIZE);
        let end = end.ok_or(Errno::EFBIG)?;
        // The blocks, the nodes above them, and a journal's page of numbers.
        let most = end.div_ceil(BLOCK) - offset / BLOCK + 2 * HEIGHTS as u64 + 1;
        let (last, journal) =
            (tree::pages_for(end), tree::pages_for(end.max(self.metadata().size)));
        Ok(self.store.run(&mut [
            FileIo::Allocate(offset_of(last.saturating_sub(most)), most.min(last) * BLOCK),
            FileIo::Allocate(offset_of(journal), most * BLOCK),
            FileIo::Unlock,
        ])?)
    }

    /// Commits.
    pub fn truncate(mut self, size: u64) -> Result<(), Error> {
        if size > LARGEST_SIZE {
            return Err(Errno::EFBIG.into());
        }
        let last = size / BLOCK;
        let cuts_a_block = size < self.body.metadata.size && !size.is_multiple_of(BLOCK);
        let (blocks, metadata) = (last..last + u64::from(cuts_a_block), self.body.metadata);
        let mut bytes = self.read(last * BLOCK, (size % BLOCK) as usize)?;
        bytes.resize(usize::from(cuts_a_block) * PAGE, 0);
        self.commit(Metadata { size, ..metadata }, blocks, bytes)
    }

    /// Commits a change of the mode or the names.
    pub fn set_metadata(self, metadata: Metadata) -> Result<(), Error> {
        let metadata = Metadata { size: self.body.metadata.size, journal_pages: 0, ..metadata };
        self.commit(metadata, 0..0, Vec::new())
    }

    /// Removes what journals have left past the end, and unlocks.
    pub fn trim(self) -> Result<(), Error> {
        Ok(self
            .store
            .run(&mut [FileIo::Truncate(stored_size(&self.body.metadata)), FileIo::Unlock])?)
    }

    fn recover(mut self) -> Result<Self, Error> {
        if !self.journal.is_empty() {
            self.body.metadata.journal_pages = 0;
            let stored = header::seal(self.store, self.body)?;
            let steps = self.journal.writes().chain([FileIo::Write(0, &stored)]);
            self.store.run(&mut Vec::from_iter(steps))?;
            self.journal.clear();
        }
        Ok(self)
    }

    fn read_blocks(&mut self, blocks: &Range<u64>, into: &mut [u8]) -> Result<(), Error> {
        let mut stored = Vec::new();
        for (height, page_key) in self.body.roots.into_iter().enumerate() {
            self.find(TreePosition::root(height), page_key, blocks, &mut stored)?;
        }
        let place = |position: &TreePosition| (position.first_block - blocks.start) as usize * PAGE;
        let (mut steps, mut rest, mut taken) = (Vec::new(), &mut *into, 0);
        for run in stored.chunk_by(|(left, _), (right, _)| left.page + 1 == right.page) {
            let (start, length) = (place(&run[0].0) - taken, run.len() * PAGE);
            let part = rest.split_off_mut(..start + length).expect("the blocks are in order");
            steps.push(FileIo::Read(offset_of(run[0].0.page), &mut part[start..]));
            taken += start + length;
        }
        self.store.run(&mut steps)?;
        stored.iter().try_for_each(|(position, page_key)| {
            self.open(*position, page_key, &mut into[place(position)..][..PAGE])
        })
    }

    fn open(
        &self,
        position: TreePosition,
        page_key: &PageKey,
        page: &mut [u8],
    ) -> Result<(), Error> {
        self.journal.get(position.page).inspect(|newer| page.copy_from_slice(newer));
        page_key.open(page)
    }

    /// Lists those of the blocks that are not holes.
    fn find(
        &mut self,
        position: TreePosition,
        page_key: PageKey,
        blocks: &Range<u64>,
        found: &mut Vec<(TreePosition, PageKey)>,
    ) -> Result<(), Error> {
        if page_key == PageKey::HOLE || !position.overlaps(blocks) {
            return Ok(());
        } else if position.height == 0 {
            found.push((position, page_key));
            return Ok(());
        }
        let node = self.take_node(position, page_key)?;
        for (index, child) in position.children(blocks) {
            self.find(child, node[index], blocks, found)?;
        }
        self.keep_node(position, page_key, node);
        Ok(())
    }

    fn take_node(&mut self, position: TreePosition, page_key: PageKey) -> Result<Box<Node>, Error> {
        if let Some((_, node)) =
            self.file.nodes.remove(&position.page).filter(|it| it.0 == page_key)
        {
            return Ok(node);
        }
        let mut node = Box::new([PageKey::HOLE; FANOUT]);
        if page_key != PageKey::HOLE {
            self.store.run(&mut [FileIo::Read(offset_of(position.page), node.as_mut_bytes())])?;
            self.open(position, &page_key, node.as_mut_bytes())?;
        }
        Ok(node)
    }

    fn keep_node(&mut self, position: TreePosition, page_key: PageKey, node: Box<Node>) {
        if self.file.nodes.len() >= MOST_CACHED_NODES {
            self.file.nodes.clear();
        }
        self.file.nodes.insert(position.page, (page_key, node));
    }

    fn commit(
        mut self,
        metadata: Metadata,
        blocks: Range<u64>,
        bytes: Vec<u8>,
    ) -> Result<(), Error> {
        let old = self.body.metadata;
        // A change reaches at most two nodes of each height.
        let mut keys = vec![[0; 16]; bytes.len() / PAGE + 2 * HEIGHTS];
        self.store.random(keys.as_mut_bytes());
        let (dropped, (fresh, replaced)) =
            (metadata.size.div_ceil(BLOCK)..old.size.div_ceil(BLOCK), Default::default());
        let mut change = Change { blocks, bytes, dropped, keys, fresh, replaced };
        let mut body = Body { metadata, generation: self.body.generation + 1, ..self.body };
        for (height, root) in body.roots.iter_mut().enumerate() {
            *root = self.rewrite(TreePosition::root(height), *root, &mut change)?;
        }
        let end = tree::pages_for(old.size.max(metadata.size));
        let new_length = (metadata.size < old.size).then(|| stored_size(&metadata));
        let pages = [&change.fresh, &change.replaced];
        let stored = journal::commit(self.store, body, pages, end, new_length)?;
        self.file.remember(stored, body)
    }

    fn rewrite(
        &mut self,
        position: TreePosition,
        old: PageKey,
        change: &mut Change,
    ) -> Result<PageKey, Error> {
        let loses_blocks = old != PageKey::HOLE && position.overlaps(&change.dropped);
        if loses_blocks && position.first_block >= change.dropped.start {
            return Ok(PageKey::HOLE);
        } else if !loses_blocks && !position.overlaps(&change.blocks) {
            return Ok(old);
        }
        let mut node = None;
        if position.height > 0 {
            let keys = node.insert(self.take_node(position, old)?);
            let end = if loses_blocks { change.dropped.end } else { change.blocks.end };
            for (index, child) in position.children(&(change.blocks.start..end)) {
                keys[index] = self.rewrite(child, keys[index], change)?;
            }
        }
        let block = || (position.first_block - change.blocks.start) as usize * PAGE;
        let page =
            node.as_ref().map_or_else(|| &change.bytes[block()..][..PAGE], |it| it.as_bytes());
        let pages = if old == PageKey::HOLE { &mut change.fresh } else { &mut change.replaced };
        let key = change.keys.pop().expect("there is one for each page");
        let page_key = PageKey::seal(key, pages.push(position.page, page));
        node.into_iter().for_each(|node| self.keep_node(position, page_key, node));
        Ok(page_key)
    }
}

fn stored_size(metadata: &Metadata) -> u64 {
    offset_of(tree::pages_for(metadata.size)) + u64::from(metadata.is_link())
}
