//! The run's processes, and how each has ended.
//!
//! A member's id is its epoch: once the member has departed, nothing under that id is heard again,
//! even if its process still runs.

use crate::streams::Cause;
use crate::{Asker, Coordinator, Id, Outcome, Request, signals, wait_until};
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::ops::Range;
use linux_raw_sys::general::{__WALL, CLONE_PARENT, CLONE_SYSVSEM, CSIGNAL};
use serde::{Deserialize, Serialize};

/// A child whose status has been forgotten seems to have been killed.
const MOST_STATUSES: usize = 1 << 15;

/// What a member that has shared memory is asked to do.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// To [`crate::leases::Return`] these pages, once it has put `after` grants in place.
    Recall { mapping: Id, pages: Range<u64>, keeps_reading: bool, after: u64 },
    /// To send [`crate::turns::EndTurn`] soon, once it has put `after` grants in place.
    EndTurn { after: u64 },
    /// To die as by SIGKILL.
    Kill,
    /// To say when it runs, with [`signals::Continued`].
    Continue,
}

/// How a process is known to its parent.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Ids {
    pub pid: i32,
    pub group: i32,
    pub parent: Id,
    /// Its end sends another signal than SIGCHLD, so most waits overlook it.
    is_clone: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub ids: Ids,
    pub threads: BTreeSet<i32>,
    pub has_inherited: bool,
    pub handles: BTreeMap<Id, u32>,
    pub mappings: usize,
    pub grants: u64,
    notices: Vec<Notice>,
    /// The member that is stopping it. Meanwhile it gets no pages.
    pub paused_by: Option<Id>,
    /// The id of the process whose end Linux would kill it for.
    pub dies_with: Option<i32>,
    /// Its parent has ended, and not by the host's doing.
    pub has_outlived_parent: bool,
    pub signals: signals::Announced,
    /// Names its list of changes to semaphores that are to be undone. Others may have the same.
    pub undo_list: Id,
}

#[derive(Serialize, Deserialize)]
struct Ended {
    ids: Ids,
    /// `None` if only the host has told of its end.
    wait_status: Option<u32>,
    is_reaped: bool,
    order: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Members {
    pub alive: BTreeMap<Id, Member>,
    ended: BTreeMap<i32, Ended>,
    endings: u64,
    /// Those whose hang-up has not come yet, and those whose hang-up came before their [`Admit`].
    unmatched: BTreeSet<Id>,
    pub has_new_notices: bool,
}

impl Members {
    pub fn first(id: Id, pid: i32) -> Self {
        let ids = Ids { pid, ..Ids::default() };
        let member = Member { ids, has_inherited: true, undo_list: id, ..Member::default() };
        Self { alive: [(id, member)].into(), unmatched: [id].into(), ..Self::default() }
    }

    pub fn get(&mut self, id: Id) -> &mut Member {
        self.alive.get_mut(&id).expect("only members are heard")
    }

    /// The one that has a thread with this id.
    pub fn find(&self, tid: i32) -> Option<Id> {
        let has_it = |it: &Member| it.ids.pid == tid || it.threads.contains(&tid);
        self.alive.iter().find(|(_, member)| has_it(member)).map(|(id, _)| *id)
    }

    pub fn notify(&mut self, id: Id, notice: Notice) {
        self.get(id).notices.push(notice);
        self.has_new_notices = true;
    }

    pub fn note_hang_up(&mut self, id: Id) {
        self.is_second_word_of(id);
    }

    fn is_second_word_of(&mut self, id: Id) -> bool {
        self.unmatched.remove(&id) || !self.unmatched.insert(id)
    }

    fn note_end(&mut self, ids: Ids, wait_status: Option<u32>) {
        self.endings += 1;
        let order = self.endings;
        self.ended.insert(ids.pid, Ended { ids, wait_status, is_reaped: false, order });
        if order.is_multiple_of(1024) {
            let most = |it: &Ended| if it.is_reaped { 1024 } else { MOST_STATUSES as u64 };
            self.ended.retain(|_, it| order - it.order < most(it));
        }
    }
}

#[derive(Default)]
pub(crate) struct Departure {
    pub wait_status: Option<u32>,
    /// Those that it could write.
    pub loses_pages: bool,
    /// Those that it could write never end cleanly.
    pub cuts_streams: Option<Cause>,
}

impl Coordinator {
    /// For a member of whose end only the host has told.
    pub(crate) fn vanish(&mut self, id: Id) {
        let cuts_streams = Some(Cause::Other);
        self.depart(id, Departure { wait_status: None, loses_pages: true, cuts_streams });
    }

    pub(crate) fn depart(&mut self, id: Id, departure: Departure) {
        let Departure { wait_status, loses_pages, cuts_streams } = departure;
        let Some(member) = self.members.alive.get_mut(&id) else { return };
        let (ids, handles) = (member.ids, core::mem::take(&mut member.handles));
        let undo_list = member.undo_list;
        self.leave_streams(id, handles.keys().copied(), cuts_streams, loses_pages);
        self.forget_connections_of(id);
        for (object, count) in handles {
            self.unmap(object, loses_pages);
            (0..count).for_each(|_| self.release(object));
        }
        self.members.alive.remove(&id);
        let children = self.members.alive.values_mut().filter(|it| it.ids.parent == id);
        children.for_each(|child| child.has_outlived_parent = cuts_streams.is_none());
        self.members.note_end(ids, wait_status);
        self.objects.locked.retain(|_, holder| *holder != id);
        self.unlock_all(id);
        self.files.forget_member(id);
        self.review_futexes(id, loses_pages);
        self.resume_those_paused_by(id);
        self.forget_listener(id);
        if self.members.alive.values().all(|it| it.undo_list != undo_list) {
            self.undo_changes(undo_list);
        }
    }
}

/// The asker has a new child. A run that leaves statuses and signals to the host gives 0 as its id.
#[derive(Serialize, Deserialize)]
pub struct Admit {
    pub child: Id,
    pub pid: i32,
    /// The bits in which the flags of its `clone` differ from those for `fork`.
    pub changes: u32,
}

impl Request for Admit {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let Member { ids: own, undo_list, .. } = *state.members.get(asker.member);
        // The host says by this that whoever had the number is dead.
        let earlier = state.members.alive.iter().find(|(_, it)| it.ids.pid == self.pid);
        earlier.filter(|_| self.pid != 0).map(|(id, _)| *id).inspect(|id| state.vanish(*id));
        state.members.ended.remove(&self.pid);
        let (pid, has) = (self.pid, |flags| self.changes & flags != 0);
        let as_child = Ids { pid, parent: asker.member, is_clone: has(CSIGNAL), ..own };
        let ids = if has(CLONE_PARENT) { Ids { pid, ..own } } else { as_child };
        let undo_list = if has(CLONE_SYSVSEM) { undo_list } else { self.child };
        state.members.alive.insert(self.child, Member { ids, undo_list, ..Member::default() });
        if state.members.is_second_word_of(self.child) {
            state.vanish(self.child);
        }
        Ok(())
    }
}

/// The child gets a reference to each of these objects, and is heard from now on.
#[derive(Serialize, Deserialize)]
pub struct Inherit {
    pub child: Id,
    pub pid: i32,
    pub handles: Vec<Id>,
}

impl Request for Inherit {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        if let Some(child) = state.members.alive.get_mut(&self.child) {
            child.has_inherited = true;
            self.handles.iter().for_each(|id| state.hold(self.child, *id));
        } else if state.members.ended.get(&self.pid).is_none_or(|it| it.wait_status.is_none()) {
            state.leave_streams(
                self.child,
                self.handles.iter().copied(),
                Some(Cause::Other),
                false,
            );
        }
        Ok(())
    }
}

/// The child never ran, and its parent is told so.
#[derive(Serialize, Deserialize)]
pub struct Abandon {
    pub child: Id,
    pub pid: i32,
}

impl Request for Abandon {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.depart(self.child, Departure::default());
        state.members.ended.remove(&self.pid);
        Ok(())
    }
}

/// The asker ends, or its `vfork` child does. It has returned every page that it has written. The
/// reply says whether the run is over.
#[derive(Serialize, Deserialize)]
pub struct Leave {
    pub member: Id,
    pub wait_status: u32,
    /// The host has brought its end about, so what it has written may not be all.
    pub is_hosts_doing: bool,
}

impl Request for Leave {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<bool> {
        let wait_status = Some(self.wait_status);
        let cuts_streams = self.is_hosts_doing.then_some(Cause::Signal(self.wait_status & 0x7f));
        state.depart(self.member, Departure { wait_status, cuts_streams, loses_pages: false });
        Ok(state.is_deserted())
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Reaping {
    Reaps,
    /// As with WNOWAIT.
    Looks,
    /// For SIGCHLD, which may come after the wait.
    WasSignalled,
}

/// The host says that this child has ended, so from now on it has. Gives its status, if it gave one.
#[derive(Serialize, Deserialize)]
pub struct Reap {
    pub pid: i32,
    pub how: Reaping,
}

impl Request for Reap {
    type Reply = Option<u32>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Option<u32>> {
        // A subreaper waits for orphans.
        let is_child = |members: &Members, ids: Ids| {
            ids.pid == self.pid
                && (ids.parent == asker.member || !members.alive.contains_key(&ids.parent))
        };
        let mut alive = state.members.alive.iter();
        let running =
            alive.find(|(id, it)| **id != asker.member && is_child(&state.members, it.ids));
        // A signal may have been pending for so long that another child has the number.
        let running = running.filter(|_| self.how != Reaping::WasSignalled);
        running.map(|(id, _)| *id).inspect(|id| state.vanish(*id));
        let ended =
            state.members.ended.get(&self.pid).filter(|it| is_child(&state.members, it.ids));
        let ended = ended.filter(|it| !it.is_reaped || self.how == Reaping::WasSignalled);
        let Some(wait_status) = ended.map(|it| it.wait_status) else { return Ok(None) };
        if let Some(ended) = state.members.ended.get_mut(&self.pid) {
            ended.is_reaped |= self.how == Reaping::Reaps;
        }
        Ok(wait_status)
    }
}

/// Whether the asker has a child to wait for. The numbers are the first and the third of `wait4`.
#[derive(Serialize, Deserialize)]
pub struct HasChild(pub i32, pub u32);

impl Request for HasChild {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<bool> {
        let own = state.members.get(asker.member).ids.group;
        let Members { alive, ended, .. } = &state.members;
        let unreaped = ended.values().filter(|it| !it.is_reaped).map(|it| it.ids);
        let all = alive.values().map(|it| it.ids).chain(unreaped);
        let all = all.filter(|ids| !ids.is_clone || self.1 & __WALL != 0);
        Ok(all.filter(|ids| ids.parent == asker.member).any(|ids| match self.0 {
            1.. => ids.pid == self.0,
            0 => ids.group == own,
            -1 => true,
            group => ids.group == group.wrapping_neg(),
        }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetThread {
    pub tid: i32,
    pub is_alive: bool,
}

impl Request for SetThread {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let threads = &mut state.members.get(asker.member).threads;
        _ = if self.is_alive { threads.insert(self.tid) } else { threads.remove(&self.tid) };
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetGroup {
    pub pid: i32,
    pub group: i32,
}

impl Request for SetGroup {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Members { alive, ended, .. } = &mut state.members;
        let ended = ended.get_mut(&self.pid).map(|it| &mut it.ids);
        let all = alive.values_mut().map(|it| &mut it.ids).chain(ended);
        all.filter(|ids| ids.pid == self.pid).for_each(|ids| ids.group = self.group);
        Ok(())
    }
}

/// Waits for some.
#[derive(Serialize, Deserialize)]
pub struct Notices;

impl Request for Notices {
    type Reply = Vec<Notice>;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Vec<Notice>> {
        let notices = &mut state.members.get(asker.member).notices;
        wait_until(!notices.is_empty()).map(|()| core::mem::take(notices))
    }
}

/// Its reply shows that the asker has not been declared dead, and that its earlier requests count.
#[derive(Serialize, Deserialize)]
pub struct Ping;

impl Request for Ping {
    type Reply = ();

    fn serve(&mut self, _: &mut Coordinator, _: Asker) -> Outcome<()> {
        Ok(())
    }
}
