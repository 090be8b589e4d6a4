//! Finds the entries of an image's manifest in its catalog, since the enclave tells of them by inode.

use crate::commands::run::Prepared;
use crate::image::image_file::Listed;
use crate::image::manifest::InMemory;
use ratel_catalog::Catalog;
use ratel_catalog::walk::{self, Mounts, ResolvedPath};
use ratel_profiler::collect::{Entries, Entry};
use ratel_syscalls::Errno;

/// Keeps the inodes that a walk comes to.
struct Trail {
    catalog: InMemory<'static>,
    inodes: Vec<u64>,
}

impl Catalog for Trail {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        self.catalog.read(offset, into);
    }

    fn note_use(&mut self, inode: u64) {
        self.inodes.push(inode);
    }
}

impl Mounts for Trail {
    fn link_target(&mut self, _: &ResolvedPath, _: bool) -> Result<Option<Vec<u8>>, Errno> {
        Ok(None)
    }

    fn is_hosts_link(&self, _: &ResolvedPath) -> bool {
        false
    }

    fn is_public(&self, _: &ResolvedPath) -> bool {
        false
    }
}

pub fn of(Prepared { image, launch, entries, manifest, .. }: &Prepared) -> Entries {
    let Some(manifest) = manifest else { return Entries::default() };
    let follow = |path: &[u8]| {
        let mut trail = Trail { catalog: InMemory(image.catalog), inodes: Vec::new() };
        let top = ResolvedPath::top(&mut trail, manifest.catalog.top);
        (walk::resolve(&mut trail, top, &manifest.directory, path, true).ok(), trail.inodes)
    };
    let entry = |Listed { key, path, host }: &Listed| {
        let (end, mut way) = follow(path.as_bytes());
        // The signer takes links only from the ways to trusted paths that are the host's too.
        if let Some(end) = end.as_ref().filter(|_| key != "trusted" || host.is_some()) {
            way = follow(end.name()).1;
        }
        Entry {
            key: key.clone(),
            path: path.clone(),
            on_host: launch.image_settings.base_directory.join(host.as_ref().unwrap_or(path)),
            inode: end.map(|it| it.inode).filter(|inode| *inode != 0),
            way,
        }
    };
    let given = [&b"."[..], b"/etc", &manifest.program].into_iter().flat_map(|it| follow(it).1);
    Entries::new(entries.iter().map(entry).collect(), given.collect())
}
