//! The manifest behind `ratel run --root`: the host's folder is all there is, and nothing else is
//! fixed.

use super::SHARED_MEMORY;
use ratel_abi::manifest::Manifest;
use ratel_abi::messages;
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::{IN_PRIVATE_DIRECTORY, Mount};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Of these the program gets the host's own. The rest of `/proc` would reach other processes.
const FROM_THE_HOST: [&str; 11] = [
    "/dev/ptmx",
    "/dev/pts",
    "/dev/tty",
    "/proc/cpuinfo",
    "/proc/filesystems",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/mounts",
    "/proc/stat",
    "/proc/uptime",
    "/proc/version",
];

pub const PRIVATE_FOLDERS: u32 = 1;

/// Gives it encoded, with its catalog. The folder is the run's base directory, so it is not measured.
/// A watched run uses the host's `/dev/shm`.
pub fn compile(directory: &Path, is_watched: bool, has_private_memory: bool) -> (Vec<u8>, Vec<u8>) {
    let mut tree = Tree::standard();
    tree.children.remove(&b"tmp"[..]);
    tree.at(b"/dev").item = Item::Directory;
    let shared = if is_watched { SHARED_MEMORY.into() } else { vec![IN_PRIVATE_DIRECTORY, b'0'] };
    let own = [("/", ".".into()), (SHARED_MEMORY, shared)];
    for (path, host) in FROM_THE_HOST.map(|path| (path, path.into())).into_iter().chain(own) {
        let node = tree.at(path.as_bytes());
        (node.item, node.host) = (Item::Mount(Mount::Plain), Some(host));
    }
    if has_private_memory {
        *tree.at(SHARED_MEMORY.as_bytes()) =
            Tree { item: Item::Mount(Mount::Memory), ..Tree::default() };
    }
    let (catalog, root) = tree.build();
    let directory = directory.as_os_str().as_bytes();
    let manifest = Manifest {
        is_only_a_root: true,
        directory: directory.strip_suffix(b"/").unwrap_or(directory).into(),
        host_signals: u64::MAX,
        runs_plain_code: true,
        catalog: root,
        ..Manifest::default()
    };
    (messages::encode(&manifest), catalog)
}
