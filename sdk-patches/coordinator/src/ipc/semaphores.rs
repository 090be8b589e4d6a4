//! System V's semaphores.

use super::system_v::{Access, Body, IPC_NOWAIT, Kind};
use crate::request::Stop;
use crate::{Asker, Coordinator, Id, Message, Outcome, Request};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use linux_raw_sys::general::{R_OK, W_OK};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

/// SEMVMX
pub const LARGEST: i32 = 32767;
const SEM_UNDO: u16 = 0x1000;

/// `struct sembuf`: which semaphore, the change as an `i16`, and flags.
pub type Step = [u16; 3];

#[derive(Serialize, Deserialize)]
pub(super) struct Set {
    /// Each with the last process that has changed it.
    values: Vec<(u16, i32)>,
    operated: u64,
    /// What is to be added to a semaphore when the last process that has this list ends, and its id.
    undo: BTreeMap<(Id, u16), (i16, i32)>,
}

impl Set {
    pub fn new(count: usize) -> Self {
        Self { values: vec![(0, 0); count], operated: 0, undo: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn status(&self, changed: u64) -> Vec<u64> {
        vec![self.operated, 0, changed, 0, self.len() as u64, 0, 0]
    }
}

impl Coordinator {
    pub(crate) fn undo_changes(&mut self, list: Id) {
        for object in self.ipc.objects.values_mut() {
            let Body::Set(Set { values, undo, .. }) = &mut object.body else { continue };
            for ((_, at), (change, pid)) in
                undo.extract_if((list, 0)..=(list, u16::MAX), |_, _| true)
            {
                let sum = i32::from(values[usize::from(at)].0) + i32::from(change);
                values[usize::from(at)] = (sum.clamp(0, LARGEST) as u16, pid);
            }
        }
    }
}

/// Also gives the time of its last change.
fn set<'a>(
    state: &'a mut Coordinator,
    by: &mut Access,
    wanted: u32,
) -> Result<(&'a mut Set, &'a mut u64), Errno> {
    let object = state.object(by, Kind::Set, wanted)?;
    match &mut object.body {
        Body::Set(set) => Ok((set, &mut object.changed)),
        Body::Queue(_) => unreachable!("its kind has been checked"),
    }
}

/// `semop`
#[derive(Serialize, Deserialize)]
pub struct Operate {
    pub by: Access,
    /// The asker, or its `vfork` child.
    pub member: Id,
    pub steps: Vec<Step>,
    /// The step at which it waits. `None` at first.
    pub blocked: Option<Step>,
}

impl Request for Operate {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        let list = state.members.alive.get(&self.member).map_or(self.member, |it| it.undo_list);
        let count = set(state, &mut self.by, 0)?.0.len();
        if self.steps.iter().any(|step| usize::from(step[0]) >= count) {
            return Err(Errno::EFBIG.into());
        }
        let wanted = if self.steps.iter().any(|step| step[1] != 0) { W_OK } else { R_OK };
        let ((it, _), mut new) = (set(state, &mut self.by, wanted)?, BTreeMap::new());
        for &step @ [at, change, flags] in &self.steps {
            let owed = it.undo.get(&(list, at)).map_or(0, |it| it.0);
            let (value, owed) = new.entry(at).or_insert((it.values[usize::from(at)].0, owed));
            let sum = i32::from(*value) + i32::from(change as i16);
            if sum < 0 || change == 0 && sum != 0 {
                self.blocked = Some(step);
                let waits = u32::from(flags) & IPC_NOWAIT == 0;
                return Err(if waits { Stop::Wait } else { Errno::EAGAIN.into() });
            }
            *value = (sum <= LARGEST).then_some(sum as u16).ok_or(Errno::ERANGE)?;
            if flags & SEM_UNDO != 0 {
                *owed = owed.checked_sub(change as i16).ok_or(Errno::ERANGE)?;
            }
        }
        for (at, (value, owed)) in new {
            it.values[usize::from(at)] = (value, self.by.pid);
            it.undo.remove(&(list, at));
            it.undo.extend((owed != 0).then_some(((list, at), (owed, self.by.pid))));
        }
        it.operated = self.by.actor.now[0];
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Gives the value, the last process, and how many wait for a rise and for zero.
    Examine(usize),
    GetAll,
    /// Gives how many there are, to one who may set them.
    Count,
    /// From this semaphore on.
    Set(usize, Vec<u16>),
}

/// The commands of `semctl` that `msgctl` lacks.
#[derive(Serialize, Deserialize)]
pub struct ControlSemaphores {
    pub by: Access,
    pub command: Command,
}

impl Request for ControlSemaphores {
    type Reply = Vec<u32>;

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<Vec<u32>> {
        let writes = matches!(self.command, Command::Count | Command::Set(..));
        let (it, changed) = set(state, &mut self.by, if writes { W_OK } else { R_OK })?;
        Ok(match self.command {
            Command::GetAll => it.values.iter().map(|it| it.0.into()).collect(),
            Command::Count => vec![it.len() as u32],
            Command::Examine(at) => {
                let (value, pid) = *it.values.get(at).ok_or(Errno::EINVAL)?;
                let blocked = state.waiting.iter().filter_map(|(_, request)| match request {
                    Message::Operate(it) if it.by.id == self.by.id => it.blocked,
                    _ => None,
                });
                let own = blocked.filter(|step| usize::from(step[0]) == at);
                let (all, for_zero) =
                    (own.clone().count(), own.filter(|step| step[1] == 0).count());
                vec![value.into(), pid as u32, (all - for_zero) as u32, for_zero as u32]
            }
            Command::Set(first, ref values) => {
                let range = first..first.saturating_add(values.len());
                let places = it.values.get_mut(range.clone()).ok_or(Errno::EINVAL)?;
                places.iter_mut().zip(values).for_each(|(old, new)| *old = (*new, self.by.pid));
                it.undo.retain(|(_, at), _| !range.contains(&usize::from(*at)));
                *changed = self.by.actor.now[0];
                Vec::new()
            }
        })
    }
}
