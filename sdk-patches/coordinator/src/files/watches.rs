//! `inotify`. An instance's queue is here, with the events of its watches on the host's files too.
//!
//! Its descriptor is a real instance of the host's, so that it can be polled. That watches an empty
//! file of its own, which the coordinator opens when the queue gets its first event.

use super::{Location, Name, split};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;
use ratel_volume::{Inode, User};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

/// The value of an instance that a reader locks, while it empties the host's queue.
pub const READER: u8 = 0;
/// Linux's defaults for `max_queued_events`, and about that for `max_user_watches`.
const MOST_EVENTS: usize = 16384;
const MOST_WATCHES: usize = 1 << 17;

/// `struct inotify_event`: the watch, the mask, the cookie and the length of the name.
type Header = [u32; 4];

#[derive(Default, Serialize, Deserialize)]
struct Instance {
    /// No two that exist at once have the same.
    number: u32,
    last_watch: u32,
    /// By the numbers that the program knows.
    inodes: BTreeMap<u32, Id>,
    /// The program's number for each of the host's.
    of_host: BTreeMap<u32, u32>,
    queue: VecDeque<Bytes>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Watches {
    instances: BTreeMap<Id, Instance>,
    /// The number and the mask, by inode and instance.
    all: BTreeMap<(Id, Id), (u32, u32)>,
    cookie: u32,
}

impl Instance {
    fn push(&mut self, [watch, mask, cookie]: [u32; 3], name: &[u8]) {
        let is_full = self.queue.len() >= MOST_EVENTS;
        let length = if name.is_empty() || is_full {
            0
        } else {
            (name.len() + 1).next_multiple_of(size_of::<Header>())
        };
        let header = if is_full {
            [u32::MAX, IN_Q_OVERFLOW, 0, 0]
        } else {
            [watch, mask, cookie, length as u32]
        };
        let mut event = [header.as_bytes(), name].concat();
        event.resize(size_of::<Header>() + length, 0);
        if self.queue.back().is_none_or(|last| **last != event) {
            self.queue.push_back(event.into());
        }
    }
}

impl Watches {
    pub fn new_cookie(&mut self) -> u32 {
        self.cookie = self.cookie.wrapping_add(1).max(1);
        self.cookie
    }

    fn instance(&mut self, id: Id) -> &mut Instance {
        if !self.instances.contains_key(&id) {
            let number =
                (0..).find(|number| self.instances.values().all(|it| it.number != *number));
            self.instances.insert(
                id,
                Instance { number: number.expect("one is free"), ..Instance::default() },
            );
        }
        self.instances.get_mut(&id).expect("it is there")
    }

    /// If `id` is an instance, this ends it.
    pub fn close(&mut self, id: Id) {
        for inode in self.instances.remove(&id).into_iter().flat_map(|it| it.inodes.into_values()) {
            self.all.remove(&(inode, id));
        }
    }

    fn on(&self, inode: Id) -> Vec<(Id, (u32, u32))> {
        self.all
            .range((inode, 0)..=(inode, Id::MAX))
            .map(|((_, id), watch)| (*id, *watch))
            .collect()
    }
}

impl Coordinator {
    fn queue_event(&mut self, id: Id, event: [u32; 3], name: &[u8]) {
        let instance = self.files.watches.instance(id);
        let (was_empty, number) = (instance.queue.is_empty(), instance.number);
        instance.push(event, name);
        if was_empty && !self.objects.locked.contains_key(&(id, READER)) {
            self.files.storage().wake_watcher(number);
        }
    }

    fn end_watch(&mut self, inode: Id, id: Id) {
        if let Some((number, _)) = self.files.watches.all.remove(&(inode, id)) {
            self.files.watches.instance(id).inodes.remove(&number);
            self.queue_event(id, [number, IN_IGNORED, 0], &[]);
        }
    }

    /// `event` has IN_EXCL_UNLINK if it came through a name that has been removed.
    fn tell_watchers(&mut self, inode: Id, event: u32, cookie: u32, name: &[u8]) {
        for (id, (number, mask)) in self.files.watches.on(inode) {
            if mask & event & IN_ALL_EVENTS != 0 && mask & event & IN_EXCL_UNLINK == 0 {
                self.queue_event(id, [number, event & !IN_EXCL_UNLINK, cookie], name);
                if mask & IN_ONESHOT != 0 {
                    self.end_watch(inode, id);
                }
            }
        }
    }

    pub(super) fn notify_inode(&mut self, id: Id, event: u32) {
        self.tell_watchers(id, event, 0, &[]);
    }

    pub(super) fn notify_directory(
        &mut self,
        name: Option<&Name>,
        inode: &Inode,
        event: u32,
        cookie: u32,
    ) {
        let event = event | if inode.is_directory() { IN_ISDIR } else { 0 };
        name.inspect(|(directory, name)| self.tell_watchers(*directory, event, cookie, name));
    }

    /// Tells the watchers of the inode, and those of its directory.
    pub(super) fn notify(&mut self, id: Id, name: Option<&Name>, event: u32) {
        if self.files.watches.all.is_empty() {
            return;
        }
        let found = self.files.with_inode(id, |volume, inode| Ok((volume.name_of(&inode)?, inode)));
        let (Ok((own, inode)), Some((volume, _))) = (found, split(id)) else { return };
        let own = own.map(|(directory, name)| (super::id_of(volume, directory), name));
        self.notify_directory(own.as_ref().or(name), &inode, event, 0);
        self.notify_inode(id, event | if inode.is_directory() { IN_ISDIR } else { 0 });
    }

    pub(super) fn notify_through(&mut self, description: Id, event: u32) {
        if !self.files.watches.all.is_empty() {
            let it = &self.files.descriptions[&description];
            let event = event | if it.removed.is_some() { IN_EXCL_UNLINK } else { 0 };
            self.notify(it.inode, it.name.clone().as_ref(), event);
        }
    }

    pub(super) fn notify_of_end(&mut self, inode: Id) {
        self.notify_inode(inode, IN_DELETE_SELF);
        self.files.watches.on(inode).into_iter().for_each(|(id, _)| self.end_watch(inode, id));
    }
}

/// Gives the number in the name of the file that the host's instance is to watch.
#[derive(Serialize, Deserialize)]
pub struct WatcherNumber(pub Id);

impl Request for WatcherNumber {
    type Reply = u32;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<u32> {
        Ok(state.files.watches.instance(self.0).number)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Watched {
    /// With the mask.
    Inode(Location, Arc<User>, u32),
    /// The host has given the watch this number.
    Host(u32),
}

/// Gives the watch's number.
#[derive(Serialize, Deserialize)]
pub struct AddWatch {
    pub instance: Id,
    pub watched: Watched,
}

impl Request for AddWatch {
    type Reply = u32;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<u32> {
        let next = state.files.watches.instance(self.instance).last_watch + 1;
        let number = match &self.watched {
            Watched::Host(number) => {
                *state.files.watches.instance(self.instance).of_host.entry(*number).or_insert(next)
            }
            Watched::Inode(at, user, mask) => {
                let (id, inode) = state.files.locate(at, user)?.inode()?;
                let may_read =
                    state.files.with_inode(id, |volume, it| volume.check(user, &it, R_OK));
                let watches = &mut state.files.watches;
                let (number, old) = match watches.all.get(&(id, self.instance)) {
                    _ if mask & IN_ONLYDIR != 0 && !inode.is_directory() => Err(Errno::ENOTDIR),
                    _ if let Err(errno) = may_read => Err(errno),
                    Some(_) if mask & IN_MASK_CREATE != 0 => Err(Errno::EEXIST),
                    None if watches.all.len() >= MOST_WATCHES => Err(Errno::ENOSPC),
                    known => Ok(known.copied().unwrap_or((next, 0))),
                }?;
                watches.all.insert(
                    (id, self.instance),
                    (number, mask | if mask & IN_MASK_ADD != 0 { old } else { 0 }),
                );
                watches.instance(self.instance).inodes.insert(number, id);
                number
            }
        };
        state.files.watches.instance(self.instance).last_watch = number.max(next - 1);
        Ok(number)
    }
}

/// Gives the host's number, if the watch is the host's to remove.
#[derive(Serialize, Deserialize)]
pub struct RemoveWatch {
    pub instance: Id,
    pub number: u32,
}

impl Request for RemoveWatch {
    type Reply = Option<u32>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Option<u32>> {
        let instance = state.files.watches.instance(self.instance);
        let Some(&inode) = instance.inodes.get(&self.number) else {
            let of_host = instance.of_host.iter().find(|(_, own)| **own == self.number);
            return Ok(Some(*of_host.ok_or(Errno::EINVAL)?.0));
        };
        state.end_watch(inode, self.instance);
        Ok(None)
    }
}

/// It unlocks [`READER`]. Gives the events that fit, and the size of the others.
#[derive(Serialize, Deserialize)]
pub struct TakeEvents {
    pub instance: Id,
    /// What the host's instance had. Only the events of watches on the host's files count.
    pub from_host: Bytes,
    pub room: usize,
}

impl Request for TakeEvents {
    type Reply = (Bytes, usize);

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Self::Reply> {
        let (instance, mut rest) =
            (state.files.watches.instance(self.instance), &self.from_host[..]);
        while let Ok(([watch, mask, cookie, length], after)) = Header::read_from_prefix(rest)
            && let Some((name, after)) = after.split_at_checked(length as usize)
        {
            let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
            let own = instance
                .of_host
                .get(&watch)
                .copied()
                .or((mask == IN_Q_OVERFLOW).then_some(u32::MAX));
            own.inspect(|own| instance.push([*own, mask, cookie], name));
            if mask & IN_IGNORED != 0 {
                instance.of_host.remove(&watch);
            }
            rest = after;
        }
        let mut events = Vec::new();
        while let Some(event) =
            instance.queue.pop_front_if(|it| events.len() + it.len() <= self.room)
        {
            events.extend(event);
        }
        let (left, number) = (instance.queue.iter().map(|it| it.len()).sum(), instance.number);
        state.objects.locked.remove(&(self.instance, READER));
        if left != 0 {
            state.files.storage().wake_watcher(number);
        }
        Ok((events.into(), left))
    }
}
