//! Descriptors that one of the run's processes passes to another. The shadow carries the host's
//! descriptors, and the coordinator carries what the enclave knows of their files.

use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::O_RDWR;
use ratel_coordinator::streams::Rights;
use ratel_platform::link::Export;
use ratel_platform::{Loader, Saver, Stat};
use ratel_syscalls::{Errno, Watches};
use ratel_vfs::{Caller, Class, Descriptor, File, HostFile, OpenFile};
use serde::{Deserialize, Serialize};

/// It must be kept until the message has been offered for the last time.
pub struct Sending {
    _export: Export,
    _files: Saver,
}

pub fn save(cx: &Caller, fds: &[i32]) -> Result<(Rights, Sending), Errno> {
    let fds = fds.iter().map(|fd| cx.descriptor(*fd)).collect::<Result<Vec<_>, _>>()?;
    let (export, mut to) = (Export::begin(cx.link()), Saver::new(cx.host));
    fds.iter().for_each(|fd| fd.open.share(cx));
    to.provide(cx.vfs);
    to.handles = Some(Vec::new());
    to.each(&fds, |to, fd| {
        to.shared(&fd.open);
        to.put(&cx.files.watches.lock(cx.host).of(fd.number));
    });
    let rights = Rights {
        files: to.bytes().to_vec().into(),
        handles: to.handles.take().unwrap_or_default(),
    };
    Ok((rights, Sending { _export: export, _files: to }))
}

/// `opened` has all descriptors that the message has brought, and `passed` those of SCM_RIGHTS.
pub fn install(cx: &Caller, rights: Option<Rights>, passed: &[i32], opened: &[i32]) {
    let files = rights.map_or_else(Vec::new, |rights| {
        let mut from = Loader::new(cx.host, rights.files.into_vec());
        cx.vfs.provide(&mut from);
        from.each(|from| (from.shared::<OpenFile>(), from.get()))
    });
    let of_host =
        |fd: &i32| (*fd, (OpenFile::new(Arc::new(HostFile), None, O_RDWR), Watches::new()));
    let others = opened.iter().filter(|fd| !passed.contains(fd)).map(of_host);
    for (fd, (open, watches)) in passed.iter().copied().zip(files).chain(others) {
        cx.files.watches.lock(cx.host).adopt(fd, watches);
        let _old = cx.table().set_file(fd, open);
    }
}

/// What a descriptor stands for until its file has come. It stays if the host has made that up.
#[derive(Serialize, Deserialize)]
pub struct Unreceived;

impl File for Unreceived {
    fn class(&self) -> Class {
        Class::Device
    }

    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Err(Errno::EBADF)
    }
}
