//! Who refers to each object, and the small values that any object can carry.
//!
//! An object lasts while a member, a name, a mapping or a message refers to it.

use crate::{Asker, Bytes, Coordinator, Id, Outcome, Request, wait_until};
use alloc::collections::BTreeMap;
use serde::{Deserialize, Serialize};

/// The values of this id belong to the run, and last as long.
pub const RUN: Id = 0;

/// The number of the value that is an open file's position.
pub const POSITION: u8 = 0;

/// An object, and one of its values.
pub type Slot = (Id, u8);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Objects {
    pub references: BTreeMap<Id, u32>,
    pub values: BTreeMap<Slot, Bytes>,
    /// The member that has locked each.
    pub locked: BTreeMap<Slot, Id>,
}

impl Coordinator {
    pub(crate) fn refer(&mut self, id: Id) {
        *self.objects.references.entry(id).or_default() += 1;
    }

    /// Gives the member a reference, which it ends with [`Release`].
    pub(crate) fn hold(&mut self, member: Id, id: Id) {
        self.refer(id);
        *self.members.get(member).handles.entry(id).or_default() += 1;
    }

    pub(crate) fn release(&mut self, id: Id) {
        if count_down(&mut self.objects.references, id) == Some(0) {
            self.objects.values.extract_if((id, 0)..=(id, u8::MAX), |_, _| true).for_each(drop);
            self.unlock_all(id);
            self.unmap(id, false);
            if !crate::files::is_stored(id) {
                self.free_inode(id);
            }
            self.release_file(id);
            self.close_socket(id);
            self.close_end(id);
        }
    }
}

/// Gives what is left, or `None` if there was nothing.
fn count_down(counts: &mut BTreeMap<Id, u32>, id: Id) -> Option<u32> {
    let left = counts.remove(&id)? - 1;
    counts.extend((left != 0).then_some((id, left)));
    Some(left)
}

/// Makes an object, which other requests can then make a stream's end, a lock's owner and so on.
#[derive(Serialize, Deserialize)]
pub struct Open(pub Id);

impl Request for Open {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        state.hold(asker.member, self.0);
        Ok(())
    }
}

/// It does nothing if the request that was to give the reference has failed.
#[derive(Serialize, Deserialize)]
pub struct Release(pub Id);

impl Request for Release {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<()> {
        if count_down(&mut state.members.get(asker.member).handles, self.0).is_some() {
            state.release(self.0);
        }
        Ok(())
    }
}

/// Unless it is, this releases the reference. So of two that close together, one hears that it is.
#[derive(Serialize, Deserialize)]
pub struct IsOnlyHolder(pub Id);

impl Request for IsOnlyHolder {
    type Reply = bool;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<bool> {
        let is_only = state.objects.references.get(&self.0) == Some(&1)
            && state.members.get(asker.member).handles.contains_key(&self.0);
        if is_only { Ok(true) } else { Release(self.0).serve(state, asker).map(|()| false) }
    }
}

/// Gives no bytes if none were put there.
#[derive(Serialize, Deserialize)]
pub struct Get {
    pub slot: Slot,
    /// Keeps others who lock it waiting, until the next [`Put`].
    pub locks: bool,
}

impl Request for Get {
    type Reply = Bytes;

    fn serve(&mut self, state: &mut Coordinator, asker: Asker) -> Outcome<Bytes> {
        if self.locks {
            wait_until(!state.objects.locked.contains_key(&self.slot))?;
            state.objects.locked.insert(self.slot, asker.member);
        }
        Ok(state.objects.values.get(&self.slot).cloned().unwrap_or_default())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Put {
    pub slot: Slot,
    pub value: Bytes,
}

impl Request for Put {
    type Reply = ();

    fn serve(&mut self, state: &mut Coordinator, _: Asker) -> Outcome<()> {
        state.objects.locked.remove(&self.slot);
        state.objects.values.insert(self.slot, core::mem::take(&mut self.value));
        Ok(())
    }
}
