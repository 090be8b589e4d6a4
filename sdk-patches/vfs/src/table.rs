//! A process's descriptors. Their numbers are the host's. The table says which are open, so that
//! the host cannot hand one out twice, and which file each stands for.

use crate::batch::Batches;
use crate::identity::Identity;
use crate::in_use::Users;
use crate::unopened::Unopened;
use crate::working_directory::WorkingDirectory;
use crate::{Caller, Class, Descriptor, OpenFile, Sharers, Vfs};
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{sync::Arc, vec::Vec};
use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::S_IFSOCK;
use ratel_platform::{Host, Loader, Mutex, Save, Saver, saved_fields};
use ratel_syscalls::Watches;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PipeEnd {
    Reading,
    Writing,
}

#[derive(Clone)]
pub(crate) struct Slot {
    pub open: Arc<OpenFile>,
    /// What the program's own calls have shown, so that the host has no say in it.
    pub pipe_end: Option<PipeEnd>,
    /// `None` until the host has been asked.
    pub is_socket: Option<bool>,
    /// For a pidfd.
    pub process: Option<i32>,
    pub is_netlink: bool,
    users: Users,
}

impl Slot {
    pub fn new(open: Arc<OpenFile>, pipe_end: Option<PipeEnd>, is_socket: Option<bool>) -> Self {
        Self {
            open,
            pipe_end,
            is_socket,
            process: None,
            is_netlink: false,
            users: Users::default(),
        }
    }

    pub fn is_opened_by_path(&self) -> bool {
        self.is_socket == Some(false) && self.pipe_end.is_none()
    }
}

#[derive(Clone, Default)]
pub struct FdTable {
    slots: BTreeMap<i32, Slot>,
    /// Every lower number is open.
    first_unknown: i32,
    pub(crate) sharers: Sharers,
}

impl FdTable {
    pub fn is_open(&self, fd: i32) -> bool {
        self.slots.contains_key(&fd)
    }

    /// In rising order.
    pub fn numbers(&self) -> impl Iterator<Item = i32> {
        self.slots.keys().copied()
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn get(&self, fd: i32) -> Option<Descriptor> {
        self.slots.get(&fd).map(|slot| Descriptor { number: fd, open: slot.open.clone() })
    }

    /// `None` if it is closed.
    #[inline]
    pub fn class(&self, fd: i32) -> Option<Class> {
        self.slots.get(&fd).map(|slot| slot.open.file.class())
    }

    /// The descriptor, if it is open and its file is not the host's.
    #[inline]
    pub fn inside(&self, fd: i32) -> Option<Descriptor> {
        self.class(fd).filter(|class| *class != Class::Host).and_then(|_| self.get(fd))
    }

    pub fn all_inside(&self, fds: RangeInclusive<i32>) -> Vec<Descriptor> {
        self.slots.range(fds).filter_map(|(fd, _)| self.inside(*fd)).collect()
    }

    pub fn pipe_end(&self, fd: i32) -> Option<PipeEnd> {
        self.slots.get(&fd)?.pipe_end
    }

    /// The process that the program has opened this pidfd for.
    pub fn process(&self, fd: i32) -> Option<i32> {
        self.slots.get(&fd)?.process
    }

    pub fn is_netlink(&self, fd: i32) -> bool {
        self.slots.get(&fd).is_some_and(|slot| slot.is_netlink)
    }

    /// How many descriptors there are for this open file.
    pub fn copies_of(&self, open: &Arc<OpenFile>) -> usize {
        self.slots.values().filter(|slot| Arc::ptr_eq(&slot.open, open)).count()
    }

    /// Makes an open descriptor stand for another file, and gives the old one.
    pub fn set_file(&mut self, fd: i32, open: Arc<OpenFile>) -> Option<Arc<OpenFile>> {
        self.slots.get_mut(&fd).map(|slot| core::mem::replace(&mut slot.open, open))
    }

    /// Dropping a file may need the host or another lock, so the caller does that later.
    pub fn remove(&mut self, fds: RangeInclusive<i32>) -> impl Iterator<Item = Arc<OpenFile>> {
        self.first_unknown = self.first_unknown.min(*fds.start());
        self.sharers.holders.extract_if(fds.clone(), |_, _| true).for_each(drop);
        self.slots.extract_if(fds, |_, _| true).map(|(_, slot)| slot.open)
    }

    pub(crate) fn lowest_free(&mut self) -> i32 {
        let run = self.slots.range(self.first_unknown..).zip(self.first_unknown..);
        self.first_unknown += run.take_while(|((fd, _), next)| *fd == next).count() as i32;
        self.first_unknown
    }

    pub(crate) fn numbers_in(&self, fds: RangeInclusive<i32>) -> impl Iterator<Item = i32> {
        self.slots.range(fds).map(|(fd, _)| *fd)
    }

    pub(crate) fn users(&mut self, fd: i32) -> Option<&mut Users> {
        self.slots.get_mut(&fd).map(|slot| &mut slot.users)
    }

    /// For `execve`, which may have ended threads in the middle of their calls.
    pub(crate) fn forget_users(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.users = Users::default());
    }

    pub(crate) fn slot(&self, fd: i32) -> Option<&Slot> {
        self.slots.get(&fd)
    }

    pub(crate) fn insert(&mut self, fd: i32, slot: Slot) -> Option<Arc<OpenFile>> {
        self.slots.insert(fd, slot).map(|old| old.open)
    }
}

impl Save for FdTable {
    fn save(&self, to: &mut Saver) {
        to.each(
            &self.slots,
            |to, (fd, Slot { open, pipe_end, is_socket, process, is_netlink, users: _ })| {
                to.put(&(*fd, *pipe_end, *is_socket, *process, *is_netlink));
                to.shared(open);
            },
        );
    }

    fn load(from: &mut Loader) -> Self {
        let slots = from.each(|from| {
            let (fd, pipe_end, is_socket, process, is_netlink) = from.get();
            (fd, Slot { process, is_netlink, ..Slot::new(from.shared(), pipe_end, is_socket) })
        });
        Self { slots: slots.into_iter().collect(), ..Self::default() }
    }
}

/// What a process has of files. The fields are locked in this order.
#[derive(Default)]
pub struct Files {
    pub(crate) unopened: Mutex<Unopened>,
    pub table: Mutex<FdTable>,
    pub batches: Batches,
    pub watches: Mutex<Watches>,
    pub(crate) directory: Mutex<WorkingDirectory>,
    /// The files on which it may have record locks.
    pub(crate) locked: Mutex<BTreeSet<u128>>,
    /// Whether `table` has any [`Sharers`], for calls that would not lock that.
    pub is_unshared: AtomicBool,
    pub(crate) identity: Mutex<Option<Identity>>,
    /// Who it is outside its user namespace, if it has entered one.
    pub(crate) outer_user: Mutex<Option<Arc<ratel_volume::User>>>,
}

/// What a child gets of that. `execve` keeps it too, but for the descriptors that it closes.
#[derive(Clone, Default)]
pub struct FilesSnapshot {
    pub table: FdTable,
    watches: Watches,
    directory: WorkingDirectory,
    locked: BTreeSet<u128>,
    pub outer_user: Option<Arc<ratel_volume::User>>,
}

saved_fields!(FilesSnapshot { table, watches, directory, locked, outer_user });

impl FilesSnapshot {
    /// For the first process. `None` unless Linux could have given it these descriptors.
    pub fn first(vfs: &Vfs, descriptors: &[i32]) -> Option<Self> {
        let mut table = FdTable::default();
        for &fd in descriptors {
            let by_convention = [PipeEnd::Reading, PipeEnd::Writing, PipeEnd::Writing];
            let (open, pipe_end) = (vfs.unknown_file.clone(), by_convention.get(fd as usize));
            let slot = Slot::new(open, pipe_end.copied(), None);
            if !(0..vfs.host.descriptor_limit()).contains(&fd) || table.insert(fd, slot).is_some() {
                return None;
            }
        }
        let path = vfs
            .run
            .manifest
            .as_ref()
            .map(|manifest| manifest.directory.clone())
            .unwrap_or_default();
        Some(Self { table, directory: WorkingDirectory::at(path), ..Self::default() })
    }

    /// For a child that has not asked for CLONE_FS.
    pub fn unshare_directory(&mut self) {
        self.directory.unshare();
    }
}

impl Files {
    /// `action` runs while no descriptor can come or go. Only those of one table are taken.
    pub fn snapshot<T>(
        &self,
        host: &Host,
        table_number: u32,
        action: impl FnOnce(&FdTable) -> T,
    ) -> (FilesSnapshot, T) {
        let Self {
            table,
            watches,
            directory,
            locked,
            is_unshared: _,
            identity: _,
            outer_user,
            batches,
            unopened: _,
        } = self;
        let table = table.lock(host);
        batches.forget(host, 0..=i32::MAX);
        let (watches, directory) = (watches.lock(host).clone(), directory.lock(host).clone());
        let (locked, mut copy) = (locked.lock(host).clone(), table.clone());
        table.sharers.lacked_by(table_number).for_each(|fd| copy.remove(fd..=fd).for_each(drop));
        let outer_user = outer_user.lock(host).clone();
        let outcome = action(&copy);
        (FilesSnapshot { table: copy, watches, directory, locked, outer_user }, outcome)
    }

    pub fn restore(&self, host: &Host, snapshot: FilesSnapshot) {
        let Self {
            table,
            watches,
            directory,
            locked,
            is_unshared,
            identity,
            outer_user,
            batches,
            unopened,
        } = self;
        batches.reset(host);
        *unopened.lock(host) = Unopened::default();
        let _closed = core::mem::replace(&mut *table.lock(host), snapshot.table);
        *watches.lock(host) = snapshot.watches;
        let _left = core::mem::replace(&mut *directory.lock(host), snapshot.directory);
        *identity.lock(host) = None;
        *outer_user.lock(host) = snapshot.outer_user;
        *locked.lock(host) = snapshot.locked;
        is_unshared.store(false, Relaxed);
    }
}

impl Caller {
    /// Before a child is given the process's descriptors.
    pub fn share_files(&self) {
        let all = Vec::from_iter(self.table().slots.values().map(|slot| slot.open.clone()));
        all.iter().for_each(|open| open.share(self));
    }

    pub fn prepare_exit(&self) {
        let inside = self.table().all_inside(0..=i32::MAX);
        inside.iter().for_each(|fd| fd.file().prepare_exit(self, fd));
    }

    /// The host is asked once at most.
    pub fn is_socket(&self, fd: i32) -> bool {
        let known = self.table().slots.get(&fd).and_then(|slot| slot.is_socket);
        known.unwrap_or_else(|| {
            let is_socket = self.host.fstat(fd).is_ok_and(|stat| stat.kind() == S_IFSOCK);
            if let Some(slot) = self.table().slots.get_mut(&fd) {
                slot.is_socket = Some(is_socket);
            }
            is_socket
        })
    }
}
