//! Signals between members. The host's kernel carries each one, and the receiver takes it only if
//! the sender has announced it here.

use crate::members::{Departure, Notice};
use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request, wait_until};
use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use linux_raw_sys::general::{SIGKILL, SIGRTMIN};
use serde::{Deserialize, Serialize};

/// As many as a process can hold pending.
const MOST_QUEUED: usize = 16384;

/// For each signal that a member has ever been sent, the `siginfo_t` of those that have not come.
pub(crate) type Announced = BTreeMap<u32, VecDeque<Bytes>>;

/// Gives the members that `kill` means by a number that is not positive.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pub selector: i32,
    /// A `vfork` child asks as its parent.
    pub sender: i32,
}

impl Request for Group {
    type Reply = Vec<i32>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Vec<i32>> {
        let all = || state.members.alive.values().map(|it| it.ids);
        let own = all().find(|ids| ids.pid == self.sender).map(|ids| ids.group);
        let meant = all().filter(|ids| match self.selector {
            0 => Some(ids.group) == own,
            -1 => ids.pid != self.sender,
            group => ids.group == group.wrapping_neg(),
        });
        Ok(meant.map(|ids| ids.pid).collect())
    }
}

/// For the member that has a thread with the id `target`, if there is one.
#[derive(Serialize, Deserialize)]
pub struct Announce {
    pub target: i32,
    pub signal: u32,
    pub info: Bytes,
}

impl Request for Announce {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Some(target) = state.members.find(self.target) else { return Ok(()) };
        let queue = state.members.get(target).signals.entry(self.signal).or_default();
        // The kernel may have ignored the earlier ones. Each thread can have a standard one pending.
        if queue.len() >= if self.signal < SIGRTMIN { 64 } else { MOST_QUEUED } {
            queue.pop_front();
        }
        queue.push_back(core::mem::take(&mut self.info));
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub enum Claimed {
    /// The `siginfo_t` as its sender wrote it.
    Info(Bytes),
    /// An earlier arrival has stood for this one too, or the host has repeated it.
    Merged,
    NeverSent,
}

/// The host has brought a signal. `hint` is its `siginfo_t`.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub pid: i32,
    pub signal: u32,
    pub hint: Bytes,
    /// Such a signal is for one thread, so it has merged with no other thread's.
    pub is_for_thread: bool,
}

impl Request for Claim {
    type Reply = Claimed;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Claimed> {
        let own = state.members.find(self.pid).map(|id| state.members.get(id));
        let Some(queue) = own.and_then(|it| it.signals.get_mut(&self.signal)) else {
            return Ok(Claimed::NeverSent);
        };
        let at = queue.iter().position(|info| *info == self.hint).unwrap_or(0);
        let claimed = queue.remove(at).map_or(Claimed::Merged, Claimed::Info);
        if self.signal < SIGRTMIN && !self.is_for_thread {
            queue.clear();
        }
        Ok(claimed)
    }
}

/// Comes before SIGKILL or a signal that stops. It waits until the member holds no page.
#[derive(Serialize, Deserialize)]
pub struct Pause {
    pub target: i32,
    /// The member is then asked to die by itself, which releases its robust locks too.
    pub kills: bool,
    /// False at first.
    pub has_begun: bool,
}

impl Request for Pause {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        let target = state.members.find(self.target);
        let Some(id) = target.filter(|id| state.members.get(*id).mappings != 0) else {
            return Ok(());
        };
        let member = state.members.get(id);
        if self.kills && member.paused_by.is_none() {
            if !core::mem::replace(&mut self.has_begun, true) {
                state.members.notify(id, Notice::Kill);
            }
            return wait_until(false);
        }
        member.paused_by = Some(asker.member);
        wait_until(state.recall_all(id))
    }
}

/// After [`Pause`]: the member is dead from now on, whatever the host does.
#[derive(Serialize, Deserialize)]
pub struct Kill(pub i32);

impl Request for Kill {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        if let Some(id) = state.members.find(self.0) {
            let wait_status = Some(SIGKILL);
            state.depart(id, Departure { wait_status, loses_pages: true, cuts_streams: None });
        }
        Ok(())
    }
}

/// After [`Pause`]: the host's kernel has the signal that stops the member.
#[derive(Serialize, Deserialize)]
pub struct Signalled(pub i32);

impl Request for Signalled {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Some(id) = state.members.find(self.0) else { return Ok(()) };
        state.end_ipc_waits(id);
        if state.members.get(id).paused_by.is_some() {
            state.members.notify(id, Notice::Continue);
        }
        Ok(())
    }
}

/// The answer to [`Notice::Continue`].
#[derive(Serialize, Deserialize)]
pub struct Continued;

impl Request for Continued {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        state.members.get(asker.member).paused_by = None;
        Ok(())
    }
}

/// Whether this process has asked for SIGKILL when its parent ends.
#[derive(Serialize, Deserialize)]
pub struct SetDependent {
    pub pid: i32,
    pub is_on: bool,
}

impl Request for SetDependent {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let Some(id) = state.members.find(self.pid) else { return Ok(()) };
        let parent = state.members.get(id).ids.parent;
        let parent = state.members.alive.get(&parent).map(|it| it.ids.pid);
        state.members.get(id).dies_with = parent.filter(|_| self.is_on);
        Ok(())
    }
}

/// Whether the signal that this process has asked for with PR_SET_PDEATHSIG has the run's own cause.
#[derive(Serialize, Deserialize)]
pub struct HasOutlivedParent(pub i32);

impl Request for HasOutlivedParent {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<bool> {
        Ok(state.members.find(self.0).is_some_and(|id| state.members.get(id).has_outlived_parent))
    }
}

/// Gives, once, those children of a process that is ending.
#[derive(Serialize, Deserialize)]
pub struct Dependents(pub i32);

impl Request for Dependents {
    type Reply = Vec<i32>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Vec<i32>> {
        let all = state.members.alive.values_mut();
        Ok(all
            .filter_map(|it| it.dies_with.take_if(|pid| *pid == self.0).and(Some(it.ids.pid)))
            .collect())
    }
}

impl Coordinator {
    /// For one that has departed, perhaps before it could say [`Signalled`].
    pub(crate) fn resume_those_paused_by(&mut self, sender: Id) {
        let paused = self.members.alive.iter().filter(|(_, it)| it.paused_by == Some(sender));
        for id in Vec::from_iter(paused.map(|(id, _)| *id)) {
            self.members.notify(id, Notice::Continue);
        }
    }
}
