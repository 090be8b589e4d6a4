//! Opens the encrypted directories before the program starts. So one that has the wrong key never
//! starts afresh over the files that it cannot read.

use crate::host_path::{self, HostPath};
use alloc::{boxed::Box, format, sync::Arc, vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::manifest::VolumeRules;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{Catalog, Key, Kind, Mount};
use ratel_coordinator::files::Storage;
use ratel_platform::key_server::Roots;
use ratel_platform::link::{HostStorage, SharedStorage};
use ratel_platform::{HostFd, Stat, shown, syscall};
use ratel_syscalls::Errno;
use ratel_vfs::{Caller, Whereabouts, path};
use ratel_volume::format1::tag_of;
use ratel_volume::*;

const KEY_PURPOSE: &[u8; 32] = b"Ratel: encrypted files, format 1";

struct ManifestKey<'a>(&'a Caller, &'a Key);

impl Keys for ManifestKey<'_> {
    fn newest(&self) -> KeyRequest {
        let (source, (enclave_version, cpu_version)) = match self.1 {
            Key::Signer => (KeySource::Signer, self.0.host.versions()),
            Key::Enclave => (KeySource::Enclave, self.0.host.versions()),
            Key::Provisioned(_) => (KeySource::Provisioned, Default::default()),
        };
        KeyRequest { source: source as u16, enclave_version, cpu_version }
    }

    fn key(&self, request: &KeyRequest) -> Result<MasterKey> {
        let Self(cx, key) = self;
        if let Key::Provisioned(name) = key {
            return Ok(master_key(cx.run().provisioned(name)));
        } else if request.enclave_version > cx.host.versions().0 {
            return Err(Error::NewerEnclave);
        }
        let sealing_key = cx.host.seal_key(
            request.source,
            (request.enclave_version, request.cpu_version),
            KEY_PURPOSE,
        );
        Ok(master_key(&*sealing_key.ok_or(Error::NewerCpu)?))
    }
}

struct OnHost<'a> {
    cx: &'a Caller,
    top: &'a ResolvedPath,
    /// Where the host has each of the manifest's encrypted directories.
    all: &'a [Vec<u8>],
}

fn inode_like(stat: &Stat) -> Inode {
    let (owner, Stat { mode, links, size, times, .. }) = ([stat.user, stat.group], *stat);
    Inode { mode, owner, links, size, times, ..Inode::default() }
}

impl OnHost<'_> {
    fn at(&self, path: &[u8]) -> Result<HostPath, Errno> {
        HostPath::beneath(self.cx.host, host_path::of_mount(self.cx.run(), self.top), path)
    }
}

impl Directory for OnHost<'_> {
    fn list(&self, path: &[u8]) -> Result<Vec<Listed>, Errno> {
        let (cx, mut all) = (self.cx, Vec::new());
        let place = cx.place_of(&Whereabouts {
            path: [&self.top.path, path].concat(),
            ..Whereabouts::default()
        });
        for entry in host_path::entries(cx.host, self.at(path)?.open(O_DIRECTORY)?.number())? {
            let child = cx.vfs.catalog.step(&place, &entry.name);
            if entry.name.contains(&b'/') {
                cx.host.lied("a name with a slash in it");
            } else if child.shares_mount_with(self.top)
                && !self.all.contains(&host_path::whole(cx.run(), &child))
            {
                let stat = self.at(child.beneath())?.examine(__NR_lstat)?;
                all.push(Listed { name: entry.name, found: inode_like(&stat) });
            }
        }
        Ok(all)
    }

    fn remove(&self, path: &[u8], is_directory: bool) -> Result<(), Errno> {
        let on_host = self.at(path)?;
        syscall!(
            self.cx.host,
            if is_directory { __NR_rmdir } else { __NR_unlink },
            &on_host.joined()[..]
        )
        .map(drop)
    }

    fn make(&self, path: &[u8]) -> Result<(), Errno> {
        let on_host = self.at(path)?;
        match syscall!(self.cx.host, __NR_mkdir, &on_host.joined()[..], 0o777) {
            Ok(_) | Err(Errno::EEXIST) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    fn make_writable(&self, path: &[u8]) -> Result<(), Errno> {
        let directory = self.at(path)?.open(O_DIRECTORY)?;
        syscall!(self.cx.host, __NR_fchmod, directory.number(), 0o700).map(drop)
    }

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<(), Errno> {
        let (from, to) = (self.at(from)?, self.at(to)?);
        syscall!(self.cx.host, __NR_rename, &from.joined()[..], &to.joined()[..]).map(drop)
    }

    fn report(&self, path: &[u8], error: Error) {
        let (name, cause) = (shown(&[&self.top.path, path].concat()), explain(error, None).0);
        let text = format!(
            "warning: the encrypted file {name} {cause}, so it is left out of the directory's new format\n\
             help: it now lies under {SET_ASIDE} in that directory; restore it from a backup"
        );
        self.cx.host.log(text.as_bytes());
    }
}

/// What is wrong, and the remedy.
fn explain(error: Error, key: Option<&Key>) -> (alloc::string::String, &'static str) {
    const ELSEWHERE: &str = "sealed files open only on the machine that wrote them; for data that \
        moves, use a provisioned key from `ratel keyserver`";
    let (cause, help) = match (error, key) {
        (Error::Errno(errno @ (Errno::ENOSPC | Errno::EDQUOT)), _) => {
            return (
                format!("cannot be written: {errno}"),
                "make room on its disk and run again; nothing is lost",
            );
        }
        (Error::Errno(Errno::EMFILE) | Error::Unreadable(Errno::EMFILE), _) => {
            return ("cannot be opened: too many open files".into(), "raise `ulimit -n`");
        }
        (Error::Errno(errno) | Error::Unreadable(errno), _) => {
            return (
                format!("cannot be opened: {errno}"),
                "check the disk, and this user's rights to the files",
            );
        }
        (Error::NewerFormat, _) => ("has a newer format", "sign with a newer Ratel"),
        (Error::OtherSource, _) => (
            "needs another kind of key",
            "give it the `key` that it was written with, or name that as its `previous_key`",
        ),
        (Error::NewerEnclave, _) => {
            ("was written by a higher security version", "run that version, or a later one")
        }
        (Error::NewerCpu, _) => ("was sealed on another CPU, or under newer firmware", ELSEWHERE),
        (Error::WrongKey, Some(Key::Signer)) => (
            "was sealed on another machine, or by another signer, product or debug setting",
            ELSEWHERE,
        ),
        (Error::WrongKey, Some(Key::Enclave)) => {
            ("was sealed on another machine, or by another enclave", ELSEWHERE)
        }
        (Error::WrongKey, _) => ("was written under another key", "check the key server's file"),
        (Error::Misplaced, _) => (
            "was written at another path",
            "list the same top directory in `encrypted` as the image that wrote it, or move the file back",
        ),
        (Error::HalfMigrated, _) => {
            ("is still being moved to its new format", "first run an image that can write to it")
        }
        (Error::Damaged | Error::NotEncrypted | Error::Stale(_), _) => {
            ("was changed or damaged", "restore it from a backup")
        }
    };
    (cause.into(), help)
}

fn key_of(top: &ResolvedPath) -> &Key {
    let Some(Mount::Encrypted(key)) = top.mount() else {
        unreachable!("the signer has mounted it")
    };
    key
}

fn refuse_stale(cx: &Caller, top: &ResolvedPath, stale: Stale, volume: &str) -> ! {
    let accept = format!(
        "put the latest copy back; to go on from this one, the key's owner runs `ratel keyserver accept {volume} DIRECTORY`"
    );
    let (cause, help) = match stale {
        Stale::Missing => (
            format!(
                "is empty or in format 1, but the key server has a root for the volume {volume}"
            ),
            format!(
                "put the latest copy back; to start afresh, the key's owner runs `ratel keyserver forget {volume}`"
            ),
        ),
        Stale::Behind(count) => {
            let unit = if count == 1 { "commit" } else { "commits" };
            (
                format!("is {count} {unit} behind the key server's root for the volume {volume}"),
                accept,
            )
        }
        Stale::Diverged => {
            (format!("does not descend from the key server's root for the volume {volume}"), accept)
        }
        Stale::Moved => (
            format!("cannot be the volume {volume}, which has been put under another key"),
            "run the image that has the new key".into(),
        ),
        Stale::Unknown => (
            format!(
                "has had its root on a key server, but this one does not know the volume {volume}"
            ),
            format!(
                "check --replica and the server's database; if those are right, the key's owner runs `ratel keyserver register {volume} DIRECTORY`"
            ),
        ),
    };
    cx.host.end_run(format_args!(
        "the encrypted directory {} {cause}\nhelp: {help}",
        shown(top.name())
    ))
}

fn refuse(cx: &Caller, top: &ResolvedPath, Refusal { error, path }: Refusal) -> ! {
    let ((cause, help), what) =
        (explain(error, Some(key_of(top))), if path.is_empty() { "directory" } else { "file" });
    let name =
        shown(&if path.is_empty() { top.name().into() } else { [&top.path[..], &path].concat() });
    cx.host.end_run(format_args!("the encrypted {what} {name} {cause}\nhelp: {help}"))
}

/// The directories on the way to what the manifest lists in a volume are the volume's own.
fn make_passages(cx: &Caller, volume: &mut Volume, top: &ResolvedPath, like: &Inode) -> Result<()> {
    let mut pending = vec![top.clone()];
    while let Some(directory) = pending.pop() {
        for index in 0..directory.children.count {
            let (_, entry) = (&cx.vfs.catalog).child(directory.children, index);
            let child = cx.vfs.catalog.step(&directory, &entry.name);
            if entry.kind == Kind::Passage
                && child.shares_mount_with(top)
                && path::split(&entry.name).0.is_empty()
            {
                let place = volume.find(&User::default(), TOP, child.beneath())?;
                if place.found.is_none() {
                    volume.import(&place, like, &[])?;
                }
                pending.push(child);
            }
        }
    }
    Ok(())
}

/// `like` has the mode, the owner and the times of the host's directory.
fn open(
    directory: &OnHost,
    mut disk: Box<dyn Disk>,
    (rules, like): (&VolumeRules, &Inode),
    memory: usize,
    usage: Usage,
) -> Result<Option<Volume>, Refusal> {
    let OnHost { cx, top, .. } = *directory;
    let keys = Vec::from_iter(
        [key_of(top)].into_iter().chain(&rules.previous_key).map(|key| ManifestKey(cx, key)),
    );
    let others =
        cx.run().manifest().encrypted_directories.iter().filter(|other| **other != top.path);
    let options = &Options {
        keys: &Vec::from_iter(keys.iter().map(|it| it as &dyn Keys)),
        directory,
        usage: if rules.is_read_only && usage != Usage::Look { Usage::Read } else { usage },
        memory,
        top: like.clone(),
        now: cx.task.now(),
        other_homes: others.map(|other| tag_of(other)).collect(),
    };
    if usage != Usage::Write {
        (usage != Usage::Reserve).then(|| check_keys(&mut *disk, options)).transpose()?;
        let refusal = rules.name.is_some().then(|| Volume::open(disk, options).err()).flatten();
        return refusal.filter(|it| matches!(it.error, Error::Stale(_))).map_or(Ok(None), Err);
    }
    let mut volume = Volume::open(disk, options)?;
    make_passages(cx, &mut volume, top, &Inode { mode: S_IFDIR | 0o755, ..like.clone() })?;
    Ok(Some(volume))
}

/// With `only_checks_keys`, it changes nothing.
pub fn mount_all(cx: &Caller, ignored_signals: u64) {
    let (run, manifest) = (cx.run(), cx.run().manifest());
    let place =
        |path: &Vec<u8>| cx.place_of(&Whereabouts { path: path.clone(), ..Whereabouts::default() });
    let mut tops =
        Vec::from_iter(manifest.encrypted_directories.iter().map(place).zip(&manifest.volumes));
    let on_host = Vec::from_iter(tops.iter().map(|(top, _)| host_path::of_mount(run, top)));
    let (mut directories, mut found) = (Vec::new(), Vec::new());
    tops.retain(|(top, _)| {
        let opened = HostFd::open(cx.host, &host_path::of_mount(run, top), O_PATH | O_DIRECTORY, 0);
        match opened.and_then(|fd| Ok((fd.stat()?, fd))) {
            Err(Errno::ENOENT) if run.settings.only_checks_keys => return false,
            Err(errno) => refuse(cx, top, errno.into()),
            Ok((stat, fd)) => {
                (found.push(inode_like(&stat)), directories.push((top.name().into(), fd)))
            }
        };
        true
    });
    let mut roots = run.key_server.lock(cx.host).take().map(|it| Roots::new(cx.host, it));
    for (number, (top, rules)) in (0..).zip(&tops) {
        roots.iter_mut().for_each(|roots| roots.add(cx.host, number, key_of(top), rules));
    }
    let storage = SharedStorage(Arc::new(HostStorage::new(
        cx.host,
        &run.settings.private_directory,
        directories,
        roots,
        ignored_signals,
    )));
    let mut volumes = Vec::new();
    let passes: &[Usage] = match (run.settings.only_checks_keys, tops.len()) {
        (true, _) => &[Usage::Look],
        (false, 1) => &[Usage::Write],
        // No directory is migrated or taken from another run unless all of them fit. And no root moves
        // while that run could still move another, or neither's copies would open.
        (false, _) => &[Usage::Read, Usage::Reserve, Usage::Write],
    };
    for &usage in passes {
        for (number, ((top, rules), like)) in (0..).zip(tops.iter().zip(&found)) {
            let (host_directory, disk) = (&OnHost { cx, top, all: &on_host }, storage.disk(number));
            let outcome = open(host_directory, disk, (rules, like), storage.0.memory(), usage);
            if usage != Usage::Write {
                // This drops the reader's lock.
                let _ = storage.disk(number).open_root(Access::Look);
            }
            let name = storage.0.with_roots(|roots| roots.name(number).cloned()).flatten();
            match (outcome, name) {
                (Ok(volume), _) => volumes.extend(volume),
                (Err(Refusal { error: Error::Stale(stale), .. }), Some(name)) => {
                    refuse_stale(cx, top, stale, &shown(format!("{name}").as_bytes()))
                }
                (Err(refusal), _) => refuse(cx, top, refusal),
            }
        }
    }
    storage.0.with_roots(|roots| roots.finish_start(cx.host));
    run.link.mount(storage, volumes);
}
