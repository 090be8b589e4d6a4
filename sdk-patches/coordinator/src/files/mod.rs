//! The run's volumes. Only the owner of the run's state reads or writes one, so each request here is
//! atomic, and a member that has departed can change nothing.

pub mod contents;
pub mod descriptions;
pub mod names;
mod pages;
pub mod watches;

use crate::{Asker, Bytes, Coordinator, Id};
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{boxed::Box, vec::Vec};
use descriptions::Description;
use ratel_syscalls::Errno;
use ratel_volume::{Disk, Error, Inode, Place, Time, User, Volume};
use serde::{Deserialize, Serialize};

/// The encrypted directories have the numbers below this, in the order of the manifest. The
/// private ones follow.
pub const FIRST_PRIVATE: u16 = 0x4000;
const INODE_BITS: u32 = 48;

/// The id of an inode. Those of other objects are higher or lower.
pub fn id_of(volume: u16, inode: u64) -> Id {
    u64::from(volume + 1) << INODE_BITS | inode
}

/// The numbers of the volume and of the inode, if it is such an id.
pub fn split(id: Id) -> Option<(u16, u64)> {
    let volume = u16::try_from((id as i64 >> INODE_BITS) - 1).ok()?;
    Some((volume, id % (1 << INODE_BITS)))
}

/// Whether it is a file of a volume's, rather than one in memory.
pub fn is_stored(id: Id) -> bool {
    split(id).is_some()
}

/// What `stat` shows as the device of a volume's files.
pub fn device_of(volume: u16) -> u64 {
    0xffe00 | u64::from(volume & 0xff) | u64::from(volume >> 8) << 20
}

/// The device and the number of the inode that has this id.
pub fn key_of(id: Id) -> Option<(u64, u64)> {
    split(id).map(|(volume, number)| (device_of(volume), number))
}

/// What the volumes need of their owner's host.
pub trait Storage: Send {
    /// For an encrypted directory that another enclave has opened, or for a private one.
    fn disk(&self, volume: u16) -> Box<dyn Disk>;

    fn new_private(&self, volume: u16) -> Volume;

    fn now(&self) -> Time;

    /// Makes the host's descriptor readable for the `inotify` instance that has this number.
    fn wake_watcher(&self, number: u32);

    /// Leaves this many pages in the FIFO that stands for a message queue. `None` removes it.
    fn show_level(&self, queue: Id, pages: Option<u64>);

    /// Comes before and after the volumes are closed.
    fn set_closing(&self, is_closing: bool);

    /// For changes that are lost as the run ends.
    fn warn(&self, volume: u16, errno: Errno);

    fn end_run(&self, volume: u16, error: Error) -> !;
}

/// A path with no link on the way. It starts at an inode or at an open file description.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    pub start: Id,
    pub path: Bytes,
}

/// A directory, and a name in it.
type Name = (Id, Vec<u8>);

struct Located {
    volume: u16,
    place: Place,
    /// By which it was reached, unless that is not known.
    name: Option<Name>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Files {
    volumes: BTreeMap<u16, Volume>,
    descriptions: BTreeMap<Id, Description>,
    /// Each inode that is open, with each of its descriptions.
    open: BTreeSet<(Id, Id)>,
    /// The member and the thread that is in the middle of a long write to each inode.
    writers: BTreeMap<Id, (Id, u16)>,
    /// The requests that wait for pages of an inode. Meanwhile none of its pages is leased.
    recalling: Vec<(Asker, Id)>,
    watches: watches::Watches,
    #[serde(skip)]
    storage: Option<Box<dyn Storage>>,
}

impl Files {
    pub(crate) fn storage(&self) -> &dyn Storage {
        self.storage.as_deref().expect("only a run that has storage has volumes")
    }

    /// Any error but an errno ends the run, since a program would take one for a file's absence.
    fn with<T>(
        &mut self,
        volume: u16,
        action: impl FnOnce(&mut Volume) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        let storage = self.storage.as_deref().expect("only a run that has storage has volumes");
        let opened = self.volumes.entry(volume).or_insert_with(|| storage.new_private(volume));
        action(opened).map_err(|error| match error {
            Error::Errno(errno) => errno,
            error => storage.end_run(volume, error),
        })
    }

    fn with_inode<T>(
        &mut self,
        id: Id,
        action: impl FnOnce(&mut Volume, Inode) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        let (volume, number) = split(id).expect("it is an inode's");
        self.with(volume, |volume| volume.inode(number).and_then(|inode| action(volume, inode)))
    }

    fn locate(
        &mut self,
        Location { start, path }: &Location,
        user: &User,
    ) -> Result<Located, Errno> {
        let description = self.descriptions.get(start);
        let (start, known) = description.map_or((*start, None), |it| (it.inode, it.name.clone()));
        // Another thread may have closed the description.
        let (volume, number) = split(start).ok_or(Errno::ENOENT)?;
        let place = self.with(volume, |volume| volume.find(user, number, path))?;
        let name = place
            .name
            .as_ref()
            .map(|(directory, name)| (id_of(volume, directory.number), name.clone()));
        Ok(Located { volume, place, name: name.or(known) })
    }

    /// A request that is tried again waits for no pages until it has asked for them anew.
    fn forget_recalls(&mut self, asker: Asker) {
        self.recalling.retain(|(other, _)| *other != asker);
    }

    pub fn forget_member(&mut self, member: Id) {
        self.writers.retain(|_, (writer, _)| *writer != member);
        self.recalling.retain(|(asker, _)| asker.member != member);
    }
}

impl Located {
    fn inode(&self) -> Result<(Id, Inode), Errno> {
        let inode = self.place.found.clone().ok_or(Errno::ENOENT)?;
        Ok((id_of(self.volume, inode.number), inode))
    }
}

impl Coordinator {
    /// Each owner of a run that may have volumes calls this before any request.
    pub fn attach_storage(&mut self, storage: Box<dyn Storage>) {
        self.files
            .volumes
            .iter_mut()
            .for_each(|(number, volume)| volume.attach(storage.disk(*number)));
        self.files.storage = Some(storage);
    }

    pub fn mount(&mut self, number: u16, volume: Volume) {
        self.files.volumes.insert(number, volume);
    }

    pub fn has_volumes(&self) -> bool {
        !self.files.volumes.is_empty()
    }

    /// Before the state moves to another enclave.
    pub fn shrink_volumes(&mut self) {
        self.files.volumes.values_mut().for_each(Volume::shrink);
    }

    /// As the run ends.
    pub fn close_volumes(&mut self) {
        self.files.storage.iter().for_each(|storage| storage.set_closing(true));
        for number in Vec::from_iter(self.files.volumes.range(..FIRST_PRIVATE).map(|it| *it.0)) {
            let cached = self.cached_inodes(id_of(number, 0)..id_of(number + 1, 0));
            let outcome = cached
                .into_iter()
                .map(|id| self.write_back(id, 0..u64::MAX))
                .fold(Ok(()), Result::and);
            if let Err(errno) = self.files.with(number, Volume::close).and(outcome) {
                self.files.storage().warn(number, errno);
            }
        }
        self.files.storage.iter().for_each(|storage| storage.set_closing(false));
    }

    /// For any object that nothing refers to any more.
    pub(crate) fn release_file(&mut self, id: Id) {
        self.close_description(id);
        self.files.watches.close(id);
        if is_stored(id) {
            self.release_inode(id);
        }
    }

    /// Frees an inode if it has neither a name nor a reference.
    fn release_inode(&mut self, id: Id) {
        if self.objects.references.contains_key(&id) {
            return;
        }
        let is_gone = self.files.with_inode(id, |volume, inode| {
            // If the disk refuses, the next run frees it.
            match volume.release(inode.number, inode.times[2]) {
                Err(Error::Errno(_)) => Ok(true),
                outcome => outcome,
            }
        }) != Ok(false);
        // Pages that the disk has not taken stay for the next `fsync`.
        if is_gone || self.write_back(id, 0..u64::MAX).is_ok() {
            self.free_inode(id);
        }
        if is_gone {
            self.notify_of_end(id);
        }
    }
}
