//! What goes into a volume and out of it with a file: the user's own extended attributes, the access
//! control lists, and the flags that any owner may set.

use super::{errno, skip};
use ratel_volume::{Actor, Attribute, Error, Inode, LARGEST_XATTR, User, Volume};
use rustix::fs::{
    IFlags, XattrFlags, ioctl_getflags, ioctl_setflags, lgetxattr, llistxattr, lsetxattr,
};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const FLAGS: IFlags = IFlags::NODUMP.union(IFlags::NOATIME);

fn carried(names: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_carried = |it: &&[u8]| it.starts_with(b"user.") || it.starts_with(b"system.posix_acl_");
    names.split(|byte| *byte == 0).filter(is_carried)
}

/// For a regular file or a directory. A file system that lacks such attributes has none to copy.
pub fn copy_in(volume: &mut Volume, inode: &Inode, from: &Path) -> Result<(), Error> {
    let actor = &Actor { now: inode.times[2], ..Actor::default() };
    let (mut names, mut value) = (vec![0; LARGEST_XATTR], vec![0; LARGEST_XATTR]);
    let length = llistxattr(from, &mut names[..]).unwrap_or(0);
    for name in carried(&names[..length]) {
        let length = lgetxattr(from, name, &mut value[..]).map_err(errno)?;
        let inode = volume.inode(inode.number)?;
        volume.set_xattr(actor, inode, (name, Some(&value[..length])), 0)?;
    }
    let flags = ioctl_getflags(File::open(from).map_err(errno)?).unwrap_or(IFlags::empty()) & FLAGS;
    if !flags.is_empty() {
        let inode = volume.inode(inode.number)?;
        volume.set_attribute(actor, inode, Attribute::Flags(flags.bits()))?;
    }
    Ok(())
}

pub fn copy_out(volume: &mut Volume, inode: &Inode, to: &Path) -> Result<(), Error> {
    let (root, flags) = (&User::default(), IFlags::from_bits_retain(inode.flags) & FLAGS);
    let set_flags = |file: File| Ok(ioctl_setflags(&file, ioctl_getflags(&file)? | flags)?);
    if !flags.is_empty()
        && !to.is_symlink()
        && let Err(error) = File::open(to).and_then(set_flags)
    {
        skip(&to.join("flags"), &format!("what cannot be set there ({error})"));
    }
    for name in carried(&volume.xattr_names(root, inode)?) {
        if let Err(error) =
            lsetxattr(to, name, &volume.xattr(root, inode, name)?, XattrFlags::empty())
        {
            let what = format!("an extended attribute that cannot be set there ({error})");
            skip(&to.join(OsStr::from_bytes(name)), &what);
        }
    }
    Ok(())
}
