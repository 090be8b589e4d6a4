//! The position in a file or channel that the enclave serves. Were it the host's, the host could
//! make the program skip a line of a trusted script. Once another process has the descriptor too,
//! the coordinator keeps it.

use alloc::sync::Arc;
use ratel_coordinator::{Id, objects::POSITION};
use ratel_platform::{Handle, Link, Loader, Save, Saver};

#[derive(Default)]
pub struct Position {
    offset: u64,
    /// It stands for the open file, as the owner of locks too.
    handle: Option<Arc<Handle>>,
    is_shared: bool,
}

impl Position {
    pub fn of(handle: Arc<Handle>) -> Self {
        Self { offset: 0, handle: Some(handle), is_shared: true }
    }

    pub fn id(&mut self, link: &'static Link) -> Id {
        self.handle.get_or_insert_with(|| link.open().into()).id
    }

    pub fn share(&mut self, link: &'static Link) {
        if !core::mem::replace(&mut self.is_shared, true) {
            self.id(link);
            self.set(self.offset);
        }
    }

    /// `None` if no other process has it.
    pub fn shared(&self) -> Option<&Handle> {
        self.handle.as_deref().filter(|_| self.is_shared)
    }

    pub fn get(&mut self) -> u64 {
        self.fetch(false)
    }

    /// Also keeps the other processes waiting, until [`Self::set`].
    pub fn lock(&mut self) -> u64 {
        self.fetch(true)
    }

    fn fetch(&mut self, locks: bool) -> u64 {
        self.offset = self.shared().and_then(|it| it.get(POSITION, locks)).unwrap_or(self.offset);
        self.offset
    }

    /// After [`Self::lock`].
    pub fn set(&mut self, offset: u64) {
        self.offset = offset;
        self.shared().inspect(|handle| handle.put(POSITION, &offset));
    }
}

impl Save for Position {
    fn save(&self, to: &mut Saver) {
        let Self { offset, handle, is_shared } = self;
        to.put(offset);
        // Another thread may have opened the file while this one was forking.
        to.each(handle.as_ref().filter(|_| *is_shared && to.handles.is_some()), Saver::shared);
    }

    fn load(from: &mut Loader) -> Self {
        let (offset, handle) = (from.get(), from.each(Loader::shared).pop());
        Self { offset, is_shared: handle.is_some(), handle }
    }
}
