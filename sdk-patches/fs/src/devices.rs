//! `/dev/null`, `/dev/zero`, `/dev/full` and the random devices. The host sees none of their bytes.

use crate::signed;
use alloc::{sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::S_IFCHR;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_catalog::{Device, Mount};
use ratel_mm::MapSource;
use ratel_mm::map::Prot;
use ratel_platform::{Stat, SysResult};
use ratel_syscalls::Errno;
use ratel_syscalls::files::check_open;
use ratel_vfs::Transfer;
use ratel_vfs::{Caller, Class, Descriptor, File, FileSystem, FileTypes, Path, Request};
use serde::{Deserialize, Serialize};

pub struct DeviceFs;

fn device_at(path: &ResolvedPath) -> Device {
    let Some(Mount::Device(device)) = path.mount() else { unreachable!("it serves only those") };
    *device
}

impl FileSystem for DeviceFs {
    fn serves(&self, node: &Node) -> bool {
        matches!(node, Node::Mounted(Mount::Device(_)))
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<DeviceFile>();
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        let represented_device = 0x100 + [3, 5, 7, 9][device_at(path) as usize];
        Ok(Stat { represented_device, ..signed::stat_of(cx, path, S_IFCHR | 0o666, 0) })
    }

    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, _: u32) -> SysResult {
        check_open(S_IFCHR, flags)?;
        let file = DeviceFile { device: device_at(path), stat: self.stat(&request.cx(), path)? };
        request.host_call.open_inside(Arc::new(file), &path.path, flags)
    }
}

#[derive(Serialize, Deserialize)]
pub struct DeviceFile {
    pub device: Device,
    pub stat: Stat,
}

impl File for DeviceFile {
    fn class(&self) -> Class {
        Class::Device
    }

    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(self.stat)
    }

    fn read_at(
        &self,
        cx: &Caller,
        _: &Descriptor,
        _: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; if self.device == Device::Null { 0 } else { length }];
        if self.device == Device::Random {
            cx.host.fill_with_random(&mut bytes);
        }
        Ok(bytes)
    }

    fn write(&self, _: &Caller, _: &Descriptor, from: &mut Transfer) -> SysResult {
        match self.device {
            Device::Full => Err(Errno::ENOSPC.into()),
            _ => Ok(from.remaining() as u64),
        }
    }

    fn map(&self, _: &Caller, _: &Descriptor, _: Prot) -> MapSource<'static> {
        match self.device {
            Device::Zero => MapSource::Anonymous,
            _ => MapSource::refused(Errno::ENODEV),
        }
    }
}
