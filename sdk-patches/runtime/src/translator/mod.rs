//! DynamoRIO: its image, its clients, and the small Linux that it sees.

mod calls;
mod clients;
mod files;
mod image;
mod monitors;

pub use calls::call;
pub use files::FIRST_DESCRIPTOR;
pub use monitors::log_with_place;

use crate::host;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ratel_platform::{Loader, Saver};
use ratel_task::{Task, Translator};
use ratel_vfs::FileTypes;

/// What the runtime keeps for it, beside its memory.
pub struct DynamoRio {
    files: files::Table,
    clients: clients::Code,
    logged: monitors::Logged,
    is_profiling: AtomicBool,
}

pub static DYNAMORIO: DynamoRio = DynamoRio {
    files: files::Table::new(),
    clients: clients::Code::new(),
    logged: monitors::Logged::new(alloc::collections::BTreeSet::new()),
    is_profiling: AtomicBool::new(false),
};

/// The kinds of file and of mapping that only the translator has, and a child inherits.
pub fn file_types() -> FileTypes {
    let mut types = FileTypes::default();
    types.mapping::<image::Measured>();
    types
}

#[inline]
pub fn holds_code_at(address: u64) -> bool {
    let image = crate::arch::image::config().translator_image;
    image.range().contains(&address) || DYNAMORIO.clients.contains(address)
}

impl Translator for DynamoRio {
    fn load(&self, task: Task) -> u64 {
        image::load(task)
    }

    fn holds_code_at(&self, address: u64) -> bool {
        holds_code_at(address)
    }

    fn has_clients(&self) -> bool {
        clients::are_present()
    }

    fn is_profiling(&self) -> bool {
        self.is_profiling.load(Relaxed)
    }

    fn host_descriptors(&self) -> Vec<i32> {
        self.files.logs(host()).iter().map(|(_, log)| log.number()).collect()
    }

    fn save(&self, to: &mut Saver) {
        let Self { files, clients, logged: _, is_profiling: _ } = self;
        to.put(&clients.ranges());
        to.each(files.logs(to.host), |to, (fd, log)| {
            to.put(&fd);
            to.put(&log);
        });
    }

    fn restore(&self, from: &mut Loader) {
        self.clients.set_ranges(from.get());
        self.files.keep_only(from.host, from.each(|from| (from.get(), from.get())));
    }

    fn reset(&self) {
        let Self { files, clients, logged, is_profiling } = self;
        files.keep_only(host(), Vec::new());
        clients.set_ranges(Default::default());
        logged.lock(host()).clear();
        is_profiling.store(false, Relaxed);
    }
}
