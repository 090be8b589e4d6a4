//! A process's reference to one of the run's objects.

use super::Link;
use crate::{Loader, Save, Saver};
use core::sync::atomic::Ordering::SeqCst;
use ratel_coordinator::objects::{Get, Open, Put, Release};
use ratel_coordinator::{Id, wire};
use serde::{Serialize, de::DeserializeOwned};

/// Dropping it releases the reference.
pub struct Handle {
    pub link: &'static Link,
    pub id: Id,
}

impl Link {
    /// For the request that is to make the object.
    pub fn new_handle(&'static self) -> Handle {
        Handle { link: self, id: self.host.random_id() }
    }

    /// For an object that is nothing in particular yet.
    pub fn open(&'static self) -> Handle {
        let handle = self.new_handle();
        self.tell(Open(handle.id));
        handle
    }

    /// `None` while an [`Export`] lasts. As long as it stays the same, this process has given no
    /// reference to another.
    pub fn exports(&self) -> Option<u64> {
        let [ended, begun] = [1, 0].map(|at| self.exports[at].load(SeqCst));
        (begun == ended).then_some(begun)
    }
}

impl Handle {
    /// One of the object's values, if any was put there. See [`Get`].
    pub fn get<T: DeserializeOwned>(&self, number: u8, locks: bool) -> Option<T> {
        let bytes = self.link.get(Get { slot: (self.id, number), locks });
        (!bytes.is_empty()).then(|| wire::decode(&bytes))
    }

    pub fn put(&self, number: u8, value: &impl Serialize) {
        self.link.tell(Put { slot: (self.id, number), value: wire::encode(value).into() });
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.link.tell(Release(self.id));
    }
}

/// The saver has the coordinator give a reference to whoever is going to load it.
impl Save for Handle {
    fn save(&self, to: &mut Saver) {
        to.put(&self.id);
        to.handles.as_mut().expect("there is a coordinator").push(self.id);
    }

    fn load(from: &mut Loader) -> Self {
        Self { link: from.context(), id: from.get() }
    }
}

/// Lasts from before handles are saved until the coordinator has been told who gets them.
pub struct Export(&'static Link);

impl Export {
    pub fn begin(link: &'static Link) -> Self {
        link.exports[0].fetch_add(1, SeqCst);
        Self(link)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.0.exports[1].fetch_add(1, SeqCst);
    }
}
