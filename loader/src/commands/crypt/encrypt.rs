//! `ratel crypt encrypt`. A file gets its name once it is whole.

use super::on_disk::{self, inode_like, under};
use super::{attributes, errno, failure, skip};
use crate::util::encrypted_directory::is_volume;
use crate::util::failure::Failure;
use crate::util::whole_files;
use ratel_volume::{Actor, Error, Inode, MOST_AT_ONCE, MasterKey, TOP, Usage, User, Volume};
use rustix::process::{getegid, geteuid};
use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

struct Job {
    from: PathBuf,
    /// From a slash on.
    to: Vec<u8>,
    found: Metadata,
}

fn plan(named: &Path, directory: &Path) -> io::Result<Vec<Job>> {
    let (found, destination) = (named.metadata()?, directory.canonicalize().ok());
    let from_slash = |path: &Path| [b"/", path.as_os_str().as_bytes()].concat();
    if found.is_file() {
        return Ok(vec![Job {
            from: named.into(),
            to: from_slash(named.file_name().unwrap_or_default().as_ref()),
            found,
        }]);
    } else if !found.is_dir() {
        let kind = whole_files::kind_name(found.file_type());
        return Err(io::Error::other(format!("it is {kind}, and not a file or a directory")));
    } else if named.canonicalize().ok() == destination {
        return Err(io::Error::other("it is the destination too, where its plaintext would stay"));
    }
    let (mut jobs, mut walk) =
        (Vec::new(), WalkDir::new(named).min_depth(1).sort_by_file_name().into_iter());
    while let Some(entry) = walk.next().transpose()? {
        let (kind, from) = (entry.file_type(), entry.path());
        if kind.is_dir() && destination.is_some() && from.canonicalize().ok() == destination {
            skip(from, "the destination");
            walk.skip_current_dir();
        } else if kind.is_dir() || kind.is_file() || kind.is_symlink() {
            let to = from_slash(from.strip_prefix(named).expect("the walk starts there"));
            jobs.push(Job { from: from.into(), to, found: entry.metadata()? });
        } else {
            skip(from, whole_files::kind_name(kind));
        }
    }
    Ok(jobs)
}

pub fn run(key: &MasterKey, named: &Path, directory: &Path) -> Result<u8, Failure> {
    let jobs = plan(named, directory).map_err(|error| {
        Failure::new(format_args!("cannot encrypt {}: {error}", named.display()), "check the paths")
    })?;
    let above = std::path::absolute(directory).ok().filter(|_| !directory.exists());
    if let Some(top) = above.iter().flat_map(|it| it.ancestors()).find(|it| is_volume(it)) {
        return Err(Failure::new(
            format_args!(
                "{} lies in the encrypted directory {}",
                directory.display(),
                top.display()
            ),
            "name the top of that, and a source that has the same subdirectories; or make this directory first, to give it a volume of its own",
        ));
    }
    let is_new = !is_volume(directory);
    fs::create_dir_all(directory).map_err(whole_files::cannot_write(directory))?;
    let volume = &mut on_disk::open(
        std::slice::from_ref(key),
        directory,
        directory,
        Usage::Write,
        "encrypt into",
    )?;
    for Job { to, found, .. } in &jobs {
        let there = volume.find(&User::default(), TOP, to).ok().and_then(|place| place.found);
        if there.is_some_and(|it| !(it.is_directory() && found.is_dir())) {
            return Err(whole_files::cannot_write(&under(directory, to))(
                io::ErrorKind::AlreadyExists.into(),
            ));
        }
    }
    let (mut status, mut linked) = (0, HashMap::new());
    if is_new && named.is_dir() {
        let top =
            volume.inode(TOP).and_then(|top| attributes::copy_in(volume, &top, &named.join(".")));
        top.map_err(|error| failure("encrypt", named, error))?;
    }
    for job in &jobs {
        match add(volume, job, &mut linked) {
            Ok(()) => {}
            Err(error @ Error::Errno(_)) => status = failure("encrypt", &job.from, error).report(),
            Err(error) => return Err(failure("encrypt into", directory, error)),
        }
    }
    volume.close().map(|()| status).map_err(|error| failure("encrypt into", directory, error))
}

fn add(
    volume: &mut Volume,
    Job { from, to, found }: &Job,
    linked: &mut HashMap<(u64, u64), u64>,
) -> Result<(), Error> {
    let (place, id) = (volume.find(&User::default(), TOP, to)?, (found.dev(), found.ino()));
    let new = Inode { owner: [geteuid().as_raw(), getegid().as_raw()], ..inode_like(found) };
    let added = match linked.get(&id) {
        _ if place.found.is_some() => return Ok(()),
        Some(number) => {
            volume.inode(*number).and_then(|inode| volume.import_link(&place, &inode))?
        }
        None if found.is_dir() => volume.import(&place, &new, &[])?,
        None if found.is_symlink() => volume.import(
            &place,
            &new,
            fs::read_link(from).map_err(errno)?.as_os_str().as_bytes(),
        )?,
        None => {
            let (file, actor) = (
                File::open(from).map_err(errno)?,
                &Actor { now: on_disk::now(), ..Actor::default() },
            );
            // It is to have its original's lists, and not those that a directory hands down.
            let nowhere = Inode { mode: 0o777, ..Inode::default() };
            let mut copy = volume.create_unnamed(actor, &nowhere, 0)?;
            let size = fill(volume, actor, &mut copy, file)
                .inspect_err(|_| _ = volume.release(copy.number, actor.now))?;
            volume.import(
                &place,
                &Inode { number: copy.number, blocks: copy.blocks, size, ..new },
                &[],
            )?
        }
    };
    if !found.is_symlink() && !linked.contains_key(&id) {
        attributes::copy_in(volume, &added, from)?;
    }
    linked.extend((found.nlink() > 1 && !found.is_dir()).then_some((id, added.number)));
    Ok(())
}

/// Gives the size. Zeros become holes.
fn fill(volume: &mut Volume, actor: &Actor, copy: &mut Inode, file: File) -> Result<u64, Error> {
    let (mut size, mut bytes) = (0, Vec::new());
    while (&file).take(MOST_AT_ONCE as u64).read_to_end(&mut bytes).map_err(errno)? > 0 {
        if bytes.iter().any(|byte| *byte != 0) {
            volume.write(actor, copy, size, &bytes)?;
        }
        size += bytes.len() as u64;
        bytes.clear();
    }
    Ok(size)
}
