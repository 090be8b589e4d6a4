//! The working directory and the umask, which Linux keeps together. The host has the umask too, and
//! in a plain run only the host has the directory.

use crate::{Caller, OpenFile, Path, Whereabouts};
use alloc::{sync::Arc, vec::Vec};
use ratel_platform::{Guard, Handle, Loader, Save, Saver};
use ratel_syscalls::Errno;

// The values that processes share after CLONE_FS.
/// A random stamp, and the path.
const DIRECTORY: u8 = 0;
const UMASK: u8 = 1;

#[derive(Clone, Default)]
pub(crate) struct WorkingDirectory {
    /// Empty for the root.
    path: Vec<u8>,
    /// For one that can be renamed.
    open: Option<Arc<OpenFile>>,
    umask: u32,
    shared: Option<Arc<Handle>>,
    /// That of the last shared change which the first two fields show.
    stamp: u64,
}

impl WorkingDirectory {
    pub fn at(path: Vec<u8>) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn unshare(&mut self) {
        self.shared = None;
    }
}

impl Save for WorkingDirectory {
    fn save(&self, to: &mut Saver) {
        let Self { path, open, umask, shared, stamp } = self;
        to.put(&(path.clone(), *umask, *stamp));
        to.each(open, Saver::shared);
        to.each(shared, Saver::shared);
    }

    fn load(from: &mut Loader) -> Self {
        let ((path, umask, stamp), open) = (from.get(), from.each(Loader::shared).pop());
        Self { path, open, umask, stamp, shared: from.each(Loader::shared).pop() }
    }
}

impl Caller {
    fn directory(&self) -> Guard<'static, WorkingDirectory> {
        self.files.directory.lock(self.host)
    }

    pub fn working_directory(&self) -> Whereabouts {
        let mut known = self.directory().clone();
        if let Some((stamp, path)) =
            known.shared.as_ref().and_then(|it| it.get::<(u64, Vec<u8>)>(DIRECTORY, false))
            && stamp != known.stamp
        {
            let found = self.resolve_directory(&path);
            let open = found.and_then(|it| it.file_system.hold_directory(self, &it));
            (known.path, known.open) = (path, open.unwrap_or(None));
            self.keep_directory(known.path.clone(), known.open.clone(), stamp);
        }
        let WorkingDirectory { path, open, .. } = known;
        open.and_then(|open| open.whereabouts(self))
            .unwrap_or(Whereabouts { path, ..Whereabouts::default() })
    }

    fn keep_directory(&self, path: Vec<u8>, open: Option<Arc<OpenFile>>, stamp: u64) {
        let mut own = self.directory();
        let _left = core::mem::replace(&mut own.open, open);
        (own.path, own.stamp) = (path, stamp);
        drop(own);
    }

    pub(crate) fn enter(&self, new: &Path) -> Result<(), Errno> {
        let (open, stamp) = (new.file_system.hold_directory(self, new)?, self.host.random_id());
        self.share(DIRECTORY, &(stamp, &new.path));
        self.keep_directory(new.path.clone(), open, stamp);
        Ok(())
    }

    pub fn umask(&self) -> u32 {
        let own = self.directory();
        own.shared.as_ref().and_then(|it| it.get(UMASK, false)).unwrap_or(own.umask)
    }

    pub fn set_umask(&self, umask: u32) {
        self.directory().umask = umask & 0o777;
        self.share(UMASK, &(umask & 0o777));
    }

    fn share(&self, number: u8, value: &impl serde::Serialize) {
        if let Some(shared) = &self.directory().shared {
            shared.put(number, value);
            // Another process may hear of the change by a way that passes the coordinator by.
            shared.link.get(ratel_coordinator::members::Ping);
        }
    }

    /// Before a child is made. It takes up what other processes have changed.
    pub fn prepare_directory(&self, shares: bool) {
        if self.directory().shared.is_some() {
            self.working_directory();
            let umask = self.umask();
            self.directory().umask = umask;
        } else if shares && (!self.vfs.has_host_root() || self.run().is_coordinated()) {
            self.directory().shared.get_or_insert_with(|| Arc::new(self.link().open()));
        }
    }

    pub fn unshare_directory(&self) {
        self.prepare_directory(false);
        self.directory().unshare();
    }
}
