//! The file systems. A manifest's catalog says where each is mounted.

use crate::host_root::HostRoot;
use crate::procfs::ProcFs;
use crate::{leak, signalfd::SignalFd};
use alloc::{vec, vec::Vec};
use ratel_catalog::Mount;
use ratel_fs::socket::{Socket, UdpSocket, Unreceived};
use ratel_fs::{AttestationFs, DeviceFs, GeneratedFs, HostFs, MemoryFs, Pipe, SignedFs, VolumeFs};
use ratel_fs::{inotify::Inotify, ipc::posix_queues::MessageQueue};
use ratel_platform::{Host, Run};
use ratel_vfs::{FileSystem, FileTypes, Vfs};

/// What a plain run has on top of the host's files. The last needs private shared memory.
const PLAIN_MOUNTS: &[(&str, Mount)] =
    &[("/dev/attestation", Mount::Attestation), ("/dev/shm", Mount::Memory)];

pub fn mount_all(host: &'static Host, run: &'static Run, mut types: FileTypes) -> Vfs {
    let file_systems: Vec<&'static dyn FileSystem> = vec![
        if run.manifest.is_some() { &HostFs } else { &HostRoot },
        leak(SignedFs::default()),
        &VolumeFs,
        &DeviceFs,
        &GeneratedFs,
        &ProcFs,
        &MemoryFs,
        leak(AttestationFs::default()),
    ];
    // These have no path.
    types.file::<Pipe>();
    types.file::<Socket>();
    types.file::<UdpSocket>();
    types.file::<Unreceived>();
    types.file::<SignalFd>();
    types.file::<Inotify>();
    types.file::<MessageQueue>();
    let plain_mounts = &PLAIN_MOUNTS[..PLAIN_MOUNTS.len() - usize::from(!run.has_private_memory())];
    Vfs::new(host, run, file_systems, plain_mounts, types)
}
