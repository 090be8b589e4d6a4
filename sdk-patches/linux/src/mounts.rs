//! The file systems. A manifest's catalog says where each is mounted.

use crate::host_root::HostRoot;
use crate::procfs::ProcFs;
use crate::{leak, signalfd::SignalFd};
use alloc::{vec, vec::Vec};
use ratel_catalog::Mount;
use ratel_fs::socket::UnixSocket;
use ratel_fs::{AttestationFs, DeviceFs, EncryptedFs, GeneratedFs, HostFs, SignedFs, Stream};
use ratel_platform::{Host, Run};
use ratel_vfs::{FileSystem, FileTypes, Vfs};

/// What a plain run has on top of the host's files.
const PLAIN_MOUNTS: &[(&str, Mount)] = &[("/dev/attestation", Mount::Attestation)];

pub fn mount_all(
    host: &'static Host,
    run: &'static Run,
    encrypted: &'static EncryptedFs,
    mut types: FileTypes,
) -> Vfs {
    let file_systems: Vec<&'static dyn FileSystem> = vec![
        if run.manifest.is_some() { &HostFs } else { &HostRoot },
        &SignedFs,
        encrypted,
        &DeviceFs,
        &GeneratedFs,
        &ProcFs,
        leak(AttestationFs::default()),
    ];
    // These have no path.
    types.file::<Stream>();
    types.file::<UnixSocket>();
    types.file::<SignalFd>();
    Vfs::new(host, run, file_systems, PLAIN_MOUNTS, types)
}
