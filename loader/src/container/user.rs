//! The user that a container image names, and how a run becomes that user.

use crate::util::failure::{Failure, say};
use crate::util::root::Root;
use crate::util::whole_files;
use ratel_host::User;
use rustix::process::{getegid, geteuid};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const DEVICE: &str = "/dev/sgx_enclave";

/// The fields of each line of `/etc/passwd` or `/etc/group`.
fn table(folder: &Path, name: &str) -> Vec<Vec<String>> {
    let path = Root::new(folder.into(), "/".into()).locate(&Path::new("/etc").join(name), true);
    let bytes = whole_files::read(&path, "").unwrap_or_default();
    let lines = String::from_utf8_lossy(&bytes).into_owned();
    lines
        .lines()
        .map(|line| Vec::from_iter(line.split(':').map(String::from)))
        .filter(|it| it.len() >= 4)
        .collect()
}

fn row(folder: &Path, file: &str, name: &str) -> Option<Vec<String>> {
    table(folder, file).into_iter().find(|it| it[0] == name || it[2] == name)
}

pub fn home(folder: &Path, user: Option<&str>) -> String {
    let name = user.and_then(|it| it.split(':').next()).unwrap_or("0");
    row(folder, "passwd", name).and_then(|it| it.get(5).cloned()).unwrap_or("/".into())
}

/// `text` is `USER[:GROUP]`, in numbers or in the names that the files under `folder` have.
pub fn find(folder: &Path, text: &str) -> Result<User, Failure> {
    let (name, group) = text.split_once(':').unwrap_or((text, ""));
    let id = |file, name: &str| {
        let number = name.parse().ok().or_else(|| row(folder, file, name)?[2].parse().ok());
        number.filter(|it| *it != u32::MAX).ok_or_else(|| {
            Failure::new(
                format_args!("the image's /etc/{file} has no {name:?}"),
                "give USER in numbers, such as 1000:1000",
            )
        })
    };
    let own = row(folder, "passwd", name).filter(|_| group.is_empty());
    let is_member = |it: &&Vec<String>| {
        own.as_ref().is_some_and(|own| it[3].split(',').any(|member| member == own[0]))
    };
    let groups = table(folder, "group")
        .iter()
        .filter(is_member)
        .filter_map(|it| it[2].parse().ok())
        .collect();
    let group = own.as_ref().map_or(if group.is_empty() { "0" } else { group }, |it| &it[3]);
    Ok(User { id: id("passwd", name)?, group: id("group", group)?, groups })
}

/// Whether root can really become the user, and still reach `folder`.
pub fn can_become(user: &User, folder: &Path) -> bool {
    let may_search =
        |path: &Path| path.metadata().is_ok_and(|it| it.mode() & 1 != 0 || it.uid() == user.id);
    let has_all_ids =
        std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|it| it.contains("4294967295"));
    geteuid().is_root() && has_all_ids && (user.id == 0 || folder.ancestors().all(may_search))
}

pub fn is_own(user: &User) -> bool {
    (geteuid().as_raw(), getegid().as_raw()) == (user.id, user.group)
}

/// As a container runtime does. Otherwise the user could not open `/dev/stdout`.
fn give_pipes_to(user: &User) {
    for path in (0..3).map(|fd| format!("/proc/self/fd/{fd}")) {
        if std::fs::read_link(&path).is_ok_and(|it| it.to_string_lossy().starts_with("pipe:")) {
            let _ = std::os::unix::fs::chown(path, Some(user.id), None);
        }
    }
}

/// For a process with one thread, just before its run. Unless it `is_real`, the process keeps its
/// rights and only has the user's numbers.
pub fn take(user: &User, is_real: bool) -> Result<(), Failure> {
    if is_own(user) {
        return Ok(());
    } else if is_real {
        give_pipes_to(user);
        let device = Path::new(DEVICE).metadata().ok().map(|it| it.gid()).filter(|it| *it != 0);
        let groups = user.groups.iter().copied().chain(device).collect();
        return ratel_host::become_user(&User { groups, ..user.clone() }).map_err(|error| {
            Failure::new(
                format_args!("cannot become the user {}: {error}", user.id),
                "start Ratel as that user",
            )
        });
    }
    if let Err(error) = ratel_host::pose_as_user(user) {
        say(format_args!(
            "warning: the program runs as you and not as the user {}, since there is no user namespace: {error}\n  \
             help: start Ratel as that user, or as root",
            user.id
        ));
    }
    Ok(())
}
