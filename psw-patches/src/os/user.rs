//! Two ways for a process with one thread to become the user that a container image names.

use super::check;
use rustix::process::{DumpableBehavior, Gid, Uid, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::{fs, io};

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct User {
    pub id: u32,
    pub group: u32,
    pub groups: Vec<u32>,
}

/// For root, which gives up its rights for good.
pub fn become_user(user: &User) -> io::Result<()> {
    let (id, group) = (Uid::from_raw(user.id), Gid::from_raw(user.group));
    thread::set_thread_groups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(id, id, id)?;
    // As after `execve`. Otherwise the process could not open its own files in /proc.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// In a user namespace, where the caller's own ids are the only ones and have these numbers.
pub fn pose_as_user(user: &User) -> io::Result<()> {
    let (id, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: this flag unshares neither memory nor descriptors.
    check(unsafe { libc::syscall(libc::SYS_unshare, libc::CLONE_NEWUSER) })?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{} {id} 1", user.id))?;
    fs::write("/proc/self/gid_map", format!("{} {group} 1", user.group))?;
    let none = CapabilitySet::empty();
    if user.id != 0 {
        thread::set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
    }
    Ok(())
}
