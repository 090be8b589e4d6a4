//! Opens whatever a directory holds: a volume, files in format 1, or nothing yet.

use crate::blocks::Blocks;
use crate::cache::Cache;
use crate::format1::{Migration, Tag};
use crate::root::{Root, State};
use crate::store::{Purpose, Store};
use crate::tree::Tree;
use crate::{Access, BLOCK, BLOCK_SIZE, Directory, Disk, Error, FileIo, Inode, Keys, Part, Result};
use crate::{History, Record, TOP, Time, Volume, blocks, log};
use alloc::{boxed::Box, vec, vec::Vec};
use ratel_syscalls::Errno;

/// About what a node takes in memory.
const NODE_SIZE: usize = 2 * BLOCK;

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// It is read-only all the same if the host refuses to write.
    Write,
    Read,
    /// To read, and to take the key server's epoch for a later [`Self::Write`].
    Reserve,
    /// To read without waiting for a writer, which may make it seem damaged.
    Look,
    /// To read what damage has left.
    Salvage,
}

pub struct Options<'a> {
    /// The key to write under, and then any that it may still be under.
    pub keys: &'a [&'a dyn Keys],
    pub directory: &'a dyn Directory,
    pub usage: Usage,
    /// About how many bytes it may keep in memory.
    pub memory: usize,
    /// The mode, the owner and the times for the top of a new volume.
    pub top: Inode,
    pub now: Time,
    /// The manifest's other encrypted directories, whose files in format 1 do not belong here.
    pub other_homes: Vec<Tag>,
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub error: Error,
    /// The file in format 1 that it is about, or nothing.
    pub path: Vec<u8>,
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self { error: error.into(), path: Vec::new() }
    }
}

/// For a directory that has no root. A program must not start afresh over what it cannot read.
fn survey(disk: &mut dyn Disk, options: &Options) -> Result<(), Refusal> {
    let listed = options.directory.list(b"").map_err(Error::Unreadable)?;
    if listed.iter().any(|it| Part::is_name_of_segment(&it.name)) {
        return Err(Error::Damaged.into());
    }
    disk.record().map_or(Ok(()), |record| record.check(None)).map_err(Error::Stale)?;
    Migration::new(options).check_keys(disk)
}

/// Comes before anything is written. A writer takes a new epoch, and gets the record to go on from.
fn admit(
    disk: &mut dyn Disk,
    mut record: Option<Record>,
    history: Option<&History>,
    writes: bool,
) -> Result<Option<Record>> {
    while let Some(seen) = record {
        seen.check(history).map_err(Error::Stale)?;
        record = writes.then(|| disk.take_epoch(&seen));
        if record.is_some_and(|it| it.has_root_of(&seen)) {
            break;
        }
    }
    Ok(record)
}

/// Changes nothing, and does not wait for another run.
pub fn check_keys(disk: &mut dyn Disk, options: &Options) -> Result<(), Refusal> {
    let found = match disk.open_root(Access::Look) {
        Err(Errno::ENOENT) => None,
        outcome => {
            outcome.map_err(Error::Unreadable).and_then(|_| Root::read(disk, options.keys))?
        }
    };
    found.map_or_else(|| survey(disk, options), |_| Ok(()))
}

fn new_state(disk: &mut dyn Disk, owner: [u32; 2]) -> State {
    let (next_inode, log_flushed) = (TOP + 1, log::START);
    let mut state =
        State { next_inode, first_with_room: 1, log_flushed, owner, ..State::default() };
    disk.random(&mut state.name_key);
    disk.random(&mut state.log_key);
    state
}

impl Volume {
    fn new(disk: Box<dyn Disk>, root: Root, is_writable: bool, memory: usize) -> Self {
        let (mut blocks, nodes, owners) =
            (Blocks::default(), memory / 4 / NODE_SIZE, [root.state.owner; 2]);
        blocks.attach(disk);
        let store = Store::new(Tree::new(blocks, root.state.top, nodes), root, is_writable, nodes);
        Self { store, cache: Cache::new(memory / 2 / BLOCK), owners, is_in_place: false }
    }

    fn without_root(mut disk: Box<dyn Disk>, is_writable: bool, memory: usize) -> Self {
        let mut root = Root::default();
        root.state = new_state(&mut *disk, [0; 2]);
        Self::new(disk, root, is_writable, memory)
    }

    /// One that ends with its run, and so has neither a root on the host nor a log.
    pub fn private(disk: Box<dyn Disk>, memory: usize, top: &Inode) -> Self {
        let mut volume = Self::without_root(disk, true, memory);
        volume.make_top(top).expect("that needs no disk");
        volume
    }

    fn make_top(&mut self, like: &Inode) -> Result<()> {
        let top = Inode { number: TOP, links: 2, size: BLOCK_SIZE, blocks: 0, ..like.clone() };
        match self.inode(TOP) {
            Err(Error::Errno(_)) if self.is_writable() => {
                self.store.commit(vec![self.put_inode(&top)], Purpose::Adds, top.times[2])
            }
            // Salvage goes on without it.
            Err(Error::Errno(_)) if self.damage_count() != 0 => Ok(()),
            Err(Error::Errno(_)) => self.store.apply(self.put_inode(&top)),
            found => found.map(drop),
        }
    }

    pub fn open(mut disk: Box<dyn Disk>, options: &Options) -> Result<Self, Refusal> {
        let mut writes = options.usage == Usage::Write;
        let mut owner = disk.open_root(match options.usage {
            Usage::Write => Access::Write,
            Usage::Read | Usage::Reserve | Usage::Salvage => Access::Read,
            Usage::Look => Access::Look,
        });
        let is_missing = owner == Err(Errno::ENOENT);
        if is_missing {
            survey(&mut *disk, options).or_else(|refusal| {
                // Another run may have made the volume meanwhile.
                disk.open_root(Access::Look).map(drop).or(Err(refusal))
            })?;
            owner = if writes { disk.open_root(Access::Create) } else { owner };
        }
        if writes && matches!(owner, Err(Errno::EROFS | Errno::EACCES | Errno::EPERM)) {
            (writes, owner) = (false, disk.open_root(Access::Read));
        }
        // The disk can only have moved ahead of it since.
        let record = disk.record();
        let found = match owner {
            Ok(_) => Root::read(&mut *disk, options.keys)?,
            Err(Errno::ENOENT) if !writes => None,
            Err(errno) => return Err(errno.into()),
        };
        if found.is_none() && !is_missing {
            survey(&mut *disk, options)?;
        }
        let mut volume = match (found, owner) {
            (Some(found), Ok(owner)) => {
                let mut volume = Self::new(disk, found.root, writes, options.memory);
                volume.owners[1] = owner;
                volume.store.tree.damage_count = (options.usage == Usage::Salvage).then_some(0);
                let store = &mut volume.store;
                store.root.state.epoch += u64::from(writes);
                let unsettled = store.recover(found.do_slots_agree)?;
                let takes_epoch = writes || options.usage == Usage::Reserve;
                let taken =
                    admit(store.tree.blocks.disk(), record, Some(&store.history), takes_epoch)?;
                store.record = taken.filter(|_| writes);
                unsettled.map_or(Ok(()), |segments| store.settle(segments))?;
                if found.has_previous_key && writes {
                    volume.store.checkpoint().and_then(|()| volume.store.publish())?;
                }
                volume
            }
            (None, Ok(owner)) if writes => {
                let record = admit(&mut *disk, record, None, true)?;
                let mut volume = Self::format(disk, owner, options)?;
                volume.store.record = record;
                volume
            }
            _ => {
                admit(&mut *disk, record, None, options.usage == Usage::Reserve)?;
                Self { is_in_place: true, ..Self::without_root(disk, false, options.memory) }
            }
        };
        volume.make_top(&options.top)?;
        if writes {
            volume.release_orphans(options.now)?;
        }
        if volume.store.root.state.is_migrating && !writes {
            return Err(Error::HalfMigrated.into());
        } else if volume.store.root.state.is_migrating || volume.is_in_place {
            Migration::new(options).run(&mut volume)?;
        }
        if volume.store.record.is_some() {
            volume.store.commit_first()?;
        }
        Ok(volume)
    }

    /// The root is durable before there is any segment, so segments without one are damage.
    fn format(mut disk: Box<dyn Disk>, owner: [u32; 2], options: &Options) -> Result<Self> {
        let state = State { epoch: 1, is_migrating: true, ..new_state(&mut *disk, owner) };
        disk.run(Part::Directory, &mut [FileIo::Flush]).map_err(blocks::write_error)?;
        let mut volume = Self::new(disk, Root::new(state, options.keys[0])?, true, options.memory);
        volume.store.publish().and_then(|()| volume.store.publish())?;
        Ok(volume)
    }
}
